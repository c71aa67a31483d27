"""An engine on a fake runner, stepped by hand, with its invariants checked after every step."""

from collections import Counter

from headlong.api.assembly import build_engine
from headlong.types.messages import Cancel, Job, Submit
from headlong.types.options import EngineOptions
from headlong.types.steps import Limits, Sampling
from tests.engine.fake_runner import FakeRunner, tokens_alone

LIMITS = {"max_model_len": 32, "max_num_seqs": 4, "max_num_batched_tokens": 64, "num_pages": 32, "page_size": 4}


class Rig:
    def __init__(self, **settings):
        """Takes limits and engine options."""
        limits = {name: settings.pop(name) for name in Limits.__struct_fields__ if name in settings}
        self.runner = FakeRunner(Limits(**LIMITS | limits), self._note_rows, self._check_write)
        self.engine = build_engine(self.runner, EngineOptions(**settings), None)
        self.pool = self.engine.scheduler.cache.pool
        self.jobs = []
        self.streamed = []  # by job id
        self.endings = {}  # job id -> last update, in order of ending
        self._cancelled = set()
        self._rows = {}

    @property
    def stats(self):
        return self.engine.scheduler.stats()

    def submit(self, prompt, max_tokens=1, *, seed=0, **fields):
        job = Job(id=len(self.jobs), prompt=prompt, max_tokens=max_tokens, sampling=Sampling(seed=seed), **fields)
        self.jobs.append(job)
        self.streamed.append([])
        self.engine.handle(Submit([job]))
        return job.id

    def cancel(self, id):
        self._cancelled.add(id)
        self.engine.handle(Cancel(id))

    def step(self):
        """Returns how many rows each job has in the step that was launched, if one was."""
        self._rows = {}
        for update in self.engine.step().updates:
            self._receive(update)
        self._check_counts()
        return self._rows

    def finish(self):
        """Steps until every job has ended, and returns each step's rows."""
        steps = []
        while not self.engine.idle:
            steps.append(self.step())
            assert len(steps) < 5000, "the engine is stuck"
        assert len(self.endings) == len(self.jobs)
        assert (self.stats.running, self.stats.waiting, self.stats.used_pages, self.pool.num_held) == (0, 0, 0, 0)
        return steps

    def run(self, prompt, max_tokens=1):
        """Runs one job to its end, and returns how many of its tokens came from the cache."""
        id = self.submit(prompt, max_tokens)
        self.finish()
        return self.endings[id].num_cached_tokens

    def _receive(self, update):
        job, streamed = self.jobs[update.id], self.streamed[update.id]
        assert job.id not in self.endings
        assert job.streaming or update.finish_reason
        streamed += update.tokens
        if not update.finish_reason:
            return
        self.endings[job.id] = update
        expected = tokens_alone(job)
        if update.finish_reason == "cancelled":
            assert job.id in self._cancelled
            assert streamed == expected[: len(streamed)]
        else:
            assert streamed == expected
            assert update.finish_reason == ("stop" if expected[-1].id in job.eos_ids | job.stop_token_ids else "length")

    def _note_rows(self, plan):
        owners = {sequence.slot: id for id, sequence in self.engine.sequences.items()}
        self._rows = {owners[entry.slot]: entry.count + entry.num_drafts for entry in plan.entries}

    def _check_write(self, page):
        assert self.pool.counts[page] == 1, "the page is shared, or has been freed"
        assert page not in self.pool._key_of, "the page is published"

    def _check_counts(self):
        holds = Counter(page for sequence in self.engine.sequences.values() for page in sequence.pages)
        assert self.pool.num_held == sum(count > 0 for count in self.pool.counts)
        if not self.runner.in_flight:  # a step in flight may hold more
            assert self.pool.counts == [holds[page] for page in range(len(self.pool.counts))]
            assert self.stats.used_pages == len(holds)
