"""Hybrid models that llama.cpp's own converter wrote, against transformers and against llama.cpp's logits.

LLAMA_CPP_SOURCE must name a copy of llama.cpp's source, and llama-results and llama-quantize must be on the PATH.
"""

import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from headlong.loader.checkpoint import GgufCheckpoint
from tests.families import FULL, LINEAR
from tests.learned import QwenMTP
from tests.models.gguf_hybrids import MODELS, convert_hybrid
from tests.models.oracle import assert_same_logits, generate, load
from tests.tiny import edit_json, save_model

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")

TEXT = "A state that lasts for dozens of tokens shows every mistake in the order of the heads, and in their decays."
SMALL = {"kv_cache_tokens": 1024}
# The converter knows only published tokenizers, so it is given one of bytes. It writes each model twice: with no
# projections fused, which every llama.cpp can read, and with all.
_CONVERT = """
import json, sys
import convert_hf_to_gguf as converter
from conversion import ModelBase, get_model_class
from tokenizers.pre_tokenizers import ByteLevel

def set_vocab(self):
    tokens = sorted(ByteLevel.alphabet())
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_list(tokens + [f"a{i}" for i in range(self.hparams["vocab_size"] - len(tokens))])
    self.gguf_writer.add_token_merges(["a 0"])

# As for a model that comes with its own code: transformers would add its defaults, such as experts.
ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: json.load(open(f"{folder}/config.json")))
for folder in sys.argv[1:]:
    kind = get_model_class(json.load(open(f"{folder}/config.json"))["architectures"][0])
    kind.set_vocab, merges = set_vocab, getattr(kind, "_SHARED_INPUT_MERGES", ())
    kind.no_mtp = False  # the flag outlasts a conversion
    fusing = ["--fuse-qkv", *["--fuse-gate-up-exps"] * ("Qwen" in kind.__name__)]
    for name, kind._SHARED_INPUT_MERGES, flags in ("plain", (), []), ("fused", merges, fusing):
        flags += ["--no-mtp"] * ("Qwen" in kind.__name__ and not folder.endswith("mtp"))
        sys.argv = ["", folder, "--outtype", "f32", "--outfile", f"{folder}/{name}.gguf", *flags]
        converter.main()
"""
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
    subprocess.run([sys.executable, "-c", _CONVERT, *saved.values()], cwd=SOURCE, check=True)
    return saved


def run_llama_cpp(path):
    """The text's tokens, and the logits after each."""
    out, exact = path.with_suffix(".logits"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    subprocess.run(["llama-results", "-m", path, "-o", out, "-p", TEXT, "-c", "256", "-t", "1", *exact], check=True)
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors)
    return tokens.tolist(), torch.from_numpy(logits).view(len(tokens), -1)


def run_headlong(path, tokens, **options):
    return generate(path, [tokens], 1, logits=True, **SMALL | options)[0].context_logits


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
    theirs = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(folders[name] / "plain.gguf").tensors}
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
