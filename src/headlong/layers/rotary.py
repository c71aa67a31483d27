"""Rotary position embeddings. Each kind of scaling is a class, tagged with its `rope_type`."""

import math
from typing import Annotated, TypeAlias, get_args

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive: TypeAlias = Annotated[float, Meta(gt=0)]


class _Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type"):
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0

    def rotations(self, head_dim: int, num_positions: int, device: torch.device) -> Tensor:
        """[num_positions, head_dim]: cosines, then sines. The angles are rounded to float32, as in training."""
        frequencies = self._scale(1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim))
        angles = torch.outer(torch.arange(num_positions, device=device).float(), frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def _scale(self, frequencies: Tensor) -> Tensor:
        return frequencies


class DefaultRope(_Rope, frozen=True, tag="default"):
    pass


class LinearRope(_Rope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive

    def _scale(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class Llama3Rope(_Rope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def _scale(self, frequencies: Tensor) -> Tensor:
        # Pairs that turn often within the original context keep their frequency; slow ones are stretched.
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


Rope: TypeAlias = DefaultRope | LinearRope | Llama3Rope
ROPE_TYPES = [kind.__struct_config__.tag for kind in get_args(Rope)]
