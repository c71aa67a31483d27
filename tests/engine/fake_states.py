"""Recurrent states for the fake runner. A state is the cells that it has folded, which the KV cache must confirm."""

from collections import defaultdict
from types import SimpleNamespace


class FakeStates:
    def __init__(self, limits, pages, note_write):
        self._kind, self._table, self._pages, self._note_write = (
            limits.recurrent,
            len(limits.tables) - 1,
            pages,
            note_write,
        )
        self._folds = defaultdict(SimpleNamespace)

    def apply(self, write):
        folds = self._folds[write.slot]
        folds.limit, folds.lag = write.limit, write.lag
        if write.num_folded is not None:
            folds.stop = write.num_folded
        if write.checkpoint is not None:
            folds.armed, folds.pages = write.checkpoint, write.checkpoint_pages

    def run(self, entry, tables, first, cells, nodes):
        """`cells` are what the KV cache has for the known tokens, of which those from `first` on are the step's."""
        folds, pages = self._folds[entry.slot], tables[self._table]
        start, state = folds.stop, [pages[index] for index in range(self._kind.state_pages)]
        assert start <= first
        assert not start or all(self._get(page, ("state", part)) == cells[:start] for part, page in enumerate(state))
        for index in range(start, first):
            assert {self._get(page, index - start) for page in self._log_pages(pages, index - start)} == {cells[index]}
        stop = min(len(cells) - entry.samples, folds.limit)
        folds.stop = stop if stop >= first and stop - start > folds.lag else start
        if folds.stop > start:
            self._save(state, cells[:stop])
        if 0 < folds.armed <= stop:
            assert folds.armed >= start
            self._save(folds.pages, cells[: folds.armed])
            folds.armed = 0
        for index, cell in enumerate([*cells, *nodes]):
            if index >= max(first, folds.stop):
                self.log(entry.slot, tables, index, cell)

    def log(self, slot, tables, index, cell):
        number = index - self._folds[slot].stop
        assert number < self._kind.lag + self._kind.max_open
        for page in self._log_pages(tables[self._table], number):
            self._set(page, number, cell)

    def _log_pages(self, pages, number):
        kind = self._kind
        first = kind.state_pages + number * kind.entry_size // kind.page_width
        return [pages[index] for index in range(first, kind.pages_with(number + 1 - kind.lag))]

    def _save(self, pages, cells):
        assert len(pages) == self._kind.state_pages
        for part, page in enumerate(pages):
            self._set(page, ("state", part), cells)

    def _get(self, page, name):
        return self._pages[page][0][name]

    def _set(self, page, name, value):
        self._note_write(page)
        old = self._pages[page][0]
        self._pages[page][0] = (old if isinstance(old, dict) else {}) | {name: value}
