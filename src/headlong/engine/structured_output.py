"""Structured output (guided decoding), thinking budgets and logits processors: the host's parts of sampling.

A step waits for them only about as long as its forward pass took. A sequence whose mask or logits are late loses that
step's tokens, and is not scheduled until they arrive. Its last token then runs again, and samples what it would have.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

from headlong.engine.scheduler import Failure, Step
from headlong.engine.sequence import Edit, Group, Masking, Sequence
from headlong.engine.stop_checker import StopChecker
from headlong.threads import ElasticPool
from headlong.types.messages import Edits, EngineRequest, ProcessorCall, RequestFailure
from headlong.types.steps import Draft, Guidance, Node, StepRunner

CallProcessors: TypeAlias = Callable[[list[tuple[EngineRequest, ProcessorCall]]], list[Future[Edits]]]

_THREADS = 8
_SHORTEST_WAIT = 0.002  # seconds
_LONGEST_WAIT = 1.0  # even if no other request is delayed, so that the engine does not look hung


@dataclass
class _Walk:
    """A path down an entry's draft, as far as it is known to be accepted."""

    sequence: Sequence
    node: Node
    tokens: tuple[int, ...]
    draft: Draft | None
    stop_checker: StopChecker
    depth: int = 0

    def descend(self, token: int) -> bool:
        assert self.draft is not None
        entry, parent = self.node
        children = (i for i, own in enumerate(self.draft.parents) if own == parent and self.draft.tokens[i] == token)
        if (child := next(children, None)) is None or self.stop_checker.check(list(self.tokens), token):
            return False
        self.node, self.tokens, self.depth = (entry, child), (*self.tokens, token), self.depth + 1
        return True


class StructuredOutputManager:
    def __init__(
        self, runner: StepRunner, call_processors: CallProcessors, delays_others: Callable[[Collection[Group]], bool]
    ) -> None:
        """`delays_others` says whether anything else is held up while the engine waits for these requests."""
        self.threads = ElasticPool("masks", _THREADS)
        self._runner = runner
        self._call_processors = call_processors
        self._delays_others = delays_others

    def start_masks(self, step: Step) -> None:
        """The sequences' earlier steps must have been read. A request has one task, however many sequences it has."""
        wanted: defaultdict[Group, dict[Sequence, Draft | None]] = defaultdict(dict)
        for entry, sequence in step.guided.items():
            draft = step.plan.entries[entry].draft
            has_masks = sequence.stop_checker.grammar or sequence.stop_checker.budget
            if not has_masks or sequence.finished or _covers(sequence.masking, draft):
                continue
            if sequence.masking and not sequence.masking.task.done():  # a grammar serves one thread at a time
                _mark_late(step, entry, sequence.masking.task)
            else:
                wanted[sequence.group][sequence] = draft
        for drafts in wanted.values():
            task = self.threads.submit(functools.partial(_compute_masks, drafts))
            for sequence, draft in drafts.items():
                sequence.masking = Masking(task, draft)

    def finish(self, step: Step, launched: float) -> Guidance:
        """Collects masks and processed logits, and marks late and failed entries. `launched` is the step's start."""
        live = {entry: sequence for entry, sequence in step.guided.items() if not sequence.finished}
        guidance, forward_seconds = Guidance(), functools.cache(lambda: self._time_forward(live, launched))
        self._mask(step, live, guidance, forward_seconds)
        self._edit(step, live, guidance, forward_seconds)
        for entry, sequence in live.items():
            if entry not in step.late:
                sequence.masking = sequence.late_task = None
        return guidance

    def _time_forward(self, live: Mapping[int, Sequence], launched: float) -> float:
        """Returns how long the forward pass took, after waiting for an asynchronous device to finish it."""
        self._runner.read_logits([(next(iter(live)), -1)])
        return time.monotonic() - launched

    def _wait(self, tasks: Mapping[Future[Any], Group], forward_seconds: Callable[[], float], since: float) -> None:
        if not (late := wait(tasks, _SHORTEST_WAIT).not_done):
            return
        late = wait(late, max(0, since + forward_seconds() - time.monotonic())).not_done
        while late and time.monotonic() < since + _LONGEST_WAIT and not self._delays_others({tasks[t] for t in late}):
            late = wait(late, _SHORTEST_WAIT).not_done

    def _mask(
        self, step: Step, live: Mapping[int, Sequence], guidance: Guidance, forward_seconds: Callable[[], float]
    ) -> None:
        tasks = {entry: sequence.masking.task for entry, sequence in live.items() if sequence.masking}
        self._wait({task: live[entry].group for entry, task in tasks.items()}, forward_seconds, time.monotonic())
        for entry, task in tasks.items():
            if not task.done():
                _mark_late(step, entry, task)
            elif isinstance(masks := task.result()[live[entry]], RequestFailure):
                step.failures[entry] = Failure(0, masks)
            else:
                num_nodes = step.plan.entries[entry].num_drafts
                guidance.masks.update(((entry, node), mask) for node, mask in masks.items() if node < num_nodes)

    def _edit(
        self, step: Step, live: Mapping[int, Sequence], guidance: Guidance, forward_seconds: Callable[[], float]
    ) -> None:
        """A processor sees only tokens that are emitted, so a draft is walked one sample at a time."""
        walks = [
            _Walk(s, (entry, -1), tuple(s.tokens), draft, s.stop_checker.copy() if draft else s.stop_checker)
            for entry, s in live.items()
            if _is_edited(s.request) and entry not in step.late and entry not in step.failures
            for draft in [step.plan.entries[entry].draft]
        ]
        since = 0.0
        for walk in walks:
            walk.sequence.edits = {seen: e for seen, e in walk.sequence.edits.items() if len(seen) >= len(walk.tokens)}
        while walks:
            if unsent := [walk for walk in walks if walk.tokens not in walk.sequence.edits]:
                self._send_to_processors(unsent)
            since = since or time.monotonic()
            forward_seconds()  # time the forward pass before any waiting
            self._wait({w.sequence.edits[w.tokens].task: w.sequence.group for w in walks}, forward_seconds, since)
            walks = [walk for walk in walks if _take_edit(step, walk, guidance)]
            walks = [walk for walk in walks if walk.draft and walk.node[1] in walk.draft.parents]
            tokens = self._runner.peek(guidance, [walk.node for walk in walks]) if walks else []
            walks = [
                walk for walk, token in zip(walks, tokens, strict=True) if token is not None and walk.descend(token)
            ]

    def _send_to_processors(self, walks: list[_Walk]) -> None:
        """Sends these rows of logits to their requests' processors."""
        by_group: defaultdict[Group, list[tuple[_Walk, bytes]]] = defaultdict(list)
        for walk, row in zip(walks, self._runner.read_logits([walk.node for walk in walks]), strict=True):
            by_group[walk.sequence.group].append((walk, row))
        calls = [
            (
                group.request,
                ProcessorCall(group.request.id, [list(walk.tokens) for walk, _ in own], [row for _, row in own]),
            )
            for group, own in by_group.items()
        ]
        for own, task in zip(by_group.values(), self._call_processors(calls), strict=True):
            for index, (walk, _) in enumerate(own):
                walk.sequence.edits[walk.tokens] = Edit(task, index)


def _is_edited(request: EngineRequest) -> bool:
    return bool(request.sampling.rules and request.sampling.rules.edited and request.max_tokens)


def _covers(masking: Masking | None, draft: Draft | None) -> bool:
    """Whether masks that were late for one step serve the next, whose draft may be shorter."""
    if masking is None or draft is None:
        return masking is not None
    own, size = masking.draft, len(draft.tokens)
    return own is not None and (own.tokens[:size], own.parents[:size]) == (draft.tokens, draft.parents)


def _mark_late(step: Step, entry: int, task: Future[Any]) -> None:
    step.late.add(entry)
    step.sequences[entry].late_task = task


def _take_edit(step: Step, walk: _Walk, guidance: Guidance) -> bool:
    (task, index), entry = walk.sequence.edits[walk.tokens], walk.node[0]
    if not task.done():
        _mark_late(step, entry, task)
    elif isinstance(row := task.result()[index], RequestFailure):
        step.failures[entry] = Failure(walk.depth, row)
    else:
        guidance.logits[walk.node] = row
    return walk.node in guidance.logits


def _compute_masks(drafts: dict[Sequence, Draft | None]) -> dict[Sequence, dict[int, bytes] | RequestFailure]:
    masks: dict[Sequence, dict[int, bytes] | RequestFailure] = {}
    for sequence, draft in drafts.items():
        try:
            masks[sequence] = {} if sequence.finished else sequence.stop_checker.masks(draft)
        except ValueError as error:
            masks[sequence] = RequestFailure("request", str(error))
    return masks
