"""Checks `SamplingParams`, and splits them into what the sampler and the scheduler each need."""

import dataclasses
import functools
import inspect
import math
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from headlong.api import checks
from headlong.inputs.text.constraints import Constraint, find_constraint
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.messages import BeamOptions, Stops
from headlong.types.options import EngineOptions
from headlong.types.requests import RequestOutputKind, SamplingParams
from headlong.types.sampling import MAX_BEAM_WIDTH, MAX_CANDIDATES, MAX_LOGPROBS, MAX_WORD_TOKENS, Rules, Sampling

MAX_SAMPLES = 1024
MAX_STOPS = 256  # stop strings, and separately stop words; the step loop searches for each
_MAX_BIAS = 1e30
_PRIORITY_RANGE = 2**52  # within it, every integer has a float of its own between 0 and 1
_TOO_MANY_BANS = f"comes to too many banned tokens, and the limit is {MAX_WORD_TOKENS}"


class ParamsReader:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(id for id in eos_ids if id < vocab_size)

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(field, "cannot be text: this model has no tokenizer.json")
        return self._tokenizer

    def stops(self, params: SamplingParams) -> Stops:
        strings = [params.stop] if isinstance(params.stop, str) else checks.items("stop", params.stop, "strings")
        words = checks.items("stop_words", params.stop_words, "token sequences")
        for field, listed in (("stop", strings), ("stop_words", words)):
            if len(listed) > MAX_STOPS:
                raise RequestError(field, f"has {len(listed)} entries, and the limit is {MAX_STOPS}")
        if strings:
            self.require_tokenizer("stop")
        if not checks.flag("detokenize", params.detokenize) and strings:
            raise RequestError("stop", "is sought in the text, so it cannot be combined with detokenize=False")
        self._token("pad_id", params.pad_id)
        end_id = self._token("end_id", params.end_id)
        eos_ids = self._eos_ids if end_id is None else frozenset({end_id})
        return Stops(
            eos_ids=frozenset() if checks.flag("ignore_eos", params.ignore_eos) else eos_ids,
            token_ids=frozenset(checks.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)),
            words=tuple(self._word("stop_words", word) for word in words),
            strings=tuple(checks.text("stop", string) for string in strings),
            min_tokens=min(checks.integer("min_tokens", params.min_tokens, 0), 2**30),
            skip_special_tokens=checks.flag("skip_special_tokens", params.skip_special_tokens),
        )

    def constraint(self, params: SamplingParams) -> Constraint | None:
        if constraint := find_constraint(params):
            self.require_tokenizer(constraint.field)
        return constraint

    def sampling(
        self, params: SamplingParams, stops: Stops, *, beam_width: int, edited: bool, masked: bool
    ) -> Sampling:
        temperature = checks.number("temperature", params.temperature, 0)
        top_k = checks.integer("top_k", params.top_k, -1)
        stop_tokens, beam_temperature, num_candidates = stops.eos_ids | stops.token_ids, 0.0, 0
        if beam_width > 1:  # the temperature is applied to the beams' scores, so the filters must not apply it again
            beam_temperature, temperature = temperature or 1.0, 1.0
            num_candidates = min(beam_width + max(beam_width, len(stop_tokens)), MAX_CANDIDATES, self._vocab_size)
        seed = checks.integer("seed", params.seed, -(2**63), 2**64 - 1) if has_seed(params) else secrets.randbits(64)
        rules = self._rules(params, stops, beam_temperature, edited=edited, masked=masked)
        return Sampling(
            rules=None if rules == Rules() else rules,
            temperature=temperature,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=checks.positive("top_p", params.top_p, 1),
            min_p=checks.number("min_p", params.min_p, 0, 1),
            typical_p=checks.positive("typical_p", params.typical_p, 1),
            seed=seed % 2**64,
            num_candidates=num_candidates,
            logprobs=self._logprobs("logprobs", params.logprobs),
            prompt_logprobs=self._logprobs("prompt_logprobs", params.prompt_logprobs),
            returns_logits=checks.flag("return_generation_logits", params.return_generation_logits),
            returns_prompt_logits=checks.flag("return_context_logits", params.return_context_logits),
        )

    def _rules(
        self, params: SamplingParams, stops: Stops, beam_temperature: float, *, edited: bool, masked: bool
    ) -> Rules:
        stop_tokens = sorted(stops.eos_ids | stops.token_ids) if stops.min_tokens else []
        bad_words = self._bad_words(params.bad_words)
        if (size := len(stop_tokens) + sum(map(len, bad_words))) > MAX_WORD_TOKENS:
            field = "bad_words" if bad_words else "stop_token_ids"
            raise RequestError(field, f"comes to {size} banned tokens, and the limit is {MAX_WORD_TOKENS}")
        decay = checks.positive("top_p_decay", params.top_p_decay, 1)
        least = checks.positive("top_p_min", params.top_p_min, 1)
        reset_id = self._token("top_p_reset_id", params.top_p_reset_id)
        if decay < 1 and least > checks.positive("top_p", params.top_p, 1):
            raise RequestError("top_p_min", f"is {least}, above the top_p that decays to it")
        return Rules(
            edited=edited,
            beam_temperature=beam_temperature,
            bias=self._logit_bias(params.logit_bias),
            dense_bias=self._embedding_bias(params.embedding_bias),
            allowed=self._allowed(params.allowed_token_ids),
            repetition_penalty=checks.positive("repetition_penalty", params.repetition_penalty),
            presence_penalty=checks.number("presence_penalty", params.presence_penalty),
            frequency_penalty=checks.number("frequency_penalty", params.frequency_penalty),
            relative_frequency=checks.flag("relative_frequency_penalty", params.relative_frequency_penalty),
            ngram_size=min(checks.integer("no_repeat_ngram_size", params.no_repeat_ngram_size, 0), 2**30),
            bad_words=bad_words,
            stop_tokens=stop_tokens,
            min_tokens=stops.min_tokens if stop_tokens else 0,
            masked=masked,
            exposed=checks.one_of("logprobs_mode", params.logprobs_mode, ("raw", "processed")) == "processed",
            top_p_decay=decay,
            top_p_min=least if decay < 1 else 0.0,
            top_p_reset_id=reset_id if decay < 1 and reset_id is not None else -1,
        )

    def _logit_bias(self, bias: Any) -> dict[int, float]:
        if bias is None:
            return {}
        if not isinstance(bias, Mapping):
            raise RequestError("logit_bias", f"must map token ids to numbers, not be {checks.brief(bias)}")
        # JSON has only strings for keys.
        keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias]
        values = [
            -math.inf if _is_ban(value) else checks.number("logit_bias", value, -_MAX_BIAS, _MAX_BIAS)
            for value in bias.values()
        ]
        return dict(zip(checks.token_ids("logit_bias", keys, self._vocab_size), values, strict=True))

    def _embedding_bias(self, value: Any) -> bytes | None:
        if value is None:
            return None
        bias = checks.float_array("embedding_bias", value)
        if bias.shape not in ((self._vocab_size,), (1, self._vocab_size)):
            raise RequestError("embedding_bias", f"must have the shape [{self._vocab_size}], not {list(bias.shape)}")
        if not np.all(bias <= _MAX_BIAS):
            raise RequestError("embedding_bias", f"holds NaN, or a value above {_MAX_BIAS}")
        return bias.tobytes()

    def _allowed(self, value: Any) -> list[int]:
        allowed = sorted(set(checks.token_ids("allowed_token_ids", value, self._vocab_size)))
        if value is not None and not allowed:
            raise RequestError("allowed_token_ids", "is empty, which would leave no token to choose")
        return allowed

    def _bad_words(self, value: Any) -> list[list[int]]:
        listed = checks.items("bad_words", value, "strings or token sequences")
        if len(listed) > MAX_WORD_TOKENS:
            raise RequestError("bad_words", f"has {len(listed)} entries, and the limit is {MAX_WORD_TOKENS} tokens")
        words: set[tuple[int, ...]] = set()
        encode, size = functools.cache(self._encode_bad_word), 0
        for word in listed:
            encodings = encode(word) if isinstance(word, str) else [word]
            new = {tuple(self._word("bad_words", tokens)) for tokens in encodings} - words
            if (size := size + sum(map(len, new))) > MAX_WORD_TOKENS:
                raise RequestError("bad_words", _TOO_MANY_BANS)
            words |= new
        return [list(word) for word in sorted(words)]

    def _encode_bad_word(self, word: str) -> list[list[int]]:
        tokenizer, bare = self.require_tokenizer("bad_words"), checks.text("bad_words", word).lstrip(" ")
        texts = {word, bare or word, " " + bare}
        try:
            return [tokenizer.encode(text, add_special_tokens=False, limit=MAX_WORD_TOKENS) for text in texts]
        except ContextLengthError:
            raise RequestError("bad_words", _TOO_MANY_BANS) from None

    def _word(self, field: str, value: Any) -> list[int]:
        if not (word := checks.token_ids(field, value, self._vocab_size)):
            raise RequestError(field, "holds an empty word")
        return word

    def _token(self, field: str, value: Any) -> int | None:
        return None if value is None else checks.integer(field, value, 0, self._vocab_size - 1)

    def _logprobs(self, field: str, value: Any) -> int | None:
        value = 1 if value is True else value
        return None if value is None else checks.integer(field, value, 0, min(MAX_LOGPROBS, self._vocab_size))


def has_seed(params: SamplingParams) -> bool:
    return params.seed is not None and not (isinstance(params.seed, int | np.integer) and params.seed == -1)


def read_widths(params: SamplingParams) -> tuple[int, int, BeamOptions | None]:
    """Returns how many sequences run, how many are returned, and the options if it is a beam search."""
    beam_width = checks.integer("beam_width", params.beam_width, 1, MAX_BEAM_WIDTH)
    n = checks.integer("n", params.n, 1, MAX_SAMPLES)
    best_of = n if params.best_of is None else checks.integer("best_of", params.best_of, n, MAX_SAMPLES)
    early_stopping: Literal["at_once", "heuristic", "never"] = "never"
    if isinstance(params.early_stopping, bool):
        early_stopping = "at_once" if params.early_stopping else "heuristic"
    elif not isinstance(params.early_stopping, str) or params.early_stopping != "never":
        raise RequestError(
            "early_stopping", f"must be True, False or 'never', not {checks.brief(params.early_stopping)}"
        )
    options = BeamOptions(
        length_penalty=checks.number("length_penalty", params.length_penalty, -32, 32),  # a power that cannot overflow
        early_stopping=early_stopping,
        diversity_rate=checks.number("beam_search_diversity_rate", params.beam_search_diversity_rate, 0, 1e6),
    )
    if beam_width == 1:
        return best_of, n, None
    if n > beam_width:
        raise RequestError("n", f"is {n}, but there are only beam_width={beam_width} beams to return")
    if best_of not in (n, beam_width):
        raise RequestError("best_of", f"is {best_of}, but with beams the best of beam_width={beam_width} are returned")
    return beam_width, n, options


def read_output_kind(params: SamplingParams, streaming: Any) -> RequestOutputKind:
    if not isinstance(kind := params.output_kind, RequestOutputKind | None):
        raise RequestError("output_kind", f"must be a RequestOutputKind, not {checks.brief(kind)}")
    return (kind or RequestOutputKind.DELTA) if checks.flag("streaming", streaming) else RequestOutputKind.FINAL_ONLY


def priority_from_rank(rank: Any) -> float:
    """From vLLM's integer, of which lower goes first and 0 is the default, to `Request.priority`."""
    if checks.number("priority", rank) % 1:
        raise RequestError("priority", f"must be an integer, not {rank}; lower goes first")
    return 0.5 - min(max(int(rank), 1 - _PRIORITY_RANGE), _PRIORITY_RANGE - 1) / (2 * _PRIORITY_RANGE)


def read_processors(params: SamplingParams) -> list[Callable[..., Any]]:
    given = params.logits_processor
    listed = [given] if callable(given) else checks.items("logits_processor", given, "callables")
    for processor in listed:
        if problem := find_signature_problem(processor):
            raise RequestError("logits_processor", problem)
    return listed


def find_signature_problem(processor: Any) -> str | None:
    try:
        inspect.signature(processor).bind(*range(4))
    except TypeError:
        return f"must be callable as (request id, logits, tokens, client id), and {checks.brief(processor)} is not"
    except ValueError:  # a native function may have no signature
        pass
    return None


def changed_fields(settings: SamplingParams | EngineOptions) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    # The types are compared first, as a tensor cannot be compared with ==.
    return {
        field.name: value
        for field in dataclasses.fields(settings)
        if type(value := getattr(settings, field.name)) is not type(field.default) or value != field.default
    }


def _is_ban(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(value == -math.inf)
