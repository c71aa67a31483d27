"""The report on an engine in this process, with its floors or the reasons for their absence."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from headlong.bench.ceilings import measure_ceilings
from headlong.bench.floors import Floors, find_floors
from headlong.bench.measurement import Measurement
from headlong.bench.report import BenchReport, make_report
from headlong.bench.workload import Workload
from headlong.types.messages import EngineInfo
from headlong.types.options import EngineOptions


def report_on_engine(
    model: str, options: Mapping[str, Any], info: EngineInfo, workload: Workload, measurement: Measurement
) -> BenchReport:
    """The engine must be closed, as the ceilings need its memory and its cores."""
    setting = {name: getattr(info, name) for name in ("hardware", "device", "weights_dtype", "cache_dtype", "limits")}
    report = make_report(model, workload, measurement, options=dict(options), **setting)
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
