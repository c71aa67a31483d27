"""Vision towers: each turns images into embeddings for its language model."""
