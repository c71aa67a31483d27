import pytest

from headlong import Stats
from headlong.bench.driver import Measurement, Timing
from headlong.bench.report import Latency, format_report, make_report
from headlong.bench.workload import Workload
from headlong.types.messages import EngineInfo, ModelInfo
from headlong.types.steps import Limits

LIMITS = Limits(
    max_model_len=512, max_num_seqs=2, max_num_batched_tokens=64, max_logit_rows=64, num_pages=32, page_size=32
)
MODEL = ModelInfo(vocab_size=100, hidden_size=64, num_positions=512, targets=[], adapter_dtype="float32")
INFO = EngineInfo(
    device="cpu", hardware="an abacus", weights_dtype="int8", cache_dtype="float16", model=MODEL, limits=LIMITS
)


def report_of(timings, output_len):
    workload = Workload(input_len=100, output_len=output_len, num_prompts=len(timings), concurrency=2)
    before = Stats(preemptions=1, draft_tokens=5, accepted_tokens=2)
    after = Stats(preemptions=4, draft_tokens=35, accepted_tokens=14)
    return make_report("m", {}, INFO, workload, Measurement(11, timings, before, after))


def test_figures_follow_their_definitions():
    report = report_of([Timing(first_token=1, last_token=3), Timing(first_token=3, last_token=9)], output_len=11)
    assert report.prefill_tokens_per_s == pytest.approx(200 / (1 + 3))
    assert report.decode_tokens_per_s == pytest.approx(20 / (2 + 6))
    assert report.output_tokens_per_s == pytest.approx(22 / 11)
    assert (report.request_latency_ms.p50, report.preemptions) == (6000, 3)
    assert (report.draft_tokens, report.accepted_tokens, report.tokens_per_step) == (30, 12, 20 / 8)
    assert format_report(report).split()[-3:] == ["30", "12", "2.50"]


def test_one_output_token_has_no_decoding_speed():
    report = report_of([Timing(first_token=1, last_token=1)], output_len=1)
    assert (report.decode_tokens_per_s, report.time_per_output_token_ms, report.tokens_per_step) == (None,) * 3
    assert "decode" not in format_report(report)


def test_percentiles():
    assert Latency.of(range(100, -1, -1)) == Latency(mean=50_000, p50=50_000, p90=90_000, p99=99_000)
