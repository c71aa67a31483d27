"""Runs llama.cpp's converter and programs.

LLAMA_CPP_SOURCE must name a copy of its source, and llama-results, llama-quantize and llama-tokenize be on the PATH.
"""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from tests.models.oracle import generate

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
needs_llama_cpp = pytest.mark.skipif(not SOURCE, reason="needs LLAMA_CPP_SOURCE")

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
    for each in (kind, *(inner for inner in vars(kind).values() if isinstance(inner, type))):  # Mistral's has several
        each.set_vocab = set_vocab
    merges = getattr(kind, "_SHARED_INPUT_MERGES", ())
    kind.no_mtp = False  # the flag outlasts a conversion
    fusing = ["--fuse-qkv", *["--fuse-gate-up-exps"] * ("Qwen" in kind.__name__)]
    for name, kind._SHARED_INPUT_MERGES, flags in ("plain", (), []), ("fused", merges, fusing):
        flags += ["--no-mtp"] * (kind.supports_mtp_export and not folder.endswith("mtp"))
        sys.argv = ["", folder, "--outtype", "f32", "--outfile", f"{folder}/{name}.gguf", *flags]
        converter.main()
"""


def run_converter(folders):
    """Writes plain.gguf and fused.gguf in each. One whose name ends in "mtp" keeps its MTP layer."""
    subprocess.run([sys.executable, "-c", _CONVERT, *folders], cwd=SOURCE, check=True)


def read_tensors(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def run_llama_cpp(path):
    """The text's tokens, and the logits after each."""
    out, exact = path.with_suffix(".logits"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    subprocess.run(["llama-results", "-m", path, "-o", out, "-p", TEXT, "-c", "256", "-t", "1", *exact], check=True)
    tokens, logits = read_tensors(out).values()
    return tokens.tolist(), torch.from_numpy(logits).view(len(tokens), -1)


def run_headlong(path, tokens, **options):
    return generate(path, [tokens], 1, logits=True, **SMALL | options)[0].context_logits
