"""Reads a model for the fallback: finds its class in transformers, traces it, and matches its weights to the files."""
