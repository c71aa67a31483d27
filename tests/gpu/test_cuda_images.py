"""Every vision family on a GPU. Each start of an engine compiles kernels, so each test has one."""

import pytest

from tests.models.oracle import TOLERANCE
from tests.models.test_images import gaps_to_transformers
from tests.vision import MODELS, save_vision_model

CUDA = {"device": "cuda", "threads": None}


@pytest.mark.parametrize("name", MODELS)
def test_logits(tmp_path, name):
    assert gaps_to_transformers(save_vision_model(tmp_path, name), name, **CUDA).max() < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_vl"])
def test_bfloat16_stays_close(tmp_path, name):
    gaps = gaps_to_transformers(save_vision_model(tmp_path, name), name, **CUDA, dtype="bfloat16")
    assert 1e-4 < gaps.median() < 0.5
