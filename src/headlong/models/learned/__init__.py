"""Learned drafters: small networks that guess the next tokens from a model's own states. One kind to a file."""
