"""Measures the whole engine against the hardware's floors, or any server that speaks OpenAI's protocol."""
