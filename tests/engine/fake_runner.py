"""A runner in plain Python. It reads the KV cache only through page tables, so any wrong page changes the output.

Each entry is stored with those it attended to, so all window sizes give one result and every visible entry is checked.
"""

import pickle
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from headlong.types.limits import CrossCache
from headlong.types.steps import Admission, Draft, DraftTree, Guidance, StepResult, Token
from tests.drafts import random_tree
from tests.engine.fake_model import VOCAB, choose, encode, encode_source, logits_of
from tests.engine.fake_states import FakeStates


@dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    pages: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))  # by table and index


def _with_expanded_draft(entry, trees):
    if not (size := entry.draft and entry.draft.num_expanded):
        return entry
    tree = trees[entry.slot]
    assert not entry.draft.tokens and size <= len(tree.tokens)
    return replace(entry, draft=Draft(tree.tokens[:size], tree.parents[:size]))


class FakeRunner:
    """Runs a step at its launch. `check_write` sees each page that rows write, then and when the step is read."""

    def __init__(self, limits, on_launch, check_write):
        self.limits = limits
        self.plans = []
        self.in_flight = 0
        self._on_launch = on_launch
        self._check_write = check_write
        self._slots = {}
        self._pages = [[None] * limits.page_size for _ in range(limits.num_pages)]
        self.tiers = dict.fromkeys(range(limits.num_host_pages))  # the host's pages by number, and the disk's by name
        self.loaded = Counter()  # pages from disk, by whether they were there
        self._adapters = {-1: None}
        self._windows = {table: kind.window for table, kind in enumerate(limits.tables) if kind.follows_tokens}
        self._source_tables = [table for table in range(len(limits.tables)) if limits.tables[table] == CrossCache()]
        self._states = FakeStates(limits, self._pages, self._note_write) if limits.recurrent else None

    def forward(self, plan):
        if plan.expansion:
            trees = dict(zip(plan.expansion.slots, self.expand_drafts(plan.expansion), strict=True))
            plan = replace(plan, entries=[_with_expanded_draft(entry, trees) for entry in plan.entries])
        self.plans.append(plan)
        self.in_flight += 1
        if self.limits.num_stages > 1:  # the first stage does not have their sampled tokens yet
            unread = {
                entry.slot for earlier in self.plans[-self.in_flight : -1] for entry in earlier.entries if entry.samples
            }
            assert unread.isdisjoint(entry.slot for entry in plan.entries)
        self._check_limits(plan)
        self._on_launch(plan)
        self._adapters |= {slot: adapter.key for slot, adapter in plan.adapter_loads}
        for admission in plan.admissions:
            self._slots[admission.slot] = _Slot(admission, list(admission.tokens))
        for write in plan.token_writes:
            self._slots[write.slot].tokens[write.start :] = write.tokens
        for write in plan.page_writes:
            self._slots[write.slot].pages[write.table].update(enumerate(write.pages, write.start))
        for write in plan.state_writes:
            self._states.apply(write)
        assert not self.transfer_pages(plan.transfers)
        for source, target in plan.page_copies:
            self._check_write(target)
            self._pages[target] = list(self._pages[source])
        self._written, self._scores, self._samples, self._seen = set(), {}, {}, {}
        for encoding in plan.encodings:
            slot = self._slots[encoding.slot]
            for index, cell in enumerate(encode_source(encoding.source, self._adapters[slot.admission.adapter])):
                for table in self._source_tables:
                    self._store(slot, table, index, (table, cell))
        for index, entry in enumerate(plan.entries):
            self._run(index, entry)

    def transfer_pages(self, transfers):
        missing = []
        for transfer in transfers:
            if transfer.saves:
                self.tiers[transfer.place] = list(self._pages[transfer.page])
                continue
            self.loaded[transfer.place in self.tiers] += isinstance(transfer.place, bytes)
            if transfer.place in self.tiers:
                self._pages[transfer.page] = list(self.tiers[transfer.place])
            else:
                missing.append(transfer.page)
        return missing

    def read_logits(self, nodes):
        return [pickle.dumps(logits_of(self._cells(node))) for node in nodes]

    def expand_drafts(self, expansion):
        """Blind guesses, for slots that have sampled since they were admitted."""
        assert expansion.depth <= self.limits.expansion_depth
        assert len(expansion.slots) * expansion.width <= self.limits.max_expansion_rows
        assert all(len(self._slots[slot].tokens) > len(self._slots[slot].admission.tokens) for slot in expansion.slots)
        rng, size = random.Random(len(self.plans)), expansion.num_nodes
        drafts = [random_tree(rng, [], size, VOCAB) for _ in expansion.slots]
        return [DraftTree(draft.tokens, draft.parents, [-0.5] * size) for draft in drafts]

    def peek(self, guidance, nodes):
        return [self._choose(node, guidance)[0].id for node in nodes]

    def sample(self, guidance=None):
        guidance, written = guidance or Guidance(), self._written
        tokens = [
            self._sample(index, entry, guidance) if entry.samples else []
            for index, entry in enumerate(self.plans[-1].entries)
        ]
        encoded = {each.slot: each.source.key for each in self.plans[-1].encodings if each.returned}
        result = StepResult(tokens, self._scores, self._samples, encoded)

        def read():
            self.in_flight -= 1
            for page in written:
                self._check_write(page)
            return result

        return read

    def _check_limits(self, plan):
        limits, entries = self.limits, plan.entries
        slots = [entry.slot for entry in entries]
        assert self.in_flight <= limits.max_steps_in_flight
        assert len(set(slots)) == len(slots) and set(slots) <= set(range(limits.max_num_seqs))
        assert 0 < sum(entry.count + entry.num_drafts for entry in entries) <= limits.max_num_batched_tokens
        assert sum((e.count if e.scored else e.samples) + e.num_drafts for e in entries) <= limits.max_logit_rows
        encoded = sum(encoding.source.length for encoding in plan.encodings)
        rows = encoded + sum(entry.count + entry.num_drafts for entry in entries)
        assert rows <= limits.max_num_batched_tokens or len(entries) == len(plan.encodings) == 1
        assert all(slot in range(limits.max_loras) for slot, _ in plan.adapter_loads)
        # The device applies each of these lists at once, in no order.
        for written in (
            [w.slot for w in plan.admissions + plan.token_writes],
            [slot for slot, _ in plan.adapter_loads],
        ):
            assert len(set(written)) == len(written)
        targets = [target for _, target in plan.page_copies]
        assert len(set(targets)) == len(targets) <= limits.max_num_seqs * (len(self._windows) + limits.fixed_pages)
        assert set(targets).isdisjoint(source for source, _ in plan.page_copies)
        for entry in entries:
            assert 0 < entry.count <= entry.backlog
            assert entry.num_drafts <= (limits.max_draft_nodes if entry.samples else 0)

    def _run(self, number, entry):
        slot = self._slots[entry.slot]
        length = len(slot.tokens)
        assert length + entry.num_drafts < self.limits.max_model_len
        for index in range(length - entry.backlog, length - entry.backlog + entry.count):
            self._write(slot, index, self._encode(slot, range(index), slot.tokens[index]))
            if entry.scored:
                following = slot.tokens[min(index + 1, length - 1)]
                logprob = logits_of(self._read(slot, range(index + 1)))[following]
                self._scores.setdefault(number, []).append(Token(following, logprob))

        # Every node is cached, at an index of its own, before any is accepted.
        self._seen[number, -1] = list(range(length))
        for node in range(entry.num_drafts):
            above = self._seen[number, entry.draft.parents[node]]
            self._write(slot, length + node, self._encode(slot, above, entry.draft.tokens[node]))
            self._seen[number, node] = [*above, length + node]
        if self._states:
            first = length - entry.backlog
            nodes = [self._cells((number, node))[-1] for node in range(entry.num_drafts)]
            self._states.run(entry, slot.pages, first, self._read(slot, range(first + entry.count)), nodes)

    def _sample(self, number, entry, guidance):
        slot, draft = self._slots[entry.slot], entry.draft
        length, accepted, node = len(slot.tokens), [], -1
        children = {(draft.parents[i], draft.tokens[i]): i for i in reversed(range(entry.num_drafts))}
        if draft and draft.probed:
            self._samples[number] = self.peek(guidance, [(number, i) for i in range(-1, entry.num_drafts)])
        while node is not None:
            cells = self._cells((number, node))
            accepted += self._choose((number, node), guidance)
            slot.tokens.append(accepted[-1].id)
            node = children.get((node, accepted[-1].id))
        for index in range(length, len(cells)):
            self._write(slot, index, cells[: index + 1])
            if self._states:
                self._states.log(entry.slot, slot.pages, index, cells[index])
        return accepted

    def _cells(self, node):
        return self._read(self._slots[self.plans[-1].entries[node[0]].slot], self._seen[node])

    def _choose(self, node, guidance):
        admission, cells = self._slots[self.plans[-1].entries[node[0]].slot].admission, self._cells(node)
        edited = pickle.loads(guidance.logits[node]) if node in guidance.logits else None
        index = len(cells) - admission.prompt_length
        return choose(cells, admission.sampling, admission.choice, index, edited, guidance.masks.get(node))

    def _encode(self, slot, seen, token):
        cells = self._read(slot, seen, ahead=1)
        admission, source = slot.admission, []
        for table in self._source_tables:
            stored = self._load(slot, table, range(admission.source_length))
            source = source or [cell for _, cell in stored]
            assert stored == [(table, cell) for cell in source]
        adapter = self._adapters[admission.adapter]
        return [*cells, encode(cells, token, adapter, admission.inputs, source, admission.position_offset)]

    def _read(self, slot, indices, ahead=0):
        """`ahead` is 1 if the window's last position is for a token yet to be written."""
        cells = []
        for table, window in self._windows.items():
            seen = indices[ahead - window :] if window else indices
            stored = self._load(slot, table, seen)
            cells = cells or (stored[-1][1] if stored else [])
            assert [(owner, path[-1]) for owner, path in stored] == [(table, cell) for cell in cells[-len(seen) :]]
        assert len(cells) == len(indices)
        return cells

    def _write(self, slot, index, cells):
        for table in self._windows:
            self._store(slot, table, index, (table, cells))

    def _load(self, slot, table, indices):
        size = self.limits.page_size
        return [self._pages[slot.pages[table][index // size]][index % size] for index in indices]

    def _store(self, slot, table, index, value):
        page = slot.pages[table][index // self.limits.page_size]
        self._note_write(page)
        self._pages[page][index % self.limits.page_size] = value

    def _note_write(self, page):
        self._check_write(page)
        self._written.add(page)
