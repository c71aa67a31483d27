"""Benchmarks the engine against the hardware's roofline (its *floors*), or any OpenAI-compatible server."""
