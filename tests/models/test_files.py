import json

import pytest

from headlong.loader.files import locate_model, read_json
from headlong.loader.generation import read_eos_ids
from headlong.types.errors import ModelError


def test_a_folder_whose_only_weights_are_gguf_lists_them_though_it_has_a_config(tmp_path):
    (tmp_path / "config.json").touch()
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ModelError, match=r"has no model\.safetensors.*GGUF files.*model\.gguf"):
        locate_model(tmp_path, None, weights=True)
    assert locate_model(tmp_path, None, weights=False) == tmp_path
    (tmp_path / "pytorch_model.bin").touch()
    assert locate_model(tmp_path, None, weights=True, drafter=True) == tmp_path
    (tmp_path / "model.safetensors").touch()
    assert locate_model(tmp_path, None, weights=True) == tmp_path


def test_a_local_folder_is_used_as_it_is(tmp_path):
    (tmp_path / "config.json").touch()
    assert locate_model(tmp_path, None, weights=True) == locate_model(str(tmp_path), None, weights=False) == tmp_path


def test_read_json_tolerates_a_bom(tmp_path):
    (tmp_path / "a.json").write_text('{"é": 1}', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (b"{", "not valid"), (b"\xff", "not valid"), (b"[]", "JSON object")]
)
def test_read_json_names_the_bad_file(tmp_path, content, cause):
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"a\.json .*{cause}"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize(("model", "generation", "ids"), [(0, [2, 3], {0, 2, 3}), ([1], None, {1}), (None, -1, set())])
def test_eos_ids_come_from_both_configs(tmp_path, model, generation, ids):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": model}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert read_eos_ids(tmp_path) == ids


def test_an_eos_id_must_be_an_integer(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ModelError, match="eos_token_id"):
        read_eos_ids(tmp_path)
