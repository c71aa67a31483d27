"""Speculative decoding: the drafters, one to a file. `engine/governor.py` decides which of their tokens run."""
