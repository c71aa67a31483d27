"""Public classes, where vLLM's programs look for them."""
