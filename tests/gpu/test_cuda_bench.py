"""`headlong bench` measures a GPU's ceilings, once the engine has given its memory back."""

import json

import pytest

from headlong.cli.main import main
from tests.tiny import save_llama

FLAGS = "--device cuda --dtype bfloat16 --speculate off --input-len 40 --output-len 4 --num-prompts 6"


@pytest.mark.parametrize(("quantization", "formats"), [(None, []), ("fp8", ["fp8"]), ("int4", [])])
def test_the_report_has_floors(tmp_path, quantization, formats):
    folder, path = save_llama(tmp_path / "llama"), tmp_path / "report.json"
    flags = FLAGS.split() + (["--quantization", quantization] if quantization else [])
    assert main(["bench", str(folder), *flags, "--json", str(path)]) == 0
    floors = json.loads(path.read_text())["floors"]
    assert floors["ceilings"]["multiplications_per_s"].keys() == {"bfloat16", *formats}  # integers are widened
    assert floors["prefill_tokens_per_s"] > 0 and floors["decode_tokens_per_s"] > 0
