"""Options in the forms that other engines have made common, and vLLM's engine arguments among them.

Each is translated into our own options. One that cannot change an answer may come to nothing, and is then reported as
having no effect. One that would, and that cannot be honoured, is refused with advice.
"""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from headlong.types.errors import OptionError

Json: TypeAlias = dict[str, Any]

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)([kmgt])|(\d{1,15})([KMGT])")


class Convention(NamedTuple):
    kind: Any
    """The type as which a flag's text is read. A `bool` is a switch."""
    translate: Callable[[Any], Json]
    """From the value to our own options: none if it has no effect. To refuse, it raises ValueError with advice."""
    flags: str = ""
    """Spellings besides the name with dashes, with spaces between."""
    help: str | None = None
    """Only those that have one are listed by --help."""


class Translation(NamedTuple):
    keywords: Json
    idle: list[str]  # the names of those that had no effect


def translate(keywords: Mapping[str, Any], conventions: Mapping[str, Convention]) -> Translation:
    """Keywords that are no convention stay as they are."""
    own: Json = {}
    idle = []
    for name, value in keywords.items():
        found = {name: value}
        if name in conventions:
            try:
                found = {} if value is None else conventions[name].translate(value)
            except ValueError as error:
                raise OptionError(f"{name} cannot be honoured: {error}") from None
        if not found and value is not None:
            idle.append(name)
        own = merge(own, found)
    return Translation(own, idle)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Json:
    """Objects are merged at every depth, and all other values replaced."""
    merged = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if is_nested else value
    return merged


def read_size(text: str) -> int | None:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. None for any other kind of text."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, base, unit = (match[1], 1000, match[2]) if match[1] else (match[3], 1024, match[4].lower())
    return int(Fraction(number) * base ** (1 + "kmgt".index(unit)))


def renamed(name: str, kind: Any, flags: str = "", help: str | None = None) -> Convention:
    return Convention(kind, lambda value: {name: value}, flags, help)


def idle(kind: Any, table: str) -> dict[str, Convention]:
    """Options without effect. In `table`, each name may be followed by its other flags."""
    return _listed(table, Convention(kind, lambda value: {}))


def refused(kind: Any, table: str, advice: str, *neutral: Any) -> dict[str, Convention]:
    """Options that are refused, unless they are switched off or have one of the `neutral` values."""

    def check(value: Any) -> Json:
        if value not in (neutral or ((False,) if kind is bool else ())):
            raise ValueError(advice)
        return {}

    return _listed(table, Convention(kind, check))


def _listed(table: str, convention: Convention) -> dict[str, Convention]:
    return {name: convention._replace(flags=flags) for name, flags in re.findall(r"(\w+)((?:\s+-[\w-]+)*)", table)}


def _speculation(config: Any) -> Json:
    """Drafts never change an answer, so a method that is not offered leaves the usual sources to draft."""
    if not isinstance(config, Mapping):
        raise ValueError('it must be an object, such as {"method": "mtp", "num_speculative_tokens": 2}')
    model = config.get("model")
    method = str(config.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model"))
    count = {name: config[name] for name in ("num_speculative_tokens",) if config.get(name) is not None}
    if method.startswith("ngram") or method == "suffix":
        return {"speculate": "suffix"} | count
    if method.endswith("_mtp") and not method.startswith("gemma"):  # its `model` only repeats the target's name
        return count
    if method in ("draft_model", "eagle", "eagle3", "medusa") or method.endswith("mtp"):
        return ({"draft_model": model} if model else {}) | count
    return {}


def _structured_outputs(config: Any) -> Json:
    for name in ("disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning"):
        if isinstance(config, Mapping) and config.get(name):
            raise ValueError(f"there is no {name}; leave it out, or give each request a grammar that says so")
    return {}


def _reasoning(config: Any) -> Json:
    """vLLM forces `reasoning_end_str` on a thought that has used up its budget, and it may hold words."""
    end = config.get("reasoning_end_str") if isinstance(config, Mapping) else None
    if " " in str(end or "").strip():
        raise ValueError("a thought that reaches its budget is only closed, as the chat template does it; leave it out")
    return {}


def _task(task: Any) -> Json:
    """vLLM's older name for `runner` and `convert` together."""
    if task in ("auto", "generate", "transcription"):
        return {"runner": "auto" if task == "auto" else "generate"}
    if task not in ("embed", "embedding", "classify", "score"):
        raise ValueError("choose from generate, embed, classify and score")
    return {"runner": "pooling", "convert": {"embedding": "embed", "score": "auto"}.get(task, task)}


def _media_io(config: Any) -> Json:
    """Its other settings are for video and audio files, which a chat cannot hold."""
    image = config.get("image") if isinstance(config, Mapping) else None
    if image and image not in ({"rgba_background_color": white} for white in ([255] * 3, (255,) * 3)):
        raise ValueError("an image is always read as RGB, with white behind what is transparent; leave it out")
    return {}


def _override(name: str, kind: Any, help: str | None = None) -> Convention:
    return Convention(kind, lambda value: {"hf_overrides": {name: value}}, help=help)


def _rope_scaling(value: Any) -> Json:
    if isinstance(value, str):  # llama.cpp gives the type alone, and its numbers in other flags
        value = {"rope_type": "default" if value == "none" else value}
    return {"hf_overrides": {"rope_scaling": value}}


ENGINE_CONVENTIONS: dict[str, Convention] = {
    "rope_scaling": Convention(Json | str, _rope_scaling, help="Sets the rope_scaling of --hf-overrides, as for YaRN."),
    "rope_theta": _override("rope_theta", float),
    "speculative_config": Convention(
        Json, _speculation, "-sc", "Sets --speculate, --draft-model and --num-speculative-tokens from vLLM's JSON."
    ),
    "speculative_model": Convention(str, lambda model: _speculation({"model": model})),
    "spec_model": renamed("draft_model", str),
    "spec_method": Convention(str, lambda method: _speculation({"method": method})),
    "spec_tokens": renamed("num_speculative_tokens", int),
    "max_num_queued_reqs": renamed("max_queued_requests", int),
    "task": Convention(str, _task),
    "override_pooler_config": renamed("pooler_config", Json),
    "structured_outputs_config": Convention(Json, _structured_outputs),
    "reasoning_config": Convention(Json, _reasoning),
    # What is always so here, or follows from the model.
    **idle(
        bool,
        """enable_lora enable_chunked_prefill async_scheduling enable_reasoning calculate_kv_scales
        skip_tokenizer_init allow_deprecated_quantization disable_sliding_window enable_prompt_adapter
        enable_prompt_embeds""",
    ),
    **idle(
        str,
        """tokenizer_mode config_format reasoning_parser reasoning_parser_plugin guided_decoding_backend max_logprobs
        scheduling_policy""",
    ),
    # How vLLM schedules, compiles, caches and communicates.
    **idle(
        bool,
        """enable_expert_parallel -ep enable_eplb enable_dbo enable_ep_weight_filter disable_custom_all_reduce
        disable_cascade_attn disable_hybrid_kv_cache_manager fully_sharded_loras specialize_active_lora numa_bind
        enable_sleep_mode enable_flashinfer_autotune use_tqdm_on_load use_v2_block_manager kv_sharing_fast_prefill
        disable_log_stats aggregate_engine_logging kv_cache_metrics enable_mfu_metrics cudagraph_metrics
        enable_logging_iteration_details enable_layerwise_nvtx_tracing enable_cumem_allocator use_fp64_gumbel
        enable_bf16x3_router_gemm enable_mamba_cache_stochastic_rounding scheduler_reserve_full_isl
        disable_nccl_for_dp_synchronization fail_on_environ_validation enable_mixed_moe_lora_format""",
    ),
    **idle(
        str,
        """block_size swap_space cpu_offload_gb num_gpu_blocks_override prefix_caching_hash_algo kv_offloading_size
        kv_offloading_backend mamba_cache_mode mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_backend
        compilation_config -cc optimization_level -O performance_mode kernel_config attention_config -ac
        attention_backend moe_backend linear_backend all2all_backend gdn_prefill_backend eplb_config lora_dtype
        max_cudagraph_capture_size max_seq_len_to_capture num_scheduler_steps max_num_partial_prefills preemption_mode
        long_prefill_token_threshold max_long_partial_prefills stream_interval distributed_executor_backend
        decode_context_parallel_size -dcp prefill_context_parallel_size -pcp max_parallel_loading_workers
        safetensors_load_strategy model_loader_extra_config data_parallel_backend -dpb data_parallel_size_local -dpl
        data_parallel_address -dpa data_parallel_rpc_port -dpp master_addr master_port profiler_config
        otlp_traces_endpoint ngram_prompt_lookup_max ngram_prompt_lookup_min speculative_draft_tensor_parallel_size
        additional_config max_num_scheduled_tokens prefill_schedule_interval watermark prefix_match_unit ir_op_priority
        override_attention_dtype expert_placement_strategy dbo_decode_token_threshold dbo_prefill_token_threshold
        dcp_comm_backend cp_kv_cache_interleave_size dcp_kv_cache_interleave_size distributed_timeout_seconds
        cpu_distributed_timeout_seconds mamba_cache_philox_rounds offload_backend offload_group_size
        offload_num_in_group offload_prefetch_step pt_load_map_location safetensors_prefetch_block_size
        safetensors_prefetch_num_threads renderer_num_workers kv_cache_metrics_sample kv_events_config
        show_hidden_metrics_for_version jit_monitor_mode""",
    ),
    **idle(
        list[str],
        """cudagraph_capture_sizes cuda_graph_sizes ignore_patterns collect_detailed_traces cpu_offload_params
        offload_params numa_bind_cpus numa_bind_nodes""",
    ),
    # Images and video.
    "media_io_kwargs": Convention(Json, _media_io),
    **refused(float, "video_pruning_rate", "a video keeps all of its tokens; send fewer frames", 0),
    **idle(bool, "skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input interleave_mm_strings"),
    **idle(
        str,
        """mm_processor_cache_gb mm_processor_cache_type mm_encoder_tp_mode
        mm_encoder_attn_backend
        mm_encoder_attn_dtype mm_shm_cache_max_object_size_mb mm_tensor_ipc""",
    ),
    **refused(
        int,
        "data_parallel_size -dp",
        "an engine has no replicas; give the cards to tensor_parallel_size, or start a server on each",
        1,
    ),
    **refused(int, "data_parallel_rank -dpn data_parallel_start_rank -dpr", "an engine has no replicas", 0),
    **refused(
        bool,
        "data_parallel_external_lb -dpe data_parallel_hybrid_lb -dph enable_elastic_ep",
        "an engine has no replicas",
    ),
    **refused(int, "nnodes", "for several hosts, start the same command on each with torchrun or mpirun", 1),
    **refused(int, "node_rank -r", "for several hosts, start the same command on each with torchrun or mpirun", 0),
    **refused(str, "device_ids", "choose the cards with the variable CUDA_VISIBLE_DEVICES"),
    **refused(str, "kv_transfer_config", "engines pass no KV cache to each other; serve prefill and decoding in one"),
    **refused(str, "logprobs_mode", "set logprobs_mode in each request, to raw or processed", "raw_logprobs"),
    **refused(list[str], "logits_processors", "in Python, give a request's logits_processor as a callable", []),
    **refused(str, "code_revision", "a model's code comes from the same commit as its weights; give revision"),
    **refused(str, "quantization_config", "give quantization, which applies to all layers"),
    **refused(list[str], "kv_cache_dtype_skip_layers", "kv_cache_dtype applies to all layers; leave one out", []),
    **refused(list[str], "lora_target_modules", "an adapter applies to all the modules that it has; leave it out", []),
    **refused(str, "worker_cls worker_extension_cls scheduler_cls", "the engine takes no plug-ins", "auto", ""),
    **refused(str, "hf_config_path", "give the settings that differ as hf_overrides"),
}

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

NO_EFFECT = object()
# Other spellings of values, by option.
ENGINE_SYNONYMS: dict[str, dict[Any, Any]] = {
    "device": {"gpu": "cuda", "CUDA0": "cuda", "none": "cpu"},
    "dtype": {"half": "float16", "float": "float32", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "chat_template": {"chatml": _CHATML},
    "model_impl": {"vllm": "native"},
    "generation_config": {"vllm": "none"},
    "max_model_len": {-1: None, "auto": None},
    "max_num_seqs": {-1: None},
    "threads": {-1: None},
    "seed": {-1: None},
    # These say how a checkpoint is stored, which its own files tell.
    "quantization": dict.fromkeys(
        re.split(
            r"\s+",
            """awq awq_marlin gptq gptq_marlin marlin moe_wna16 compressed-tensors compressed_tensors modelopt
            modelopt_fp4 modelopt_mixed mxfp4 gguf""",
        ),
        NO_EFFECT,
    ),
    "load_format": dict.fromkeys(("hf", "gguf", "mistral"), NO_EFFECT)
    | dict.fromkeys(("fastsafetensors", "instanttensor", "runai_streamer"), "safetensors"),
}
