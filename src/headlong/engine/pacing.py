"""Keeps steps short while streams wait for them. A stream's reader sees each step's length as a gap between tokens."""

from collections import defaultdict

from headlong.engine.queues import RequestQueues
from headlong.engine.sequence import Sequence
from headlong.types.steps import Limits

_ROWS_FOR_A_TENANT = 8  # its decoding row also reads its whole context and the head, and so costs several of a prompt's


def pace(decoding: list[Sequence], queues: RequestQueues, limits: Limits) -> tuple[list[Sequence], int]:
    """Returns those that decode in this step, and the most rows that prompts may take.

    The allowance grows with the tenants that decode, as their usual step does. One tenant's samples or beams take turns
    if they exceed it.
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
    """At most so many of each tenant's, those with the fewest tokens first."""
    by_tenant: defaultdict[int | str, list[Sequence]] = defaultdict(list)
    for sequence in sorted(decoding, key=lambda sequence: len(sequence.output) + sequence.unconfirmed):
        by_tenant[sequence.tenant].append(sequence)
    chosen = {sequence for own in by_tenant.values() for sequence in own[:most]}
    return [sequence for sequence in decoding if sequence in chosen]
