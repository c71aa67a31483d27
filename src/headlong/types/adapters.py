"""LoRA adapters, once they have been checked against a model."""

import math
from typing import Literal, TypeAlias

from msgspec import Struct

Role: TypeAlias = Literal["embedding", "source_embedding", "head"]
"""The role of a token table [vocab, hidden]. "source_embedding" is an encoder's."""


class Slice(Struct, frozen=True):
    """A range of a weight's rows that a layer uses as a separate matrix."""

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


class ExpertsTarget(Struct, frozen=True):
    """One layer's routed experts. Their stack 0 has the up projections, after any gates, and stack 1 the down ones."""

    name: str  # such as model.layers.1.mlp.experts
    count: int
    hidden_size: int
    width: int
    names: tuple[str, ...]  # of one expert's projections
    offloaded: bool = False  # to the CPU
    interleaved: bool = False  # as the model's `interleaves_experts`

    @property
    def stack_names(self) -> tuple[str, str]:
        """As transformers names its fused parameters."""
        return "gate_up_proj" if len(self.names) == 3 else "up_proj", "down_proj"

    def projections(self, stack: int) -> tuple[str, ...]:
        return self.names[-1:] if stack else self.names[:-1]

    def features(self, stack: int) -> tuple[int, int]:
        """Outputs and inputs."""
        return (self.hidden_size, self.width) if stack else (len(self.names[:-1]) * self.width, self.hidden_size)


class StackChange(Struct, frozen=True):
    """An adapter's change to one stack of experts, in the activations' type."""

    rank: int  # in whole panels
    a: bytes  # [experts, in, rank]
    b: bytes  # [experts, rank, out], with the scaling in it


class NormTarget(Struct, frozen=True):
    """A norm that an adapter may replace."""

    name: str
    size: int
    has_bias: bool


class TableTargets(Struct, frozen=True, kw_only=True):
    """A model's token tables: its embeddings and LM head."""

    modules: dict[Role, str]  # as transformers names them
    stored: dict[Role, str]  # in the checkpoint, where tables that are tied have one name
    input_module: str  # the embedding's module, or the shared one of an encoder-decoder
    tied: bool  # by the config, whatever the checkpoint holds


class PackedArray(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class SavedRows(Struct, frozen=True):
    """Rows of a token table that differ from the model's, or that it lacks."""

    ids: PackedArray  # [rows] int64, ascending
    values: PackedArray  # [rows, hidden]


class TableChange(Struct, frozen=True, kw_only=True):
    """The table, with the saved rows in it, becomes (table + by_token @ by_hidden) * gain."""

    saved: int | None = None  # in `Tables.saved`
    by_token: PackedArray | None = None  # [vocab, rank]
    by_hidden: PackedArray | None = None  # [rank, hidden], with the scaling in it
    gain: PackedArray | None = None  # DoRA's: [vocab] for a head, and [hidden] for an embedding


class Tables(Struct, frozen=True, kw_only=True):
    """An adapter's own vocabulary, and its changes to the embeddings and the head."""

    vocab_size: int
    changes: dict[Role, TableChange]
    saved: list[SavedRows]  # tied tables share theirs

    @property
    def num_values(self) -> int:
        factors = [array for change in self.changes.values() for array in (change.by_token, change.by_hidden) if array]
        return sum(math.prod(array.shape) for array in (*factors, *(rows.values for rows in self.saved)))

    @property
    def replaces_head(self) -> bool:
        saved = self.changes.get("head", TableChange()).saved
        return saved is not None and self.saved[saved].ids.shape == (self.vocab_size,)


class Adapter(Struct, frozen=True, kw_only=True):
    """Its projections are packed as `kernels.data.Adapters` describes, so that loading them is one copy."""

    key: bytes  # a digest of the rest
    table: list[tuple[int, int, bool]]  # for each of the model's targets: offset, rank, and whether it has DoRA
    weights: bytes
    magnitudes: dict[int, bytes] = {}  # DoRA's, float32, by target
    norms: dict[str, bytes] = {}  # float32, by name: the weight as stored, and then any bias
    tables: Tables | None = None
    experts: dict[int, StackChange] = {}  # by stack, of which each of the model's `ExpertsTarget`s has two
    expert_values: int = 0  # how many of their values the model's device must hold
    tokenizer: bytes | None = None  # for stop strings and grammars, if its tokens differ from the model's
    unapplied: str = ""  # one of its tensors for the vision tower that cannot be applied, so that it serves only text

    @property
    def extra_values(self) -> int:
        """Those that it keeps on the device outside its slot."""
        return self.expert_values + (self.tables.num_values if self.tables else 0)
