"""Model families, and the networks of learned drafters."""
