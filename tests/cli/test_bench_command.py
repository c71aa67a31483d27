import json

import pytest

SIZES = ("--input-len", 40, "--output-len", 4, "--num-prompts", 6)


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
