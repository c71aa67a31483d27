"""Runs a workload in a closed loop: as one request ends, the next is submitted."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from headlong.api.executor import Executor
from headlong.bench.workload import Workload, distinct_prompts
from headlong.text.sources import require_text_input
from headlong.types.errors import EngineError, OptionError, QueueFullError
from headlong.types.messages import EngineInfo
from headlong.types.outputs import RequestOutput, Stats
from headlong.types.requests import Request, SamplingParams

_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Timing:
    """Seconds from a request's submission."""

    first_token: float
    last_token: float


@dataclass(frozen=True)
class Measurement:
    seconds: float
    timings: list[Timing]
    stats_before: Stats
    stats_after: Stats


def measure(executor: Executor, workload: Workload, on_finish: Callable[[], None] = lambda: None) -> Measurement:
    _check_fit(executor.info, workload)
    warm_up, *prompts = distinct_prompts(
        workload.num_prompts + 1, workload.input_len, executor.info.vocab_size, workload.seed
    )
    warm_ups = [warm_up] * (len(executor.list_loras()) or 1)
    outputs = list(_run(executor, warm_ups, min(workload.output_len, _WARM_UP_TOKENS), concurrency=1))
    if any(output.prompt_token_ids != warm_up for output in outputs):
        raise OptionError("lora_modules holds a soft prompt, which would change input_len and spoil the figures")

    timings = []
    stats_before, began = executor.stats(), time.perf_counter()
    for output in _run(executor, prompts, workload.output_len, workload.concurrency):
        timings.append(_timing(output))
        on_finish()
    return Measurement(time.perf_counter() - began, timings, stats_before, executor.stats())


def _check_fit(info: EngineInfo, workload: Workload) -> None:
    """The engine would clip the output, and spoil the figures."""
    require_text_input(info.model)
    context, input_len, output_len = info.limits.max_model_len, workload.input_len, workload.output_len
    if info.model.encoder is None:
        if input_len + output_len > context:
            raise OptionError(
                f"input_len={input_len} and output_len={output_len} do not fit in max_model_len={context}"
            )
    elif input_len > info.limits.max_source_len:
        raise OptionError(f"input_len={input_len} exceeds the longest source, of {info.limits.max_source_len} tokens")
    elif output_len >= context:
        raise OptionError(f"output_len={output_len} and the start token do not fit in max_model_len={context}")


def _run(executor: Executor, prompts: list[list[int]], output_len: int, concurrency: int) -> Iterator[RequestOutput]:
    """Requests take the registered adapters in turn."""
    loras = itertools.cycle(executor.list_loras() or [None])
    params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True)
    unsent, num_open = deque(prompts), 0
    while unsent or num_open:
        while unsent and num_open < concurrency:
            try:
                executor.submit(Request(unsent.popleft(), params, lora=next(loras)))
            except QueueFullError as error:
                raise OptionError(f"concurrency={concurrency} is too high; {error}") from None
            num_open += 1
        for output in executor.pull():
            if output.error:
                raise EngineError(output.error)
            num_open -= 1
            yield output


def _timing(output: RequestOutput) -> Timing:
    metrics = output.metrics
    assert metrics.first_token_time is not None and metrics.finished_time is not None
    return Timing(metrics.first_token_time - metrics.arrival_time, metrics.finished_time - metrics.arrival_time)
