"""The engines' metrics."""
