"""LoRA adapters, once they have been checked against a model."""

from msgspec import Struct


class Slice(Struct, frozen=True):
    """Some rows of a weight, which a layer multiplies by on their own."""

    start: int
    stop: int
    transposed: bool


class Target(Struct, frozen=True):
    """A projection that an adapter may change."""

    name: str  # in the checkpoint, such as model.layers.0.mlp.up_proj
    in_features: int
    out_features: int
    slice: Slice | None = None  # if set, several targets have this name

    @property
    def features(self) -> tuple[int, int]:
        """Outputs and inputs, as the layer runs it."""
        rows = self.slice.stop - self.slice.start if self.slice else self.out_features
        return (self.in_features, rows) if self.slice and self.slice.transposed else (rows, self.in_features)


class Adapter(Struct, frozen=True, kw_only=True):
    """Packed as `kernels.data.Adapters` describes, so that loading it onto the device is one copy."""

    key: bytes  # a digest of the rest
    table: list[tuple[int, int, bool]]  # for each of the model's targets
    weights: bytes
    magnitudes: dict[int, bytes] = {}  # DoRA's, float32, by target
