"""Checks a call, turns it into the rows of a step, and counts its cost. What passes here cannot fail in a kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headlong.api.latent.masks import Integers, Visibility, causal_visibility, masked_visibility
from headlong.kernels.data import PANEL, Rows
from headlong.layers.latent_attention import LatentAttention
from headlong.layers.linear import HeadLinear, Linear
from headlong.models.deepseek_v2 import DeepseekConfig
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
    seen = [
        causal_visibility(cached, new) if mask is None else masked_visibility(f"masks[{number}]", mask, cached, new)
        for number, ((cached, new, _), mask) in enumerate(zip(spans, masks, strict=True))
    ]
    slots = np.repeat(np.arange(len(spans)), [span.new for span in spans])
    chosen = (
        np.concatenate([each.positions for each in seen]) if positions is None else _integers("positions", positions)
    )
    if len(chosen) != len(slots):
        raise RequestError("positions", f"must have one number for each of the {len(slots)} tokens, not {len(chosen)}")
    _check_range("positions", chosen, num_positions, "max_model_len")

    page_table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in zip(page_table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    cells = np.concatenate([np.arange(span.cached, span.cached + span.new) for span in spans])
    by_mask = np.concatenate([[each.places, each.visible] for each in seen], axis=1)
    columns = np.array([chosen, cells, slots, *by_mask], np.int32)
    position, cell, slot, place, visible = torch.from_numpy(columns)
    unused = torch.full_like(slot, -1)
    return LayerCall(
        Rows(unused, position, cell, place, slot, slot, visible, _join_ancestors(seen), unused),
        torch.from_numpy(page_table),
        np.concatenate([each.windows for each in seen]).tolist(),
        sum(each.num_pairs for each in seen),
        sum(each.num_seen for each in seen),
    )


@dataclass(frozen=True)
class CallReport:
    seconds: float
    bytes: int
    flops: int

    @property
    def gb_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds


def count_bytes(
    call: LayerCall, config: DeepseekConfig, layers: list[LatentAttention], cache_dtype: torch.dtype
) -> int:
    """Each shard reads its matrices, the input and the visible KV cache, and writes new entries and its output."""
    tokens, parts = len(call.windows), [part for layer in layers for part in vars(layer).values()]
    matrices = sum(part.weight.data.nbytes for part in parts if isinstance(part, Linear | HeadLinear))
    cells = (call.num_seen + tokens) * config.latent_heads.cache_shape.size * cache_dtype.itemsize
    return matrices + len(layers) * (cells + 2 * tokens * config.hidden_size * torch.float32.itemsize)


def count_flops(call: LayerCall, config: DeepseekConfig) -> int:
    """Counts the matrix products of MLA's absorbed form. Work that every shard repeats counts once."""
    hidden, (heads, rank, latent, plain, rotary, value) = config.hidden_size, config.latent_heads
    queries = hidden * (rank or 0) + (rank or hidden) * heads * (plain + rotary)
    per_token = queries + hidden * (latent + rotary) + heads * (latent * (plain + value) + value * hidden)
    return 2 * (len(call.windows) * per_token + call.num_pairs * heads * (2 * latent + rotary))


def _join_ancestors(seen: list[Visibility]) -> Tensor:
    rows = [each.ancestors.get(row, ()) for each in seen for row in range(len(each.visible))]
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
