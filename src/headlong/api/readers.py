"""The request validators for each vocabulary: the model's, or an adapter's."""

import functools
from pathlib import Path
from typing import NamedTuple

from headlong.api.drafts import DraftReader
from headlong.api.params import ParamsReader
from headlong.api.prompts import PromptReader
from headlong.api.sources import SourceReader
from headlong.api.text_configs import TextConfig
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.generation import read_conventions
from headlong.types.messages import EngineInfo
from headlong.types.options import EngineOptions


class Readers(NamedTuple):
    tokenizer: Tokenizer | None
    vocab_size: int
    params: ParamsReader
    prompts: PromptReader
    sources: SourceReader | None  # for an encoder-decoder
    drafts: DraftReader


class ReaderCache:
    """Adapters that agree on their tokens share readers, as preparing a vocabulary for grammars is slow."""

    def __init__(self, info: EngineInfo, options: EngineOptions, folder: Path, text: TextConfig) -> None:
        self._info, self._options, self._folder = info, options, folder
        self._cached = functools.lru_cache(options.max_cpu_loras)(self._make)
        self._base_key = self._key(text, info.vocab_size)
        self.base = self._make(*self._base_key)

    def of(self, text: TextConfig, vocab_size: int) -> Readers:
        key = self._key(text, vocab_size)
        return self.base if key == self._base_key else self._cached(*key)

    def _key(
        self, text: TextConfig, vocab_size: int
    ) -> tuple[Tokenizer | None, frozenset[int], TextConfig | None, int]:
        has_conventions = self._info.model.encoder and text.generation_folder != self._folder
        return text.tokenizer, text.eos_ids, text if has_conventions else None, vocab_size

    def _make(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], own: TextConfig | None, vocab_size: int
    ) -> Readers:
        info, params, sources = self._info, ParamsReader(tokenizer, vocab_size, eos_ids), None
        prompts = PromptReader(info.model, vocab_size, info.limits.max_model_len, params.require_tokenizer)
        if info.model.encoder:
            conventions = read_conventions(self._folder, vocab_size, own.generation_folder if own else None)
            sources = SourceReader(info, vocab_size, conventions, prompts, eos_ids)
        drafts = DraftReader(self._options, vocab_size, info.limits.max_draft_nodes)
        return Readers(tokenizer, vocab_size, params, prompts, sources, drafts)
