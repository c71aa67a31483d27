"""The ops, as calls into the native module. Each makes its output, and runs at once or joins a recording."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import headlong.kernels.cpu._native as _native
from headlong.kernels.cpu.memory import Buffers, WeightMemory, lazy_tensor
from headlong.kernels.cpu.recording import OnlyViews, Recording
from headlong.kernels.data import (
    Adapters,
    Batch,
    Candidates,
    Draws,
    Entries,
    KVCache,
    Matrix,
    Moves,
    Rows,
    Rules,
    Samples,
    Scores,
    Settings,
    Slots,
    TopLogprobs,
)
from headlong.kernels.interface import Kernels

_PANEL: int = _native.PANEL


def usable_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return list(_native.usable_isas())


class CpuKernels(Kernels):
    device = torch.device("cpu")
    dtype = torch.float32
    page_size = _PANEL

    def __init__(self, threads: int, isa: str | None = None) -> None:
        self.threads = threads
        self.isa = isa or usable_isas()[0]
        self._machine = _native.Machine(threads, self.isa)
        self._weights = WeightMemory()
        self._buffers = Buffers()
        self._recorded: list[Any] | None = None

    def record(self, work: Callable[[], None]) -> Recording:
        """Notes the ops that `work` calls, without running them. They must all have the same rows."""
        calls = self._recorded = []
        try:
            with OnlyViews():
                work()
        finally:
            self._recorded = None
        return Recording(self._machine, calls)

    def pack(self, weight: Tensor, quantization: str | None = None) -> Matrix:
        out, width = weight.shape
        panels = -(-out // _PANEL)
        if quantization == "int8":
            data = self._weights.allocate((panels, -(-width // _native.BLOCK), _native.INT8_BLOCK_BYTES), torch.int8)
        elif quantization is None:
            data = self._weights.allocate((panels, width, _PANEL), weight.dtype)
        else:
            raise NotImplementedError(f"the CPU kernels have no {quantization} weights")
        matrix, weight = Matrix(data, out, width), weight.contiguous()
        self._issue(self._machine.pack(weight, matrix))
        return matrix

    def allocate_cache(self, layers: int, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        keys = lazy_tensor((layers, pages, heads, head_dim, _PANEL), dtype)
        values = lazy_tensor((layers, pages, heads, _PANEL, _whole_panels(head_dim)), dtype)
        return KVCache(keys.transpose(-1, -2), values[..., :head_dim])

    def allocate(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return lazy_tensor((rows, _whole_panels(width)), dtype or self.dtype)[:, :width]

    def embed(self, tokens: Tensor, table: Matrix, others: Tensor | None = None) -> Tensor:
        out = self._output(len(tokens), table.in_features)
        self._issue(self._machine.embed(tokens, table, others, out), len(out))
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
        shape = len(x), _whole_panels(weight.out_features)
        panels = self._output(*shape) if out is None else out.as_strided(shape, out.stride())
        self._issue(self._machine.linear(x, weight, bias, panels), len(x))
        return panels[:, : weight.out_features]

    def adapt(self, x: Tensor, out: Tensor, adapters: Adapters, first_target: int, widths: tuple[int, ...]) -> None:
        self._issue(self._machine.adapt(x, out, adapters, first_target, list(widths)), len(x))

    def rms_norm(self, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._output(*stream.shape)
        self._issue(self._machine.rms_norm(stream, update, weight, eps, out), len(out))
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        out = self._output(len(x), x.shape[1] // 2)
        self._issue(self._machine.gated_silu(x, out), len(x))
        return out

    def rotate_and_cache(self, qkv: Tensor, rotations: Tensor, rows: Rows, cache: KVCache) -> None:
        self._issue(self._machine.rotate_and_cache(qkv, rotations, rows, cache), len(qkv))

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        out = self._output(*queries.shape)
        self._issue(self._machine.attention(queries, cache, batch, scale, out), len(out))
        return out

    def gather(self, slots: Slots, entries: Entries, positions: Tensor, rows: Rows, draws: Draws) -> None:
        self._issue(self._machine.gather(slots, entries, positions, rows, draws), len(rows.token))

    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        self._issue(self._machine.scatter_rows(x, targets, out), len(x))

    def apply_rules(
        self, logits: Tensor, slots: Slots, draws: Draws, settings: Settings, rules: Rules, scores: Scores
    ) -> None:
        self._issue(self._machine.apply_rules(logits, draws, settings, scores, slots, rules), len(logits))

    def find_bands(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores) -> None:
        self._issue(self._machine.find_bands(logits, draws, settings, scores), len(logits))

    def expose_scores(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores) -> None:
        self._issue(self._machine.expose_scores(logits, draws, settings, scores), len(logits))

    def sample(self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores, out: Samples) -> None:
        self._issue(self._machine.sample(logits, draws, settings, scores, out), len(logits))

    def list_candidates(
        self, logits: Tensor, draws: Draws, settings: Settings, scores: Scores, samples: Samples, out: Candidates
    ) -> None:
        self._issue(self._machine.list_candidates(logits, draws, settings, scores, samples, out), len(logits))

    def top_logprobs(
        self, logits: Tensor, draws: Draws, settings: Settings, samples: Samples, out: TopLogprobs
    ) -> None:
        self._issue(self._machine.top_logprobs(logits, draws, settings, samples, out), len(logits))

    def commit(self, slots: Slots, entries: Entries, samples: Samples, moves: Moves) -> None:
        self._issue(self._machine.commit(slots, entries, samples, moves))

    def move_cells(self, cache: KVCache, moves: Moves, num_groups: Tensor) -> None:
        self._issue(self._machine.move_cells(cache, moves, num_groups))

    def _output(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.dtype) if self._recorded is None else self._buffers.take(rows, width)

    def _issue(self, call: Any, rows: int = 0) -> None:
        if self._recorded is None:
            Recording(self._machine, [call]).run(rows)
        else:
            self._recorded.append(call)


def _whole_panels(size: int) -> int:
    return -(-size // _PANEL) * _PANEL
