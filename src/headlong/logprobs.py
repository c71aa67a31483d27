"""A token's log-prob, where vLLM's programs look for it."""

from headlong.types.outputs import Logprob

__all__ = ["Logprob"]
