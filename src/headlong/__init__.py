"""Headlong: an inference engine and server for language models. Whatever is not exported here is private."""

import importlib
from typing import TYPE_CHECKING, Any

from headlong.types.errors import (
    ContextLengthError,
    EngineError,
    HeadlongError,
    ModelError,
    OptionError,
    QueueFullError,
    RequestError,
)
from headlong.types.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, RequestState, Stats
from headlong.types.requests import LoRA, LoRARequest, Request, SamplingParams

if TYPE_CHECKING:
    from headlong.api.async_llm import AsyncLLM
    from headlong.api.audio_features import audio_features
    from headlong.api.executor import Executor
    from headlong.api.latent.layer import ShardedLatentAttention
    from headlong.api.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineError",
    "Executor",
    "HeadlongError",
    "LoRA",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OptionError",
    "QueueFullError",
    "Request",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestState",
    "SamplingParams",
    "ShardedLatentAttention",
    "Stats",
    "audio_features",
]

# Imported on first use, so that `headlong --help` answers at once.
_LAZY = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "Executor": "api.executor",
    "ShardedLatentAttention": "api.latent.layer",
    "audio_features": "api.audio_features",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'headlong' has no attribute {name!r}")
    return getattr(importlib.import_module(f"headlong.{_LAZY[name]}"), name)
