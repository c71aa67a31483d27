"""The host's part in sampling: grammars' masks and the callers' logits processors. It delays only the sampling."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

from headlong.engine.referee import Grammar
from headlong.engine.sequence import Sequence
from headlong.types.messages import Advice, Consult, Consultation
from headlong.types.steps import Guidance, StepRunner

Guided: TypeAlias = dict[int, Sequence]  # by entry
_Masks: TypeAlias = dict[int, bytes | ValueError]

_THREADS = 8
_MASKS_IN_A_TASK = 8


class Guide:
    def __init__(self, runner: StepRunner, consult: Callable[[Consult], Advice]) -> None:
        self._runner = runner
        self._consult = consult
        self._threads = ThreadPoolExecutor(_THREADS, "headlong-masks")  # started on demand

    def start_masks(self, guided: Guided) -> list[Future[_Masks]]:
        """The sequences' earlier steps must have been read."""
        grammars = [(entry, s.referee.grammar) for entry, s in guided.items() if s.referee.grammar and not s.finished]
        starts = range(0, len(grammars), _MASKS_IN_A_TASK)
        return [self._threads.submit(_compute, grammars[start : start + _MASKS_IN_A_TASK]) for start in starts]

    def finish(self, guided: Guided, masks: list[Future[_Masks]]) -> tuple[Guidance, dict[int, str]]:
        """Also returns, by entry, why some cannot go on."""
        guidance, errors = Guidance(), {}
        if edited := [entry for entry, sequence in guided.items() if _is_edited(sequence)]:
            rows = zip(edited, self._runner.read_logits(edited), strict=True)
            advice = self._consult(
                Consult([Consultation(guided[entry].job.id, list(guided[entry].tokens), row) for entry, row in rows])
            )
            guidance.logits.update((edited[index], row) for index, row in advice.logits.items())
            errors = {edited[index]: error for index, error in advice.errors.items()}
        for task in masks:
            for entry, mask in task.result().items():
                if isinstance(mask, ValueError):
                    errors[entry] = str(mask)
                else:
                    guidance.masks[entry] = mask
        return guidance, errors


def _is_edited(sequence: Sequence) -> bool:
    rules = sequence.job.sampling.rules
    return rules is not None and rules.edited and not sequence.finished and sequence.job.max_tokens > 0


def _compute(grammars: list[tuple[int, Grammar]]) -> _Masks:
    masks: _Masks = {}
    for entry, grammar in grammars:
        try:
            masks[entry] = grammar.mask()
        except ValueError as error:
            masks[entry] = error
    return masks
