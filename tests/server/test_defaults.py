import json
import shutil

import pytest

from headlong.models.generation import read_sampling_defaults
from headlong.types.errors import ModelError
from tests.server.harness import CHAT, COMPLETIONS, serve_in_thread


def write_config(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def test_the_generation_config_gives_the_defaults(tiny_folder, tmp_path):
    folder = write_config(shutil.copytree(tiny_folder, tmp_path / "model"), top_k=1, max_new_tokens=3)
    with serve_in_thread(folder, load_format="dummy", kv_cache_tokens=256) as api:
        for route in (COMPLETIONS, CHAT):
            greedy, unset, own = (
                api.post(route, seed=1, **fields).json()["choices"]
                for fields in (
                    {"max_tokens": 3},
                    {"max_tokens": None, "temperature": 9},
                    {"max_tokens": None, "temperature": 9, "top_k": 0},
                )
            )
            assert greedy == unset != own
        assert api.chat(max_tokens=None, max_completion_tokens=5).usage.completion_tokens == 5


def test_reading_the_config(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}
    write_config(tmp_path, temperature=0.6, top_p=None, max_length=20, do_sample=True)
    assert read_sampling_defaults(tmp_path) == {"temperature": 0.6}
    assert read_sampling_defaults(write_config(tmp_path, temperature=0.6, do_sample=False)) == {"temperature": 0}
    with pytest.raises(ModelError, match=r"top_k in .* an integer"):
        read_sampling_defaults(write_config(tmp_path, top_k=0.5))
