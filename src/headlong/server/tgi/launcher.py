"""Maps the flags and environment variables of text-generation-launcher to Headlong's options."""

import ipaddress
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from headlong.loader.files import download_adapter
from headlong.server.options import ServerOptions
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import EngineOptions

_ADAPTER = re.compile(r"(?P<name>[^=@]+)(=(?P<path>[^=@]+))?(@(?P<revision>[^=@]+))?")
_QUANTIZATIONS = {"eetq": "int8", "bitsandbytes": "int8"}
_DETECTED = ("awq", "gptq", "marlin", "compressed-tensors")  # these only say how the checkpoint is stored
_REPEATABLE = ("api_key", "cors_allow_origin", "allowed_hosts")
_LOG_LEVELS = {"trace": "debug", "warn": "warning", "off": "error"}


@dataclass(frozen=True)
class Flag:
    """`read` turns the flag's text into keywords for its `target`."""

    target: Literal["engine", "server", "launch", "idle", "refused"]
    help: str
    read: Callable[[str], dict[str, Any]] = lambda text: {}
    default: str | None = None
    is_switch: bool = False


def _engine(option: str, kind: Callable[[str], Any] = int) -> Flag:
    return Flag("engine", f"Sets the engine's {option}.", lambda text: {option: kind(text)})


def _server(option: str, default: str | None = None, kind: Callable[[str], Any] = int) -> Flag:
    return Flag("server", f"Sets the server's {option}.", lambda text: {option: kind(text)}, default)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise ValueError("it must be true or false")
    return text.lower() in ("true", "1")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _quantization(text: str) -> dict[str, Any]:
    return {} if text in _DETECTED else {"quantization": _QUANTIZATIONS.get(text, text)}


def _speculation(text: str) -> dict[str, Any]:
    return {"num_speculative_tokens": int(text)} if int(text) else {"speculate": "off"}


def _log_level(text: str) -> str:
    """Of a filter such as `info,text_generation_router=debug`, only the general level applies."""
    level = next((part.strip().lower() for part in text.split(",") if "=" not in part), "info")
    return _LOG_LEVELS.get(level, level)


def _adapters(text: str) -> dict[str, Any]:
    entries = [_ADAPTER.fullmatch(entry.strip()) for entry in text.split(",") if entry.strip()]
    if not all(entries):
        raise ValueError("each entry must be id[=path][@revision]")
    return {"adapters": list(filter(None, entries))}


_IDLE = Flag("idle", "Has no effect here.")
_IDLE_SWITCH = Flag("idle", _IDLE.help, is_switch=True)
_ALWAYS_ON = Flag("launch", "Always on here.", is_switch=True)
_REFUSED = Flag("refused", "Refused.")

FLAGS = {
    "model_id": Flag("launch", "A Hugging Face id, a folder or a GGUF file.", lambda text: {"model": text}),
    "revision": _engine("revision", str),
    "huggingface_hub_cache": Flag("launch", "Where downloads are kept.", lambda text: {"hub_cache": text}),
    "lora_adapters": Flag("launch", "Adapters to register: id[=path][@revision], with commas between.", _adapters),
    "dtype": _engine("dtype", str),
    "kv_cache_dtype": _engine("kv_cache_dtype", lambda text: "fp8" if text == "fp8_e4m3fn" else text),
    "quantize": Flag("engine", "Sets the engine's quantization. A quantized checkpoint is detected.", _quantization),
    "speculate": Flag("engine", "Draft tokens in each step; 0 turns speculation off.", _speculation),
    "num_shard": _engine("tensor_parallel_size"),
    "sharded": Flag("launch", "Without --num-shard: a rank for each GPU in CUDA_VISIBLE_DEVICES.", is_switch=True),
    "max_total_tokens": _engine("max_model_len"),
    "max_batch_prefill_tokens": _engine("max_num_batched_tokens"),
    "max_batch_total_tokens": _engine("kv_cache_tokens"),
    "max_batch_size": _engine("max_num_seqs"),
    "cuda_memory_fraction": _engine(  # in TGI too, 1.0 leaves a margin
        "gpu_memory_utilization", lambda text: float(text) * EngineOptions.gpu_memory_utilization
    ),
    "hostname": _server("host", ServerOptions.host, str),
    "port": _server("port", "3000"),
    "prometheus_port": _server("metrics_port", "9000"),
    "api_key": _server("api_key", None, lambda text: [text]),
    "cors_allow_origin": _server("allowed_origins", None, _names),
    "allowed_hosts": _server("allowed_hosts", None, _names),
    "graceful_termination_timeout": _server("drain_seconds", "90"),
    "payload_limit": _server("max_body_bytes", "2000000"),
    "max_concurrent_requests": _server("max_concurrent_requests", "128"),
    "max_client_batch_size": _server("max_prompts", "4"),
    "max_best_of": _server("max_best_of", "2"),
    "max_stop_sequences": _server("max_stop_sequences", "4"),
    "max_top_n_tokens": _server("max_top_n_tokens", "5"),
    "max_input_length": _server("max_input_tokens"),
    "max_input_tokens": _server("max_input_tokens"),
    "watermark_gamma": _server("watermark_gamma", None, float),
    "watermark_delta": _server("watermark_delta", None, float),
    "disable_grammar_support": Flag("server", "Refuse grammars.", lambda _: {"max_grammar_bytes": 0}, is_switch=True),
    **dict.fromkeys(("json_output", "enable_prefill_logprobs"), _ALWAYS_ON),
    **dict.fromkeys(("rope_scaling", "rope_factor", "tokenizer_config_path", "weights_cache_override"), _REFUSED),
    "trust_remote_code": Flag(
        "engine", "Sets the engine's trust_remote_code.", lambda _: {"trust_remote_code": True}, is_switch=True
    ),
    **dict.fromkeys(("disable_custom_kernels", "ngrok", "env"), _IDLE_SWITCH),
    **dict.fromkeys(("shard_uds_path", "master_addr", "master_port", "cuda_graphs"), _IDLE),
    **dict.fromkeys(("waiting_served_ratio", "max_waiting_tokens", "validation_workers"), _IDLE),
    **dict.fromkeys(("otlp_endpoint", "otlp_service_name", "usage_stats", "ngrok_authtoken", "ngrok_edge"), _IDLE),
}
_VARIABLES = {
    "log_level": _server("log_level", None, _log_level),
    "prefix_caching": _engine("enable_prefix_caching", _boolean),
    "attention": _IDLE,
}


@dataclass
class Launch:
    model: str = ""
    hub_cache: str | None = None
    adapters: list[re.Match[str]] = field(default_factory=list)
    engine: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, given: Mapping[str, Sequence[str]], environment: Mapping[str, str]) -> Self:
        """`given` has the values of each flag on the command line, which outranks the environment."""
        launch = cls()
        for name, flag in (FLAGS | _VARIABLES).items():
            if values := given.get(name):
                for text in values if name in _REPEATABLE else values[-1:]:
                    launch._apply(flag, "--" + name.replace("_", "-"), text)
            elif text := _variable(name, environment) or flag.default or "":
                launch._apply(flag, name.upper(), text)
        if not launch.model:
            raise OptionError("--model-id or MODEL_ID is required")
        if sharded := (given.get("sharded") or [environment.get("SHARDED", "")])[-1]:
            launch._settle_shards(_boolean(sharded), environment.get("CUDA_VISIBLE_DEVICES", ""))
        if launch.server.get("max_input_tokens", 0) >= launch.engine.get("max_model_len", 2**31):
            raise OptionError("--max-input-tokens must be below --max-total-tokens")
        if os.path.exists(launch.model) and launch.engine.pop("revision", None):
            launch.notes.append("--revision has no effect on a local folder or file")
        return launch

    def fetch_adapters(self) -> dict[str, str]:
        """Each adapter's folder. One without a path is a folder itself, or comes from the Hub."""
        return {each["name"]: each["path"] or _download(each["name"], each["revision"]) for each in self.adapters}

    def _settle_shards(self, sharded: bool, devices: str) -> None:
        if sharded:
            self.engine.setdefault("tensor_parallel_size", len(devices.split(",")))
        if sharded != (self.engine.get("tensor_parallel_size", 1) > 1):
            raise OptionError(
                "--sharded needs a --num-shard above 1, or several GPUs in CUDA_VISIBLE_DEVICES"
                if sharded
                else "--sharded false cannot go with a --num-shard above 1"
            )

    def _apply(self, flag: Flag, source: str, text: str) -> None:
        try:
            if flag.is_switch and not _boolean(text):
                return
            keywords = flag.read(text)
            match flag.target:
                case "engine" | "idle" if not keywords:
                    self.notes.append(f"{source} has no effect here")
                case "engine":
                    EngineOptions.parse(keywords)
                    self.engine |= keywords
                case "server":
                    ServerOptions.parse(keywords)
                    for name, value in keywords.items():
                        self.server[name] = self.server.get(name, []) + value if isinstance(value, list) else value
                case "launch":
                    vars(self).update(keywords)
                case "refused":
                    raise ValueError("it would change the answers; give the change as --hf-overrides or --tokenizer")
        except ValueError as error:
            raise OptionError(f"{source} {text} cannot be honoured: {error}") from None


def _variable(name: str, environment: Mapping[str, str]) -> str | None:
    text = environment.get(name.upper())
    if name == "hostname" and text != "localhost":  # Docker sets HOSTNAME to the container's name, which TGI skips
        try:
            ipaddress.ip_address(text or "")
        except ValueError:
            return None
    # As variables these belong to others: a shell, Django, and the ranks under torchrun or mpirun.
    return None if name in ("env", "allowed_hosts", "master_addr", "master_port") else text


def _download(repo: str, revision: str | None) -> str:
    if os.path.isdir(repo):
        return repo
    try:
        return str(download_adapter(repo, revision))
    except ModelError as error:
        raise OptionError(f"the adapter {repo} is not a folder; {error}") from None
