"""Runs a workload on an engine in this process, and reports it with its floors or the reasons for their absence."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from headlong.api.executor import Executor
from headlong.bench.ceilings import measure_ceilings
from headlong.bench.floors import Floors, find_floors
from headlong.bench.report import BenchReport, make_report
from headlong.bench.workload import WARM_UP_TOKENS, Measurement, Timing, Workload, distinct_prompts
from headlong.inputs.text.sources import require_text_input
from headlong.types.errors import EngineError, OptionError, QueueFullError
from headlong.types.messages import EngineInfo
from headlong.types.options import EngineOptions
from headlong.types.outputs import RequestOutput
from headlong.types.requests import Request, SamplingParams


def measure(executor: Executor, workload: Workload, on_finish: Callable[[], None] = lambda: None) -> Measurement:
    _check_fit(executor.info, workload)
    warm_up, *prompts = distinct_prompts(
        workload.num_prompts + 1, workload.input_len, executor.info.vocab_size, workload.seed
    )
    warm_ups = [(0.0, warm_up)] * (len(executor.list_loras()) or 1)
    outputs = list(_run(executor, warm_ups, min(workload.output_len, WARM_UP_TOKENS), concurrency=1))
    if any(output.prompt_token_ids != warm_up for _, output in outputs):
        raise OptionError("lora_modules holds a soft prompt, which would change input_len and spoil the figures")

    timings, arrivals = [], workload.arrivals()
    stats_before, began = executor.stats(), time.monotonic()
    plan = [(began + arrival, prompt) for arrival, prompt in zip(arrivals, prompts, strict=True)]
    for due, output in _run(executor, plan, workload.output_len, workload.concurrency):
        timings.append(_timing(output, due if workload.request_rate else output.metrics.arrival_time, workload))
        on_finish()
    return Measurement(time.monotonic() - began, timings, stats_before, executor.stats())


def _check_fit(info: EngineInfo, workload: Workload) -> None:
    """Refuses lengths that do not fit, since the engine would clip the output and spoil the figures."""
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


def _run(
    executor: Executor, plan: list[tuple[float, list[int]]], output_len: int, concurrency: int
) -> Iterator[tuple[float, RequestOutput]]:
    """Each prompt, and each output, comes with the moment when it was due. Requests take the adapters in turn."""
    loras = itertools.cycle(executor.list_loras() or [None])
    params = SamplingParams(max_tokens=output_len, temperature=0, ignore_eos=True)
    unsent, dues = deque(plan), dict[int, float]()
    while unsent or dues:
        wait = unsent[0][0] - time.monotonic() if unsent and len(dues) < concurrency else None
        if wait is not None and wait <= 0:
            due, prompt = unsent.popleft()
            try:
                dues[executor.submit(Request(prompt, params, lora=next(loras)))] = due
            except QueueFullError as error:
                raise OptionError(f"concurrency={concurrency} is too high; {error}") from None
            continue
        for output in executor.pull(timeout=wait):
            if output.error:
                raise EngineError(output.error)
            yield dues.pop(output.request_id), output


def _timing(output: RequestOutput, arrival: float, workload: Workload) -> Timing:
    metrics = output.metrics
    assert metrics.first_token_time is not None and metrics.finished_time is not None
    return Timing(
        arrival=arrival,
        first_token=metrics.first_token_time - arrival,
        last_token=metrics.finished_time - arrival,
        prompt_tokens=workload.input_len,
        output_tokens=workload.output_len,
    )


def report_on_engine(
    model: str, options: Mapping[str, Any], info: EngineInfo, workload: Workload, measurement: Measurement
) -> BenchReport:
    """The engine must be closed, as the ceilings need its memory and its cores."""
    setting = {name: getattr(info, name) for name in ("hardware", "device", "weights_dtype", "cache_dtype", "limits")}
    shown = {name: value for name, value in options.items() if name != "hf_token"}
    report = make_report(model, workload, measurement, options=shown, **setting)
    if info.sizes is None:
        return replace(
            report, notes=[f"Floors are not modelled for {_unmodelled(info, EngineOptions.parse(options))}."]
        )
    if (ceilings := measure_ceilings(info.device, info.threads, info.sizes)) is None:
        return replace(report, notes=["There are no floors: too little memory is free to measure its bandwidth."])
    seqs, drafted = info.limits.max_num_seqs, bool(report.accepted_tokens)
    floors = find_floors(info.sizes, ceilings, workload, measurement.timings, max_num_seqs=seqs, drafted=drafted)
    return replace(report, floors=floors, notes=list(_caveats(report, floors)))


def _unmodelled(info: EngineInfo, options: EngineOptions) -> str:
    if info.model.encoder is not None:
        return "an encoder-decoder"
    if info.model.fallback is not None:
        return "a model that runs through transformers"
    if options.num_ranks > 1:
        return "several ranks"
    return "cpu_experts" if options.cpu_experts and info.device == "cuda" else "several NUMA shards"


def _caveats(report: BenchReport, floors: Floors) -> Iterator[str]:
    if report.accepted_tokens:
        yield "Accepted drafts can pass the floor of decoding, so it is left out. Add --speculate off to see it."
    if report.workload.request_rate:
        yield "The request rate sets the output's throughput, so that has no floor."
    if any(each.share < 1 for each in floors.sizes.layers):
        yield "The floors take the tokens of a step to choose their experts evenly and independently."
    rates = "prefill_tokens_per_s", "decode_tokens_per_s", "output_tokens_per_s"
    if any((floor := getattr(floors, key)) and (getattr(report, key) or 0) > floor for key in rates):
        yield "A floor that was passed does not hold: weights stayed in the caches, or other work slowed the ceilings."
