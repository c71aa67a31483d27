"""The host's part in sampling: grammars' masks and the callers' logits processors. It delays only the sampling."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

from headlong.engine.referee import Grammar, Referee
from headlong.engine.scheduler import Failure, Step
from headlong.types.messages import Advice, Consult, Consultation, Problem
from headlong.types.steps import Draft, Guidance, Node, StepRunner

_Masks: TypeAlias = dict[int, dict[int, bytes] | ValueError]  # by entry, then by node

_THREADS = 8
_GRAMMARS_IN_A_TASK = 8


@dataclass
class _Walk:
    """A path down an entry's draft, as far as it is known to be accepted."""

    node: Node
    id: int
    tokens: list[int]
    draft: Draft | None
    referee: Referee
    depth: int = 0

    def descend(self, token: int) -> bool:
        assert self.draft is not None
        entry, parent = self.node
        children = (i for i, own in enumerate(self.draft.parents) if own == parent and self.draft.tokens[i] == token)
        if (child := next(children, None)) is None or self.referee.judge(self.tokens, token):
            return False
        self.node, self.tokens, self.depth = (entry, child), [*self.tokens, token], self.depth + 1
        return True


class Guide:
    def __init__(self, runner: StepRunner, consult: Callable[[Consult], Advice]) -> None:
        self._runner = runner
        self._consult = consult
        self._threads = ThreadPoolExecutor(_THREADS, "headlong-masks")  # started on demand

    def start_masks(self, step: Step) -> list[Future[_Masks]]:
        """The sequences' earlier steps must have been read."""
        grammars = [
            (entry, sequence.referee.grammar, step.plan.entries[entry].draft)
            for entry, sequence in step.guided.items()
            if sequence.referee.grammar and not sequence.finished
        ]
        starts = range(0, len(grammars), _GRAMMARS_IN_A_TASK)
        return [self._threads.submit(_compute, grammars[start : start + _GRAMMARS_IN_A_TASK]) for start in starts]

    def finish(self, step: Step, masks: list[Future[_Masks]]) -> Guidance:
        """Notes in the step why some sequences cannot go on."""
        guidance = Guidance()
        for task in masks:
            for entry, found in task.result().items():
                if isinstance(found, ValueError):
                    step.failures[entry] = Failure(0, Problem("request", str(found)))
                else:
                    guidance.masks.update(((entry, node), mask) for node, mask in found.items())
        self._edit(step, guidance)
        return guidance

    def _edit(self, step: Step, guidance: Guidance) -> None:
        """A processor sees only tokens that are emitted, so a draft is walked one sample at a time."""
        walks = []
        for entry, sequence in step.guided.items():
            job, draft = sequence.job, step.plan.entries[entry].draft
            if job.sampling.rules and job.sampling.rules.edited and job.max_tokens and not sequence.finished:
                referee = sequence.referee.copy() if draft else sequence.referee
                walks.append(_Walk((entry, -1), job.id, list(sequence.tokens), draft, referee))
        while walks := [walk for walk in walks if walk.node[0] not in step.failures]:
            rows = zip(walks, self._runner.read_logits([walk.node for walk in walks]), strict=True)
            advice = self._consult(Consult([Consultation(walk.id, list(walk.tokens), row) for walk, row in rows]))
            guidance.logits.update((walks[index].node, row) for index, row in advice.logits.items())
            for index, error in advice.errors.items():
                step.failures[walks[index].node[0]] = Failure(walks[index].depth, Problem("processor", error))
            walks = [walk for walk in walks if walk.draft and walk.node[1] in walk.draft.parents]
            tokens = self._runner.peek(guidance, [walk.node for walk in walks]) if walks else []
            walks = [
                walk for walk, token in zip(walks, tokens, strict=True) if token is not None and walk.descend(token)
            ]


def _compute(grammars: list[tuple[int, Grammar, Draft | None]]) -> _Masks:
    masks: _Masks = {}
    for entry, grammar, draft in grammars:
        try:
            masks[entry] = grammar.masks(draft)
        except ValueError as error:
            masks[entry] = error
    return masks
