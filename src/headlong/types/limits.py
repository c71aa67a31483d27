"""The sizes that a runner is built for, and the kinds of KV cache that its page tables hold."""

from collections.abc import Collection
from typing import ClassVar, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from headlong.types.images import VisionInfo

_MOST_STATE_PAGES = 4096  # the host's work grows with a state's pages, so a model with little attention has larger ones


class _Kind(Struct, frozen=True, tag=True):
    follows_tokens: ClassVar[bool] = True  # it has an entry for each of a sequence's tokens

    @property
    def window(self) -> int:
        """How many tokens a row sees, counting its own; 0 for all."""
        return 0

    def least_page_width(self, size: int, entry_size: int) -> int:
        """The float32 values that a page needs, on a shard whose states and log entries have these sizes."""
        return 0

    def table_width(self, limits: "Limits", length: int) -> int:
        """How many pages a table spans for a sequence of this length."""
        return limits.pages_for(length)

    def max_pages(self, limits: "Limits", length: int) -> int:
        """The most pages that such a table holds at once."""
        return self.table_width(limits, length)


class FullCache(_Kind, frozen=True):
    """Keys and values, or MLA's latents, for every token."""


class WindowCache(_Kind, frozen=True):
    """The same for a sliding window, whose older pages are freed."""

    size: int

    @property
    def window(self) -> int:
        return self.size

    def max_pages(self, limits: "Limits", length: int) -> int:
        """The window may start inside a page, and the table may keep another to copy."""
        return min(limits.pages_for(length), limits.pages_for(self.size + limits.max_rows_in_flight) + 2)


class CrossCache(_Kind, frozen=True):
    """Cross-attention's keys and values, for every row of the encoder's output."""

    follows_tokens: ClassVar[bool] = False

    def table_width(self, limits: "Limits", length: int) -> int:
        return limits.pages_for(limits.max_source_len)


class RecurrentCache(_Kind, frozen=True, kw_only=True):
    """The states of all recurrent layers, and then a log of the tokens that have yet to be folded into them."""

    follows_tokens: ClassVar[bool] = False

    state_pages: int
    entry_size: int  # these two in the same unit: a log entry takes their ratio in pages
    page_width: int
    max_open: int  # tokens that cannot be folded yet: a sequence's last, and its largest draft
    lag: int = 3  # tokens that may stay in the log although they could be folded
    interval: int = 64  # tokens between checkpoints while decoding; a multiple of the page size

    def least_page_width(self, size: int, entry_size: int) -> int:
        """A pipeline stage may have more than its share of the states."""
        return max(-(-size // self.state_pages), -(-entry_size * self.page_width // self.entry_size))

    def pages_with(self, num_open: int) -> int:
        return self.state_pages + -(-(self.lag + num_open) * self.entry_size // self.page_width)

    def table_width(self, limits: "Limits", length: int) -> int:
        return self.pages_with(self.max_open)

    def max_pages(self, limits: "Limits", length: int) -> int:
        """It also holds a checkpoint that it shares with others, and one while that is read or written."""
        return self.pages_with(self.max_open) + 2 * self.state_pages


CacheKind: TypeAlias = FullCache | WindowCache | CrossCache | RecurrentCache


def kinds_with_tables(declared: Collection[CacheKind], max_model_len: int, *, needs_full: bool) -> list[CacheKind]:
    """The kinds that get page tables, full attention first.

    A window that never slides counts as full attention. So do all windows, if there would otherwise be no such table
    and the caller `needs_full`.
    """
    slides = not needs_full or FullCache() in declared
    kinds = {FullCache() if kind.window and not (slides and kind.window < max_model_len) else kind for kind in declared}
    return sorted(kinds, key=lambda kind: (not kind.follows_tokens, kind.window)) or [FullCache()]


def kind_of_table(declared: CacheKind, tables: Collection[CacheKind]) -> CacheKind:
    """The kind of the page table that holds a layer's cache."""
    return declared if declared in tables else FullCache()


def table_of_states(size: int, entry_size: int, page_width: int, max_open: int) -> CacheKind:
    """For states and log entries of these sizes, in pages at least as wide as the other tables need."""
    page_width = max(page_width, -(-size // _MOST_STATE_PAGES))
    state_pages = max(1, -(-size // page_width))
    return RecurrentCache(state_pages=state_pages, entry_size=entry_size, page_width=page_width, max_open=max_open)


class Limits(Struct, frozen=True, kw_only=True):
    """The sizes that a runner was built for, and that every plan must respect."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int  # of a step's rows, how many may need logits; enough for every sequence to sample
    num_pages: int
    page_size: int
    num_host_pages: int = 0  # pages in host memory, to which evicted pages spill
    vocab_size: int = 2**31 - 1
    max_draft_nodes: int = 0
    max_steps_in_flight: int = 1
    num_stages: int = 1  # pipeline stages; with several, the first gets a sampled token only once its step is read
    max_loras: int = 1
    max_lora_rank: int = 16
    extra_vocab_size: int = 0  # tokens that an adapter may add
    max_table_values: int = 2**62  # in the embeddings and heads of all adapters on the device
    max_rows_beside_streams: int = 2**31 - 1  # rows that other tenants may add to a step while a few requests stream
    doubling_context: int = 2**62  # the context length at which attention doubles a row's cost
    balance_rows: int = 4  # a first guess at how many rows take as long to compute as the weights take to read
    tables: tuple[CacheKind, ...] = (FullCache(),)  # each sequence's page tables, all on one pool of pages
    max_packed_tokens: int = 0  # if set, prompts run whole, and several share a step only within this many rows
    max_source_len: int = 0  # of an encoder's output
    vision: VisionInfo | None = None
    expansion_depth: int = 0  # the most levels that a learned drafter expands; 0 if there is none
    keys_cover_next: bool = False  # page keys also cover the next token, for that drafter's KV cache
    device_drafts: bool = False  # its drafts can be verified on the device, without the host seeing them

    @property
    def max_expansion_rows(self) -> int:
        return max(self.max_num_seqs, 64)

    @property
    def image_cache_tokens(self) -> int:
        """The size of the cache of the vision tower's outputs: for the largest image, and a step's worth of others."""
        return self.vision.max_tokens + max(self.max_num_batched_tokens, 4096) if self.vision else 0

    @property
    def tables_per_token(self) -> int:
        return sum(kind.follows_tokens for kind in self.tables)

    @property
    def recurrent(self) -> RecurrentCache | None:
        """The last table, if the model has recurrent layers."""
        return self.tables[-1] if isinstance(self.tables[-1], RecurrentCache) else None

    @property
    def least_state_pages(self) -> int:
        """What each running sequence holds for its recurrent state."""
        return self.recurrent.pages_with(1) if self.recurrent else 0

    @property
    def fixed_pages(self) -> int:
        """What one sequence may need however short it is."""
        return self.recurrent.max_pages(self, 0) if self.recurrent else 0

    @property
    def cache_tokens(self) -> int:
        """How many tokens the KV cache holds for one sequence, if no window has begun to slide."""
        return (self.num_pages - self.fixed_pages) // self.tables_per_token * self.page_size

    @property
    def max_rows_in_flight(self) -> int:
        return self.max_num_batched_tokens * self.max_steps_in_flight

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def pages_for_sequence(self, length: int) -> int:
        return sum(kind.max_pages(self, length) for kind in self.tables)

    def with_tables(self, tables: tuple[CacheKind, ...]) -> "Limits":
        """The same limits for other page tables, with pages for as many tokens, and for one recurrent state."""
        new, token_pages = replace(self, tables=tables), self.num_pages - self.fixed_pages
        pages, host_pages = (
            -(-count // self.tables_per_token) * new.tables_per_token for count in (token_pages, self.num_host_pages)
        )
        return replace(new, num_pages=pages + new.fixed_pages, num_host_pages=host_pages)


def least_of(proposals: list[Limits]) -> Limits:
    """The limits that every shard can meet. Shards differ only in how much memory they have."""
    names = "max_model_len", "max_source_len", "num_pages", "max_lora_rank", "max_table_values", "expansion_depth"
    return replace(proposals[0], **{name: min(getattr(limits, name) for limits in proposals) for name in names})
