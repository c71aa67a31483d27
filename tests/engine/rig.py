"""An engine on a fake runner, stepped by hand, with its invariants checked after every step."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from headlong.api.assembly import build_engine
from headlong.engine.cache.disk import DiskPool
from headlong.speculation.model import ModelDrafter
from headlong.types.adapters import Adapter
from headlong.types.limits import CrossCache, FullCache, Limits, WindowCache
from headlong.types.messages import AddAdapter, BeamOptions, Cancel, EngineRequest, Submit
from headlong.types.options import EngineOptions
from headlong.types.sampling import Rules, Sampling
from headlong.types.steps import DiskContents, PromptInputs, Source
from tests.engine.fake_model import VOCAB, Services, parts_alone, scores_alone, tokens_alone
from tests.engine.fake_runner import FakeRunner

LIMITS = {
    "max_model_len": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_logit_rows": 64,
    "num_pages": 32,
    "page_size": 4,
}


def tables_of(windows, num_cross):
    return *(WindowCache(window) if window else FullCache() for window in windows), *[CrossCache()] * num_cross


class Rig:
    def __init__(self, draft_limits=(), disk_pages=0, **settings):
        """Takes limits and engine options, `windows` for the page tables, and the draft model's limits that differ."""
        settings.setdefault(
            "tables", tables_of(settings.pop("windows", (0,)), int(bool(settings.get("max_source_len"))))
        )
        limits = {name: settings.pop(name) for name in Limits.__struct_fields__ if name in settings}
        self.runner = FakeRunner(Limits(**LIMITS | limits), self._note_rows, self._check_write)
        self.services = Services()
        # The draft model is the model itself, so only grammars, processors, adapters and positions make it wrong.
        own_limits = replace(self.runner.limits, num_host_pages=0, vision=None, **dict(draft_limits))
        twin = FakeRunner(own_limits, lambda plan: None, self._check_draft_write)
        self.drafter = ModelDrafter(twin, VOCAB, reuse_prefixes=True)
        page_bytes = 2**25  # so that two make a batch
        disk = DiskPool([DiskContents(page_bytes, [])], disk_pages * page_bytes, self.runner.transfer_pages)
        options = EngineOptions(**settings)
        self.engine = build_engine(self.runner, options, self.services, self.drafter, disk=disk if disk_pages else None)
        self.threads = self.engine._structured_output.threads = self.services.threads
        self.engine._structured_output._wait = lambda *_: None
        self.pool = self.engine.scheduler.cache.pool
        self.requests = []
        self.streamed = []  # by request id, then by output
        self.endings = {}  # request id -> last update, in order of ending
        self._reasons = []  # as `streamed`
        self._scores = {}
        self._encoded = {}
        self._cancelled = set()
        self._rows = {}

    @property
    def stats(self):
        return self.engine.scheduler.stats()

    @property
    def sequences(self):
        return [sequence for group in self.engine.groups.values() for sequence in group.sequences]

    def sequence(self, id):
        return self.engine.groups[id].sequences[0]

    def submit(
        self, prompt, max_tokens=1, *, seed=0, beams=0, edited=False, scored=False, jump=0, source=None, **fields
    ):
        """`beams` is their width. With a `jump`, the positions skip that many before the prompt's last token."""
        rules = Rules(edited=edited, masked="grammar" in fields)
        sampling = Sampling(
            seed=seed, rules=rules, num_candidates=min(2 * beams, VOCAB), prompt_logprobs=0 if scored else None
        )
        if beams:
            fields |= {"width": beams, "beams": BeamOptions(early_stopping="at_once")}
        if jump:
            last = len(prompt) - 1
            fields |= {
                "inputs": PromptInputs(positions=[*range(last), last + jump]),
                "extra_keys": {last: bytes([jump])},
            }
        if source:
            fields["source"] = Source(key=bytes(source), length=len(source), tokens=source)
        request = EngineRequest(
            id=len(self.requests), prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields
        )
        self.requests.append(request)
        self.streamed.append(defaultdict(list))
        self._reasons.append({})
        if request.adapter:
            self.engine.handle(AddAdapter(Adapter(key=request.adapter, table=[], weights=b"")))
        self.engine.handle(Submit([request]))
        return request.id

    def cancel(self, id):
        self._cancelled.add(id)
        self.engine.handle(Cancel(id))

    def step(self):
        """Returns how many rows each request has in the step that was launched, if one was."""
        self._rows = Counter()
        for update in self.engine.step().updates:
            self._receive(update)
        self._check_counts()
        return self._rows

    def finish(self):
        """Steps until every request has ended, and returns each step's rows."""
        steps = []
        while not self.engine.idle or self.threads.unfinished:
            self.threads.catch_up()
            steps.append(self.step())
            assert len(steps) < 20_000, "the engine is stuck"
        assert len(self.endings) == len(self.requests)
        assert (self.stats.running, self.stats.waiting, self.stats.used_pages, self.pool.num_held) == (0, 0, 0, 0)
        assert not self.engine.scheduler.queues.adapters._holders
        assert self.drafter.queues.cache.pool.num_held == 0
        return steps

    def run(self, prompt, max_tokens=1, **options):
        """Runs one request to its end, and returns how many of its tokens came from the prefix cache."""
        id = self.submit(prompt, max_tokens, **options)
        self.finish()
        return self.endings[id].num_cached_tokens

    def _receive(self, update):
        request, streamed, reasons = self.requests[update.id], self.streamed[update.id], self._reasons[update.id]
        assert request.id not in self.endings
        assert request.streaming or update.finished
        for part in update.parts:
            assert not reasons.get(part.index)
            streamed[part.index] += part.tokens
            reasons[part.index] = part.finish_reason
        if update.prompt_scores:
            assert request.id not in self._scores
            self._scores[request.id] = [token.logprob for token in update.prompt_scores[:-1]]
        if update.encoder_output:
            assert request.id not in self._encoded
            self._encoded[request.id] = update.encoder_output
        if not update.finished:
            return
        self.endings[request.id] = update
        assert all(reasons.values())
        if "cancelled" in reasons.values():
            assert request.id in self._cancelled
            for index, tokens in streamed.items() if request.num_outputs == request.width and not request.beams else ():
                assert tokens == tokens_alone(request, index)[: len(tokens)]
            return
        assert {i: (streamed[i], reasons[i]) for i in reasons} == {
            p.index: (p.tokens, p.finish_reason) for p in parts_alone(request)
        }
        assert self._scores.get(request.id) == (scores_alone(request) if request.sampling.scores_prompt else None)
        assert self._encoded.get(request.id) == (request.source.key if request.returns_encoder_output else None)
        if request.sampling.rules.edited and request.width == 1:  # once for each token, in order
            asked = [tokens for id, tokens in self.services.processor_calls if id == request.id]
            assert asked == [request.prompt + [token.id for token in streamed[0][:i]] for i in range(len(streamed[0]))]

    def _note_rows(self, plan):
        owners = {sequence.slot: sequence.request.id for sequence in self.sequences}
        for entry in plan.entries:
            self._rows[owners[entry.slot]] += entry.count + entry.num_drafts

    def _check_write(self, page):
        """A page may be written while forks have yet to copy the start of it."""
        assert self.pool.counts[page] > 0, "the page has been freed"
        assert self.pool.counts[page] == 1 or self._holds()[page] <= 1, "the page is shared"
        assert page not in self.pool._key_of, "the page is published"

    def _check_draft_write(self, page):
        pool = self.drafter.queues.cache.pool
        assert pool.counts[page] == 1 and page not in pool._key_of

    def _holds(self):
        return Counter(page for sequence in self.sequences for table in sequence.tables for page in table.held)

    def _check_counts(self):
        tables = [table for sequence in self.sequences for table in sequence.tables]
        holds = self._holds() + Counter(table.to_copy for table in tables if table.to_copy is not None)
        limits = self.runner.limits
        for table in tables:
            if (kind := limits.tables[table.number]).window:
                assert len(table.held) < kind.max_pages(limits, 10**9)
        assert self.pool.num_held == sum(count > 0 for count in self.pool.counts)
        if not self.runner.in_flight:  # a step in flight may hold more
            assert self.pool.counts == [holds[page] for page in range(len(self.pool.counts))]
            assert self.stats.used_pages == len(holds)
