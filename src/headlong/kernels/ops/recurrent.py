"""The ops of recurrent layers: linear attention (the gated delta rule, Mamba-2) and the short convolution.

Every token takes the same sequential update, in prefill, decoding or a draft. So no bit depends on where a step began.
A sequence's state lags behind its tokens: its last token and its draft are only *logged*, and the next step *folds* in
those that were accepted. So rejecting a token undoes nothing, and a draft costs a log entry for each node. Folding is
cheaper than writing a state, so a few steps in a row may fold the same tokens before one of them stores the result.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlong.kernels.data import PANEL, Batch, Entries, Folds, LayerState, Moves, Recurrence, Rows, Slots, whole_panels
from headlong.kernels.ops import Ops, op


class RecurrentOps(Ops):
    @op
    def plan_folds(self, slots: Slots, entries: Entries, rows: Rows, folds: Folds, previous: Tensor) -> None:
        """After `gather`, advances the `folds` of the step's slots, and fills `previous` as in `LayerState`."""
        previous[: len(rows.slot)] = -1
        for entry in range(int(entries.size)):
            slot, backlog, num_known, num_drafts, first_row = (int(x[entry]) for x in entries[1:6])
            first = int(rows.cell[first_row])
            certain = first + num_known - (num_known == backlog)  # a token that samples may have to run again
            stop = min(certain, int(folds.limit[slot]))
            folds.start[slot] = folds.stop[slot]
            if stop >= first and stop - folds.start[slot] > folds.lag[slot]:
                folds.stop[slot] = stop
            folds.checkpoint[slot] = folds.armed[slot] * (folds.armed[slot] <= stop)
            folds.armed[slot] -= folds.checkpoint[slot]
            root = first_row + num_known - 1
            previous[first_row + 1 : root + 1] = torch.arange(first_row, root)
            previous[root + 1 : root + 1 + num_drafts] = root + 1 + slots.draft_parents[slot, :num_drafts]

    @op
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState, batch: Batch, *, silu: bool
    ) -> Tensor:
        """A causal depthwise convolution. `weight` [taps, width] and `bias` are float32; the last tap is the row's own.

        The state is the inputs of the last taps - 1 tokens, and a log entry is one input.
        """
        (taps, width), out = weight.shape, torch.zeros_like(x)
        for step in _steps(state, batch):
            history = step.read_state((taps - 1) * width).view(-1, width)
            inputs = torch.cat([history, step.read_log(width), x[step.known].float()])  # from index start - taps + 1 on
            for row in step.rows:
                seen = torch.cat([inputs[: taps + step.index_of(row) - step.start], x[step.path_to(row)].float()])
                total = (seen[-taps:] * weight).sum(0) + (0 if bias is None else bias)
                out[row] = F.silu(total) if silu else total
            for index in range(step.start, step.end + 1):
                step.write_state(index, inputs[index - step.start :][: taps - 1])
            step.write_log(x)
        return out

    @op
    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        strengths: Tensor | None,
        recurrence: Recurrence,
        state: LayerState,
        batch: Batch,
    ) -> Tensor:
        """Linear attention. For each head, S = decay * S + key update^T, and the row's output is S^T query.

        Queries, keys and values are by head, and consecutive value heads share a query and a key. `steps` has a column
        for each head, or for each of its key's channels. The decay is exp(-rate * step size).

        With `strengths` [rows, heads] it is the gated delta rule: keys have a length of 1 and queries of 1 / sqrt(dim),
        and update = sigmoid(strength) * (value - (decay * S)^T key). Else it is Mamba-2's, step size * value.

        The state's layout is the back end's own. A log entry is a token's keys, decays and updates.
        """
        (_, key_heads, key_dim), (num_rows, heads, value_dim) = keys.shape, values.shape
        queries, keys, values = queries.float(), keys.float(), values.float()
        if strengths is not None:
            queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
            queries = queries * key_dim**-0.5
        sizes = (
            F.softplus(steps.float() + recurrence.step_bias).clamp(*recurrence.step_limits).view(num_rows, heads, -1)
        )
        decays, updates = torch.exp(-recurrence.rates[:, None] * sizes), torch.zeros_like(values)
        widths, out = [x[0].numel() for x in (keys, decays, updates)], torch.zeros_like(values)
        padded = whole_panels(value_dim)

        def per_head(x: Tensor) -> Tensor:
            return x.view(key_heads, key_dim, 1).repeat_interleave(heads // key_heads, dim=0)

        def fold(matrix: Tensor, key: Tensor, decay: Tensor, update: Tensor) -> Tensor:
            return decay.view(heads, -1, 1) * matrix + per_head(key) * update.view(heads, 1, -1)

        def run(matrix: Tensor, row: int) -> Tensor:
            if strengths is None:
                updates[row] = sizes[row] * values[row]
            else:
                recalled = (decays[row, :, :, None] * matrix * per_head(keys[row])).sum(1)
                updates[row] = strengths[row, :, None].float().sigmoid() * (values[row] - recalled)
            matrix = fold(matrix, keys[row], decays[row], updates[row])
            out[row] = (matrix * per_head(queries[row])).sum(1)
            return matrix

        for step in _steps(state, batch):
            stored = step.read_state(heads * key_dim * padded).view(heads, -1, key_dim, PANEL)
            matrices = [stored.transpose(1, 2).flatten(2)[..., :value_dim]]  # before each index from `start` on
            for logged in step.read_log(sum(widths)):
                matrices.append(fold(matrices[-1], *logged.split(widths)))
            after = {-1: matrices[-1]}
            for row in step.rows:
                after[row] = run(after[int(state.previous[row])], row)
            for index, matrix in enumerate(matrices + [after[row] for row in step.known], step.start):
                step.write_state(
                    index, F.pad(matrix, (0, padded - value_dim)).unflatten(2, (-1, PANEL)).transpose(1, 2)
                )
            step.write_log(torch.cat([x.flatten(1) for x in (keys, decays, updates)], dim=1))
        if recurrence.skip is not None:
            out += recurrence.skip[:, None] * values
        return out.flatten(1).to(self.dtype)

    @op
    def move_log(self, state: LayerState, entries: Entries, moves: Moves) -> None:
        """After a commit, runs each entry's moves on whole log entries, which start at the first layer's `state`."""
        for entry in range(int(entries.size)):
            slot = entries.slot[entry]
            pages, stop = state.page_table[slot], int(state.folds.stop[slot])
            for move in zip(moves.source[entry].tolist(), moves.target[entry].tolist(), strict=True):
                if move[0] < 0:
                    break
                source, target = (state.log_offset + (index - stop) * state.entry_size for index in move)
                moved = state.pool[_locate(state, pages, source, state.entry_size)]
                state.pool[_locate(state, pages, target, state.entry_size)] = moved


class _EntryStep:
    """One entry's part of a step: `start` tokens are in its state, then the logged ones, and its rows from `first`."""

    def __init__(self, state: LayerState, batch: Batch, entry: int) -> None:
        self._slot, _, num_known, num_drafts, first_row = (int(x[entry]) for x in batch.entries[1:6])
        self._state, self._pages = state, state.page_table[self._slot]
        self.known = range(first_row, first_row + num_known)
        self.rows = range(first_row, self.known.stop + num_drafts)
        self.start, self._stop = int(state.folds.start[self._slot]), int(state.folds.stop[self._slot])
        self.first = int(batch.rows.cell[first_row])
        self.end = self.first + num_known

    def index_of(self, row: int) -> int:
        """For a draft node, its root's."""
        return min(self.first + row - self.rows.start, self.end - 1)

    def path_to(self, row: int) -> list[int]:
        """The rows of a draft node's ancestors below the root, and its own."""
        return [] if row in self.known else [*self.path_to(int(self._state.previous[row])), row]

    def read_state(self, size: int) -> Tensor:
        return self._read(self._state.offset, size) if self.start else torch.zeros(size)

    def write_state(self, index: int, values: Tensor) -> None:
        """Stores the state of `index` tokens, wherever it is wanted."""
        state, values = self._state, values.flatten()
        if index == self._stop > self.start:
            state.pool[_locate(state, self._pages, state.offset, len(values))] = values
        if index == state.folds.checkpoint[self._slot] > 0:
            state.pool[_locate(state, state.checkpoint_table[self._slot], state.offset, len(values))] = values

    def read_log(self, size: int) -> Tensor:
        starts = (self._state.log_offset + i * self._state.entry_size for i in range(self.first - self.start))
        return torch.cat([torch.empty(0), *(self._read(start, size) for start in starts)]).view(-1, size)

    def write_log(self, by_row: Tensor) -> None:
        state = self._state
        for index, row in enumerate(self.rows, self.first):
            if index >= self._stop:
                start = state.log_offset + (index - self._stop) * state.entry_size
                state.pool[_locate(state, self._pages, start, by_row.shape[1])] = by_row[row].float()

    def _read(self, start: int, size: int) -> Tensor:
        return self._state.pool[_locate(self._state, self._pages, start, size)]


def _steps(state: LayerState, batch: Batch) -> list[_EntryStep]:
    return [_EntryStep(state, batch, entry) for entry in range(int(batch.entries.size))]


def _locate(state: LayerState, pages: Tensor, start: int, size: int) -> tuple[Tensor, Tensor]:
    """The pool's index for a run of values, where these pages lie end to end."""
    flat = torch.arange(start, start + size)
    return pages[flat // state.pool.shape[1]], flat % state.pool.shape[1]
