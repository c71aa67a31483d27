"""Sources of draft tokens, one to a file."""
