"""Runs a batch with some features on the engine, and keeps the evidence of what that did."""

import contextlib
import functools
from collections import defaultdict
from unittest import mock

from headlong import Executor, Request, SamplingParams
from headlong.engine.scheduler import Scheduler
from headlong.speculation.learned import LearnedDrafter
from headlong.speculation.lookahead import LookaheadDrafter
from headlong.speculation.model import ModelDrafter
from headlong.speculation.suffix import SuffixDrafter
from headlong.types.requests import Markup
from tests.features.oracle import pull_to_end
from tests.learned import VOCAB
from tests.matrix import plain
from tests.matrix.features import LEARNED

PROPOSERS = {"suffix": SuffixDrafter, "lookahead": LookaheadDrafter, "draft model": ModelDrafter}
PROPOSERS |= dict.fromkeys(LEARNED, LearnedDrafter)
NUM_LOGPROBS, NUM_GIVEN = 3, 4

_THOUGHT = Markup("ZZ", plain.THOUGHT_END, leading=True, opened=True, ending=plain.THOUGHT_END)
_OPTIONS = {
    "prefix caching": {"enable_prefix_caching": True},
    "chunked prefill": {"max_num_batched_tokens": 44},
    "quantization": {"quantization": "int8"},
    "MTP": {"speculate": "draft"},
    "tensor parallelism": {"tensor_parallel_size": 2},
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "NUMA shards": {"numa_shards": 2},
}
_PARAMS = {
    "structured output": {"regex": plain.PATTERN},
    "thinking budgets": {"thinking_token_budget": plain.THINKING_BUDGET},
    "penalties": plain.PENALTIES,
    "log-probs": {"logprobs": NUM_LOGPROBS},
    "logits processors": {"logits_processor": plain.process},
    "beam search": {"beam_width": plain.BEAM_WIDTH},
}


def engine_arguments(checkpoints, features, tasks):
    options = {
        "model": checkpoints.folder(tasks[0].kind),
        "device": checkpoints.device,
        "dtype": "float32",
        "speculate": "off",
    }
    options |= {"threads": 1} if checkpoints.device == "cpu" else {}
    options |= {"enable_prefix_caching": False, "num_speculative_tokens": 8, "max_model_len": 192}
    options |= {"kv_cache_tokens": 4096, "max_num_seqs": 9, "max_num_batched_tokens": 512}
    for feature in features:
        options |= _OPTIONS.get(feature, {})
        if feature in PROPOSERS.keys() - {"suffix", "lookahead", "MTP"}:
            options["draft_model"] = options["model"] if feature == "draft model" else checkpoints.drafter(feature)
    if "preemption" in features:  # the first two requests fill it, and the third then preempts one
        options["max_num_seqs"] = 2 * (plain.BEAM_WIDTH if "beam search" in features else tasks[0].n)
    return options


def make_request(checkpoints, features, task):
    params = {name: value for feature in features for name, value in _PARAMS.get(feature, {}).items()}
    params |= {"beam_width": 1} if "beam search" not in task.features else {}
    if "log-probs" in features and task.number == 2:  # only one, as a scored prompt takes nothing from the prefix cache
        params["prompt_logprobs"] = NUM_LOGPROBS
    sources = [name if name in ("suffix", "lookahead") else "draft" for name in features if name in PROPOSERS]
    params["speculate"] = "auto" if len(sources) > 1 else next(iter(sources), "off")
    request = Request(
        task.source or task.prompt,
        SamplingParams(
            max_tokens=plain.MAX_TOKENS,
            ignore_eos=True,
            temperature=task.temperature,
            seed=task.seed,
            n=task.n,
            **params,
        ),
        decoder_prompt=task.source and task.prompt,
        streaming="streaming" in features,
        lora=checkpoints.adapter(task.kind, task.variant) if "LoRA" in features else None,
        prompt_embedding_table=task.table if "soft prompts" in features else None,
        markup=[_THOUGHT] if "thinking budgets" in features else (),
    )
    if "caller's draft" in features and "beam search" not in task.features:
        *right, last = plain.decode(checkpoints, task).outputs[0][: NUM_GIVEN + 1]
        request.draft_tokens = [*right, (last + 1) % VOCAB]
    return request


class Engines:
    """Keeps the last one, since ranks take seconds to start."""

    def __init__(self):
        self._arguments = self._executor = None

    def start(self, arguments):
        if arguments != self._arguments or arguments["enable_prefix_caching"]:
            self.close()
            self._executor, self._arguments = Executor(**arguments), arguments
        return self._executor

    def close(self):
        if self._executor:
            self._executor.close()
        self._arguments = self._executor = None


class Run:
    def __init__(self, executor, requests, *, interrupts):
        """If it `interrupts`, the last request comes with a higher priority once the one before is under way."""
        self.info, self.steps, self.proposals = executor.info, [], defaultdict(list)
        self._executor, self._late_request = executor, requests[-1] if interrupts else None
        before = executor.stats()
        with contextlib.ExitStack() as stack:
            stack.enter_context(_watched(Scheduler, "complete", self._note_step))
            for kind in set(PROPOSERS.values()):
                stack.enter_context(_watched(kind, "propose", self._note_proposals))
            self._ids = [executor.submit(request) for request in requests[: len(requests) - interrupts]]
            self.updates = [pull_to_end(executor, id) for id in self._ids]
        self.stats = executor.stats()
        self.gained = lambda counter: getattr(self.stats, counter) - getattr(before, counter)

    def accepted_a_guess_of(self, feature):
        guesses = self.proposals[PROPOSERS[feature]]
        return any(t.drafted and t.id in firsts for output, place, firsts in guesses for t in output[place : place + 1])

    def _note_step(self, groups, scheduler, step, result):
        self.steps.append((step.plan, result))
        running = scheduler.queues.running
        if self._late_request and len(running) == self.info.limits.max_num_seqs and len(running[-1].output) >= 2:
            self._late_request.priority = 1
            self._ids.append(self._executor.submit(self._late_request))
            self._late_request = None

    def _note_proposals(self, proposals, drafter, queries, budget):
        for query, proposal in zip(queries, proposals, strict=True):
            if proposal:
                firsts = {token for token, parent in zip(proposal.tokens, proposal.parents, strict=True) if parent < 0}
                self.proposals[type(drafter)].append((query.sequence.output, len(query.sequence.output), firsts))


def _watched(owner, name, watcher):
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*arguments):
        watcher(result := method(*arguments), *arguments)
        return result

    return mock.patch.object(owner, name, wrapper)
