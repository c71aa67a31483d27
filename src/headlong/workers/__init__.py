"""Launching ranks, and one generic call to them."""
