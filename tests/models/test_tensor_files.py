"""Views of safetensors files, against the library's own reader."""

import struct
from unittest import mock

import pytest
import safetensors.torch
import torch

from headlong import ModelError
from headlong.loader import tensor_files
from headlong.loader.tensor_files import TensorFiles
from tests.models.oracle import generate

DTYPES = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int64, torch.int8, torch.uint8


def as_bytes(x):
    return x.dtype, x.shape, x.flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("padding", [0, 3], ids=["aligned", "as early releases wrote it"])
def test_every_tensor_is_the_librarys(tmp_path, padding):
    generator, path = torch.Generator().manual_seed(0), tmp_path / "model.safetensors"
    tensors = {
        f"{dtype} {shape}": (100 * torch.rand(shape, generator=generator)).to(dtype)
        for dtype in DTYPES
        for shape in ((), (0, 4), (3, 1501))
    }
    data = safetensors.torch.save(tensors, {"format": "pt"})
    [size] = struct.unpack("<Q", data[:8])
    path.write_bytes(struct.pack("<Q", size + padding) + data[8 : 8 + size] + b" " * padding + data[8 + size :])
    files = TensorFiles(tmp_path, str)
    assert {name: as_bytes(files.view(name)) for name in files.headers} == {k: as_bytes(x) for k, x in tensors.items()}


def test_a_files_headers_are_parsed_once_and_not_for_each_tensor(tiny_model):
    with mock.patch.object(tensor_files, "safe_open", wraps=tensor_files.safe_open) as parse:
        generate(tiny_model, [[1]], 1)
    assert parse.call_count == 1


def test_a_file_that_shrinks_while_it_is_read(tiny_copy):
    files = TensorFiles(tiny_copy, str)
    (tiny_copy / "model.safetensors").write_bytes(b"0")
    with pytest.raises(ModelError, match="truncated while it was being read"):
        files.view("model.norm.weight")
