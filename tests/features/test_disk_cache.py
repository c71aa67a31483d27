"""With kv_cache_dir, pages outlast eviction and restarts. Whatever the folder holds, the answer keeps its bits."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

from headlong import LLM, AsyncLLM, OptionError, Request
from headlong.engine import loop
from headlong.engine.cache import disk
from headlong.runner import stage
from headlong.runner.page_files import PageFiles
from headlong.types.steps import DiskContents
from tests import encoder_decoders
from tests.families import save_case
from tests.features.oracle import EXACT, greedy
from tests.learned import save_pair
from tests.models.oracle import load
from tests.tiny import edit_json, edited_weights, random_prompt, save_lora

OPTIONS = EXACT | {"kv_cache_tokens": 256, "max_model_len": 256, "max_num_seqs": 2}
PROMPT, PARAMS = random_prompt(200), greedy(max_tokens=8, logprobs=2)


def run(model, folder, request=None, **options):
    """Starts an engine for one request."""
    with LLM(model, **OPTIONS | options, kv_cache_dir=folder) as llm:
        return llm.generate(request or Request(PROMPT, PARAMS))[0]


def pages(folder):
    """Oldest first, which is a prefix's last page."""
    return sorted(folder.glob("*/*/*"), key=lambda path: path.stat().st_mtime_ns)


def used_bytes(folder):
    return sum(path.stat().st_size for path in pages(folder))


@pytest.fixture(scope="module")
def first_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    return run(tiny_model, folder), folder


@pytest.fixture
def stored(first_run, tmp_path):
    return shutil.copytree(first_run[1], tmp_path / "pages")


@pytest.mark.parametrize(
    ("family", "options", "cached"),
    [
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}, 192),
        ("gemma2", {"host_cache_tokens": 64}, 192),
        ("qwen3", {"numa_shards": 2, "threads": 2}, 192),
        ("qwen3_5", {}, 176),
    ],
)
def test_every_kind_of_page_survives_a_restart(tmp_path, family, options, cached):
    model = save_case(tmp_path / "model", family)
    before, after = (run(model, tmp_path / "pages", **options) for _ in range(2))
    assert (before.num_cached_tokens, after.num_cached_tokens, after.outputs) == (0, cached, before.outputs)


def test_so_do_an_encoded_source_and_a_drafters_pages(tmp_path):
    model = encoder_decoders.save_case(tmp_path / "t5", "t5")
    before, after = (
        run(model, tmp_path / "pages", Request(PROMPT[:70], PARAMS), kv_cache_tokens=512) for _ in range(2)
    )
    assert (after.num_cached_tokens, after.outputs) == (70, before.outputs)

    _, options = save_pair(tmp_path, "eagle3")
    options |= OPTIONS | {"max_model_len": 128, "num_speculative_tokens": 6, "speculate": "draft"}
    results = []
    for _ in range(2):
        with LLM(**options, kv_cache_dir=tmp_path / "pages") as llm:
            [output] = llm.generate([list(range(3, 8)) * 10], greedy(max_tokens=30, ignore_eos=True))
            results.append((output.num_cached_tokens, output.outputs, llm.stats().accepted_tokens))
    assert results[1] == (48, *results[0][1:]) and results[0][2]


def test_another_process_with_other_speed_settings_and_a_moved_model_gets_the_hit(tiny_model, first_run, stored):
    async def generate():
        moved = shutil.copytree(tiny_model, stored.with_name("moved"))
        options = OPTIONS | {"threads": 2, "max_num_batched_tokens": 37, "kv_cache_tokens": 512, "speculate": "off"}
        async with AsyncLLM(moved, **options, kv_cache_dir=stored) as llm:
            [*_, hit] = [update async for update in llm.generate(Request(PROMPT, PARAMS))]
            [_ async for _ in llm.generate(Request(random_prompt(40, seed=1), PARAMS))]
        return hit

    assert asyncio.run(generate()).num_cached_tokens == 192
    assert len(pages(stored)) == len(pages(first_run[1])) + 2


def test_a_script_that_leaves_its_engine_open_keeps_its_pages_and_an_adapters_key(tiny_copy, tmp_path):
    request, options = add_adapter(tiny_copy)["request"], OPTIONS | {"numa_shards": 2, "threads": 2}
    script = f"""
from headlong import LLM, Request, SamplingParams
llm = LLM({str(tiny_copy)!r}, **{options}, kv_cache_dir="~/pages")
llm.generate(Request({PROMPT}, SamplingParams(max_tokens=1), lora={str(request.lora)!r}))
"""
    ended = subprocess.run([sys.executable, "-c", script], env=os.environ | {"HOME": tmp_path}, capture_output=True)
    assert ended.returncode == 0 and b"Traceback" not in ended.stderr
    assert run(tiny_copy, tmp_path / "pages", request, **options).num_cached_tokens == 192


def test_evicted_pages_come_back_and_an_idle_engine_writes_the_rest(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_QUIET_SECONDS", 0.01)
    with LLM(tiny_model, **OPTIONS | {"max_num_seqs": 1}, kv_cache_dir=tmp_path) as llm:
        before, _, after = llm.generate([PROMPT, random_prompt(245, seed=1), PROMPT], PARAMS)
        assert (after.num_cached_tokens, after.outputs) == (192, before.outputs)
        give_up = time.monotonic() + 60
        while len(list(tmp_path.glob("*/*/*[0-9a-f]"))) < 12 + 15:
            assert time.monotonic() < give_up
            time.sleep(0.01)


def change_one_weight(model):
    status = (model / "model.safetensors").stat()
    with edited_weights(model) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][7, 9] += 1
    os.utime(model / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))


def add_adapter(model):
    save_lora(load(model), model / "lora")
    return {"request": Request(PROMPT, PARAMS, lora=model / "lora")}


@pytest.mark.parametrize(
    "change",
    [
        change_one_weight,
        lambda model: edit_json(model / "config.json", rms_norm_eps=1e-3),
        lambda model: {"hf_overrides": {"rms_norm_eps": 1e-3}},
        lambda model: {"quantization": "int8"},
        lambda model: {"dtype": "bfloat16", "kv_cache_dtype": "float32"},
        lambda model: {"request": Request(PROMPT, PARAMS, cache_salt="another")},
        add_adapter,
    ],
    ids=["weight", "config", "override", "quantization", "dtype", "salt", "adapter"],
)
def test_whatever_would_change_a_page_is_a_miss(tiny_copy, stored, change):
    assert run(tiny_copy, stored, **change(tiny_copy) or {}).num_cached_tokens == 0


def test_another_numeric_build_is_a_miss(tiny_model, stored, monkeypatch):
    monkeypatch.setattr(stage, "describe_build", lambda model: "another")
    assert run(tiny_model, stored).num_cached_tokens == 0


def flip_last_bit(path, _):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        flip_last_bit,
        lambda path, _: path.write_bytes(path.read_bytes()[:100]),
        lambda path, _: path.write_bytes(path.read_bytes() + b"\n"),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"page 1", b"page 2", 1)),
        lambda path, other: shutil.copy(other, path),
        lambda path, _: path.unlink(),
    ],
    ids=["bit", "short", "long", "version", "foreign", "gone"],
)
def test_a_damaged_page_ends_the_hit_and_is_written_again(tiny_model, first_run, stored, damage):
    damage(*pages(stored)[-6:-4])
    for cached in 80, 192:
        output = run(tiny_model, stored)
        assert (output.num_cached_tokens, output.outputs) == (cached, first_run[0].outputs)


def test_so_are_damaged_pages_beyond_those_that_were_read(tiny_model, stored, monkeypatch):
    monkeypatch.setattr(disk, "_BATCH_BYTES", 1)
    for path in pages(stored):
        path.write_bytes(b"")
    assert [run(tiny_model, stored).num_cached_tokens for _ in range(2)] == [0, 192]


def test_pages_that_would_only_be_pushed_out_are_not_written():
    pool = disk.DiskPool([DiskContents(page_bytes=10, names=[])], 30, lambda transfers: [])
    pool.unsaved |= dict.fromkeys(range(8))
    assert pool.next_to_save() == [5, 6, 7]


def test_a_process_that_forks_during_a_write_does_not_leave_the_folder_locked(tmp_path, monkeypatch):
    files, inherited, flock = PageFiles(tmp_path, 1 << 20, "model", 8), [], fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda usage, how: (inherited.append(os.dup(usage)), flock(usage, how)))
    files.save(b"name", lambda: torch.zeros(8, dtype=torch.uint8))
    files.flush()
    with (tmp_path / "headlong-pages" / "usage").open() as usage:
        flock(usage, fcntl.LOCK_EX | fcntl.LOCK_NB)  # raises if the copy of the descriptor still holds the lock
    assert inherited and len(pages(tmp_path)) == 1
    for descriptor in inherited:
        os.close(descriptor)


def test_the_folder_is_private_and_bounded_for_all_models_and_keeps_the_newest_prefixes_start(tiny_model, stored):
    (notes := stored / "notes.txt").write_text("not ours")
    (stored / "headlong-pages").chmod(0o755)
    most, other = used_bytes(stored), {"quantization": "int8"}
    run(tiny_model, stored, kv_cache_dir_bytes=most, **other)
    assert used_bytes(stored) <= most and len(list(stored.glob("*/*/"))) == 1 and notes.exists()
    assert 64 <= run(tiny_model, stored, kv_cache_dir_bytes=most, **other).num_cached_tokens < 192
    assert not any(path.stat().st_mode & 0o077 for path in stored.rglob("*") if path != notes)


def test_a_reset_also_forgets_the_pages_in_host_memory_and_on_disk(tiny_model, first_run, stored):
    with LLM(tiny_model, **OPTIONS, kv_cache_dir=stored, host_cache_tokens=512) as llm:
        assert llm.generate([PROMPT], PARAMS)[0].num_cached_tokens == 192
        llm.generate([PROMPT[::-1]], PARAMS)  # which evicts it
        llm.reset_prefix_cache()
        outputs = [llm.generate([PROMPT], PARAMS)[0] for _ in range(2)]
    assert [(each.num_cached_tokens, each.outputs) for each in outputs] == [(n, first_run[0].outputs) for n in (0, 192)]


def test_a_folder_that_fails_or_goes_away_costs_no_request(tiny_model, first_run, stored, caplog):
    with LLM(tiny_model, **OPTIONS, kv_cache_dir=stored) as llm:
        shutil.rmtree(stored)
        stored.write_text("a file in its place")
        [output] = llm.generate([PROMPT], PARAMS)
    assert (output.num_cached_tokens, output.outputs) == (0, first_run[0].outputs)
    assert caplog.text.count("cannot be written to kv_cache_dir") == 1


def test_the_warning_of_an_engines_own_process_reaches_the_callers_log(tiny_model, stored, caplog):
    async def ask(llm):
        return [output async for output in llm.generate(Request(PROMPT, PARAMS))]

    with AsyncLLM(tiny_model, **OPTIONS, kv_cache_dir=stored) as llm:
        shutil.rmtree(stored)
        stored.write_text("a file in its place")
        asyncio.run(ask(llm))
    [record] = [each for each in caplog.records if "cannot be written to kv_cache_dir" in each.message]
    assert (record.name, record.levelname) == ("headlong.runner.page_files", "WARNING")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pages", {"enable_prefix_caching": False}, "kv_cache_dir needs enable_prefix_caching"),
        ("pages", {"kv_cache_dir_bytes": 100}, "kv_cache_dir_bytes=100 cannot hold one page"),
        ("file", {}, "kv_cache_dir=.* cannot be used"),
    ],
)
def test_a_folder_that_cannot_serve_is_refused_and_keeps_its_pages(tiny_model, stored, name, options, message):
    stored.with_name("file").touch()
    with pytest.raises(OptionError, match=message):
        run(tiny_model, stored.with_name(name), **options)
    assert len(pages(stored)) == 12
