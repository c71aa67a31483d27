"""One step on one rank."""
