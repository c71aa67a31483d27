"""The tensors of one quantized layer, by their last names, such as `weight` and `weight_scale`."""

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
