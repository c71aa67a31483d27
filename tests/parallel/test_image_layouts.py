"""Ranks and shards divide a vision tower too, and a later stage may take some of its outputs."""

import pytest

from tests.models.oracle import TOLERANCE
from tests.models.test_images import gaps_to_transformers
from tests.parallel.harness import LAYOUTS
from tests.vision import MODELS, save_vision_model


@pytest.mark.parametrize(
    ("name", "layout"), [*((name, "numa") for name in MODELS), ("qwen3_vl", "both"), ("gemma4", "pipeline")]
)
def test_logits(tmp_path, name, layout):
    assert gaps_to_transformers(save_vision_model(tmp_path, name), name, **LAYOUTS[layout]).max() < TOLERANCE
