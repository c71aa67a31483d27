"""Checks a call's arguments, and turns them into the rows of a step. What passes here cannot fail in a kernel."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.api.latent.masks import Integers, Sight, causal_sight, masked_sight
from headlong.kernels.data import PANEL, Rows
from headlong.types.errors import RequestError

Numbers: TypeAlias = Sequence[int] | Tensor | NDArray[np.integer[Any]]


class LayerCall(NamedTuple):
    rows: Rows
    page_table: Tensor
    windows: list[int]
    num_pairs: int
    num_seen: int


class SequenceSpan(NamedTuple):
    """One sequence's tokens."""

    cached: int
    new: int
    pages: Integers  # exactly the pages that its cached and new tokens occupy


def check_tokens(x: object, hidden_size: int) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_cpu or x.layout != torch.strided or x.dtype != torch.float32:
        raise RequestError("hidden_states", "must be a dense float32 tensor on the CPU")
    if x.shape[1:] != (hidden_size,):
        raise RequestError("hidden_states", f"must have the shape [tokens, {hidden_size}], not {list(x.shape)}")
    return x.detach().contiguous()


def read_spans(
    query_lens: object, page_tables: Any, cache_lens: object, tokens: int, num_pages: int
) -> list[SequenceSpan]:
    news, cacheds = _integers("query_lens", query_lens).tolist(), _integers("cache_lens", cache_lens).tolist()
    if min(news, default=0) < 1:
        raise RequestError("query_lens", "must name at least one sequence, and give each at least one token")
    if sum(news) != tokens:
        raise RequestError("query_lens", f"add up to {sum(news)}, but hidden_states has {tokens} tokens")
    _check_count("cache_lens", cacheds, len(news))
    _check_count("page_tables", page_tables, len(news))
    if min(cacheds) < 0:
        raise RequestError("cache_lens", f"must not be negative, but has {min(cacheds)}")
    spans = []
    for number, (cached, new, table) in enumerate(zip(cacheds, news, page_tables, strict=True)):
        field, needed = f"page_tables[{number}]", -(-(cached + new) // PANEL)
        pages = _integers(field, table)[:needed]
        if len(pages) < needed:
            raise RequestError(field, f"has {len(pages)} pages, but {cached + new} tokens need {needed}")
        _check_range(field, pages, num_pages, "the number of pages")
        spans.append(SequenceSpan(cached, new, pages))
    _check_writes(spans)
    return spans


def make_call(spans: list[SequenceSpan], masks: Any, positions: object, num_positions: int) -> LayerCall:
    masks = [None] * len(spans) if masks is None else masks
    _check_count("masks", masks, len(spans))
    sights = [
        causal_sight(cached, new) if mask is None else masked_sight(f"masks[{number}]", mask, cached, new)
        for number, ((cached, new, _), mask) in enumerate(zip(spans, masks, strict=True))
    ]
    slots = np.repeat(np.arange(len(spans)), [span.new for span in spans])
    chosen = np.concatenate([s.positions for s in sights]) if positions is None else _integers("positions", positions)
    if len(chosen) != len(slots):
        raise RequestError("positions", f"must have one number for each of the {len(slots)} tokens, not {len(chosen)}")
    _check_range("positions", chosen, num_positions, "max_model_len")

    page_table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in zip(page_table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    cells = np.concatenate([np.arange(span.cached, span.cached + span.new) for span in spans])
    columns = np.array([chosen, cells, slots, np.concatenate([sight.visible for sight in sights])], np.int32)
    position, cell, slot, visible = torch.from_numpy(columns)
    unused = torch.full_like(slot, -1)
    return LayerCall(
        Rows(unused, position, cell, cell, slot, slot, visible, _join_ancestors(sights), unused),
        torch.from_numpy(page_table),
        np.concatenate([sight.windows for sight in sights]).tolist(),
        sum(sight.num_pairs for sight in sights),
        sum(sight.num_seen for sight in sights),
    )


def _join_ancestors(sights: list[Sight]) -> Tensor:
    rows = [sight.ancestors.get(row, ()) for sight in sights for row in range(len(sight.visible))]
    words = np.zeros((len(rows), max(map(len, rows)) // 4 + 1), "<i4")
    for octets, bits in zip(words.view(np.uint8), rows, strict=True):
        if len(bits):
            octets[: len(bits)] = bits
    return torch.from_numpy(words)


def _check_writes(spans: list[SequenceSpan]) -> None:
    """Sequences may share cached entries, but no other sequence may use the entry that a new token is written to."""
    written = np.concatenate([span.pages[span.cached // PANEL :] for span in spans])
    pages = np.concatenate([span.pages for span in spans])
    shared = np.flatnonzero(np.isin(pages, written))
    if len(shared) == len(np.unique(written)):
        return
    starts = np.cumsum([0, *(len(span.pages) for span in spans)])
    uses: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index, number in zip(shared, np.searchsorted(starts, shared, "right") - 1, strict=True):
        first = spans[number].cached - (index - starts[number]) * PANEL
        uses[pages[index]].append((min(first + spans[number].new, PANEL), first, number))
    for page, users in uses.items():
        for i, (end, first, writer) in enumerate(users):
            for j, (other_end, _, other) in enumerate(users):
                if i != j and first < min(end, other_end):
                    raise RequestError(
                        f"page_tables[{writer}]",
                        f"puts new tokens in cells of page {page} that page_tables[{other}] also writes or holds",
                    )


def _integers(field: str, values: object) -> Integers:
    try:
        array = np.asarray(values.numpy() if isinstance(values, Tensor) else values)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise RequestError(field, "must be a list of integers, or a tensor of them with one dimension, on the CPU")
    return array.astype(np.int64)


def _check_count(field: str, values: object, count: int) -> None:
    listed = isinstance(values, Sequence) or (isinstance(values, Tensor | np.ndarray) and values.ndim)
    if not listed or len(values) != count:  # type: ignore[arg-type]
        raise RequestError(field, f"must have an entry for each of the {count} sequences")


def _check_range(field: str, values: Integers, limit: int, meaning: str) -> None:
    if len(outside := values[(values < 0) | (values >= limit)]):
        raise RequestError(field, f"has {outside[0]}, but must be from 0 to below {meaning}, {limit}")
