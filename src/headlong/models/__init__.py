"""Model families, and reading them from a checkpoint."""
