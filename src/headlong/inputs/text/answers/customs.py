"""What models are known to write, though their chat templates do not show it."""

import dataclasses
import itertools
import re

from headlong.inputs.text.answers.description import ID, KEY, NAME, AnswerFormat, CallFormat, Frame, Pairs
from headlong.inputs.text.schemas.dialects import TYPES

_STRING = frozenset({"string"})
_CHANNEL, _RECIPIENT = "<|channel|>", f" to=functions.{NAME}"
# Qwen3-Coder and Kimi K2 often leave these out.
_OPTIONAL_OPENER = re.compile(r"\s*(?:<tool_call>\s*(?=<function=)|<\|tool_calls_section_begin\|>)")


def python_calls(opener: str, closer: str) -> CallFormat:
    """As in `[find(town="Oslo"), wait()]`."""
    frames = Frame(f'{KEY}="', '"', _STRING), Frame(f"{KEY}=", "", frozenset(TYPES) - _STRING)
    pairs = _add_quotes(Pairs(frames=frames, separator=", "))
    return CallFormat(
        heads=(f"{opener}[{NAME}(",), next_heads=(f", {NAME}(",), tail=")", closer=f"]{closer}", pairs=pairs
    )


def object_calls(
    opener: str, closer: str, keys: tuple[str, str] = ("name", "arguments"), *, listed: bool
) -> CallFormat:
    """Each call is a JSON object: all in one list, or each between markers of its own."""
    head = f'{{"{keys[0]}": "{NAME}", "{keys[1]}": '
    if listed:
        return CallFormat(heads=(f"{opener}[{head}",), next_heads=(f", {head}",), tail="}", closer=f"]{closer}")
    return CallFormat(heads=(opener + head,), next_heads=(f"\n{opener}{head}",), tail=f"}}{closer}")


HERMES = object_calls("<tool_call>\n", "\n</tool_call>", listed=False)


def find_unwritten(source: str) -> CallFormat | None:
    """For a template that lists the tools but writes no calls. Its words tell its model's format."""
    if "<tool_call>" in source:
        return HERMES
    if "<|tool_call|>" in source:  # Granite 3
        return object_calls("<|tool_call|>", "", listed=True)
    if "List of tools: " in source:  # LFM2
        return python_calls("<|tool_call_start|>", "<|tool_call_end|>")
    return None


def add_variants(described: AnswerFormat) -> AnswerFormat:
    header, openers, calls = described.header, described.openers, described.calls
    if f"{header}{_CHANNEL}final<|message|>" in openers:  # harmony's preamble to a call, and its answer in JSON
        openers += tuple(f"{header}{_CHANNEL}{each}<|message|>" for each in ("commentary", "final <|constrain|>json"))
    if calls:
        calls = dataclasses.replace(
            calls,
            heads=tuple(dict.fromkeys(each for head in calls.heads for each in (head, *_vary_head(head)))),
            next_heads=tuple(dict.fromkeys(each for head in calls.next_heads for each in (head, *_vary_head(head)))),
            pairs=calls.pairs and _quote_keys(_add_quotes(calls.pairs)),
        )
    return dataclasses.replace(described, openers=openers, calls=calls)


def _vary_head(head: str) -> list[str]:
    if _RECIPIENT + _CHANNEL in head:  # harmony's recipient may also follow the channel
        before = head.partition(_RECIPIENT)[0]
        channels, types = (f"{_CHANNEL}commentary", f"{_CHANNEL}analysis"), ("", " json", " <|constrain|>json", " code")
        return [
            f"{before}{''.join(fields)}{kind}<|message|>"
            for channel, kind in itertools.product(channels, types)
            for fields in itertools.permutations((channel, _RECIPIENT))
        ]
    if found := _OPTIONAL_OPENER.match(head):
        return [head[found.end() :]]
    if head.endswith("[ARGS]"):  # Mistral's, with or without an id
        return [f"{head.partition(NAME)[0]}{NAME}{each}[ARGS]" for each in ("", f"[CALL_ID]{ID}")]
    if head.startswith("[TOOL_CALLS]["):  # sentencepiece puts a space after the marker
        return [head.replace("][", "] [", 1)]
    if head.startswith('{"name"'):  # Llama's
        return [tag + start + head[1:] for tag in ("", "<|python_tag|>") for start in ("{", '{"type": "function", ')]
    return []


def _add_quotes(pairs: Pairs) -> Pairs:
    """Python's strings take either quote."""
    frame = pairs.frame("string")
    if frame.after not in ('"', "'"):
        return pairs
    quoted = (frame._replace(before=frame.before[:-1] + quote, after=quote) for quote in "\"'")
    return dataclasses.replace(pairs, frames=tuple(dict.fromkeys([*pairs.frames, *quoted])))


def _quote_keys(pairs: Pairs) -> Pairs:
    """Gemma 4's template writes every key bare, but the model quotes one that is no identifier, such as `-n`."""
    quotes = ('"', "'", pairs.quote) if pairs.quote else ()
    quoted = (frame._replace(before=frame.before.replace(KEY, q + KEY + q)) for q in quotes for frame in pairs.frames)
    return dataclasses.replace(pairs, frames=(*pairs.frames, *quoted))
