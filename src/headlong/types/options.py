"""Engine options. Each field is at once a keyword, a command-line flag and its help text."""

# ruff: noqa: RUF009 (`option` returns a field)

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar, get_args, get_origin

import msgspec

from headlong.types.conventions import (
    ENGINE_CONVENTIONS,
    ENGINE_SYNONYMS,
    NO_EFFECT,
    Convention,
    Json,
    Translation,
    read_size,
    translate,
)
from headlong.types.errors import OptionError
from headlong.types.lookahead import LookaheadConfig

T = TypeVar("T")
Count: TypeAlias = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Parts: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=128)]
Share: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1)]
DType: TypeAlias = Literal["auto", "float32", "bfloat16", "float16"]
CacheDType: TypeAlias = Literal["auto", "float32", "bfloat16", "float16", "fp8"]
SchedulerPolicy: TypeAlias = Literal["max_utilization", "guaranteed_no_evict", "static_batch"]
ChunkingPolicy: TypeAlias = Literal["first_come_first_served", "equal_progress"]


def option(default: T, help: str) -> T:
    return dataclasses.field(default=default, metadata={"help": help})


def _takes_integer(annotation: Any) -> bool:
    return annotation is int or any(map(_takes_integer, get_args(annotation)))


@dataclass(frozen=True, kw_only=True)
class Options:
    conventions: ClassVar[Mapping[str, Convention]] = {}
    synonyms: ClassVar[Mapping[str, Mapping[Any, Any]]] = {}

    @classmethod
    def translate(cls, keywords: Mapping[str, Any]) -> Translation:
        """Rewrites the `conventions` and `synonyms` among a caller's keywords, and sizes such as "8k"."""
        own, idle = translate(keywords, cls.conventions)
        for field in (field for field in dataclasses.fields(cls) if field.name in own):
            value, known = own[field.name], cls.synonyms.get(field.name, {})
            if type(value).__module__ == "torch":  # a dtype or a device
                value = str(value).removeprefix("torch.")
            if isinstance(value, str) and _takes_integer(field.type):
                value = read_size(value) or value
            own[field.name] = known.get(value, value) if isinstance(value, str | int) else value
            if own[field.name] is NO_EFFECT:
                del own[field.name]
                idle.append(f"{field.name}={value}")
        return Translation(own, idle)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Checks a caller's keywords against the fields' annotations."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        checked = {}
        for name, value in cls.translate(keywords).keywords.items():
            if name not in fields:
                close = difflib.get_close_matches(name, [*fields, *cls.conventions], n=1, cutoff=0.8)
                raise OptionError(
                    f"{name} is not a supported option" + (f"; did you mean {close[0]}?" if close else "")
                )
            if value is None:  # which asks for the default
                continue
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if isinstance(value, Mapping):
                value = {key: os.fspath(path) if isinstance(path, os.PathLike) else path for key, path in value.items()}
            try:
                checked[name] = msgspec.convert(value, fields[name].type)
            except msgspec.ValidationError as error:
                kind = fields[name].type
                advice = f"choose from {', '.join(get_args(kind))}" if get_origin(kind) is Literal else error
                raise OptionError(f"{name}={value!r} is not supported: {advice}") from None
        return cls(**checked)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    conventions: ClassVar = ENGINE_CONVENTIONS
    synonyms: ClassVar = ENGINE_SYNONYMS

    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where the model runs; auto takes a GPU if there is one.")
    dtype: DType = option(
        "auto",
        "Precision of weights and KV cache; auto follows the checkpoint. A CPU always computes in float32, "
        "and with auto a model that generates caches in float16.",
    )
    quantization: Literal["int8", "int4", "fp8"] | None = option(
        None, "Quantize the weights while loading; with cpu_experts, only those. fp8 needs CUDA."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto",
        "safetensors refuses a model or a draft model whose weights are pickled. "
        "dummy makes seeded random weights from config.json alone, and needs no tokenizer.",
    )
    model_impl: Literal["auto", "native", "transformers"] = option(
        "auto", "Whose code defines the model; auto takes transformers' for an architecture that has no native family."
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates, or embeds, reranks and classifies; auto follows its files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "Run the model as an embedder or a classifier, though it was not saved as one."
    )
    pooler_config: Json | None = option(
        None,
        "A pooling model's pooling_type, use_activation, dimensions, logit_mean or logit_sigma, in place of its own.",
    )
    trust_remote_code: bool = option(
        False, "Run the Python code that comes with a model, if it has no native family. That code can do anything."
    )
    language_model_only: bool = option(False, "Leave out a multimodal model's vision tower, and refuse images.")
    max_image_tokens: Count | None = option(
        None, "Most tokens for an image, or for a tile of one; a larger one is scaled down. By default the model's own."
    )
    limit_mm_per_prompt: Json | None = option(
        None, 'Most images and videos in a prompt; by default {"image": 256, "video": 4}.'
    )
    mm_processor_kwargs: Json | None = option(None, "Settings of the model's image processor, such as max_pixels.")
    allowed_media_domains: list[str] | None = option(None, "Hosts from which images may be fetched; by default none.")
    allowed_local_media_path: str | None = option(None, "A folder from which images may be read; by default none.")
    revision: str | None = option(None, "Branch, tag or commit of a model on the Hugging Face Hub.")
    download_dir: str | None = option(None, "Where downloads from the Hub are kept; by default the Hub's own cache.")
    hf_token: str | bool | None = option(None, "The token for private and gated models; by default HF_TOKEN.")
    hf_overrides: Json | None = option(None, "Settings that take the place of those in the model's config.json.")
    tokenizer: str | None = option(
        None, "A Hugging Face id, a folder or a GGUF file, whose tokenizer and chat template replace the model's."
    )
    tokenizer_revision: str | None = option(None, "Branch, tag or commit of the tokenizer.")
    chat_template: str | None = option(None, "A Jinja chat template, as a file or as text, in place of the model's.")
    default_chat_template_kwargs: Json | None = option(
        None, "Variables for the chat template, such as enable_thinking. A request's own outrank them."
    )
    generation_config: str = option(
        "auto", "Where sampling defaults come from: auto is the model's generation_config.json; or none, or a folder."
    )
    override_generation_config: Json | None = option(None, "Sampling defaults that outrank those of generation_config.")
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = option(
        None, "Requests without a seed get theirs from this one, in the order in which they arrive."
    )
    enforce_eager: bool = option(False, "On a GPU, capture no CUDA graphs: a quicker start, and slower steps.")
    threads: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = option(
        None, "Threads for the CPU kernels, in each rank; by default its share of the physical cores."
    )
    gpu_memory_utilization: Share = option(0.92, "Share of the GPU's memory that weights, steps and KV cache may fill.")
    kv_cache_dtype: CacheDType = option("auto", "Precision of the KV cache; auto follows dtype, and fp8 is E4M3.")
    max_model_len: Count | None = option(
        None, "Most tokens in a prompt and its output together; by default the model's context, or what fits."
    )
    max_num_seqs: Count | None = option(None, "Most sequences running at once; by default 64 on CPU and 256 on CUDA.")
    max_num_batched_tokens: Count | None = option(
        None, "Most tokens in one step; by default 512 on CPU, and on CUDA 8192, or 2048 with cpu_experts."
    )
    kv_cache_tokens: Count | None = option(None, "Size of the KV cache in tokens; by default what fits.")
    kv_cache_memory_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = option(
        None, "Most memory for the KV cache, in each rank; by default what is free."
    )
    host_cache_tokens: Count | None = option(
        None, "Size of a pool in host memory, to which evicted prefix pages spill; by default there is none."
    )
    kv_cache_dir: str | None = option(
        None, "A folder in which prefix pages are kept, so that they outlast eviction and restarts; by default none."
    )
    kv_cache_dir_bytes: Annotated[int, msgspec.Meta(gt=0, le=2**62)] = option(
        16 << 30, "Most bytes in kv_cache_dir, for all the models that use it."
    )
    max_queued_requests: Annotated[int, msgspec.Meta(ge=0)] = option(
        16384, "Most requests open beyond max_num_seqs; further ones are refused until some finish."
    )
    enable_prefix_caching: bool = option(True, "Reuse the cached pages of a prefix that was computed before.")
    scheduler_policy: SchedulerPolicy = option(
        "max_utilization",
        "max_utilization admits what fits now and preempts requests when pages run out; guaranteed_no_evict admits "
        "what fits to its end; static_batch also waits for the whole batch to finish.",
    )
    chunking_policy: ChunkingPolicy = option(
        "first_come_first_served", "Whether prompts take a step's tokens in turn or share them equally."
    )
    deterministic: bool | None = option(
        None,
        "Require the same bits whatever the batch, chunking or cache state. CPUs always give this, and pooling models "
        "do by default.",
    )
    speculate: Literal["auto", "off", "suffix", "lookahead", "draft"] = option(
        "auto", "Source of draft tokens; auto uses all that are at hand. They never change the answer."
    )
    draft_model: str | None = option(
        None, "A smaller model, or a Medusa, EAGLE, EAGLE-3 or ReDrafter checkpoint, in place of a model's MTP layer."
    )
    num_speculative_tokens: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = option(
        None, "Always draft, up to this many tokens a sequence; by default only as many as pay, step by step."
    )
    lookahead_config: tuple[int, int, int] | None = option(
        None, "Lookahead's window, n-gram length and guesses, which are also the most that a request may ask for."
    )
    suffix_across_requests: bool = option(
        False,
        "Also draft from earlier outputs and their prompts' ends. A request's speed can then reveal something of them.",
    )
    lora_modules: dict[str, str] | None = option(None, "PEFT folders or Hub ids, by the names that requests use.")
    max_loras: Annotated[int, msgspec.Meta(gt=0, le=1024)] = option(
        8, "Most adapters on the device, and so in one step; requests for others wait."
    )
    max_lora_rank: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = option(
        None, "Largest rank of an adapter; by default 256, or on CUDA what fits in 1% of its memory and at least 16."
    )
    lora_extra_vocab_size: Annotated[int, msgspec.Meta(ge=0, le=2**20)] | None = option(
        None, "Most tokens that an adapter may add to the vocabulary; by default 32,768, or 4,096 on CUDA."
    )
    max_cpu_loras: Count = option(64, "Most adapters kept in host memory, those of open requests included.")
    tensor_parallel_size: Parts = option(1, "Ranks that share each layer, by head and by width.")
    pipeline_parallel_size: Parts = option(
        1, "Stages that the layers are dealt out to, each of tensor_parallel_size ranks."
    )
    numa_shards: Parts | Literal["auto"] = option(
        "auto",
        "Shards in a CPU rank, each with its own cores and memory; auto gives a lone rank one for each node.",
    )
    cpu_experts: bool = option(False, "Keep the routed experts in host memory, and run them on the CPU.")

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def __post_init__(self) -> None:
        if self.runner == "generate" and (self.convert in ("embed", "classify") or self.pooler_config is not None):
            raise OptionError("convert and pooler_config are for pooling, and cannot go with runner=generate")
        for name in ("hf_overrides", "pooler_config", "default_chat_template_kwargs", "override_generation_config"):
            try:
                msgspec.json.encode(getattr(self, name))  # as for the engine's process
            except TypeError as error:
                raise OptionError(f"{name} must hold only what JSON can: {error}") from None
        for name in ("host_cache_tokens", "kv_cache_dir"):
            if getattr(self, name) and not self.enable_prefix_caching:
                raise OptionError(f"{name} needs enable_prefix_caching, or there is nothing to keep")
        if self.lookahead_config:
            config = LookaheadConfig(*self.lookahead_config)
            if problem := config.problem or (config.num_drafts > 1024 and "takes over 1024 tokens a step"):
                raise OptionError(f"lookahead_config={self.lookahead_config} {problem}")


# Every engine option but these is taken to change answers.
SPEED_OPTIONS = {
    "threads", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens",
    "host_cache_tokens", "max_queued_requests", "enable_prefix_caching", "scheduler_policy", "chunking_policy",
    "speculate", "draft_model", "num_speculative_tokens", "lookahead_config", "suffix_across_requests", "max_loras",
    "max_lora_rank", "lora_extra_vocab_size", "max_cpu_loras", "pipeline_parallel_size", "kv_cache_memory_bytes",
    "enforce_eager", "download_dir", "hf_token", "kv_cache_dir", "kv_cache_dir_bytes",
    "limit_mm_per_prompt", "allowed_media_domains", "allowed_local_media_path",
}  # fmt: skip

# Given a model's name, the bytes in its weights' files and its config.json. It raises to prevent their download.
SizeCheck: TypeAlias = Callable[[str, int, Json], None]


class HubAccess(NamedTuple):
    """How to download from the Hugging Face Hub."""

    cache: str | None = None
    token: str | bool | None = None
    check_size: SizeCheck | None = None


USUAL_ACCESS = HubAccess()
