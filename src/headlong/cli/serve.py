"""Serve one or more models over the APIs of OpenAI, Anthropic and TGI."""

import argparse

from headlong.cli import llama_cpp
from headlong.cli.options import Parser, flags_for, flags_of
from headlong.cli.settings import CONFIG, NAMES
from headlong.server.options import ServerOptions
from headlong.types.options import EngineOptions

USAGE = "[MODEL ...] [options]"

_COMMON = (
    "host", "port", "api_key", "served_model_name", "max_model_len", "quantization", "tensor_parallel_size",
    "gpu_memory_utilization", "lora_modules", "config",
)  # fmt: skip


def add_flags(parser: Parser) -> None:
    server = flags_of(ServerOptions)
    by_name = {flag.name: flag for flag in (NAMES, CONFIG, *server, *flags_of(EngineOptions))}
    parser.add_options("common options", [by_name[name] for name in _COMMON])
    parser.add_options("server options", server)
    parser.add_options("options as in llama.cpp", flags_for(llama_cpp.CONVENTIONS))
    parser.epilog = "The other flags of vLLM and llama.cpp are accepted too, or refused with advice; see docs/vllm.md."


def run(args: argparse.Namespace) -> int:
    from headlong.server.run import serve

    serve(args.models, ServerOptions.parse(args.server))
    return 0
