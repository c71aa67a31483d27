"""`EngineArgs`, where vLLM's programs look for it. The engine itself does not use this."""

from headlong.cli.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
