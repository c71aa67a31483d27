"""Fill-in-the-middle (FIM): the prompt for the text between a prefix and a suffix, in the model's own tokens."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.requests import SamplingParams


class _Format(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False
    opens_text: bool = False  # the prefix is spelled as a text's start, which sentencepiece gives a space


_FORMATS = (
    _Format("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Format("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code
    _Format("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Format("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _Format("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Format("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    _Format("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Format("▁<PRE>", "▁<SUF>", "▁<MID>", opens_text=True),  # Code Llama
    _Format("<PRE>", "<SUF>", "<MID>"),
    _Format("[PREFIX]", "[SUFFIX]", None, suffix_first=True, opens_text=True),  # Codestral
)
_REPOSITORIES = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
_SEPARATORS = ("<|file_sep|>", "<file_sep>")
# An instruction-tuned model's EOS ends a turn, and not a middle.
_ENDS = ("<|endoftext|>", "<|file_separator|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|EOT|>", "▁<EOT>", "<EOT>")
_CHARACTERS_IN_A_TOKEN = 16  # far above the average of code; no more than this is read of a text that will be cut
_PREFIX_SHARE = 0.75  # of the room, if both the prefix and the suffix are too long


class File(NamedTuple):
    name: str
    text: str


class Infill:
    """In the user's text, the name of a special token is only text."""

    def __init__(self, tokenizer: Tokenizer, field: str) -> None:
        """`field` is what asks for it, for errors."""
        self._tokenizer, self._field, find = tokenizer, field, tokenizer.find_token
        known = (each for each in _FORMATS if all(find(name) is not None for name in each[:3] if name))
        if (found := next(known, None)) is None:
            raise RequestError(field, "needs a model with fill-in-the-middle tokens, and this one's tokenizer has none")
        self._format = found
        self._prefix, self._suffix, self._middle = (self._first_of([name] if name else []) for name in found[:3])
        self._repository, self._separator = self._first_of(_REPOSITORIES), self._first_of(_SEPARATORS)
        self._bos = [id for id in tokenizer.encode("")[:1] if id == tokenizer.bos_token_id]
        first = tokenizer.token_bytes(tokenizer.encode("a", add_special_tokens=False)[0])
        self._lead = " " if found.opens_text and first.startswith(b" ") else ""
        names = filter(None, (*found[:3], *_REPOSITORIES, *_SEPARATORS, *_ENDS))
        self._stop_ids = sorted({id for name in names if (id := find(name)) is not None})
        control = tokenizer.special_ids.union(self._stop_ids)
        markers = [name for name, id in tokenizer.added_ids.items() if id in control]
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._anchor = found.prefix if found.prefix in markers else next(iter(markers), "")

    def add_stops(self, params: SamplingParams) -> None:
        """The tokens that end a middle count as EOS does."""
        if not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), *self._stop_ids]

    def encode(self, prefix: str | Sequence[int], suffix: str, limit: int) -> list[int]:
        """Raises ContextLengthError for more tokens than `limit`."""
        before = self._encode(self._lead + prefix, limit) if isinstance(prefix, str) else list(prefix)
        return self._arrange([], before, self._encode(suffix, limit))

    def fit(
        self, prefix: str | Sequence[int], suffix: str, room: int, files: Sequence[File] | None = None
    ) -> tuple[list[int], bool]:
        """A prompt of at most `room` tokens, and whether anything was left out of it.

        What is nearest to the middle stays. `files` are others of the repository, of which the last that fit are kept.
        """
        head, tail = self._frame(files is not None)
        if (room := room - len(self._arrange(head + tail, [], []))) < 0:
            raise RequestError(self._field, "leaves no room for the fill-in-the-middle tokens")
        most = _CHARACTERS_IN_A_TOKEN * (room + 1)
        before = self._encode(self._lead + prefix[-most:]) if isinstance(prefix, str) else list(prefix)
        after = self._encode(suffix[:most])
        is_cut = max(len(prefix), len(suffix)) > most or len(before) + len(after) > room
        after = after[: room - min(len(before), round(_PREFIX_SHARE * room))]
        before = before[max(len(before) + len(after) - room, 0) :]
        room -= len(before) + len(after)
        kept = list(self._last_files(files or (), room))
        context = [*head, *(id for tokens in reversed(kept) for id in tokens), *tail]
        return self._arrange(context, before, after), is_cut or len(kept) < len(files or ())

    def _arrange(self, context: list[int], prefix: list[int], suffix: list[int]) -> list[int]:
        before, after = self._prefix + prefix, self._suffix + suffix
        return self._bos + context + (after + before if self._format.suffix_first else before + after) + self._middle

    def _frame(self, has_files: bool) -> tuple[list[int], list[int]]:
        """What goes before and after the other files. The names are those that llama.cpp writes."""
        head = self._repository + self._encode("myproject\n") if has_files and self._repository else []
        return head, self._separator + self._encode("filename\n") if has_files and self._separator else []

    def _last_files(self, files: Sequence[File], room: int) -> Iterator[list[int]]:
        for file in reversed(files):
            title = f"{file.name}\n" if self._separator else "\n\n--- snippet ---\n\n"
            try:
                tokens = self._separator + self._encode(title, room) + self._encode(file.text, room)
            except ContextLengthError:
                return
            if (room := room - len(tokens)) < 0:
                return
            yield tokens

    def _encode(self, text: str, limit: int | None = None) -> list[int]:
        """As text that follows a marker, and so gains no leading space. Each marker that it spells is cut in two."""
        ids, start, skipped = list[int](), 0, 1 if self._anchor else 0
        while start < len(text):
            stop = found.start() + 1 if (found := self._marker.search(text, start)) else len(text)
            piece, most = self._anchor + text[start:stop], None if limit is None else limit + skipped
            try:
                ids += self._tokenizer.encode(piece, add_special_tokens=False, field=self._field, limit=most)[skipped:]
            except ContextLengthError:
                break
            if limit is not None and len(ids) > limit:
                break
            start = stop
        if limit is not None and start < len(text):
            raise ContextLengthError.of(self._field, f"makes a prompt of more than {limit} tokens", limit)
        return ids

    def _first_of(self, names: Sequence[str]) -> list[int]:
        """The id of the first that the vocabulary has, if any."""
        return [id for name in names if (id := self._tokenizer.find_token(name)) is not None][:1]
