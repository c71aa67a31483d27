"""A runner in plain Python, whose model is a hash.

A cell holds a digest of its token and of every cell that the token saw, as keys and values depend on their context.
Cells are read only through the page table, so any wrong page changes what is sampled.
"""

from dataclasses import dataclass, field

from headlong.types.steps import Admission, StepResult, Token

VOCAB = 6  # small, so that blind drafts are accepted and stop tokens come up


def tokens_alone(job):
    """What a job generates with no cache, no batch and no scheduler."""
    cells, output = [], []
    for token in job.prompt:
        cells.append(_encode(cells, token))
    while len(output) < job.max_tokens and not (output and output[-1].id in job.eos_ids | job.stop_token_ids):
        output.append(_sample(cells, job.sampling.seed, len(output)))
        cells.append(_encode(cells, output[-1].id))
    return output


@dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    pages: list[int] = field(default_factory=list)


class FakeRunner:
    """Runs a step at its launch. `check_write` sees each page that rows write, then and when the step is read."""

    def __init__(self, limits, on_launch, check_write):
        self.limits = limits
        self.plans = []
        self.in_flight = 0
        self._on_launch = on_launch
        self._check_write = check_write
        self._slots = {}
        self._pages = [[-1] * limits.page_size for _ in range(limits.num_pages)]
        self._written = set()

    def launch(self, plan):
        self.plans.append(plan)
        self.in_flight += 1
        self._check_limits(plan)
        self._on_launch(plan)
        for admission in plan.admissions:
            self._slots[admission.slot] = _Slot(admission, list(admission.tokens))
        for write in plan.page_writes:
            self._slots[write.slot].pages[write.start :] = write.pages
        for source, target in plan.page_copies:
            self._check_write(target)
            self._pages[target] = list(self._pages[source])
        written = self._written = set()
        result = StepResult([self._run(entry) for entry in plan.entries])

        def read():
            self.in_flight -= 1
            for page in written:
                self._check_write(page)
            return result

        return read

    def _check_limits(self, plan):
        limits, slots = self.limits, [entry.slot for entry in plan.entries]
        assert self.in_flight <= limits.max_steps_in_flight
        assert len(set(slots)) == len(slots) and set(slots) <= set(range(limits.max_num_seqs))
        assert 0 < sum(entry.count + entry.num_drafts for entry in plan.entries) <= limits.max_num_batched_tokens
        for entry in plan.entries:
            assert 0 < entry.count <= entry.backlog
            assert entry.num_drafts <= (limits.max_draft_nodes if entry.samples else 0)

    def _run(self, entry):
        slot = self._slots[entry.slot]
        length = len(slot.tokens)
        assert length + entry.num_drafts < self.limits.max_model_len
        for index in range(length - entry.backlog, length - entry.backlog + entry.count):
            self._write(slot, index, _encode(self._read(slot, range(index)), slot.tokens[index]))
        if not entry.samples:
            return []

        # Every node is cached, at an index of its own, before any is accepted.
        seen, children = {-1: list(range(length))}, {}
        for node in range(entry.num_drafts):
            token, parent = entry.draft.tokens[node], entry.draft.parents[node]
            self._write(slot, length + node, _encode(self._read(slot, seen[parent]), token))
            seen[node] = [*seen[parent], length + node]
            children.setdefault((parent, token), node)

        accepted, node, admission = [], -1, slot.admission
        while node is not None:
            cells = self._read(slot, seen[node])
            accepted.append(_sample(cells, admission.sampling.seed, len(cells) - admission.prompt_length))
            node = children.get((node, accepted[-1].id))
        for index in range(length, len(cells)):
            self._write(slot, index, cells[index])
        slot.tokens += [token.id for token in accepted]
        return accepted

    def _read(self, slot, indices):
        size = self.limits.page_size
        return [self._pages[slot.pages[index // size]][index % size] for index in indices]

    def _write(self, slot, index, cell):
        page = slot.pages[index // self.limits.page_size]
        self._check_write(page)
        self._written.add(page)
        self._pages[page][index % self.limits.page_size] = cell


def _encode(cells, token):
    return hash((*cells, token))


def _sample(cells, seed, output_index):
    digest = hash((*cells, seed, output_index)) % 1_000_003
    return Token(digest % VOCAB, -float(digest))  # the log-prob tells apart tokens that are equal by luck
