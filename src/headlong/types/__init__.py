"""Plain data shared by every other package. Nothing here imports torch."""
