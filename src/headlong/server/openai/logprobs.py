"""Log-probs in their three shapes: chat's, completions', and vLLM's for a prompt. Each is built lazily."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from headlong.inputs.text.detokenizer import Detokenizer
from headlong.inputs.text.sources import continued_tokens
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.server.responses import LazyArray
from headlong.types.outputs import CompletionOutput, Logprob, RequestOutput

Entries: TypeAlias = dict[int, Logprob]
Step: TypeAlias = tuple[int, Entries | None]  # a token, and the log-probs at its position

_LEAST_LOGPROB = -9999.0  # what OpenAI writes for minus infinity, which JSON lacks


def output_steps(completion: CompletionOutput) -> Iterator[Step]:
    return zip(completion.token_ids, completion.logprobs or [], strict=True)


def prompt_steps(output: RequestOutput, count: int) -> Iterator[Step]:
    """Each has the token and the `count` likeliest. A request that timed out may have scored only some, or none."""
    scored = iter(output.prompt_logprobs or [])
    for token in continued_tokens(output):
        entries = next(scored, None)
        yield token, entries and {id: e for id, e in entries.items() if id == token or e.rank <= count}


def for_chat(tokenizer: Tokenizer, completion: CompletionOutput, count: int, as_ids: bool) -> dict[str, Any] | None:
    if completion.logprobs is None:
        return None
    steps = zip(completion.token_ids, completion.logprobs, strict=True)
    return {"content": LazyArray(describe_step(tokenizer, *step, count, as_ids) for step in steps), "refusal": None}


def describe_step(
    tokenizer: Tokenizer, token: int, entries: Entries, count: int, as_ids: bool = False
) -> dict[str, Any]:
    """In chat's shape, with the `count` likeliest."""

    def describe(token: int, entry: Logprob) -> dict[str, Any]:
        spelling = tokenizer.token_bytes(token)
        name = _name_by_id(token) if as_ids else spelling.decode(errors="backslashreplace")
        return {"token": name, "logprob": _finite(entry), "bytes": list(spelling)}

    likeliest = sorted(entries.items(), key=lambda item: item[1].rank)[:count]
    chosen = describe(token, entries[token]) | {"top_logprobs": [describe(*item) for item in likeliest]}
    return chosen | {"drafted": True} if entries[token].drafted else chosen


def for_completion(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    steps: Callable[[], Iterator[Step]],
    offsets: Iterable[int],
    *,
    as_ids: bool,
    start: Mapping[str, LazyArray] | None = None,
    shared: bool = False,
) -> dict[str, LazyArray]:
    """Each list begins with the one in `start`, which is an echoed prompt's."""
    name_of = _name_by_id if as_ids else functools.partial(_name, tokenizer)
    columns: dict[str, Iterable[object]] = {
        "tokens": map(name_of, tokens),
        "token_logprobs": (entries and _finite(entries[token]) for token, entries in steps()),
        "top_logprobs": (entries and {name_of(t): _finite(e) for t, e in entries.items()} for _, entries in steps()),
        "text_offset": offsets,
    }
    return {
        name: LazyArray(items, start=start[name] if start else None, shared=shared) for name, items in columns.items()
    }


def for_prompt(tokenizer: Tokenizer, output: RequestOutput, count: int, *, shared: bool = False) -> LazyArray:
    def describe(token: int, entry: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": _name(tokenizer, token)}

    steps = prompt_steps(output, count)
    return LazyArray(
        (entries and {t: describe(t, e) for t, e in entries.items()} for _, entries in steps), shared=shared
    )


def prompt_offsets(tokenizer: Tokenizer, tokens: Sequence[int], text: str) -> Iterator[int]:
    """Where each token starts in `text`, which may show some special tokens and lack others, such as an added BOS."""
    detokenizer, offset = Detokenizer(tokenizer, [], skip_special_tokens=True), 0
    for token in tokens:
        yield min(offset, len(text))
        if token not in tokenizer.special_ids:
            offset += len(detokenizer.push(token))
        elif text.startswith(name := _name(tokenizer, token), offset):
            offset += len(name)


def _name(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. It is used as a key, so a partial character is spelled as bytes and not as U+FFFD."""
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _name_by_id(token: int) -> str:
    return f"token_id:{token}"


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LEAST_LOGPROB)
