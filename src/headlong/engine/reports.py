"""Builds the updates and snapshots that the engine sends to its client."""

from headlong.engine.sequence import Group
from headlong.types.messages import OutputPart, Snapshot, Update
from headlong.types.outputs import Phase, RequestMetrics


def make_update(group: Group, now: float) -> Update | None:
    """Takes the request's unreported output, if it has any."""
    request, parts, scores = group.request, group.take_unreported(), None
    if len(group.prompt_scores) == len(request.prompt):
        scores, group.prompt_scores = group.prompt_scores, []
    encoded, group.encoder_output = group.encoder_output, None
    if not parts and not scores and not encoded:
        return None
    finished_time = now if group.finished else None
    return Update(
        id=request.id,
        parts=parts or [OutputPart(0, [])],
        metrics=RequestMetrics(request.arrival_time, group.first_scheduled_time, group.first_token_time, finished_time),
        finished=group.finished,
        num_cached_tokens=group.num_cached_tokens,
        prompt_scores=scores,
        encoder_output=encoded,
        pooled=None if group.error else group.pooled,
        error=group.error,
    )


def make_snapshot(group: Group | None, *, paused: bool) -> Snapshot:
    if group is None:
        return Snapshot(phase="finished")
    length = len(group.request.prompt)
    computed = [sequence.num_computed for sequence in group.sequences if sequence.slot is not None]
    phase: Phase = "decoding" if max(computed, default=0) >= length else "prefill"
    return Snapshot(
        phase="paused" if paused else phase if computed else "waiting",
        priority=group.priority,
        prompt_length=length,
        num_computed=min(max(computed, default=0), length),
        outputs=group.outputs(),
    )
