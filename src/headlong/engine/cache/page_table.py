"""A page table (vLLM's block table): one sequence's KV cache pages for one group of layers."""

from headlong.engine.cache.pool import PagePool
from headlong.types.steps import PageWrite, StepPlan


class PageTable:
    """Holds `pages[first:]`. Earlier pages have left the sliding window, and their numbers are stale."""

    def __init__(self, number: int, window: int) -> None:
        self.number = number
        self.window = window  # 0 for none
        self.pages: list[int] = []
        self.first = 0
        self.num_borrowed = 0  # at most this many of its pages were first held by another sequence
        self.to_copy: int | None = None  # copy on write: the source of its last page, retained until it is copied
        self._num_sent = 0

    @property
    def held(self) -> list[int]:
        return self.pages[self.first :]

    def start_at(self, first: int, pages: list[int]) -> None:
        """Takes over the caller's references to `pages`. The table must hold no pages yet."""
        self.pages, self.first, self._num_sent = [-1] * first + pages, first, first

    def slide(self, first: int, pool: PagePool) -> None:
        while self.first < first:
            pool.release(self.pages[self.first])
            self.first += 1

    def shorten(self, num_pages: int, pool: PagePool) -> None:
        # Last page first: eviction then shortens a prefix from its end, and what remains can still be found.
        for page in reversed(self.pages[max(num_pages, self.first) :]):
            pool.release(page)
        del self.pages[num_pages:]
        self.first, self._num_sent = min(self.first, num_pages), min(self._num_sent, num_pages)

    def resend(self) -> None:
        self._num_sent = self.first

    def send(self, plan: StepPlan, slot: int, next_page: int) -> None:
        """Adds the table's changes to a plan. `next_page` is the index of the first page that the step writes."""
        if self._num_sent < len(self.pages):
            plan.page_writes.append(PageWrite(slot, self._num_sent, self.pages[self._num_sent :], self.number))
            self._num_sent = len(self.pages)
        if self.to_copy is not None:
            plan.page_copies.append((self.to_copy, self.pages[next_page]))
            self.to_copy = None
