"""Bounds inter-token latency: limits the rows of a step while other tenants are streaming."""

from collections import defaultdict

from headlong.engine.queues import RequestQueues
from headlong.engine.sequence import Sequence
from headlong.types.limits import Limits

_ROWS_FOR_A_TENANT = 8  # a decode row reads its whole context and the LM head, so it costs several prefill rows
_DECODE_KEY_COST = 3  # against a key in prefill, where a chunk's rows share each read


def pace(decoding: list[Sequence], queues: RequestQueues, limits: Limits) -> tuple[list[Sequence], int]:
    """Returns the sequences that decode in this step, and the most rows that prefill may take at a short context.

    The allowance grows with the number of decoding tenants, as the step's time does anyway. A tenant's samples or beams
    take turns if they exceed it.
    """
    held, first = queues.waiting.num_held, queues.waiting.first()
    is_shared = len(held) > 1 or (first is not None and first.tenant not in held)
    if not is_shared or not any(sequence.request.streaming for sequence in decoding):
        return decoding, limits.max_num_batched_tokens
    num_tenants = len(decoding) if len(held) == len(queues.running) else len({s.tenant for s in decoding})
    allowance = max(limits.max_rows_beside_streams, _ROWS_FOR_A_TENANT * num_tenants)
    if len(decoding) - num_tenants >= _ROWS_FOR_A_TENANT:
        decoding = _take_turns(decoding, allowance, limits)
    return decoding, max(allowance - (len(decoding) - num_tenants), len(decoding) // 2)


def prefill_rows(most: int, prompts: list[Sequence], limits: Limits) -> int:
    """Lowers `pace`'s limit on prefill rows, as rows cost more at these prompts' longest context."""
    if most >= limits.max_num_batched_tokens:
        return most
    return _discount(most, max((s.first_unscheduled for s in prompts), default=0), 1, limits)


def _take_turns(decoding: list[Sequence], allowance: int, limits: Limits) -> list[Sequence]:
    """Keeps each tenant to its allowance, with the sequences that have the fewest output tokens first."""
    by_tenant: defaultdict[int | str, list[Sequence]] = defaultdict(list)
    for sequence in sorted(decoding, key=lambda sequence: len(sequence.output) + sequence.unconfirmed):
        by_tenant[sequence.tenant].append(sequence)
    chosen: set[Sequence] = set()
    for own in by_tenant.values():
        context = sum(len(sequence.tokens) for sequence in own) // len(own)
        chosen.update(own[: _discount(allowance, context, _DECODE_KEY_COST, limits)])
    return [sequence for sequence in decoding if sequence in chosen]


def _discount(rows: int, context: int, key_cost: int, limits: Limits) -> int:
    """How many rows take as long at `context` as `rows` do at none."""
    keys = key_cost * max(min(context, kind.window or context) for kind in limits.tables)
    return max(rows - rows * keys // (limits.doubling_context + keys), min(rows, _ROWS_FOR_A_TENANT))
