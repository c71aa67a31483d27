"""How a sequence's tokens are chosen, as the device needs to know it. Arrays are float32 bytes."""

import hashlib
import struct
from typing import NamedTuple

from msgspec import Struct

MAX_LOGPROBS = 20
MAX_BEAM_WIDTH = 128
MAX_CANDIDATES = 2 * MAX_BEAM_WIDTH
MAX_WORD_TOKENS = 16384  # in a request's `openers`, `stop_tokens` and `bad_words` together
MAX_FORCED = 16  # entries of `Rules.forced`


def sample_seed(seed: int, choice: int) -> int:
    """The seed of sample number `choice`. A request for one sample with that seed gives the same output."""
    if not choice:
        return seed
    return int.from_bytes(hashlib.blake2b(struct.pack("<QQ", seed, choice), digest_size=8).digest())


class Timestamps(NamedTuple):
    """Whisper's rules: text lies between two timestamps, and one is forced if together they outweigh any text token."""

    zero: int  # the first timestamp's id; the id before it, the no-timestamps token, is banned
    end_id: int  # the first id that is not text
    most_initial: int  # how far from zero the output may start


class Rules(Struct, frozen=True, kw_only=True):
    """What changes a sequence's logits before they are filtered and sampled, in this order."""

    edited: bool = False  # by a logits processor, on the host
    beam_temperature: float = 0.0  # if set, the rest apply to log-probs at this temperature
    bias: dict[int, float] = {}
    dense_bias: bytes | None = None  # [vocab]
    allowed: list[int] = []  # if there are any, all other tokens have a bias of minus infinity
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    relative_frequency: bool = False  # a token's share of the prompt and output, instead of its count in the output
    ngram_size: int = 0
    bad_words: list[list[int]] = []
    openers: list[int] = []  # transformers' begin_suppress_tokens: banned at the output index `opening`
    opening: int = 0
    stop_tokens: list[int] = []  # banned until there are `min_tokens`
    min_tokens: int = 0
    masked: bool = False  # by a grammar, on the host
    budgeted: bool = False  # masked by a thinking budget, but only in the steps that may reach it
    timestamps: Timestamps | None = None
    forced: dict[int, int] = {}  # tokens by output index, whatever the rules above say
    top_p_decay: float = 1.0
    top_p_min: float = 0.0
    top_p_reset_id: int = -1
    exposed: bool = False  # log-probs are those after the rules, temperature and filters, not the raw ones


class Sampling(Struct, frozen=True, kw_only=True):
    vocab_size: int | None = None  # its adapter's, if that differs from the model's
    rules: Rules | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    num_candidates: int = 0  # a beam reports this many of its best tokens instead of a sample
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    returns_logits: bool = False
    returns_prompt_logits: bool = False

    @property
    def filtered(self) -> bool:
        decays = self.rules is not None and self.rules.top_p_decay < 1
        return self.temperature > 0 and (
            self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.typical_p < 1 or decays
        )

    @property
    def guided(self) -> bool:
        """It has a grammar or a logits processor, so the host must see each token before the next is sampled."""
        return self.rules is not None and (self.rules.edited or self.rules.masked)

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.returns_prompt_logits
