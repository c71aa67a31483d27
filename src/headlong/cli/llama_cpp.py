"""The flags of llama.cpp's server, as conventions for `serve`. Those that only rename an option are in options.py."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from headlong.types.conventions import Convention, Json, idle, refused, renamed
from headlong.types.errors import OptionError

_CACHE_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_HUB_URL = re.compile(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)(?:\?.*)?")
_PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # with their neutral values


def combine(given: Mapping[str, Any]) -> Json:
    """Settles the flags whose meaning depends on another."""
    given = dict(given)
    if file := given.pop("hf_file", None):
        if not (repo := given.pop("hf_repo", None)):
            raise OptionError("--hf-file needs --hf-repo")
        given["model"] = f"{repo.partition(':')[0]}/{file}"
    penalizes = any(given.get(name, neutral) != neutral for name, neutral in _PENALTIES.items())
    if penalizes and given.get("repeat_last_n", -1) != -1:
        raise OptionError("--repeat-last-n can only be -1 with a penalty, which here has no window")
    if given.keys() & {"rope_scale", "rope_freq_scale"}:
        given.setdefault("rope_scaling", "linear")
    if given.get("cache_type_k", "f16") != given.get("cache_type_v", "f16"):  # keys and values have one precision here
        given |= {name: "mixed" for name in ("cache_type_k", "cache_type_v") if name in given}
    if str(given.get("host")).endswith(".sock"):
        given["uds"] = given.pop("host")
    return given


def _on_hub(repo: str) -> str:
    """Without a tag, the name would mean the repository's safetensors."""
    return repo if ":" in repo else f"{repo}:latest"


def _at_url(url: str) -> Json:
    if not (match := _HUB_URL.fullmatch(url)):
        raise ValueError("only the Hugging Face Hub is downloaded from; download the file and give its path")
    repo, revision, file = map(unquote, match.groups())
    return {"model": f"{repo}/{file}"} | ({} if revision == "main" else {"revision": revision})


def _coder(name: str, draft: str | None = None) -> Convention:
    """The model, and the port, that llama.cpp's plug-ins for editors expect."""
    on_hub = "ggml-org/{}-Q8_0-GGUF:Q8_0".format
    options = {"model": on_hub(name), "port": 8012} | ({"draft_model": on_hub(draft)} if draft else {})
    return Convention(bool, lambda on: options if on else {})


def _default(name: str, kind: type, flags: str = "", help: str | None = None) -> Convention:
    return Convention(kind, lambda value: {"override_generation_config": {name: value}}, flags, help)


def _max_tokens(count: int) -> Json:
    return {"override_generation_config": {"max_new_tokens": count if count >= 0 else None}}


def _pools(wanted: bool) -> Json:
    return {"runner": "pooling"} if wanted else {}


def _pooling(kind: str) -> Json:
    if kind not in ("mean", "cls", "last", "rank"):
        raise ValueError("choose from mean, cls, last and rank")
    return {"convert": "classify"} if kind == "rank" else {"pooler_config": {"pooling_type": kind.upper()}}


def _rope(name: str, kind: type, unset: float) -> Convention:
    return Convention(kind, lambda value: {} if value == unset else {"hf_overrides": {"rope_scaling": {name: value}}})


def _frequency_scale(scale: float) -> Json:
    return {"hf_overrides": {"rope_scaling": {"factor": 1 / scale}}} if scale else {}


def _variables(**variables: Any) -> Json:
    return {"default_chat_template_kwargs": variables}


def _reasoning(text: str) -> Json:
    if text not in ("on", "off", "auto"):
        raise ValueError("it must be on, off or auto")
    return {} if text == "auto" else _variables(enable_thinking=text == "on")


def _preserve_thoughts(on: bool) -> Json:
    """Templates have several names for this."""
    dropping = dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not on)
    return _variables(preserve_thinking=on, **dropping)


def _cache_type(text: str) -> Json:
    """A quantized type only approximates the 16 bits that the cache then keeps."""
    return {"kv_cache_dtype": _CACHE_TYPES[text]} if text in _CACHE_TYPES else {}


def _placement(text: str) -> Json:
    return {"cpu_experts": True} if re.search(r"exps[^,]*=CPU", text) else {}


def _commas(name: str) -> Any:
    return lambda text: {name: [word.strip() for word in text.split(",")]}


CONVENTIONS: dict[str, Convention] = {
    "hf_repo": Convention(
        str, lambda repo: {"model": _on_hub(repo)}, "-hf -hfr", "A GGUF model on the Hub, as OWNER/REPO[:QUANT]."
    ),
    "model_url": Convention(str, _at_url, "-mu"),
    **{f"fim_qwen_{size}b_default": _coder(f"Qwen2.5-Coder-{size}B") for size in (1.5, 3, 7)},
    **{f"fim_qwen_{size}b_spec": _coder(f"Qwen2.5-Coder-{size}B", "Qwen2.5-Coder-0.5B") for size in (7, 14)},
    "fim_qwen_30b_default": _coder("Qwen3-Coder-30B-A3B-Instruct"),
    **idle(str, "hf_file -hff"),  # `combine` has read these two
    **idle(int, "repeat_last_n"),
    "alias": Convention(str, _commas("served_model_name"), "-a", "The model's names in the API, with commas between."),
    "ctx_size": Convention(
        int,
        lambda count: {"kv_cache_tokens": count or None},
        "-c",
        "Sets --kv-cache-tokens: the context that all requests share. 0 is what fits.",
    ),
    "kv_unified_per_slot": renamed("max_model_len", int),
    "n_gpu_layers": Convention(
        str,
        lambda count: {"device": "cpu"} if count == "0" else {},
        "-ngl --gpu-layers",
        "0 runs on the CPU. With any other number, a GPU takes all layers.",
    ),
    "cpu_moe": renamed("cpu_experts", bool, "-cmoe"),
    "n_cpu_moe": Convention(int, lambda count: {"cpu_experts": count > 0}, "-ncmoe"),
    "override_tensor": Convention(str, _placement, "-ot"),
    "cache_type_k": Convention(str, _cache_type, "-ctk"),
    "cache_type_v": Convention(str, _cache_type, "-ctv"),
    "cache_prompt": renamed("enable_prefix_caching", bool),
    "hf_repo_draft": Convention(str, lambda repo: {"draft_model": _on_hub(repo)}, "-hfd -hfrd --spec-draft-hf"),
    "cors_origins": Convention(str, _commas("allowed_origins")),
    "verbose": Convention(bool, lambda on: {"log_level": "debug"} if on else {}, "-v --log-verbose"),
    "log_disable": Convention(bool, lambda on: {"log_level": "error"} if on else {}),
    # Defaults for requests.
    "temperature": _default("temperature", float, "--temp", "The temperature of requests that set none."),
    "top_k": _default("top_k", int, help="Likewise, their top_k."),
    "top_p": _default("top_p", float, help="Their top_p."),
    "min_p": _default("min_p", float, help="Their min_p."),
    "typical_p": _default("typical_p", float, "--typical"),
    "repeat_penalty": _default("repetition_penalty", float, "--repetition-penalty", "Their repetition_penalty."),
    "presence_penalty": _default("presence_penalty", float, help="Their presence_penalty."),
    "frequency_penalty": _default("frequency_penalty", float, help="Their frequency_penalty."),
    "n_predict": Convention(int, _max_tokens, "-n --predict", "Their max_tokens; -1 is the rest of the context."),
    "reasoning_budget": _default("thinking_token_budget", int, help="Their thinking_token_budget."),
    "reasoning": Convention(str, _reasoning, "-rea"),
    "reasoning_preserve": Convention(bool, _preserve_thoughts),
    "reasoning_effort": Convention(str, lambda level: {} if level == "default" else _variables(reasoning_effort=level)),
    # RoPE.
    "rope_scale": _rope("factor", float, 0),
    "rope_freq_scale": Convention(float, _frequency_scale),
    "rope_freq_base": Convention(float, lambda base: {"rope_theta": base} if base else {}),
    "yarn_orig_ctx": _rope("original_max_position_embeddings", int, 0),
    "yarn_attn_factor": _rope("attn_factor", float, -1),
    "yarn_beta_fast": _rope("beta_fast", float, -1),
    "yarn_beta_slow": _rope("beta_slow", float, -1),
    **refused(float, "yarn_ext_factor", "YaRN always extrapolates fully here; leave it out", -1, 1),
    "image_max_tokens": Convention(int, lambda count: {"max_image_tokens": count} if count > 0 else {}),
    "media_path": Convention(str, lambda folder: {"allowed_local_media_path": folder}),
    # What is always so here, and how llama.cpp places, batches, caches, drafts and logs.
    **idle(
        bool,
        """flash_attn -fa cont_batching -cb -nocb kv_unified -kvu -no-kvu swa_full mmap mlock direct_io -dio repack -nr
        warmup fit -fit kv_offload -kvo -nkvo op_offload cache_idle_slots backend_sampling -bs check_tensors perf
        escape -e metrics slots props webui ui mmproj_offload mmproj_auto --no-mmproj log_prefix log_timestamps
        log_jsonl log_colors models_autoload spec_default reuse_port no_host spec_draft_backend_sampling
        spec_draft_cpu_moe -cmoed --cpu-moe-draft""",
    ),
    **idle(
        str,
        """threads_batch -tb threads_http batch_size -b ubatch_size -ub prio prio_batch poll cpu_mask -C cpu_range -Cr
        cpu_strict numa load_mode -lm split_mode -sm tensor_split -ts fit_target -fitt fit_ctx -fitc keep defrag_thold
        -dt cache_ram -cram cache_reuse ctx_checkpoints -ctxcp --swa-checkpoints checkpoint_min_step -cms
        slot_prompt_similarity -sps slot_save_path timeout -to sse_ping_interval sleep_idle_seconds tags mmproj -mm
        mmproj_url -mmu image_min_tokens verbosity -lv --log-verbosity log_format spec_type
        spec_draft_n_max --draft --draft-n --draft-max spec_draft_n_min --draft-min --draft-n-min spec_draft_p_min
        --draft-p-min spec_draft_ngl -ngld --gpu-layers-draft --n-gpu-layers-draft spec_draft_device -devd
        --device-draft ctx_size_draft -cd threads_draft -td --spec-draft-threads threads_batch_draft -tbd
        --spec-draft-threads-batch cache_type_k_draft -ctkd --spec-draft-type-k cache_type_v_draft -ctvd
        --spec-draft-type-v override_tensor_draft -otd --spec-draft-override-tensor n_cpu_moe_draft -ncmoed
        --spec-draft-n-cpu-moe spec_draft_p_split --draft-p-split spec_draft_n_ubatch spec_draft_sampling
        spec_ngram_mod_n_min spec_ngram_mod_n_max spec_ngram_mod_n_match lookup_cache_static -lcs lookup_cache_dynamic
        -lcd cpu_mask_batch -Cb cpu_range_batch -Crb cpu_strict_batch poll_batch lazy_mode -lzm moe_cache_mib
        moe_cache_cpu_share n_cpu_ffn -ncffn models_memory_margin mtmd_batch_max_tokens video_fps ui_config
        --webui-config ui_config_file --webui-config-file""",
    ),
    **idle(
        str,
        " ".join(
            f"spec_ngram_{kind}{setting}"
            for kind in ("", "simple_", "map_k_", "map_k4v_")
            for setting in ("size_n", "size_m", "min_hits")
        ),
    ),
    # These tune samplers that are refused below, unless they are off.
    **idle(
        str,
        """dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breaker xtc_threshold dynatemp_exp mirostat_lr
        mirostat_ent adaptive_decay""",
    ),
    **refused(float, "dry_multiplier", "there is no DRY sampler; try --presence-penalty", 0),
    **refused(float, "xtc_probability dynatemp_range mirostat", "there is no such sampler; try --min-p", 0),
    **refused(float, "top_nsigma --top-n-sigma adaptive_target", "there is no such sampler; try --min-p", -1),
    **refused(str, "samplers sampler_seq --sampling-seq", "the order is temperature, top_k, top_p, min_p, typical_p"),
    **refused(str, "logit_bias -l grammar grammar_file json_schema -j json_schema_file -jf", "set it in each request"),
    **refused(bool, "jinja", "prompts always come from a Jinja template; leave it out, or give --chat-template", True),
    **refused(bool, "context_shift", "a reply ends where the context does; requests may set truncate_prompt_tokens"),
    **refused(bool, "spm_infill", "the model's own tokens decide the order; leave it out"),
    **refused(bool, "skip_chat_parsing", "for the text as it was written, use /v1/completions"),
    **refused(str, "reasoning_budget_message", "a thought that reaches its budget is only closed; leave it out"),
    **refused(str, "reverse_prompt", """give --override-generation-config '{"stop": ["TEXT"]}'"""),
    **refused(bool, "ignore_eos", "set it in each request"),
    **refused(bool, "special -sp", "set skip_special_tokens to false in each request"),
    **refused(bool, "prefill_assistant", "set add_generation_prompt in each request", True),
    **refused(str, "reasoning_format", "a thought always comes apart, as reasoning_content", "auto", "deepseek"),
    **refused(str, "lora lora_scaled", "adapters in GGUF are not read; give the PEFT folder to --lora-modules"),
    **refused(str, "control_vector control_vector_scaled", "control vectors are not supported"),
    **refused(str, "override_kv", "give the settings of config.json that differ as --hf-overrides"),
    **refused(str, "docker_repo -dr", "download the file and give its path, or name it on the Hub"),
    **refused(bool, "gpt_oss_20b_default gpt_oss_120b_default", "name the model, as in -hf ggml-org/gpt-oss-20b-GGUF"),
    **refused(str, "models_dir models_preset", "list the models after serve, or under models in a --config file"),
    **refused(int, "main_gpu -mg", "choose the cards with the variable CUDA_VISIBLE_DEVICES", 0),
    **refused(str, "rpc", "for several hosts, start the same command on each with torchrun or mpirun"),
    "embedding": Convention(bool, _pools, "--embeddings"),
    "rerank": Convention(bool, _pools, "--reranking"),
    "pooling": Convention(str, _pooling),
    **refused(bool, "offline", "set the variable HF_HUB_OFFLINE=1"),
    **refused(str, "cors_methods cors_headers", "an allowed origin may use any; leave it out", "*"),
    **refused(str, "path", "no files are served; put a web server in front"),
    **refused(str, "tools mcp_servers_config mcp_servers_json", "the server runs no tools; the client must"),
    **refused(bool, "agent -ag ui_mcp_proxy --webui-mcp-proxy", "the server runs no tools; the client must"),
}
