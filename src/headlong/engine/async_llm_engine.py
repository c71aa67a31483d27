"""`AsyncLLM`, where vLLM's programs look for it. The engine itself does not use this."""

from headlong.api.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
