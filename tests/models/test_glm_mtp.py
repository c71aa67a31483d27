"""GLM's MTP layer, which drafts by default."""

import pytest

from headlong import LLM
from tests.families import save_case
from tests.features.test_learned import OPTIONS, assert_same_as_off, mixed
from tests.features.test_qwen_mtp import has_drafter
from tests.learned import MTP
from tests.tiny import edit_json

pytestmark = pytest.mark.usefixtures("never_late")


@pytest.mark.parametrize(
    ("case", "options"), [("glm4_moe", {"numa_shards": 2, "threads": 2}), ("glm4_moe_lite", {})], ids=str
)
def test_its_drafts_are_those_of_a_plain_implementation_and_change_nothing(tmp_path, case, options):
    plain = MTP(tmp_path, case)
    with LLM(tmp_path, **OPTIONS | options) as llm:
        assert_same_as_off(llm, plain, mixed())


def test_the_checkpoint_decides_and_not_the_config(tmp_path):
    assert not has_drafter(save_case(tmp_path / "tuned", "glm4_moe", num_nextn_predict_layers=1))
    MTP(folder := tmp_path / "whole", "glm4_moe")
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    assert has_drafter(folder) and has_drafter(folder, speculate="draft")


def test_deepseeks_must_still_be_asked_for(tmp_path):
    MTP(tmp_path)
    assert not has_drafter(tmp_path)
