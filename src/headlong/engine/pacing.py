"""Bounds inter-token latency: limits the rows of a step while other tenants are streaming."""

from collections import defaultdict

from headlong.engine.queues import RequestQueues
from headlong.engine.sequence import Sequence
from headlong.types.steps import Limits

_ROWS_FOR_A_TENANT = 8  # a decode row reads its whole context and the LM head, so it costs several prefill rows


def pace(decoding: list[Sequence], queues: RequestQueues, limits: Limits) -> tuple[list[Sequence], int]:
    """Returns the sequences that decode in this step, and the most rows that prefill may take.

    The allowance grows with the number of decoding tenants, as the step's time does anyway. A tenant's samples or beams
    take turns if they exceed it.
    """
    held, first = queues.waiting.num_held, queues.waiting.first()
    is_shared = len(held) > 1 or (first is not None and first.tenant not in held)
    if not is_shared or not any(sequence.request.streaming for sequence in decoding):
        return decoding, limits.max_num_batched_tokens
    num_tenants = len(decoding) if len(held) == len(queues.running) else len({s.tenant for s in decoding})
    allowance = max(limits.max_rows_beside_streams, _ROWS_FOR_A_TENANT * num_tenants)
    if len(decoding) > allowance:
        decoding = _take_turns(decoding, allowance)
    return decoding, max(allowance - (len(decoding) - num_tenants), len(decoding) // 2)


def _take_turns(decoding: list[Sequence], most: int) -> list[Sequence]:
    """Keeps at most `most` sequences of each tenant, those with the fewest output tokens first."""
    by_tenant: defaultdict[int | str, list[Sequence]] = defaultdict(list)
    for sequence in sorted(decoding, key=lambda sequence: len(sequence.output) + sequence.unconfirmed):
        by_tenant[sequence.tenant].append(sequence)
    chosen = {sequence for own in by_tenant.values() for sequence in own[:most]}
    return [sequence for sequence in decoding if sequence in chosen]
