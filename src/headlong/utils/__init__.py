"""A parser of flags, where vLLM's programs look for it."""
