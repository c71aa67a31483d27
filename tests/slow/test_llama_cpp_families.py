"""Attention models that llama.cpp's own converter wrote, against transformers and against llama.cpp's logits."""

import json

import pytest
import safetensors.torch
import torch

from headlong import LLM
from headlong.loader.checkpoint import GgufCheckpoint
from headlong.loader.config import read_config
from tests.families import FULL, SLIDING, rename_tensors
from tests.features.test_learned import OPTIONS, assert_same_as_off, mixed
from tests.learned import MTP, MiMoMTP, save_pair
from tests.models.gguf_families import MODELS, convert_family
from tests.models.gguf_files import write
from tests.models.oracle import PROMPTS, assert_same_logits, load
from tests.models.quantized_files import write_mxfp4
from tests.slow.llama_cpp import SMALL, needs_llama_cpp, read_tensors, run_converter, run_headlong, run_llama_cpp
from tests.tiny import edit_json, edited_weights, save_model

pytestmark = needs_llama_cpp

WITH_MTP = ["glm4_moe", "glm4_moe_lite", "mimo"]
# b9222 lacks Laguna and Muse Glimmer. It always rounds YaRN's bounds, and gives Mistral 4 DeepSeek's scale.
COMPARABLE = [
    name for name in MODELS if not name.startswith(("laguna", "muse-glimmer")) and name not in ("gpt-oss", "mistral4")
]


def publish(folder):
    """The converter needs some settings as they were published, and not as transformers saves them."""
    config = json.loads((path := folder / "config.json").read_text())
    match config["model_type"]:
        case "glm4_moe_lite":
            edit_json(path, first_k_dense_replace=1, scoring_func="sigmoid")
        case "gemma4_text" | "gemma4_assistant":  # the converter cuts the embedding to the tokenizer's size
            tokenizer = {"model": {"vocab": [""] * config.get("text_config", config)["vocab_size"]}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        case "mimo_v2_flash":
            full, sliding = (config["rope_parameters"][kind] for kind in (FULL, SLIDING))
            edit_json(
                path,
                ["rope_parameters"],
                **{f"swa_{key}": config[key] for key in ("head_dim", "v_head_dim", "num_attention_heads")},
                **{key: full[key] for key in ("rope_theta", "partial_rotary_factor")},
                swa_rope_theta=sliding["rope_theta"],
                swa_num_key_value_heads=2 * config["num_key_value_heads"],
                hybrid_layer_pattern=[int(kind == SLIDING) for kind in config["layer_types"]],
                topk_method="noaux_tc",
            )
        case "kimi_k25":
            rename_tensors(folder, "language_model.model.blocks.", "language_model.model.layers.")
            text = config["text_config"] | {"scoring_func": "sigmoid"}
            edit_json(path, architectures=["KimiK25ForConditionalGeneration"], text_config=text)
        case "minimax_m2":
            edit_json(path, scoring_func="sigmoid")


def save_mxfp4(folder):
    """gpt-oss as it is published, with its experts in blocks of 32 inputs."""
    with edited_weights(save_model(folder, **MODELS["gpt-oss"])) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            stack = tensors.pop(name).mT
            packed, _ = write_mxfp4(stack.flatten(0, 1))
            tensors[f"{name}_blocks"] = packed["weight"].reshape(*stack.shape[:2], -1, 16).contiguous()
            tensors[f"{name}_scales"] = packed["weight_scale"].view(*stack.shape[:2], -1)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {name: save_model(tmp_path_factory.mktemp("model"), **each) for name, each in MODELS.items()}
    for case in WITH_MTP:
        saved[case] = tmp_path_factory.mktemp(case) / "mtp"
        MiMoMTP(saved[case]) if case == "mimo" else MTP(saved[case], case)
    saved["mxfp4"] = save_mxfp4(tmp_path_factory.mktemp("mxfp4"))
    for folder in saved.values():
        publish(folder)
    run_converter(saved.values())
    return saved


@pytest.mark.parametrize("name", MODELS)
def test_against_transformers(folders, tmp_path, name):
    model = load(save_model(tmp_path, **MODELS[name]))
    for file in ("plain.gguf", "fused.gguf"):
        assert_same_logits(folders[name] / file, PROMPTS[2:], model=model, **SMALL)


@pytest.mark.parametrize("name", COMPARABLE)
def test_against_llama_cpp(folders, name):
    tokens, logits = run_llama_cpp(path := folders[name] / "plain.gguf")
    tolerance = 1e-2 if name.startswith("gemma") else 1e-3  # its GELU is a table of float16
    assert (run_headlong(path, tokens) - logits).abs().max() < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_the_quick_tests_write_what_the_converter_does(folders, tmp_path, name):
    values, tensors = convert_family(save_model(tmp_path, **MODELS[name]), name)
    torch.testing.assert_close(tensors, read_tensors(theirs := folders[name] / "plain.gguf"))
    assert read_config(write(tmp_path / "model.gguf", values, tensors)) == read_config(theirs)


@pytest.mark.parametrize("case", WITH_MTP)
def test_the_mtp_layer_reads_as_in_the_folder(folders, case):
    source = GgufCheckpoint(folders[case] / "plain.gguf")
    for key, whole in safetensors.torch.load_file(folders[case] / "model.safetensors").items():
        assert torch.equal(source.read(key, tuple(whole.shape)), whole), key


def test_gpt_oss_in_mxfp4_gives_the_bits_of_its_folder(folders, caplog):
    folder = folders["mxfp4"]
    assert GgufCheckpoint(folder / "plain.gguf").kind == "MXFP4"
    assert torch.equal(run_headlong(folder / "plain.gguf", PROMPTS[2]), run_headlong(folder, PROMPTS[2]))
    assert "is dequantized" not in caplog.text


@pytest.mark.usefixtures("never_late")
def test_gemmas_assistant(tmp_path):
    plain, options = save_pair(tmp_path, "gemma4_moe assistant")
    publish(folder := options["draft_model"])
    run_converter([folder])
    with LLM(**options | {"draft_model": folder / "plain.gguf"}, **OPTIONS) as llm:
        assert_same_as_off(llm, plain, mixed(1))
