"""Rotary position embeddings (RoPE). Each kind of scaling is a class, tagged with its `rope_type`.

Some kinds have one set of frequencies for sequences within the original context, and another throughout longer ones. A
table then holds both, and a short sequence's positions are shifted into the second part. Cached keys cannot be rotated
again, so a sequence that outgrows the original context is prefilled anew.
"""

import math
from typing import Annotated, NamedTuple, TypeAlias, get_args

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive: TypeAlias = Annotated[float, Meta(gt=0)]


class Lengths(NamedTuple):
    context: int  # the length for which the rotary frequencies are computed, whatever the KV cache's size
    positions: int  # how many positions a token may have
    short_context: int = 0  # a sequence within it has other frequencies, and its positions are shifted by `positions`

    @property
    def table_rows(self) -> int:
        return self.positions + self.short_context


class Context(NamedTuple):
    """The sequence lengths that a model's position encoding allows."""

    usual: int  # the default for `max_model_len`
    longest: int  # the most that it may be
    short: int = 0  # up to this length a sequence has other RoPE frequencies; 0 if all lengths have the same
    embeddable: float = math.inf  # how many positions the model can embed at all, however poor its output there


class _Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type", forbid_unknown_fields=True):
    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    max_position_embeddings: int = 2048  # the model's
    original_max_position_embeddings: Annotated[int, Meta(gt=1)] = 2048  # before its context was extended

    @property
    def context(self) -> Context:
        return Context(self.max_position_embeddings, self.max_position_embeddings)

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def check(self, head_dim: int) -> None:
        if (dim := self.rotary_dim(head_dim)) % 2 or not dim:
            raise ValueError(f"the rotary part of head_dim must be even and positive, not {dim}")

    def rotations(self, head_dim: int, lengths: Lengths, device: torch.device) -> Tensor:
        """[lengths.table_rows, rotary dimensions]: cosines, then sines."""
        dim, short = self.rotary_dim(head_dim), lengths.short_context
        parts = [self._angles(dim, max(lengths.context, short + 1), lengths.positions, device)]
        angles = torch.cat([*parts, self._angles(dim, short, short, device)] if short else parts)
        return torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(self._gain())

    def query_gains(self, beta: float, lengths: Lengths, device: torch.device) -> Tensor | None:
        """[lengths.table_rows]: 1 + beta * ln(1 + the whole original contexts before a position), as in Llama 4."""
        if not beta or lengths.positions <= self.original_max_position_embeddings:
            return None
        positions = torch.cat([torch.arange(lengths.positions), torch.arange(lengths.short_context)])
        return (1 + beta * (positions // self.original_max_position_embeddings).float().log1p()).to(device)

    def _angles(self, dim: int, length: int, num_positions: int, device: torch.device) -> Tensor:
        """The angles for a sequence of this length. They are rounded to float32, as in training."""
        frequencies = self._scale(1.0 / self._base(dim, length) ** (torch.arange(0, dim, 2).float() / dim), length)
        return torch.outer(torch.arange(num_positions, device=device).float(), frequencies.to(device))

    def _base(self, dim: int, length: int) -> float:
        return self.rope_theta

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        return frequencies

    def _gain(self) -> float:
        return 1.0


class DefaultRope(_Rope, frozen=True, tag="default"):
    pass


class LinearRope(_Rope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        return frequencies / self.factor


class ProportionalRope(_Rope, frozen=True, kw_only=True, tag="proportional"):
    """Pairs and frequencies span the whole head. `partial_rotary_factor` is the share of the pairs that turn."""

    factor: Positive = 1.0

    def rotary_dim(self, head_dim: int) -> int:
        return head_dim

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        turning = int(len(frequencies) * self.partial_rotary_factor)
        return frequencies / self.factor * (torch.arange(len(frequencies)) < turning)


class DynamicRope(_Rope, frozen=True, kw_only=True, tag="dynamic"):
    factor: Annotated[float, Meta(ge=1, le=4096)]

    @property
    def context(self) -> Context:
        trained = self.max_position_embeddings
        return Context(trained, int(trained * self.factor), short=trained)

    def _base(self, dim: int, length: int) -> float:
        stretch = self.factor * max(length / self.max_position_embeddings, 1) - (self.factor - 1)
        return float(self.rope_theta * stretch ** (dim / max(dim - 2, 1)))


class Llama3Rope(_Rope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        # Pairs that turn often within the original context keep their frequency; slow ones are stretched.
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class _Extended(_Rope, frozen=True, kw_only=True):
    factor: Annotated[float, Meta(gt=0, le=4096)] | None = None
    attention_factor: Positive | None = None  # for cosines and sines, instead of the one that the factor implies

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class YarnRope(_Extended, frozen=True, kw_only=True, tag="yarn"):
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    # These two are from YaRN's reference code. transformers reads neither.
    attn_factor: Positive = 1.0  # multiplies the gain that the factor implies
    extrapolation_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0

    @property
    def context(self) -> Context:
        extended = max(self.max_position_embeddings, int(self.original_max_position_embeddings * self.stretch))
        return Context(extended, extended)

    def magnitude(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(max(self.stretch, 1)) + 1

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        # As for Llama 3, but blended by the pair's number: from the one that makes `beta_fast` turns to `beta_slow`.
        pairs, circles = len(frequencies), self.original_max_position_embeddings / (2 * math.pi)
        low, high = (pairs * math.log(circles / turns, self.rope_theta) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        stretched = ((torch.arange(pairs).float() - low) / (high - low or 0.001)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.stretch, stretched)

    def _gain(self) -> float:
        implied = self.magnitude(1)
        if self.mscale and self.mscale_all_dim:
            implied = self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)
        return self.attention_factor or implied * self.attn_factor


class LongRope(_Extended, frozen=True, kw_only=True, tag="longrope"):
    short_factor: list[Positive]
    long_factor: list[Positive]

    @property
    def context(self) -> Context:
        short = 0 if self.short_factor == self.long_factor else self.original_max_position_embeddings
        return super().context._replace(short=short)

    def check(self, head_dim: int) -> None:
        super().check(head_dim)
        pairs = self.rotary_dim(head_dim) // 2
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"short_factor and long_factor must each have {pairs} values")

    def _scale(self, frequencies: Tensor, length: int) -> Tensor:
        is_long = length > self.original_max_position_embeddings
        return frequencies / torch.tensor(self.long_factor if is_long else self.short_factor, dtype=torch.float32)

    def _gain(self) -> float:
        return self.attention_factor or math.sqrt(
            1 + math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        )


Rope: TypeAlias = DefaultRope | LinearRope | ProportionalRope | DynamicRope | Llama3Rope | YarnRope | LongRope
ROPE_TYPES = [kind.__struct_config__.tag for kind in get_args(Rope)]
