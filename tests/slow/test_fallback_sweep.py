"""Every causal model type in transformers, through the fallback: each matches its own code, or is refused by name."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from headlong import ModelError
from headlong.loader.config import read_config
from headlong.types.options import EngineOptions
from tests.any_architecture import CAUSAL_TYPES, assert_can_be_captured, assert_matches, save_architecture, tiny_config

PAGE = " ".join((Path(__file__).parents[2] / "docs/fallback.md").read_text().split())
VERSION, TOTAL, RUNNING, REFUSED = re.search(
    r"transformers ([\d.]+) has (\d+) causal model types\. .*? (\d+) match .*? (\d+) are refused", PAGE
).groups()
LISTED = re.search(r"<details>.*?</summary>(.*?)</details>", PAGE)[1].strip(" .").split(", ")
IS_DOCUMENTED = transformers.__version__.startswith(f"{VERSION}.")
# Shrinking gives transformers no model that it can run. So these are tried at their default sizes, and must be refused.
NOT_SHRUNK = """
    bailing_hybrid blt dory dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant
    inkling2_loop_text inkling2_text kolibri1_1 mamba2 musicgen musicgen_melody qwen4_exp xlm xlnet xlstm zamba zamba2
""".split()  # noqa: SIM905
MULTIMODAL = re.search(r"multimodal model runs on text alone\. These match: (.*?)\.", PAGE)[1].split(", ")


def try_type(folder, model_type):
    if model_type in NOT_SHRUNK:
        kind = getattr(transformers, CAUSAL_TYPES[model_type])
        (folder / "config.json").write_text(json.dumps({"architectures": [kind.__name__], "model_type": model_type}))
        read_config(folder, EngineOptions(model_impl="transformers", load_format="dummy"))
        pytest.fail("it is accepted, so it needs a tiny model to be compared with")
    assert_matches(folder, save_architecture(folder, model_type))
    assert_can_be_captured(folder)


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_it_matches_or_is_refused_by_name(tmp_path, model_type):
    try:
        try_type(tmp_path, model_type)
    except ModelError as refusal:
        named = rf"the architecture {CAUSAL_TYPES[model_type]} is not supported.*: \w|holds a learned drafter"
        assert re.search(named, str(refusal))
        assert model_type not in LISTED
    else:
        assert model_type in LISTED or not IS_DOCUMENTED


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_models_text_matches(tmp_path, name):
    assert_matches(tmp_path, save_architecture(tmp_path, f"{name}ForConditionalGeneration"))


def test_gemma_3n_as_it_is_published(tmp_path):
    """Its towers never run, and one needs timm, so they are left out. Tokens of images and audio have other tables."""
    from transformers.models.gemma3n import modeling_gemma3n as code

    def build(config):
        return (
            code.Gemma3nTextModel._from_config(config) if config.model_type == "gemma3n_text" else torch.nn.Identity()
        )

    text = tiny_config("gemma3n_text", vocab_size_per_layer_input=200)[1]
    towers = {
        "vision_config": {"vocab_offset": 200, "vocab_size": 40},
        "audio_config": {"vocab_offset": 240, "vocab_size": text.vocab_size - 240},
    }
    with mock.patch.object(code, "AutoModel", mock.Mock(from_config=build)):
        assert_matches(tmp_path, save_architecture(tmp_path, "gemma3n", text_config=text.to_dict(), **towers))


def test_the_published_counts():
    assert (len(set(LISTED)), len(LISTED) + int(REFUSED)) == (int(RUNNING), int(TOTAL))
    assert not IS_DOCUMENTED or (len(CAUSAL_TYPES) == int(TOTAL) and set(LISTED) <= set(CAUSAL_TYPES))
