"""Streaming into asyncio."""

from headlong.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
