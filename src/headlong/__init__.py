"""Headlong: an inference engine and server for language models. Most of what is public is exported here."""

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
from headlong.types.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    RequestState,
    ScoringOutput,
    Stats,
)
from headlong.types.requests import (
    BeamSearchParams,
    EmbedsPrompt,
    LoRA,
    LoRARequest,
    PoolingParams,
    Request,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from headlong.types.requests import Prompt as PromptType

if TYPE_CHECKING:
    from headlong.api.async_llm import AsyncLLM, AsyncLLMEngine
    from headlong.api.audio_features import audio_features
    from headlong.api.executor import Executor
    from headlong.api.latent.layer import ShardedLatentAttention
    from headlong.api.llm import LLM
    from headlong.api.llm_engine import LLMEngine
    from headlong.cli.engine_args import AsyncEngineArgs, EngineArgs

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchParams",
    "ClassificationOutput",
    "CompletionOutput",
    "ContextLengthError",
    "EmbeddingOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineError",
    "Executor",
    "HeadlongError",
    "LLMEngine",
    "LoRA",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OptionError",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "QueueFullError",
    "Request",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "RequestState",
    "SamplingParams",
    "ScoringOutput",
    "ShardedLatentAttention",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "audio_features",
]

# Imported on first use, so that `headlong --help` answers at once.
_LAZY = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "Executor": "api.executor",
    "LLMEngine": "api.llm_engine",
    "EngineArgs": "cli.engine_args",
    "AsyncEngineArgs": "cli.engine_args",
    "ShardedLatentAttention": "api.latent.layer",
    "audio_features": "api.audio_features",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("headlong.types.version").version()
    if name not in _LAZY:
        raise AttributeError(f"module 'headlong' has no attribute {name!r}")
    return getattr(importlib.import_module(f"headlong.{_LAZY[name]}"), name)
