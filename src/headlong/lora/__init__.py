"""Adapters, where vLLM's programs look for them."""
