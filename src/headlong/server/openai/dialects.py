"""Fields of OpenAI and of other servers that are not ours: other names for ours, hints, and those that we lack.

Any name that is in none of these tables is ignored, unless it looks like a misspelling.
"""

from collections.abc import Collection

from headlong.server.body import Unsupported

TOKEN_LIMITS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",  # OpenAI's Responses API
    "max_new_tokens",  # TGI, transformers
    "n_predict",  # llama.cpp
    "num_predict",  # Ollama
)

ALIASES = {
    "repeat_penalty": "repetition_penalty",  # llama.cpp, Ollama, LM Studio
    "n_cmpl": "n",  # llama.cpp
    "ebnf": "grammar",  # SGLang
    "no_stop_trim": "include_stop_str_in_output",  # SGLang
    "min_new_tokens": "min_tokens",  # SGLang, transformers
    "stop_sequences": "stop",  # Anthropic, huggingface_hub
    "random_seed": "seed",  # Mistral
    "sampling_seed": "seed",  # SGLang
    "rep_pen": "repetition_penalty",  # KoboldCpp
    "grammar_string": "grammar",  # text-generation-webui
    "thinking_budget": "thinking_token_budget",  # SGLang, Qwen
    "reasoning_budget": "thinking_token_budget",  # llama.cpp
    "reasoning_budget_tokens": "thinking_token_budget",  # llama.cpp
}

# These cannot change the result. They are common, or would be taken for misspellings.
HINTS: Collection[str] = (
    "cache_prompt",
    "metadata",
    "mode",
    "models",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "spaces_between_special_tokens",
    "store",
    "verbosity",
)

_OFF = Unsupported([False])
_ZERO = Unsupported([0])
_ONE = Unsupported([1])
_NONE_LISTED = Unsupported([[]])
_EMPTY = Unsupported([{}])
_NEVER = Unsupported()
_SAMPLERS = "use temperature, top_p, top_k, min_p or typical_p"
_BANS = "use bad_words"
_ADAPTERS = "name an adapter in model"
_TEMPLATE = "start the server with --chat-template, or send a finished prompt to /v1/completions"

# A field that only tunes another, such as `mirostat_tau` or `dry_base`, does nothing while that one is off.
UNSUPPORTED = {
    # What only the other of the two routes has
    "prompt": Unsupported([""], "send messages, or use /v1/completions"),
    "decoder_prompt": Unsupported([], "use /v1/completions"),
    "messages": Unsupported([], "send a prompt, or use /v1/chat/completions"),
    "tools": Unsupported([[]], "use /v1/chat/completions"),
    "tool_choice": Unsupported(["none", "auto"], "use /v1/chat/completions"),
    "functions": Unsupported([[]], "use /v1/chat/completions"),
    "function_call": Unsupported(["none", "auto"], "use /v1/chat/completions"),
    "top_logprobs": Unsupported([0], "a completion's logprobs is the number of alternatives"),
    # Our own, in Python only. Most need a callable or a path, or ask for a whole row of numbers a token.
    "lora": Unsupported([[]], _ADAPTERS),
    "logits_processor": _NEVER,
    "encoder_features": Unsupported([], "send audio to /v1/audio/transcriptions"),
    "answer_prefix": Unsupported([""], "end a chat with the assistant's message"),
    "streaming": Unsupported([False], "use stream"),
    "output_kind": Unsupported([], "use stream"),
    "detokenize": Unsupported([True]),
    "apply_batched_logits_processor": _OFF,
    "return_context_logits": _OFF,
    "return_generation_logits": _OFF,
    "return_encoder_output": _OFF,
    # OpenAI
    "suffix": Unsupported([""], "use /v1/completions"),
    "modalities": Unsupported([["text"]]),
    "audio": _NEVER,
    "moderation": _NEVER,
    "web_search_options": _NEVER,
    "instructions": Unsupported([""], "send a system message"),
    "extra_body": Unsupported([{}], "put its fields at the top of the body"),
    # vLLM
    "chat_template": Unsupported([], _TEMPLATE),
    "documents": Unsupported([[]], "put them in chat_template_kwargs"),
    "guided_whitespace_pattern": _NEVER,
    "include_reasoning": Unsupported([True]),
    "logits_processors": _NONE_LISTED,
    "logprob_token_ids": _NEVER,
    "prompt_embeds": Unsupported([], "use prompt_embedding_table"),
    "repetition_detection": _NEVER,
    "return_prompt_text": _OFF,
    "return_token_ids": _OFF,
    "return_tokens_as_token_ids": _OFF,
    "truncation_side": Unsupported(["left"]),
    "vllm_xargs": _EMPTY,
    "watermarking": _OFF,
    # SGLang
    "custom_logit_processor": _NEVER,
    "lora_path": Unsupported([], _ADAPTERS),
    "return_hidden_states": _OFF,
    "return_routed_experts": _OFF,
    "sampling_params": Unsupported([{}], "put its fields at the top of the body"),
    "separate_reasoning": Unsupported([True]),
    "session_params": _EMPTY,
    "stop_regex": Unsupported(["", []], "use stop"),
    # llama.cpp
    "adaptive_target": Unsupported([-1], _SAMPLERS),
    "dry_multiplier": Unsupported([0], "use repetition_penalty or no_repeat_ngram_size"),
    "dynatemp_range": Unsupported([0], _SAMPLERS),
    "grammar_lazy": _OFF,
    "min_keep": Unsupported([0, 1]),
    "mirostat": Unsupported([0], _SAMPLERS),
    "n_indent": _ZERO,
    "n_probs": Unsupported([0], "use logprobs"),
    "post_sampling_probs": Unsupported([False], "use logprobs_mode"),
    "reasoning_format": Unsupported(["auto", "deepseek", "parsed"]),  # the last is Groq's
    "return_tokens": _OFF,
    "samplers": Unsupported([[]], "the order of the filters is fixed"),
    "t_max_predict_ms": Unsupported([0, -1], "use timeout"),
    "temp": Unsupported([], "use temperature"),
    "tfs_z": Unsupported([1], _SAMPLERS),
    "top_n_sigma": Unsupported([-1, 0], _SAMPLERS),
    "typ_p": Unsupported([1], "use typical_p"),
    "xtc_probability": Unsupported([0], _SAMPLERS),
    # TGI and transformers
    "adapter_id": Unsupported([""], _ADAPTERS),
    "bad_words_ids": Unsupported([[]], _BANS),
    "eos_token_id": Unsupported([], "use end_id or stop_token_ids under /v1"),
    "epsilon_cutoff": Unsupported([0], _SAMPLERS),
    "eta_cutoff": Unsupported([0], _SAMPLERS),
    "encoder_repetition_penalty": _ONE,
    "guidance_scale": _ONE,
    "max_length": Unsupported([], "limit the output's tokens instead"),
    "max_time": Unsupported([], "use timeout"),
    "min_length": Unsupported([0], "use min_tokens under /v1"),
    "num_beams": Unsupported([1], "use beam_width under /v1"),
    "num_return_sequences": Unsupported([1], "use n under /v1"),
    "parameters": Unsupported([{}], "put its fields at the top of the body"),
    "penalty_alpha": _ZERO,
    "return_full_text": Unsupported([False], "use echo"),
    "sequence_bias": Unsupported([[]], "use logit_bias"),
    "suppress_tokens": Unsupported([[]], _BANS),
    "top_n_tokens": Unsupported([0], "use logprobs"),
    "truncate": Unsupported([], "use truncate_prompt_tokens"),
    "watermark": Unsupported([False], "use /generate"),
    # Ollama
    "images": _NONE_LISTED,
    "mirostat_mode": Unsupported([0], _SAMPLERS),
    "system": Unsupported([""], "send a system message"),
    "template": Unsupported([""], _TEMPLATE),
    # text-generation-webui, TabbyAPI and KoboldCpp
    "ban_eos_token": Unsupported([False], "use ignore_eos or min_tokens"),
    "banned_strings": Unsupported(["", []], _BANS),
    "banned_tokens": Unsupported(["", []], _BANS),
    "custom_token_bans": Unsupported(["", []], _BANS),
    "nsigma": Unsupported([0], _SAMPLERS),
    "smoothing_factor": Unsupported([0], _SAMPLERS),
    "tfs": Unsupported([1], _SAMPLERS),
    # OpenRouter
    "plugins": _NONE_LISTED,
    "top_a": Unsupported([0], _SAMPLERS),
}
