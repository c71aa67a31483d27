"""Each slot's sampling settings and rules, on the device."""

import hashlib
import struct
from itertools import accumulate, chain

import numpy as np
import torch

from headlong.kernels.data import SlotRules, SlotSettings
from headlong.runner.arena import Arena, floats, ints
from headlong.runner.transfers import upload
from headlong.types import sampling
from headlong.types.sampling import MAX_FORCED, MAX_WORD_TOKENS, sample_seed
from headlong.types.steps import Admission

_TINY, _HUGE = 1e-20, 1e20  # the range within which float32 can divide and multiply logits


class SamplingTables:
    settings: SlotSettings
    rules: SlotRules

    def __init__(self, seqs: int, vocab_size: int, device: torch.device) -> None:
        whole, real = ints(seqs), floats(seqs)
        self._arena = Arena(
            device,
            SlotSettings(
                **dict.fromkeys(("ruled", "filtered", "exposed", "top_k", "num_logprobs", "num_candidates"), whole),
                **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), real),
                noise_key=ints(seqs, 2),
            ),
            SlotRules(
                **dict.fromkeys(("edited", "masked", "biased", "ngram_size", "top_p_reset_id"), whole),
                **dict.fromkeys(
                    ("num_words", "num_openers", "opening", "num_stop_tokens", "min_tokens", "relative_frequency"),
                    whole,
                ),
                **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), real),
                **dict.fromkeys(("beam_temperature", "top_p_decay", "top_p_min"), real),
                word_tokens=ints(seqs, MAX_WORD_TOKENS),
                word_starts=ints(seqs, MAX_WORD_TOKENS + 1),
                forced=ints(seqs, 2 * MAX_FORCED),
                timestamps=ints(seqs, 3),
                bias=floats(seqs, vocab_size),
            ),
        )
        self.settings, self.rules = self._arena.groups

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            self._write_settings(admission.slot, admission.sampling, admission.choice)
            if admission.sampling.rules:
                self._write_rules(admission.slot, admission.sampling.rules)
        self._arena.flush()

    def _write_settings(self, slot: int, wanted: sampling.Sampling, choice: int) -> None:
        self._write(
            self.settings,
            slot,
            wanted,
            ruled=wanted.rules is not None,
            exposed=wanted.rules is not None and wanted.rules.exposed,
            num_logprobs=max(-1 if count is None else count for count in (wanted.logprobs, wanted.prompt_logprobs)),
        )
        self._arena.write(self.settings.noise_key, noise_key(wanted.seed, choice), slot)

    def _write_rules(self, slot: int, wanted: sampling.Rules) -> None:
        words = [[token] for token in wanted.openers + wanted.stop_tokens] + wanted.bad_words
        biased = bool(wanted.bias or wanted.dense_bias or wanted.allowed)
        forced = list(chain.from_iterable(wanted.forced.items()))
        counts = {"num_openers": len(wanted.openers), "num_stop_tokens": len(wanted.stop_tokens)}
        masked = wanted.masked or wanted.budgeted
        self._write(self.rules, slot, wanted, masked=masked, biased=biased, num_words=len(words), **counts)
        self._arena.write(self.rules.word_tokens, list(chain.from_iterable(words)), slot)
        self._arena.write(self.rules.word_starts, list(accumulate(map(len, words), initial=0)), slot)
        self._arena.write(self.rules.forced, forced + [-1] * (2 * MAX_FORCED - len(forced)), slot)
        self._arena.write(self.rules.timestamps, wanted.timestamps or (0, 0, 0), slot)
        if biased:
            bias = np.full(self.rules.bias.shape[1], -np.inf if wanted.allowed else 0, np.float32)
            bias[wanted.allowed] = 0
            bias[list(wanted.bias)] += np.array(list(wanted.bias.values()), np.float32)
            if wanted.dense_bias:
                bias[: len(wanted.dense_bias) // bias.itemsize] += np.frombuffer(wanted.dense_bias, np.float32)
            upload(self.rules.bias[slot], bias)

    def _write(self, group: SlotSettings | SlotRules, slot: int, wanted: object, **derived: float) -> None:
        """Writes each of the group's single numbers: the `derived` one, or else the attribute of the same name."""
        for name, tensor in zip(group._fields, group, strict=True):
            if tensor.ndim == 1:
                value = derived[name] if name in derived else getattr(wanted, name)
                self._arena.write(tensor, [_clamp(value) if tensor.is_floating_point() else value], slot)


def noise_key(seed: int, choice: int) -> tuple[int, ...]:
    """A sample's key for the Gumbel noise: two int32, uncorrelated even for neighbouring seeds and choices."""
    key = sample_seed(seed, choice).to_bytes(16, "little")
    return struct.unpack("<ii", hashlib.blake2b(key, digest_size=8).digest())


def _clamp(value: float) -> float:
    """Clamps a nonzero value's magnitude, so that float32 rounds it neither to 0 nor to infinity."""
    return value and min(max(abs(value), _TINY), _HUGE) * (1 if value > 0 else -1)
