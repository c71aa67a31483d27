"""Turns a caller's `Request` into an `EngineRequest`, or raises an error that names the bad field."""

import copy
import dataclasses
import functools
import hashlib
import os
import secrets
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from headlong.api import checks
from headlong.api.adapters import AdapterRef, AdapterStore, as_request_error
from headlong.api.audio_features import unpack_audio
from headlong.api.drafts import DraftReader
from headlong.api.grammars import GrammarCache, GrammarHandle
from headlong.api.images import with_images
from headlong.api.outputs import OutputBuilder
from headlong.api.params import ParamsReader, changed_fields, read_output_kind, read_processors, read_widths
from headlong.api.pooling import read_pooled
from headlong.api.processors import ProcessorChain
from headlong.api.prompts import CheckedPrompt, PromptReader, SoftPrompt, unpack_prompt
from headlong.api.sources import SourceReader, refuse_encoder_fields
from headlong.api.text_configs import TextConfig
from headlong.api.thinking import read_thought_limit
from headlong.inputs.images.reader import ImageReader, Media
from headlong.inputs.text.sources import require_generation
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.generation import apply_defaults, read_conventions
from headlong.types.adapters import Adapter
from headlong.types.errors import RequestError
from headlong.types.messages import EngineInfo, EngineRequest
from headlong.types.options import EngineOptions
from headlong.types.requests import AdapterSource, LoRA, Markup, Request, RequestOutputKind, SamplingParams, UnsetParams
from headlong.types.sampling import Rules
from headlong.types.steps import Draft

_CHARACTERS_IN_A_TOKEN = 6  # above the average of ordinary text
# These would change a prompt's hidden states.
_GENERATION_FIELDS = (
    "multi_modal_data",
    "prompt_embedding_table",
    "position_ids",
    "decoder_prompt",
    "encoder_features",
)


class Readers(NamedTuple):
    """The validators for one vocabulary: the model's, or an adapter's."""

    tokenizer: Tokenizer | None
    vocab_size: int
    params: ParamsReader
    prompts: PromptReader
    sources: SourceReader | None  # for an encoder-decoder
    drafts: DraftReader


class ReaderCache:
    """Adapters that agree on their tokens share readers."""

    def __init__(self, info: EngineInfo, options: EngineOptions, folder: Path, text: TextConfig) -> None:
        self._info, self._options, self.folder = info, options, folder
        self._cached = functools.lru_cache(options.max_cpu_loras)(self._make)
        self._base_key = self._key(text, info.vocab_size)
        self.base = self._make(*self._base_key)
        self.images = ImageReader(info.limits.vision, folder, options, info.limits.max_model_len)

    def of(self, text: TextConfig, vocab_size: int) -> Readers:
        key = self._key(text, vocab_size)
        return self.base if key == self._base_key else self._cached(*key)

    def _key(
        self, text: TextConfig, vocab_size: int
    ) -> tuple[Tokenizer | None, frozenset[int], TextConfig | None, int]:
        has_conventions = self._info.model.encoder and text.generation_folder != self.folder
        return text.tokenizer, text.eos_ids, text if has_conventions else None, vocab_size

    def _make(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], own: TextConfig | None, vocab_size: int
    ) -> Readers:
        info, params, sources = self._info, ParamsReader(tokenizer, vocab_size, eos_ids), None
        prompts = PromptReader(info.model, vocab_size, info.limits.max_model_len, params.require_tokenizer)
        if info.model.encoder:
            conventions = read_conventions(self.folder, vocab_size, own.generation_folder if own else None)
            sources = SourceReader(info, vocab_size, conventions, prompts, eos_ids)
        drafts = DraftReader(self._options, vocab_size, info.limits)
        return Readers(tokenizer, vocab_size, params, prompts, sources, drafts)


class Prepared(NamedTuple):
    """An engine request, and the state that stays in the client while it runs."""

    engine_request: EngineRequest
    builder: OutputBuilder
    adapter: AdapterRef | None
    processors: ProcessorChain | None
    grammar: GrammarHandle | None


class InputProcessor:
    def __init__(
        self, info: EngineInfo, readers: ReaderCache, adapters: AdapterStore, grammars: GrammarCache, *, can_batch: bool
    ) -> None:
        self._defaults: weakref.WeakKeyDictionary[TextConfig, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._readers = readers
        self._vocab_size = info.vocab_size
        self._info, self._model = info, info.model
        self._max_model_len = info.limits.max_model_len
        self._vision = info.limits.vision
        self.images = readers.images
        self._adapters = adapters
        self._grammars = grammars
        self._can_batch = can_batch
        self._epoch = b""  # a salt of every request

    def reset_prefix_cache(self) -> None:
        """Later requests get other keys, so the pages that are cached age out unused."""
        self._epoch = secrets.token_bytes(16)

    def sampling_defaults(self, lora: AdapterSource | None) -> dict[str, Any]:
        """A copy of the fields that the model's or the adapter's generation_config.json sets."""
        text, has_encoder = self._adapters.text_config("lora", lora), self._model.encoder is not None
        if text not in self._defaults:
            self._defaults[text] = text.sampling_defaults(encoder_decoder=has_encoder)
        return copy.deepcopy(self._defaults[text])

    def default_params(self, lora: AdapterSource | None, given: Mapping[str, Any]) -> SamplingParams:
        return SamplingParams(**apply_defaults(self.sampling_defaults(lora), given))

    def make(self, request_id: int, request: Request, loras: dict[int, Adapter], call_id: int) -> Prepared:
        arrival_time = time.monotonic()
        if not isinstance(request, Request):
            raise RequestError("request", f"must be a Request, not {type(request).__name__}")
        if request.pooling is not None:
            return self._make_pooling(request_id, unpack_prompt(request), loras, call_id, arrival_time)
        require_generation(self._model)
        if request.pair is not None:
            raise RequestError("pair", "is for a reranker, and needs pooling")
        if isinstance(unset := request.params, UnsetParams):
            request = dataclasses.replace(request, params=self.default_params(request.lora, changed_fields(unset)))
        request, params = unpack_prompt(request), request.params
        if not isinstance(params, SamplingParams):
            raise RequestError("params", f"must be SamplingParams, not {type(params).__name__}")
        width, num_outputs, beams = read_widths(params)
        adapter, soft = self._find_adapters(request, loras)
        text = self._adapters.text_config("lora", request.lora)
        with as_request_error("lora"):
            readers = self._readers.of(text, adapter.vocab_size if adapter else self._vocab_size)
        request, soft = readers.prompts.unpack_embeds(request, soft)
        if self._model.encoder and self._model.encoder.feature_shape:
            request = unpack_audio(request, self._readers.folder)
        stops, constraint = readers.params.stops(params), readers.params.constraint(params)
        processors = self._chain(request, call_id)
        watermark = _read_watermark(request.watermark)
        edited = bool(processors or watermark)
        sampling = readers.params.sampling(
            params, stops, beam_width=width if beams else 1, edited=edited, masked=constraint is not None
        )
        if readers.vocab_size != self._vocab_size:
            sampling = replace(sampling, vocab_size=readers.vocab_size)
        returns_encoder_output = checks.flag("return_encoder_output", params.return_encoder_output)
        data = request.multi_modal_data
        media = None if data is None else self.images.read(data, request.mm_processor_kwargs)
        if readers.sources:
            source, prompt = readers.sources.read(request, soft, has_grammar=constraint is not None)
        else:
            refuse_encoder_fields(request)
            source = None
            if media:
                prompt = self._read_with_images(request, media, readers, soft, adapter)
            else:
                prompt = readers.prompts.read(request, soft)
        max_tokens = prompt.room
        if params.max_tokens is not None:  # 0 only scores the prompt
            wanted = checks.integer("max_tokens", params.max_tokens, 0 if sampling.scores_prompt else 1)
            if wanted < stops.min_tokens:
                raise RequestError(
                    "min_tokens", f"is {checks.brief(params.min_tokens)}, which exceeds max_tokens={wanted}"
                )
            max_tokens = min(max_tokens, wanted)
        if readers.sources:
            sampling = readers.sources.constrain(sampling, stops, prompt.tokens, max_tokens)
        for field in ("include_stop_str_in_output", "exclude_input_from_output"):
            checks.flag(field, getattr(params, field))
        prediction = self._prediction(request.prediction, readers)
        drafters, lookahead = readers.drafts.drafters(params, predicts=bool(prediction))
        threshold = request.acceptance_threshold
        draft = readers.drafts.read(request.draft_tokens, request.draft_logits, threshold, beams=beams is not None)
        engine_request = EngineRequest(
            id=request_id,
            prompt=prompt.tokens,
            max_tokens=max_tokens,
            sampling=sampling,
            stops=replace(stops, markup=_read_markup(request.markup)),
            width=width,
            num_outputs=num_outputs,
            best_per_token=checks.flag("best_per_token", params.best_per_token),
            beams=beams,
            has_processors=processors is not None,
            watermark=watermark,
            adapter=adapter.key if adapter else None,
            inputs=prompt.inputs,
            pixels=dict(prompt.pixels),
            short_length=_short_length(prompt, self._model.short_context),
            short_offset=self._model.num_positions,
            source=source,
            returns_encoder_output=returns_encoder_output,
            extra_keys=prompt.extra_keys,
            drafters=() if beams else drafters,
            prediction=prediction,
            lookahead=lookahead,
            draft=draft,
            acceptance_threshold=None if threshold is None else float(threshold),
            streaming=read_output_kind(params, request.streaming) is not RequestOutputKind.FINAL_ONLY,
            **self._read_scheduling(request, call_id, arrival_time),
        )
        if limit := read_thought_limit(request, engine_request, readers.tokenizer):
            sampling = replace(sampling, rules=replace(sampling.rules or Rules(), budgeted=True))
            engine_request = replace(engine_request, sampling=sampling, thought_limit=limit)
        grammar = None
        if constraint:  # after the quick checks
            grammar = self._grammars.get(constraint, request, engine_request, text, readers.vocab_size)
            engine_request = replace(engine_request, grammar=grammar.key)
        builder = OutputBuilder(engine_request, request, readers.tokenizer, readers.vocab_size)
        return Prepared(engine_request, builder, adapter, processors, grammar)

    def _make_pooling(
        self, request_id: int, request: Request, loras: dict[int, Adapter], call_id: int, arrival_time: float
    ) -> Prepared:
        """A pooling request is one with no tokens to generate."""
        for field in _GENERATION_FIELDS:
            if getattr(request, field) is not None:
                raise RequestError(field, "cannot be combined with pooling")
        adapter, soft = self._find_adapters(request, loras)
        if soft:
            raise RequestError("lora", "is a soft prompt, which cannot be combined with pooling")
        with as_request_error("lora"):
            readers = self._readers.of(self._adapters.text_config("lora", request.lora), self._vocab_size)
        prompt = read_pooled(request, self._info, readers.params.require_tokenizer)
        engine_request = EngineRequest(
            id=request_id,
            prompt=prompt.tokens,
            max_tokens=0,
            adapter=adapter.key if adapter else None,
            inputs=prompt.inputs,
            short_length=self._model.short_context,
            short_offset=self._model.num_positions,
            **self._read_scheduling(request, call_id, arrival_time),
        )
        builder = OutputBuilder(engine_request, request, None, self._vocab_size, prompt.finish)
        return Prepared(engine_request, builder, adapter, None, None)

    def _read_scheduling(self, request: Request, call_id: int, arrival_time: float) -> dict[str, Any]:
        key, timeout = request.fairness_key, request.timeout
        return {
            "salts": _read_salts(request.cache_salt, self._epoch),
            "priority": checks.number("priority", request.priority, 0, 1),
            "fairness_key": call_id if key is None else checks.text("fairness_key", key),
            "arrival_time": arrival_time,
            "deadline": None if timeout is None else arrival_time + checks.positive("timeout", timeout),
        }

    def later_draft(self, request: EngineRequest | None, tokens: Any, logits: Any) -> Draft | None:
        """Checks a draft for a request that is already submitted. `request` is None if it has since ended."""
        vocab_size = (request and request.sampling.vocab_size) or self._vocab_size
        drafts = self._readers.of(self._adapters.text_config("lora", None), vocab_size).drafts
        threshold, beams = (request.acceptance_threshold, request.beams) if request else (None, None)
        return drafts.read(tokens, logits, threshold, beams=beams is not None)

    def _read_with_images(
        self,
        request: Request,
        media: Media,
        readers: Readers,
        soft: SoftPrompt | None,
        adapter: AdapterRef | None,
    ) -> CheckedPrompt:
        """No image is decoded until the prompt is known to fit."""
        assert self._vision is not None
        if adapter and adapter.unapplied:
            problem = f"its tensor {adapter.unapplied} changes the vision tower in a way that is not supported"
            raise RequestError(media.field, f"cannot be used with this adapter: {problem}; merge it into the model")
        salts = _read_salts(request.cache_salt, self._epoch)
        tokenizer, given = readers.params.require_tokenizer(media.field), request.prompt
        if isinstance(given, Mapping) and given.keys() == {"prompt"}:
            given = given["prompt"]
        if isinstance(given, str):
            tokens = readers.prompts.tokenize("prompt", self.images.expand_text(given, media), soft)
        else:
            tokens = self.images.expand_tokens(readers.prompts.tokenize("prompt", given, soft), media, tokenizer)
        prompt = readers.prompts.check("prompt", readers.prompts.prepend_soft_ids(tokens, soft), request, soft)
        placed = self.images.place(prompt.tokens, media, tokenizer, scope=tuple(salts.values()))
        return with_images(prompt, placed, self._vision, adapter.key if adapter else None, salts)

    def _prediction(self, value: Any, readers: Readers) -> list[int]:
        """A prediction is only a hint, so it is truncated to the context length rather than refused."""
        most = self._max_model_len
        if isinstance(value, str):
            tokenizer = readers.params.require_tokenizer("prediction")
            value = tokenizer.encode(
                value[: most * _CHARACTERS_IN_A_TOKEN], add_special_tokens=False, field="prediction"
            )
        return checks.token_ids("prediction", checks.items("prediction", value, "token ids")[:most], readers.vocab_size)

    def _chain(self, request: Request, call_id: int) -> ProcessorChain | None:
        own = read_processors(request.params)
        batched = checks.flag("apply_batched_logits_processor", request.params.apply_batched_logits_processor)
        if batched and not self._can_batch:
            raise RequestError("apply_batched_logits_processor", "needs the engine option batched_logits_processor")
        return ProcessorChain(own, batched, request.client_id, call_id) if own or batched else None

    def _find_adapters(
        self, request: Request, loras: dict[int, Adapter]
    ) -> tuple[AdapterRef | None, SoftPrompt | None]:
        """Finds the LoRA and the soft prompt. A prompt-tuning folder may be in either field, to allow both at once."""
        field, table = "prompt_embedding_table", request.prompt_embedding_table
        found: AdapterRef | SoftPrompt | None = None
        if isinstance(request.lora, LoRA):
            found = self._adapters.open_task("lora", request.lora, loras)
        elif request.lora is not None:
            found = self._adapters.find("lora", request.lora)
        if table is None:
            return (None, found) if isinstance(found, SoftPrompt) else (found, None)
        if isinstance(found, SoftPrompt):
            raise RequestError(field, "cannot be combined with a prompt-tuning adapter in lora")
        if not isinstance(table, str | os.PathLike):
            return found, SoftPrompt(self._readers.base.prompts.read_table(field, table), leads=False)
        if not isinstance(soft := self._adapters.find(field, table), SoftPrompt):
            raise RequestError(field, "names a LoRA adapter, which belongs in lora")
        return found, soft


def _short_length(prompt: CheckedPrompt, short_context: int) -> int:
    """The most tokens for which short-context RoPE applies. As in transformers, the highest position decides."""
    if not prompt.inputs or not (positions := prompt.inputs.positions):
        return short_context
    return len(positions) + short_context - 1 - positions[-1] if max(positions) < short_context else 0


def _read_salts(value: Any, epoch: bytes) -> dict[int, bytes]:
    salts = {} if value is None else value if isinstance(value, Mapping) else {0: value}
    if not all(isinstance(salt, str) for salt in salts.values()):
        raise RequestError("cache_salt", "must be a string, or map prompt indices to strings")
    digests = {
        checks.integer("cache_salt", index, 0, 2**31 - 1): hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        for index, salt in salts.items()
    }
    return digests | {0: epoch + digests.get(0, b"")} if epoch else digests


def _read_markup(value: Any) -> tuple[Markup, ...]:
    listed = checks.items("markup", value, "Markup")
    for each in listed:
        if not isinstance(each, Markup):
            raise RequestError("markup", f"must list Markup, not {checks.brief(each)}")
        checks.text("markup", each.opener)
        checks.text("markup", each.closer or each.opener)
        checks.text("markup", each.ending or each.opener)
    return tuple(
        Markup(each.opener, each.closer or "", bool(each.leading), bool(each.opened), each.ending or "")
        for each in listed
    )


def _read_watermark(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if len(pair := checks.items("watermark", value, "two numbers")) != 2:
        raise RequestError("watermark", f"must be (gamma, delta), not {checks.brief(value)}")
    return checks.number("watermark", pair[0], 0, 1), checks.number("watermark", pair[1], 0, 1000)
