import json

import pytest

SIZES = ("--input-len", 40, "--output-len", 4, "--num-prompts", 6)


@pytest.fixture(autouse=True)
def little_reading(monkeypatch):
    monkeypatch.setattr("headlong.bench.ceilings._GIBIBYTES", {"cpu": 2**-8})


@pytest.fixture
def bench(command, tiny, tmp_path):
    def run(*flags):
        status, out, _ = command("bench", *tiny, *SIZES, *flags, "--json", tmp_path / "report.json")
        assert status == 0
        return json.loads((tmp_path / "report.json").read_text()), out

    return run


@pytest.mark.parametrize(("flags", "concurrency"), [((), 6), (("--concurrency", 2), 2), (("--concurrency", 9), 6)])
def test_the_report_needs_no_tokenizer(command, tiny, model, tmp_path, flags, concurrency):
    (model / "tokenizer.json").unlink()
    status, out, _ = command("bench", *tiny, *SIZES, *flags, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert status == 0
    assert report["workload"]["concurrency"] == concurrency
    assert report["options"] == {"load_format": "dummy", "device": "cpu", "threads": 1}
    assert report["hardware"] in out
    assert set(report["time_to_first_token_ms"]) == {"mean", "p50", "p90", "p99"}
    for key in ("prefill_tokens_per_s", "decode_tokens_per_s", "output_tokens_per_s"):
        assert f"{report[key]:,.1f}" in out


@pytest.mark.parametrize(("quantization", "formats"), [("none", set()), ("int4", {"Q4_0", "Q8_0"})])
def test_floors_stand_beside_the_figures(bench, quantization, formats):
    report, out = bench("--speculate", "off", "--quantization", quantization)
    floors = report["floors"]
    assert floors.pop("ceilings")["multiplications_per_s"].keys() == {"float32", *formats}
    del floors["sizes"]
    for key, floor in floors.items():
        figure = report[key]["mean"] if key.endswith("_ms") else report[key]
        assert any({f"{figure:,.1f}", f"{floor:,.1f}"} <= set(line.split()) for line in out.splitlines())


@pytest.mark.parametrize(
    ("flags", "missing", "reason"),
    [
        ("--speculate off --request-rate 500", "output_tokens_per_s", "The request rate sets"),
        ("--speculate suffix --num-speculative-tokens 4 --output-len 80", "decode_tokens_per_s", "--speculate off"),
    ],
)
def test_a_floor_with_no_meaning_is_left_out(bench, flags, missing, reason):
    report, out = bench(*flags.split())
    assert report["floors"][missing] is None
    assert report["floors"]["prefill_tokens_per_s"] > 0
    assert reason in out


def test_shards_have_no_floors(bench):
    report, out = bench("--numa-shards", 2)
    assert report["floors"] is None
    assert "not modelled for several NUMA shards" in out


def test_a_lack_of_memory_costs_only_the_floors(bench, monkeypatch):
    monkeypatch.setattr("headlong.bench.ceilings.available_memory", lambda: 0)
    report, out = bench()
    assert (report["floors"], report["completed"]) == (None, 6)
    assert "too little memory" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--url http://127.0.0.1:0 --device cpu --max-model-len 8", "--device, --max-model-len cannot be used with"),
        ("--chat --api-key k --timeout 1", "--chat, --api-key, --timeout cannot be used without --url"),
        ("--url 127.0.0.1:0", "--url must be an HTTP address"),
        ("--url http://127.0.0.1:port", "--url must be an HTTP address"),
        ("--request-rate 0", "must be a number above 0"),
        ("--request-rate nan", "must be a number above 0"),
    ],
)
def test_flags_that_do_not_apply_are_refused_by_name(command, flags, cause):
    status, _, err = command("bench", "m", *SIZES, *flags.split())
    assert status != 0
    assert cause in err


def test_a_failed_run_keeps_the_earlier_report(command, tiny, tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    status, _, err = command("bench", *tiny, *SIZES, "--max-model-len", 43, "--json", tmp_path / "report.json")
    assert (status, (tmp_path / "report.json").read_text()) == (1, "earlier")
    assert "do not fit in max_model_len=43" in err


@pytest.mark.parametrize("name", ["absent/report.json", "."])
def test_the_report_path_is_checked_before_the_model(command, tmp_path, name):
    status, _, err = command("bench", tmp_path / "no-model", *SIZES, "--json", tmp_path / name)
    assert status == 1
    assert err.startswith("headlong: --json")
