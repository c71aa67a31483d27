"""LoRA adapters, once they have been checked against a model."""

from msgspec import Struct


class Target(Struct, frozen=True):
    """A projection that an adapter may change."""

    name: str  # in the checkpoint, such as model.layers.0.mlp.up_proj
    in_features: int
    out_features: int


class Adapter(Struct, frozen=True, kw_only=True):
    """Packed as `kernels.data.Adapters` describes, so that loading it onto the device is one copy."""

    key: bytes  # a digest of the rest
    table: list[tuple[int, int, bool]]  # for each of the model's targets
    weights: bytes
    magnitudes: dict[int, bytes] = {}  # DoRA's, float32, by target
