"""The fields of a line in Headlong's own form, which are also the columns of a table."""

import dataclasses
import functools

from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.fields import find_intended
from headlong.types.requests import SamplingParams

SOURCES = ("prompt", "prompt_token_ids", "messages")
SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
CHAT_FIELDS = tuple(field.name for field in dataclasses.fields(ChatOptions))
FIELDS = ("id", "model", *SOURCES, "decoder_prompt", *SAMPLING_FIELDS, *CHAT_FIELDS)

_WORDS = ("speed", "mode")  # common in data, and not typos for seed or model
# Settings that other programs honour, with the field that does their work here.
_OTHER_NAMES = {
    "messages": ("system", "system_prompt", "system_message"),
    "max_tokens": ("max_length",),
    "temperature": ("temp", "do_sample"),
    "stop": ("stop_strings",),
    "n": ("num_return_sequences",),
    "beam_width": ("num_beams", "use_beam_search"),
    "json_schema": ("response_format", "guided_json"),
    "regex": ("guided_regex",),
    "grammar": ("guided_grammar",),
    "choices": ("guided_choice",),
    "tools": ("functions",),
    "model": ("lora", "lora_request"),
    "chat_template_kwargs": ("enable_thinking",),
    "each setting as a field of its own": ("parameters", "sampling_params", "generation_config", "extra_body"),
}
_ONLY_IN_BODIES = (
    "echo", "timeout", "truncate_prompt_tokens", "add_special_tokens", "position_ids", "prompt_embedding_table",
    "draft_tokens", "draft_logits", "acceptance_threshold",
)  # fmt: skip


def explain_unknown(name: str) -> str | None:
    """Why a name that is not in `FIELDS` cannot be ignored, as it seems meant as a setting. Others are users' data."""
    meant = _list_meant()
    if name.strip().lower() in _WORDS or (close := find_intended(name, meant)) is None:
        return None
    return "is not a supported field" + (f"; did you mean {meant[close]}?" if meant[close] else "")


@functools.cache
def _list_meant() -> dict[str, str | None]:
    from headlong.server.openai import dialects  # slow to import, and most files do without it

    lacking = [name for name in dialects.UNSUPPORTED if "_" in name]  # a plain word is more likely the user's own
    meant: dict[str, str | None] = dict.fromkeys((*lacking, *_ONLY_IN_BODIES))
    meant |= dict.fromkeys(dialects.TOKEN_LIMITS, "max_tokens") | dialects.ALIASES
    return meant | {name: ours for ours, names in _OTHER_NAMES.items() for name in names} | {n: n for n in FIELDS}
