"""The table of families and formats in docs/models.md says what the loader does."""

import re
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

from headlong.loader.config import FAMILIES, MISTRAL3, find_family
from headlong.loader.drafters import MTP_BY_DEFAULT, mtp_kind
from headlong.loader.gguf.config import ARCHITECTURES
from headlong.models.encoder_decoder import EncoderDecoder
from tests.docs.pages import ROOT
from tests.families import CASES, save_case
from tests.models import gguf_families, gguf_hybrids
from tests.models.oracle import PROMPTS, assert_refused, assert_same_logits, load
from tests.models.quantized_files import METHODS, save_quantized

FORMATS = ["fp8 by block", "awq", "gptq int4", "packed int4", "modelopt nvfp4", "compressed mxfp4"]


class Row(NamedTuple):
    name: str
    architectures: str
    beyond_llama: str
    quantized: str
    gguf: str
    mtp: str

    @property
    def family(self):
        return find_family({"architectures": names_in(self.architectures)})[1]

    @property
    def case(self):
        """The first tiny model of its family."""
        configs = {name: case | {"architectures": [case["architecture"]]} for name, case in CASES.items()}
        return next((name for name, raw in configs.items() if find_family(raw)[1] is self.family), None)


def names_in(*cells):
    return re.findall("`(.*?)`", " ".join(cells))


def read_rows():
    lines = re.search(r"^\| family \|.*?\n\n", (ROOT / "docs/models.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    return [Row(*map(str.strip, line.split("|")[1:-1])) for line in lines.strip().splitlines()[2:]]


ROWS = read_rows()
FOLLOWERS = ROWS[1:]  # Llama has tests of its own, for every format


def assert_quantized_as_listed(folder, row, method):
    """Every matrix of its layers is quantized, but for routers and those that the formats' groups do not divide."""
    tensors = load_file(save_case(folder / "plain", row.case) / "model.safetensors")

    def is_chosen(layer):
        shape = tensors[f"{layer}.weight"].shape
        is_inner = re.search(r"\.(layers|blocks|h)\.\d", layer) and not re.search(r"vis|router|gate$|embed", layer)
        return is_inner and len(shape) == 2 and shape[0] % 8 == shape[1] % 16 == 0

    quantized, dequantized = save_quantized(folder / "plain", folder, *METHODS[method], is_chosen)
    assert (quantized / "model.safetensors").stat().st_size < (dequantized / "model.safetensors").stat().st_size
    if method.split()[0].upper() in row.quantized.removeprefix("all but "):
        assert_refused(quantized, method.split()[0])
    else:
        assert_same_logits(quantized, PROMPTS[1:2], model=load(dequantized))


def test_it_lists_every_decoder_in_the_row_of_its_family():
    listed = {(name, row.family) for row in ROWS for name in names_in(row.architectures) if name not in MISTRAL3}
    assert listed == {(name, family) for name, _, family in FAMILIES if not issubclass(family, EncoderDecoder)}
    assert len({row.family for row in ROWS}) == len(ROWS)


def test_each_family_is_held_to_transformers():
    assert [row.name for row in FOLLOWERS if row.case is None] == []


def test_it_lists_every_gguf_architecture():
    assert {*names_in(*(row.gguf for row in ROWS)), "t5"} == {*ARCHITECTURES}


def test_the_gguf_files_that_are_held_to_transformers_are_in_the_rows_of_their_families():
    listed = {(name, row.family) for row in ROWS for name in names_in(row.gguf)}
    for name, case in (gguf_families.MODELS | gguf_hybrids.MODELS).items():
        _, family = find_family(case | {"architectures": [case["architecture"]]})
        assert (name.split()[0], family) in listed or case["architecture"] == "Olmo2ForCausalLM"


def test_it_lists_the_mtp_layers():
    published_without = ("Kimi K2.5 to K2.7", "Kimi Linear")
    expected = [row.name for row in ROWS if mtp_kind(row.family.config_type) and row.name not in published_without]
    assert [row.name for row in ROWS if row.mtp] == expected
    by_default = [row.name for row in ROWS if issubclass(row.family.config_type, MTP_BY_DEFAULT)]
    assert [row.name for row in ROWS if row.mtp == "by default"] == by_default


@pytest.mark.parametrize("row", FOLLOWERS, ids=lambda row: row.name)
def test_one_quantized_format(tmp_path, row):
    """The formats take turns. The slow tests try each on every family."""
    assert_quantized_as_listed(tmp_path, row, FORMATS[ROWS.index(row) % len(FORMATS)])
