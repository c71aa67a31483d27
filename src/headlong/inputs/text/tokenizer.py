"""A model's tokenizer, from its tokenizer.json or the files that stand for one, and its config."""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, pre_tokenizers

from headlong.inputs.text.answers.messages import as_transformers_message
from headlong.inputs.text.answers.response_template import read_response_template
from headlong.inputs.text.bpe_files import convert_bpe_files, has_bpe_files
from headlong.inputs.text.chat import ChatTemplate
from headlong.inputs.text.chat_prompt import ChatOptions, ChatPrompt
from headlong.inputs.text.pipelines import Pipeline
from headlong.inputs.text.segments import SEGMENT, Segmenter, TokenSegment, TooManyTokensError
from headlong.inputs.text.spelling import Speller
from headlong.inputs.text.tiktoken import KIMI_CLASS, convert_tiktoken
from headlong.inputs.text.tools import Tools
from headlong.inputs.text.transformers_methods import TransformersMethods, as_ids
from headlong.inputs.text.wordpiece import WORDPIECE_TOKENS, convert_wordpiece_file, has_wordpiece_file
from headlong.loader.files import (
    ADDED_TOKENS,
    BPE_FILES,
    NAMED_TEMPLATES,
    TIKTOKEN,
    WORDPIECE_FILE,
    exists,
    is_gguf,
    read_optional_json,
    read_text,
    source_of,
)
from headlong.types.errors import ContextLengthError, ModelError, RequestError

_MAX_SEARCHES = 1024  # whose results are kept
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", f"{NAMED_TEMPLATES}/*.jinja")
TOKENIZER_FILES = (
    "tokenizer.json",
    TIKTOKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    ADDED_TOKENS,
    *_TEMPLATE_FILES,
)


class Tokenizer(TransformersMethods):
    """Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        chat_template: ChatTemplate,
        eos_token: str | None,
        bos_token: str | None = None,
    ) -> None:
        """A `bos_token` goes before each text that would not begin with it."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._chat_template = chat_template
        self._segmenter = Segmenter(backend)
        self._before, self._after = _read_frame(backend)
        self._speller = Speller(backend)
        self._bytes: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}
        self._added_in: dict[str, dict[str, int]] = {}
        self.eos_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self._bos_id: int | None = backend.token_to_id(bos_token) if bos_token else None
        added = backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_ids: frozenset[int] = frozenset(id for id, token in added.items() if token.special)
        self.unknown_id: int | None = self.added_ids.get("<unk>")

    @classmethod
    def load(cls, folder: Path, adapter: Path | None = None, *, chat_template: str | None = None) -> Self | None:
        """Returns None if there is no vocabulary to read. Files in an `adapter`'s folder override the model's.

        `chat_template` is the text of one that takes the place of the model's own.
        """
        path = (adapter if adapter and exists(adapter / "tokenizer.json") else folder) / "tokenizer.json"
        if not any(map(exists, (path, folder / TIKTOKEN, folder / BPE_FILES[0], folder / WORDPIECE_FILE))):
            return None
        # A GGUF file's tokenizer.json is made as it should be read.
        model_config = {} if is_gguf(folder) else read_optional_json(folder / "config.json")
        config = _read_config(folder)
        if exists(path):
            text = read_text(path)
        elif exists(path := folder / TIKTOKEN) and config.get("tokenizer_class") == KIMI_CLASS:
            text = convert_tiktoken(path, config)
        elif has_bpe_files(folder, config, model_config):
            path, text = folder / BPE_FILES[0], convert_bpe_files(folder)
            config.setdefault("added_tokens_decoder", _read_added_tokens(folder))
        elif has_wordpiece_file(folder, config, model_config):
            config = {**WORDPIECE_TOKENS, "added_tokens_decoder": _read_added_tokens(folder), **config}
            path, text = (
                folder / WORDPIECE_FILE,
                convert_wordpiece_file(folder, config, WORDPIECE_TOKENS | _named_tokens(config)),
            )
        else:
            return None
        if adapter:
            folder, config = _overlay(folder, config, adapter)
            chat_template = None if folder == adapter else chat_template
        try:
            pipeline = Pipeline(text, config, model_config)
            backend = pipeline.build()
        except Exception as error:  # `tokenizers` raises nothing more specific.
            raise ModelError(f"{source_of(path)} is damaged: {error}") from None
        try:
            named_tokens = _named_tokens(pipeline.default_tokens(backend) | config)
            _add_declared_tokens(backend, config, [*named_tokens.values(), *_unnamed_tokens(config)])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{folder / 'tokenizer_config.json'} has a malformed token: {error!r}") from None
        if adapter and path.parent != adapter:
            _check_declared_ids(backend, config, adapter)
        backend.encode_special_tokens = config.get("split_special_tokens") is True
        pipeline.frame(backend, named_tokens)
        bos_token = named_tokens.get("bos_token") if pipeline.lacks_bos else None
        template = ChatTemplate(folder, config, named_tokens, chat_template)
        tokenizer = cls(backend, template, named_tokens.get("eos_token"), bos_token)
        tokenizer.special_tokens_map = named_tokens
        return tokenizer

    @classmethod
    def deserialize(cls, serialized: bytes) -> Self:
        """Rebuilds a tokenizer from the bytes of `serialize_if_unlike`. It is enough for decoding and for grammars."""
        return cls(tokenizers.Tokenizer.from_buffer(serialized), ChatTemplate(None, {}, {}), None)

    def serialize_if_unlike(self, other: "Tokenizer | None") -> bytes | None:
        """Returns None if `other` has the same tokens, and so can be used in its place."""
        if other and other.special_ids == self.special_ids and other._backend.get_vocab() == self._backend.get_vocab():
            return None
        return str.encode(self._backend.to_str())

    def with_chat_template(self, source: str) -> Self:
        """A tokenizer that differs only in its template."""
        if not isinstance(source, str) or not ("{{" in source or "{%" in source):
            raise RequestError("chat_template", "must be the text of a Jinja template")
        twin = copy.copy(self)
        twin.chat_template = self.chat_template.replaced_by(source)
        return twin

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
        field: str = "prompt",
        limit: int | None = None,
    ) -> list[int]:
        """Raises ContextLengthError for more tokens than `limit`, and reads little beyond it.

        As in transformers, `max_length` keeps the start of the text, unless `truncation` is False.
        """
        if truncation and max_length is None:
            raise TypeError("truncation needs a max_length")
        _require_unicode(text, field)
        if len(text) <= SEGMENT:
            # Unlike `encode`, the batch call releases the GIL and skips the offsets.
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            try:
                ids = [id for segment in self._segmenter.read(text, limit=limit) for id in segment.ids]
            except TooManyTokensError:
                assert limit is not None
                raise ContextLengthError.of(field, f"has more than {limit} tokens", limit) from None
        if max_length is not None and truncation is not False:
            ids = ids[: max(max_length - add_special_tokens * (len(self._opening(ids)) + len(self._after)), 0)]
        ids = self._framed(ids) if add_special_tokens else ids
        if limit is not None and len(ids) > limit:
            raise ContextLengthError.of(field, f"has {len(ids)} tokens", limit)
        return ids

    def frame_of(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before and after these."""
        return self._opening(ids), self._after

    @functools.cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """The special tokens before, between and after two texts; and the token types from the first text's end on."""
        probe = "a" + (self._backend.id_to_token(0) or "")
        encoding, count = self._backend.encode(probe, probe), len(self._backend.encode(probe, add_special_tokens=False))
        inner = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        ids, end = encoding.ids, inner[count - 1] + 1
        return ids[: inner[0]], ids[end : inner[count]], ids[inner[-1] + 1 :], encoding.type_ids[end:]

    def encode_last(self, text: str, count: int, *, add_special_tokens: bool = True) -> list[int]:
        """The last `count` ids of `encode`. Usually only the end of the text is read."""
        _require_unicode(text, "prompt")
        ids = self._segmenter.read_last(text, count)
        return (self._framed(ids) if add_special_tokens else ids)[-count:]

    def encode_with_offsets(self, text: str, *, add_special_tokens: bool) -> Iterator[TokenSegment]:
        """Segment by segment, the ids with the characters that they cover. An added BOS or EOS covers none."""
        opens = add_special_tokens
        for segment in self._segmenter.read(text):
            if opens and segment.ids:
                yield TokenSegment.unplaced(self._opening(segment.ids))
                opens = False
            yield segment
        if add_special_tokens:
            yield TokenSegment.unplaced(self._framed([]) if opens else self._after)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **template_kwargs: Any) -> list[int]:
        text = ChatPrompt(self.chat_template, messages, ChatOptions(chat_template_kwargs=template_kwargs)).text
        # The template writes every special token that the model expects, BOS included.
        return self.encode(text, add_special_tokens=False, field="messages")

    def parse_response(
        self,
        response: Any,
        schema: Mapping[str, Any] | None = None,
        *,
        prefix: Any = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Any:
        """As in transformers: a message with `content`, `thinking` and `tool_calls`, or a list of them for a batch.

        `response` and its prompt, `prefix`, are text or token ids. `schema` takes the place of the model's format.
        """
        if prefix is None:
            raise RequestError("prefix", "must be the prompt, which may have opened a thought, or else an empty string")
        style = self.chat_template.style(tools=self.chat_template.has_source(tools=True))
        if schema is not None:
            style = dataclasses.replace(style, response_template=read_response_template(schema))
        if tools and not style.reads_calls:
            raise RequestError("tools", f"cannot be used: {style.problem}")
        functions = Tools.read(tools, None, several=True).functions or None
        responses, prompts = self._read_texts(response), self._read_texts(prefix) or ""
        if isinstance(responses, str):
            [prompt] = [prompts] if isinstance(prompts, str) else prompts
            return as_transformers_message(style, responses, prompt, functions)
        pairs = zip(responses, [prompts] * len(responses) if isinstance(prompts, str) else prompts, strict=True)
        return [as_transformers_message(style, text, prompt, functions) for text, prompt in pairs]

    def find_token(self, name: str) -> int | None:
        """The id of a token, as the vocabulary spells it."""
        return self._backend.token_to_id(name)

    def find_added(self, text: str) -> dict[str, int]:
        """The added tokens that a short text spells, other than white space."""
        if (found := self._added_in.get(text)) is None:
            if len(self._added_in) >= _MAX_SEARCHES:
                self._added_in.clear()
            found = {token: id for token, id in self.added_ids.items() if token in text and token.strip()}
            self._added_in[text] = found
        return found

    def split_added(self, text: str) -> Iterator[tuple[str, int | None]]:
        """The added tokens of a short text with their ids, and the stretches between them."""
        added = self.find_added(text)
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        return ((piece, added.get(piece)) for piece in (re.split(f"({pattern})", text) if added else [text]) if piece)

    def decode(
        self,
        token_ids: Iterable[int] | int,
        skip_special_tokens: bool = True,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        """Bytes that are not valid UTF-8 become U+FFFD, and leave the characters around them intact."""
        if clean_up_tokenization_spaces:
            raise TypeError("clean_up_tokenization_spaces cannot be true: the text is always what its tokens spell")
        shown = (id for id in as_ids(token_ids) if self.is_shown(id, skip_special_tokens=skip_special_tokens))
        return b"".join(self.token_bytes(id, first=index == 0) for index, id in enumerate(shown)).decode(
            errors="replace"
        )

    def is_shown(self, id: int, *, skip_special_tokens: bool) -> bool:
        """Whether a token takes part in decoded text."""
        return not (skip_special_tokens and id in self.special_ids) and self._token(id) is not None

    def token_bytes(self, id: int, *, first: bool = False) -> bytes:
        """What a token adds to a text; with `first`, what it gives as the text's first token."""
        if not first and id in self._bytes:
            return self._bytes[id]
        if (token := self._token(id)) is None:
            return b""
        spelling = self._speller.spell(token, first=first)
        if not first:
            self._bytes[id] = spelling
        return spelling

    def token_text(self, id: int) -> str:
        """As `token_bytes`, with U+FFFD for part of a character."""
        if (text := self._texts.get(id)) is None:
            text = self._texts[id] = self.token_bytes(id).decode(errors="replace")
        return text

    def opens_with_space(self, prompt: Iterable[int]) -> bool:
        """Whether the text that follows `prompt` is spelled with a leading space that decoding drops, as T5's are."""
        if not self._speller.is_metaspace or self._speller.spell("▁", first=True):
            return False
        return not any(self.is_shown(id, skip_special_tokens=True) for id in prompt)

    def describe_with(self, special_token: str) -> tuple[str, int]:
        """For llguidance: the tokenizer.json of a copy that has one more token, and that token's id."""
        twin = tokenizers.Tokenizer.from_str(self._backend.to_str())
        if self._speller.is_metaspace:  # llguidance needs Llama's decoder, and encodes text from the middle
            twin.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
            twin.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
            twin.normalizer = None
        twin.add_special_tokens([special_token])
        [id] = (id for id, token in twin.get_added_tokens_decoder().items() if token.content == special_token)
        return twin.to_str(), id

    def _read_texts(self, given: Any) -> Any:
        """Text or ids as a text, and a batch of either as a list of texts."""
        given = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(given, str):
            return given
        if not isinstance(given, list | tuple):
            raise TypeError(f"a response and its prefix must each be text or token ids, not {type(given).__name__}")
        if given and isinstance(given[0], int):
            return self.decode(given, skip_special_tokens=False)
        return [self._read_texts(each) or "" for each in given]

    def _framed(self, ids: list[int]) -> list[int]:
        return self._opening(ids) + ids + self._after

    def _opening(self, ids: list[int]) -> list[int]:
        if self._bos_id is None or (self._before or ids)[:1] == [self._bos_id]:
            return self._before
        return [self._bos_id, *self._before]


def _require_unicode(text: str, field: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(field, f"must be valid Unicode, but has the lone surrogate {text[error.start]!a}") from None


def _read_frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    encoding = backend.encode("a" + (backend.id_to_token(0) or ""))
    inner = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return (encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]) if inner else (encoding.ids, [])


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_optional_json(folder / "tokenizer_config.json")
    token_map = read_optional_json(folder / "special_tokens_map.json")
    # The map has the last word only in checkpoints from before the config listed its added tokens.
    return token_map | config if "added_tokens_decoder" in config else config | token_map


def _read_added_tokens(folder: Path) -> dict[str, Any]:
    """In the form of `added_tokens_decoder`."""
    return {str(id): {"content": text} for text, id in read_optional_json(folder / ADDED_TOKENS).items()}


def _overlay(folder: Path, config: dict[str, Any], adapter: Path) -> tuple[Path, dict[str, Any]]:
    """The folder whose chat template an adapter uses, and its config. A whole tokenizer inherits only the template."""
    own = _read_config(adapter)
    if "added_tokens_decoder" not in own and not exists(adapter / "tokenizer.json") and exists(adapter / ADDED_TOKENS):
        own["added_tokens_decoder"] = _read_added_tokens(adapter) | (config.get("added_tokens_decoder") or {})
    merged = own if own and exists(adapter / "tokenizer.json") else config | own
    if own.get("chat_template") or any(any(adapter.glob(pattern)) for pattern in _TEMPLATE_FILES):
        return adapter, merged
    return folder, merged | {"chat_template": config.get("chat_template")}


def _check_declared_ids(backend: tokenizers.Tokenizer, config: Mapping[str, Any], adapter: Path) -> None:
    for id, token in (config.get("added_tokens_decoder") or {}).items():
        if backend.token_to_id(token["content"]) != int(id):
            raise ModelError(
                f"{adapter} gives {token['content']!r} the id {id}, which does not fit the model's tokenizer; "
                "save the adapter's tokenizer there with its tokenizer.json"
            )


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like."""
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {name: _content(value) for name, value in named.items() if value and isinstance(value, str | dict)}


def _unnamed_tokens(config: Mapping[str, Any]) -> list[str]:
    """The special tokens that have no role. transformers 5 has renamed their list."""
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return [_content(token) for token in listed] if isinstance(listed, list) else []


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _add_declared_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any], special: Sequence[str]) -> None:
    """Fine-tuned models sometimes declare or change a token in the config, and leave tokenizer.json as it was."""
    known = {token.content: repr(token) for token in backend.get_added_tokens_decoder().values()}
    declared = config.get("added_tokens_decoder") or {}
    tokens = (tokenizers.AddedToken(**declared[id]) for id in sorted(declared, key=int))
    missing = {token.content: token for token in tokens if repr(token) != known.get(token.content)}
    for content in special:
        # A name outside the vocabulary would get an id that the model has never seen.
        if content not in known and backend.token_to_id(content) is not None:
            missing.setdefault(content, tokenizers.AddedToken(content, special=True))
    for content in missing.keys() & set(special):
        missing[content].special = True
    if missing:
        backend.add_tokens(list(missing.values()))
