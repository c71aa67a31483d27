"""Hybrid models that llama.cpp's own converter wrote, against transformers and against llama.cpp's logits."""

import json
import subprocess

import pytest
import safetensors.torch
import torch

from headlong.loader.checkpoint import GgufCheckpoint
from tests.families import FULL, LINEAR
from tests.learned import QwenMTP
from tests.models.gguf_hybrids import MODELS, convert_hybrid
from tests.models.oracle import assert_same_logits, load
from tests.slow.llama_cpp import SMALL, needs_llama_cpp, read_tensors, run_converter, run_headlong, run_llama_cpp
from tests.tiny import edit_json, save_model

pytestmark = needs_llama_cpp

# Rows of 256 and heads of 128 take K-quants, as published models do.
_WIDE = MODELS["qwen35"] | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
_WIDE |= {"rope_parameters": MODELS["qwen35"]["rope_parameters"] | {"partial_rotary_factor": 0.25}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {
        name: save_model(tmp_path_factory.mktemp(name), **each) for name, each in (MODELS | {"wide": _WIDE}).items()
    }
    saved["mtp"] = tmp_path_factory.mktemp("qwen") / "mtp"
    QwenMTP(saved["mtp"], "qwen3_next", mlp_only_layers=[])
    for name, folder in saved.items():  # the converter needs these as they were published
        config = json.loads((path := folder / "config.json").read_text())
        if name == "granitehybrid":
            edit_json(path, layer_types=[{LINEAR: "mamba", FULL: "attention"}[kind] for kind in config["layer_types"]])
        if name.startswith("nemotron"):
            edit_json(path, norm_eps=config["layer_norm_epsilon"])
        if name == "nemotron_h":
            drop = "layers_block_type", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"
            edit_json(path, drop, hybrid_override_pattern=MODELS[name]["hybrid_override_pattern"], num_hidden_layers=4)
        if "linear_num_key_heads" in config:
            edit_json(path, full_attention_interval=2)
    run_converter(saved.values())
    return saved


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("file", ["plain.gguf", "fused.gguf"])
def test_against_transformers(folders, name, file):
    assert_same_logits(folders[name] / file, model=load(folders[name]), **SMALL)


@pytest.mark.parametrize("name", MODELS)
def test_against_llama_cpp(folders, name):
    tokens, logits = run_llama_cpp(path := folders[name] / "plain.gguf")
    assert (run_headlong(path, tokens) - logits).abs().max() < 3e-3


@pytest.mark.parametrize("name", MODELS)
def test_the_quick_tests_write_the_converters_tensors(folders, tmp_path, name):
    theirs = read_tensors(folders[name] / "plain.gguf")
    folder = save_model(tmp_path, **MODELS[name])
    torch.testing.assert_close(convert_hybrid(folder, name)[1], theirs)


@pytest.mark.parametrize("file", ["plain.gguf", "fused.gguf"])
def test_the_mtp_layer_reads_as_in_the_folder(folders, file):
    source = GgufCheckpoint(folders["mtp"] / file)
    for key, whole in safetensors.torch.load_file(folders["mtp"] / "model.safetensors").items():
        torch.testing.assert_close(source.read(key, tuple(whole.shape)), whole, rtol=0, atol=1e-6, msg=key)


@pytest.mark.parametrize("shards", [1, 2])
def test_q4_k_m_is_nearer_to_llama_cpp_than_to_the_floats(folders, caplog, shards):
    """Each engine rounds its activations in its own way."""
    plain, path = folders["wide"] / "plain.gguf", folders["wide"] / "Q4_K_M.gguf"
    subprocess.run(["llama-quantize", plain, path, "Q4_K_M", "1"], check=True)
    tokens, logits = run_llama_cpp(path)
    ours = run_headlong(path, tokens, threads=shards, numa_shards=shards)
    assert (ours - logits).abs().mean() < (ours - run_headlong(plain, tokens)).abs().mean() / 3
    assert "is dequantized" not in caplog.text
