"""The tensors of one quantized layer, by their last names, such as `weight` and `weight_scale`."""

from typing import Self

import torch
from torch import Tensor

from headlong.loader.tensor_files import TensorFiles, TensorHeader
from headlong.types.errors import ModelError

# A stack's tensors, as transformers, gpt-oss and compressed-tensors name them. ModelOpt's end in the usual names.
_SUFFIXES = {"weight": ("", "_blocks"), "weight_scale": ("_scales", "_scale"), "weight_scale_inv": ("_scale_inv",)}


class StoredLayer:
    def __init__(self, files: TensorFiles, layer: str) -> None:
        self._files, self._layer = files, layer

    def name(self, leaf: str) -> str:
        return f"{self._layer}.{leaf}"

    def header(self, leaf: str) -> TensorHeader | None:
        return self._files.headers.get(self.name(leaf))

    def view(self, leaf: str) -> Tensor:
        return self._files.view(self.name(leaf))

    def missing(self, leaf: str, *others: str) -> ModelError:
        return ModelError(f"{self._files.folder}: the tensor {' or '.join([self.name(leaf), *others])} is missing")


class StackedLayer(StoredLayer):
    """One expert's part of tensors that are fused over the experts. A tensor of one value serves them all.

    Matrices are [out, in] here, however they are stored. gpt-oss's blocks [out, in / 32, 16] are one.
    """

    def __init__(self, files: TensorFiles, stack: str, expert: int, transposed: bool) -> None:
        super().__init__(files, stack)
        self._expert, self._transposed = expert, transposed

    def name(self, leaf: str) -> str:
        names = [self._layer + suffix for suffix in (*_SUFFIXES.get(leaf, ()), f"_{leaf}")]
        return next((name for name in names if name in self._files.headers), names[0])

    def header(self, leaf: str) -> TensorHeader | None:
        if (whole := super().header(leaf)) is None or whole.shape in ((), (1,)):
            return whole
        (experts, *shape), values = whole.shape, self._files.headers[self.name("weight")]
        if experts != values.shape[0]:
            raise whole.error(f"has the shape {list(whole.shape)}, but {values.name} has {values.shape[0]} experts")
        if leaf == "weight" and len(shape) == 3:
            shape = [shape[0], shape[1] * shape[2]]
        own = shape[::-1] if self._transposed and len(shape) == 2 else shape
        return whole._replace(name=f"{whole.name}[{self._expert}]", shape=tuple(own))

    def view(self, leaf: str) -> Tensor:
        if (whole := super().view(leaf)).shape in ((), (1,)):
            return whole
        own = whole[self._expert].flatten(1) if leaf == "weight" else whole[self._expert]
        return own.T if self._transposed and own.ndim == 2 else own


class KeyValueLayer(StoredLayer):
    """A k_proj or v_proj that was quantized in tensor-parallel shards, each with its keys and its values end to end.

    So a shard's last block of keys also scales its first values, as in MiMo-V2-Flash's full layers. The scales appear
    here by output.
    """

    _SCALES = "weight_scale_inv"

    def __init__(self, files: TensorFiles, layer: str, pair: tuple[StoredLayer, ...], blocks: Tensor) -> None:
        """`blocks` has the row of each output's scales, among the keys' and then the values'."""
        super().__init__(files, layer)
        self._pair, self._blocks = pair, blocks

    @classmethod
    def find(cls, files: TensorFiles, layer: str, height: int) -> Self | None:
        """None unless k_proj has more blocks of this `height` than its outputs need, and shards explain them."""
        home, _, name = layer.rpartition(".")
        pair = tuple(StoredLayer(files, f"{home}.{part}") for part in ("k_proj", "v_proj"))
        headers = [own.header(leaf) for own in pair for leaf in ("weight", cls._SCALES)]
        shapes = [header.shape for header in headers if header and len(header.shape) == 2]
        if name not in ("k_proj", "v_proj") or len(shapes) < 4 or shapes[1][1] != shapes[3][1]:
            return None
        keys, key_blocks, values, value_blocks = (shape[0] for shape in shapes)
        for shards in range(2, key_blocks + 1) if key_blocks > -(-keys // height) else ():
            own_keys, own_values = keys // shards, values // shards
            first, both = -(-own_keys // height), -(-(own_keys + own_values) // height)
            sizes = own_keys, first, own_values, both - first
            if [shards * size for size in sizes] == [keys, key_blocks, values, value_blocks]:
                shard, block = torch.arange(shards)[:, None], torch.arange(own_keys + own_values) // height
                rows = torch.where(block < first, shard * first, key_blocks + shard * (both - first) - first) + block
                return cls(files, layer, pair, rows.split([own_keys, own_values], dim=1)[name == "v_proj"].flatten())
        return None

    def header(self, leaf: str) -> TensorHeader | None:
        if (header := super().header(leaf)) and leaf == self._SCALES:
            return header._replace(shape=(len(self._blocks), header.shape[1]))
        return header

    def view(self, leaf: str) -> Tensor:
        if leaf != self._SCALES:
            return super().view(leaf)
        return torch.cat([own.view(leaf) for own in self._pair])[self._blocks]
