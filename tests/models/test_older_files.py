"""Checkpoints from before safetensors and tokenizer.json, such as OPT, with which vLLM's quickstart begins."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from headlong import LLM, ModelError
from headlong.api.fingerprints import identify_model
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.loader.tensor_files import TensorFiles
from tests.features.oracle import EXACT, generate, greedy, load
from tests.tiny import edit_json, save_model

TEXTS = ["Hello, my name is", " it's  café 42\n\n🦒", "a<pad> b</s>", "the <extra> name"]
OPT = {"hidden_size": 64, "ffn_dim": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 320}


def pickle_weights(folder, *, shards=1, rename=str, **options):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    files = [f"pytorch_model-{index}.bin" for index in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({rename(name): x for name, x in tensors.items() if places[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def save_bpe_files(folder, **config):
    """The config is OPT's, which names no class."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS[:2] * 2, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], show_progress=False)
    trained.save_model(str(folder))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "__type": "AddedToken"}
    roles = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "</s>") | {"pad_token": "<pad>"}
    tokens = {role: {"content": text} | flags for role, text in roles.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"add_bos_token": True} | config))
    return trained.get_vocab_size()


def test_opt_runs_from_the_files_that_it_is_published_in(tmp_path):
    save_bpe_files(save_model(tmp_path, "OPTForCausalLM", dtype=torch.float16, **OPT))
    pickle_weights(tmp_path, rename=lambda name: name.removeprefix("model."))
    with LLM(model=str(tmp_path), max_model_len=64, **EXACT) as llm:
        [output] = llm.generate(TEXTS[0], greedy(6))
    ids = AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0])
    assert (output.prompt, output.prompt_token_ids, ids[0]) == (TEXTS[0], ids, 2)
    assert [output.outputs[0].token_ids] == generate(load(tmp_path), ids, 6)


@pytest.mark.parametrize("form", [{"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=["shards", "no zip"])
def test_pickles_give_what_safetensors_do(tiny_copy, form):
    def answer():
        with LLM(tiny_copy, **EXACT) as llm:
            return llm.generate("abc", greedy(4, logprobs=2))[0].outputs

    expected = answer()
    pickle_weights(tiny_copy, **form)
    assert answer() == expected


@pytest.mark.parametrize(("shards", "load_format"), [(1, "safetensors"), (3, "fastsafetensors")])
def test_load_format_safetensors_refuses_pickles(tiny_model, tiny_copy, shards, load_format):
    pickle_weights(tiny_copy, shards=shards)
    for model, draft_model in (tiny_copy, None), (tiny_model, tiny_copy):
        with pytest.raises(ModelError, match=r"pickled weights .pytorch_model.*load_format=safetensors"):
            LLM(model, draft_model=draft_model, load_format=load_format, **EXACT)
    shutil.copy(tiny_model / "model.safetensors", tiny_copy)
    with LLM(tiny_copy, load_format=load_format, **EXACT) as llm:
        assert len(llm.generate("abc", greedy(4))[0].outputs[0].token_ids) == 4


def test_a_pickle_runs_no_code_and_holds_only_tensors(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value, problem in ((Call(), "holds more than tensors"), (5, "w is not a dense tensor")):
        torch.save({"w": value}, tmp_path / "pytorch_model.bin")
        with pytest.raises(ModelError, match=problem):
            TensorFiles(tmp_path, str)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("kind", ["opt", "gpt2", "bart", "qwen2"])
def test_vocab_and_merges_give_transformers_ids(tmp_path, kind):
    size = save_bpe_files(tmp_path, add_bos_token=kind == "opt")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<extra>": size}))
    ours, oracle = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert (ids := ours.encode(text)) == oracle.encode(text)
        assert ours.decode(ids, skip_special_tokens=True) == oracle.decode(ids, skip_special_tokens=True)

    merges, before = tmp_path / "merges.txt", identify_model(tmp_path, weights=False)
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.load(tmp_path).encode(TEXTS[0]) == ours.encode(TEXTS[0])
    merges.write_text("a b c\n")
    assert identify_model(tmp_path, weights=False) != before
    with pytest.raises(ModelError, match=r"merges\.txt is damaged"):
        Tokenizer.load(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="CTRLTokenizer")  # which is not byte-level
    assert Tokenizer.load(tmp_path) is None
