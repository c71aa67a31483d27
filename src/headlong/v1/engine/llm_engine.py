"""Adding requests and stepping."""

from headlong.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
