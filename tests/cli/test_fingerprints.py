import dataclasses
import hashlib
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from headlong.api.fingerprints import identify_model
from headlong.cli.batch.fingerprints import identify_line, identify_setup
from headlong.cli.batch.lines import Line
from headlong.cli.batch.records import Defaults
from headlong.types.options import EngineOptions
from tests.released_models import GENERATION_CONFIG, save_released_adapter, save_released_model
from tests.tiny import edit_json

# Each engine option with a value other than its default, and what a refusal says of the results made with that value.
CHANGES_ANSWERS = {
    "chat_template": ("{{ messages }}", "another chat template"),
    "device": ("cpu", "--device cpu (now cuda)"),
    "dtype": ("float16", "--dtype float16 (now auto)"),
    "quantization": ("int8", "--quantization int8 (now not given)"),
    "load_format": ("dummy", "other weights"),
    "model_impl": ("transformers", "--model-impl transformers (now not given)"),
    "runner": ("pooling", "--runner pooling (now not given)"),
    "convert": ("embed", "--convert embed (now not given)"),
    "pooler_config": ({"dimensions": 1}, "--pooler-config {'dimensions': 1} (now not given)"),
    "trust_remote_code": (True, "the model code (now missing)"),
    "kv_cache_dtype": ("fp8", "--kv-cache-dtype fp8 (now bfloat16)"),
    "max_model_len": (16, "--max-model-len 16 (now 32)"),
    "deterministic": (True, "--deterministic"),
    "lora_modules": ({"a": "adapter"}, "the adapter a (now missing)"),
    "tensor_parallel_size": (2, "--tensor-parallel-size 2 (now not given)"),
    "numa_shards": (2, "--numa-shards 2 (now 1)"),
    "hf_overrides": ({"a": 1}, "--hf-overrides {'a': 1} (now not given)"),
    "tokenizer": ("adapter", "another tokenizer"),
    "default_chat_template_kwargs": ({"a": 1}, "--default-chat-template-kwargs {'a': 1} (now not given)"),
    "generation_config": ("none", "--generation-config none (now not given)"),
    "override_generation_config": ({"top_k": 1}, "--override-generation-config {'top_k': 1} (now not given)"),
    "seed": (1, "--seed 1 (now not given)"),
    "language_model_only": (True, "--language-model-only"),
    "max_image_tokens": (64, "--max-image-tokens 64 (now not given)"),
    "mm_processor_kwargs": ({"a": 1}, "--mm-processor-kwargs {'a': 1} (now not given)"),
    "cpu_experts": (True, "--cpu-experts"),
}
CHANGES_NO_ANSWER = {
    "revision": "main",  # but for the files that it chooses
    "tokenizer_revision": "main",
    "download_dir": "cache",
    "limit_mm_per_prompt": {"image": 1},
    "allowed_media_domains": ["example.com"],
    "allowed_local_media_path": "pictures",
    "hf_token": "secret",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**20,
    "threads": 3,
    "gpu_memory_utilization": 0.5,  # these two but for the max_model_len that follows
    "kv_cache_tokens": 64,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 7,
    "host_cache_tokens": 64,
    "kv_cache_dir": "pages",
    "kv_cache_dir_bytes": 2**20,
    "max_queued_requests": 1,
    "enable_prefix_caching": False,
    "scheduler_policy": "static_batch",
    "chunking_policy": "equal_progress",
    "speculate": "off",
    "draft_model": "small",
    "num_speculative_tokens": 3,
    "lookahead_config": (2, 2, 2),
    "suffix_across_requests": True,
    "max_loras": 1,
    "max_lora_rank": 16,
    "lora_extra_vocab_size": 8,
    "max_cpu_loras": 1,
    "pipeline_parallel_size": 2,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_released_adapter(tmp_path / "adapter")
    return save_released_model(tmp_path / "model", GENERATION_CONFIG)


def identify(folder, **given):
    """As an engine would settle the options for a quantized checkpoint."""
    info = SimpleNamespace(
        device=given.get("device", "cuda"),
        numa_shards=given.get("numa_shards", 1),
        model=SimpleNamespace(pooler=None),
        weights_dtype="int4",
        cache_dtype=given.get("kv_cache_dtype", "bfloat16"),
        limits=SimpleNamespace(max_model_len=given.get("max_model_len", 32)),
    )
    return identify_setup(folder, EngineOptions.parse(given), Defaults("", None, {}), "jsonl").settle(info)


def test_every_engine_option_is_classed():
    assert sorted([*CHANGES_ANSWERS, *CHANGES_NO_ANSWER]) == sorted(f.name for f in dataclasses.fields(EngineOptions))


@pytest.mark.parametrize("name", CHANGES_ANSWERS)
def test_an_option_that_changes_answers_is_named(folder, name):
    value, message = CHANGES_ANSWERS[name]
    assert identify(folder).describe_differences(identify(folder, **{name: value})) == [message]


def test_no_other_option_counts(folder):
    plain = identify(folder)
    assert [name for name, value in CHANGES_NO_ANSWER.items() if identify(folder, **{name: value}) != plain] == []


def test_trusted_code_counts_by_content(folder):
    (folder / "modeling.py").write_text("a = 1")
    earlier = identify(folder, trust_remote_code=True)
    (folder / "modeling.py").write_text("a = 2")
    assert identify(folder, trust_remote_code=True).describe_differences(earlier) == ["another model code"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[min(4100, len(content) - 1)] ^= 1  # where no evenly spaced sample of 4 KiB looks
    path.write_bytes(content)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("model/model.safetensors", flip_a_bit, "other weights"),
        ("model/config.json", lambda path: edit_json(path, rope_theta=5), "another config"),
        ("model/tokenizer.json", lambda path: edit_json(path, pre_tokenizer=None), "another tokenizer"),
        ("model/tokenizer_config.json", lambda path: edit_json(path, eos_token="a"), "another tokenizer"),
        ("model/special_tokens_map.json", lambda path: write(path, '{"eos_token": "a"}'), "another tokenizer"),
        ("model/tokenizer_config.json", lambda path: edit_json(path, chat_template="a"), "another chat template"),
        ("model/chat_template.jinja", lambda path: write(path, "a"), "another chat template"),
        ("model/additional_chat_templates/tool_use.jinja", lambda path: write(path, "a"), "another chat template"),
        ("model/generation_config.json", lambda path: edit_json(path, top_k=3), "another generation config"),
        ("model/generation_config.json", lambda path: path.unlink(), "the generation config (now missing)"),
        ("model/processor_config.json", lambda path: write(path, "{}"), "no image processor"),
        ("adapter/adapter_model.safetensors", flip_a_bit, "another adapter a"),
        ("adapter/adapter_config.json", lambda path: edit_json(path, lora_alpha=3), "another adapter a"),
        ("adapter/new_embeddings.safetensors", lambda path: write(path, "a"), "another adapter a"),
        ("adapter/chat_template.jinja", lambda path: write(path, "a"), "another adapter a"),
        ("adapter/generation_config.json", lambda path: write(path, '{"top_k": 3}'), "another adapter a"),
        ("model/config.json", lambda path: edit_json(path, transformers_version="9"), None),
        ("model/config.json", lambda path: write(path, json.dumps(json.loads(path.read_text()), indent=4)), None),
        ("model/model-old.safetensors", lambda path: write(path, "never read"), None),
        ("adapter/optimizer.pt", lambda path: write(path, "never read"), None),
    ],
)
def test_a_file_counts_by_all_that_it_holds(folder, tmp_path, file, edit, message):
    before = identify(folder, lora_modules={"a": "adapter"})
    edit(tmp_path / file)
    assert identify(folder, lora_modules={"a": "adapter"}).describe_differences(before) == [message] * bool(message)


@pytest.mark.parametrize("name", ["preprocessor", "processor", "video_preprocessor"])
def test_the_settings_for_images_count(folder, name):
    write(path := folder / f"{name}_config.json", '{"max_pixels": 4096}')
    earlier = identify(folder)
    edit_json(path, max_pixels=8192)
    assert identify(folder).describe_differences(earlier) == ["another image processor"]


def test_every_shard_counts_whatever_its_name(folder):
    shutil.copy((folder / "model.safetensors").rename(folder / "a.safetensors"), folder / "b.safetensors")
    write(folder / "model.safetensors.index.json", json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))
    before = identify_model(folder)
    flip_a_bit(folder / "b.safetensors")
    assert identify_model(folder)["weights"] != before["weights"]


def test_a_hub_blob_counts_as_its_content_without_being_read_unless_it_was_saved_over(folder, tmp_path):
    snapshot = shutil.copytree(folder, tmp_path / "hub" / "snapshots" / "commit")
    name = hashlib.sha256((weights := snapshot / "model.safetensors").read_bytes()).hexdigest()
    write(tmp_path / "hub" / "blobs" / name, "not read")
    weights.unlink()
    weights.symlink_to(f"../../blobs/{name}")
    assert identify_model(snapshot) == identify_model(folder)
    os.utime(weights, (1e9, 1e9), follow_symlinks=False)  # as if it were downloaded long ago
    weights.write_text("fine-tuned")
    assert identify_model(snapshot) != identify_model(folder)


def test_fingerprints_stay_what_kept_results_have(folder):
    assert identify_line(Line(1, "é")) == "fd327df7a50a"
    assert identify(folder, lora_modules={"a": "adapter"}).parts == {
        "config": "7a54f43b273f",
        "tokenizer": "59d16d92c960",
        "chat template": "8806557f73ab",
        "generation config": "917351c33b61",
        "weights": "d6b83825cbe8",
        "adapter a": "8407529b9456",
    }
