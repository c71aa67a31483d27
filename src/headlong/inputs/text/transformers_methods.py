"""The methods of transformers' tokenizers that programs use around an engine, on our own tokenizer."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import tokenizers

from headlong.inputs.text.chat import ChatTemplate

_FOR_BATCHES = ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask")


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _named(role: str) -> tuple[property, property]:
    """The properties for the text and the id of the token that has this role."""

    def text(tokenizer: "TransformersMethods") -> str | None:
        return tokenizer.special_tokens_map.get(role)

    def set_text(tokenizer: "TransformersMethods", token: str | None) -> None:
        others = {name: each for name, each in tokenizer.special_tokens_map.items() if name != role}
        tokenizer.special_tokens_map = others | ({} if token is None else {role: token})

    def id(tokenizer: "TransformersMethods") -> Any:
        return (token := text(tokenizer)) and tokenizer.convert_tokens_to_ids(token)

    def set_id(tokenizer: "TransformersMethods", id: int | None) -> None:
        set_text(tokenizer, None if id is None else tokenizer.convert_ids_to_tokens(id))

    return property(text, set_text), property(id, set_id)


class TransformersMethods(ABC):
    _backend: tokenizers.Tokenizer
    _chat_template: ChatTemplate
    special_ids: frozenset[int]
    special_tokens_map: Mapping[str, str] = {}

    bos_token, bos_token_id = _named("bos_token")
    eos_token, eos_token_id = _named("eos_token")
    pad_token, pad_token_id = _named("pad_token")
    unk_token, unk_token_id = _named("unk_token")

    @property
    def chat_template(self) -> ChatTemplate:
        return self._chat_template

    @chat_template.setter
    def chat_template(self, given: ChatTemplate | str) -> None:
        self._chat_template = given if isinstance(given, ChatTemplate) else self.with_chat_template(given).chat_template

    @abstractmethod
    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
    ) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Iterable[int] | int, skip_special_tokens: bool = True) -> str: ...

    @abstractmethod
    def with_chat_template(self, source: str) -> Self: ...

    def __call__(self, text: str | Sequence[str], **options: Any) -> BatchEncoding:
        """The keywords are those of `encode`."""
        if isinstance(text, str):
            ids = self.encode(text, **options)
            return BatchEncoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(each, **options) for each in text]
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """Renders one conversation or several, as they are. `LLM.chat` also fits a history to its template."""
        for name in _FOR_BATCHES:
            if variables.pop(name, None):
                raise TypeError(f"apply_chat_template does not take {name}: an engine needs only lists of token ids")
        template = (self if chat_template is None else self.with_chat_template(chat_template)).chat_template
        variables |= {"tools": tools, "add_generation_prompt": add_generation_prompt}
        text: str | list[str]
        if conversation and isinstance(conversation[0], list | tuple):
            text = [template.render(each, variables) for each in conversation]
        else:
            text = template.render(conversation, variables)
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False)  # the template writes them
        return encoded if return_dict else encoded.input_ids

    def batch_decode(
        self, sequences: Iterable[Iterable[int] | int], skip_special_tokens: bool = True, **options: Any
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **options) for ids in sequences]

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> Any:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=add_special_tokens))

    def convert_ids_to_tokens(self, ids: Iterable[int] | int) -> Any:
        """The vocabulary's own spelling, or None for an id that it lacks."""
        return self._token(ids) if isinstance(ids, int) else [self._token(id) for id in as_ids(ids)]

    def convert_tokens_to_ids(self, tokens: Iterable[str] | str) -> Any:
        """A token that the vocabulary lacks gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        if (id := self._backend.token_to_id(tokens)) is None and self.unk_token is not None:
            return self._backend.token_to_id(self.unk_token)
        return id

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self.special_ids)

    @property
    def all_special_tokens(self) -> Any:
        return self.convert_ids_to_tokens(self.all_special_ids)

    @property
    def vocab_size(self) -> int:
        """Without added tokens, which `len` counts too."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    def __len__(self) -> int:
        return self._size

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def _size(self) -> int:
        return int(self._backend.get_vocab_size())  # which copies the vocabulary

    def _token(self, id: int) -> str | None:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return self._backend.id_to_token(id) if 0 <= id < 2**32 else None


def as_ids(given: Any) -> Iterable[int]:
    """From one id or several, which may be in an array or a tensor."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, int) else given
