"""How each method lays out a layer's tensors, and which of a checkpoint's tensors make up quantized weights.

Small integers are unsigned, and fill int32 words from the low end.
"""

import fnmatch
import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headlong.loader.fused_experts import STACKED, check_stack, split_outputs
from headlong.loader.gguf.views import FLOAT_TYPES
from headlong.loader.quantized.stored import KeyValueLayer, StackedLayer, StoredLayer
from headlong.loader.quantized.weight import EXPONENTS, FP8, QuantizedWeight
from headlong.loader.tensor_files import TensorFiles
from headlong.types.errors import ModelError
from headlong.types.quantization import Awq, CompressedTensors, Gptq, ModelOpt, Mxfp4, Quantization, Rule

_BYTES = (FP8, "I8", "U8")
_WORDS = ("I32",)
_PACKED = ("qweight", "weight_packed")
_COMPANIONS = ("scales", "qzeros", "g_idx", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx")
_FACTORS = ("weight_scale_2", "weight_global_scale")
_CALIBRATED = ("input", "output", "activation", "q", "k", "v", "kv", "prob")
_CALIBRATION = {f"{what}_{part}" for what in _CALIBRATED for part in ("scale", "global_scale", "zero_point")}
_CALIBRATION |= {"input_scale_ub", "k_bias", "v_bias"}
# What some of ModelOpt's exports keep of its modules. A `_pre_quant_scale` changes the inputs, and so is not here.
_QUANTIZER_STATE = re.compile(r".*_quantizer\._(amax|global_amax|scale|double_scale)")


class _ByOutput(QuantizedWeight):
    """Scales and zeros are [outputs / block, groups], perhaps without axes of size 1. The integers are signed."""

    _bits = 8

    def _take_blocks(self, kinds: Sequence[str] = ()) -> None:
        """`kinds` are those that the scales may have, by default floats."""
        rows, groups = self._grid
        shapes: list[tuple[int, ...]] = [(rows, groups), (rows, 1, groups, 1)]  # the second is ModelOpt's
        if groups == 1:
            shapes += [(rows,), ()] if rows == 1 else [(rows,)]
        self._scale = "weight_scale" if self._kind_of("weight_scale") else "weight_scale_inv"  # both multiply
        if not self._kind_of(self._scale):
            raise self._layer.missing(self._scale, "weight_scale")
        self._take_scales(self._scale, kinds or [*FLOAT_TYPES, *EXPONENTS * self._rule.has_exponents], *shapes)
        self._take_order("weight_g_idx")
        self._symmetric = not self._kind_of("weight_zero_point")
        if self._kind_of("weight_zero_point") == "I32" and self._has_integers and self._block[0] == 1:
            self._take("weight_zero_point", _WORDS, (-(-rows * self._bits // 32), groups))
        elif self._kind_of("weight_zero_point") or self._rule.needs_zeros:
            self._take("weight_zero_point", ("I8",) if self._has_integers else (), *shapes)

    @property
    def _has_integers(self) -> bool:
        return self.kind in ("int8", "int4")

    def _scales(self, outputs: range) -> Tensor:
        return self._by_output(self._view(self._scale), outputs)

    def _zeros(self, outputs: range) -> Tensor | None:
        if not self._has_integers:
            return None
        middle = 1 << (self._bits - 1)
        if self._symmetric:
            return torch.full((len(outputs), self._grid[1]), middle, dtype=torch.uint8)
        if (stored := self._view("weight_zero_point")).dtype is torch.int32:
            return _unpack_down(stored, outputs, range(32 // self._bits))
        return self._by_output(stored, outputs).view(torch.uint8) + middle

    def _by_output(self, blocks: Tensor, outputs: range) -> Tensor:
        return blocks.reshape(self._grid)[torch.arange(outputs.start, outputs.stop, outputs.step) // self._block[0]]


class Unpacked(_ByOutput):
    """`weight` is [outputs, inputs], in FP8 or int8."""

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        super().__init__(layer, rule)
        header = self._take("weight", (FP8, "I8"))
        self.kind, self.shape = "fp8" if header.kind == FP8 else "int8", (header.shape[0], header.shape[1])
        self._take_blocks()

    def _values(self, outputs: range) -> Tensor:
        rows = self._view("weight")[_slice(outputs)]
        return rows if self.kind == "fp8" else rows.view(torch.uint8) + 128


class PackQuantized(_ByOutput):
    """`weight_packed` is [outputs, words of inputs]. Zeros are [words of outputs, groups], or in older files int8."""

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        super().__init__(layer, rule)
        header, sizes = self._take("weight_packed", _WORDS), self._take("weight_shape", ("I32", "I64"), (2,))
        outputs, inputs = self._view("weight_shape").tolist()
        if header.shape != (outputs, -(-inputs * rule.bits // 32)):
            raise sizes.error(f"says {[outputs, inputs]}, which at {rule.bits} bits is not {list(header.shape)} words")
        self.kind, self.shape, self._bits = "int4" if rule.bits == 4 else "int8", (outputs, inputs), rule.bits
        self._take_blocks()

    def _values(self, outputs: range) -> Tensor:
        return _unpack_across(self._view("weight_packed")[_slice(outputs)], self._bits)[:, : self.shape[1]]


class PackedFp4(_ByOutput):
    """The values are [outputs, inputs / 2], with the earlier input in a byte's low half.

    NVFP4 has a scale for the tensor too. ModelOpt's multiplies, and that of compressed-tensors divides.
    """

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        super().__init__(layer, rule)
        self._leaf = "weight_packed" if self._kind_of("weight_packed") else "weight"
        outputs, pairs = self._take(self._leaf, ("U8",)).shape
        self.kind, self.shape = "mxfp4" if rule.has_exponents else "nvfp4", (outputs, 2 * pairs)
        self._take_blocks(EXPONENTS if rule.has_exponents else (FP8,))
        if self.kind == "nvfp4":
            divides = self._leaf == "weight_packed"
            header, stored = self._take(_FACTORS[divides], FLOAT_TYPES, (), (1,), (1, 1)), self._view(_FACTORS[divides])
            self._factor = float(stored.float().reciprocal() if divides else stored)
            if not math.isfinite(self._factor):
                raise header.error(f"is damaged: it is {float(stored)}")

    def _values(self, outputs: range) -> Tensor:
        return _unpack_across(self._view(self._leaf)[_slice(outputs)], 4)


class _ByGroup(QuantizedWeight):
    """`scales` is [groups, outputs], and `qzeros` is [groups, words of outputs]."""

    def _take_groups(self, outputs: int, inputs: int) -> None:
        self.kind, self.shape = "int4" if self._rule.bits == 4 else "int8", (outputs, inputs)
        self._take_scales("scales", FLOAT_TYPES, (self._grid[1], outputs))
        self._take("qzeros", _WORDS, (self._grid[1], -(-outputs * self._rule.bits // 32)))

    def _scales(self, outputs: range) -> Tensor:
        return self._view("scales").T[_slice(outputs)]


class AwqGemm(_ByGroup):
    """`qweight` is [inputs, words of outputs]. A word has its four even outputs first, and then the odd ones."""

    method = "awq"
    _symmetric = False
    _PLACES = (0, 4, 1, 5, 2, 6, 3, 7)

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        super().__init__(layer, rule)
        inputs, words = self._take("qweight", _WORDS).shape
        self._take_groups(8 * words, inputs)

    def _values(self, outputs: range) -> Tensor:
        return _unpack_down(self._view("qweight").T, outputs, self._PLACES)

    def _zeros(self, outputs: range) -> Tensor:
        return _unpack_down(self._view("qzeros").T, outputs, self._PLACES)


class GptqV2(_ByGroup):
    """`qweight` is [words of inputs, outputs]."""

    method = "gptq"

    def __init__(self, layer: StoredLayer, rule: Rule) -> None:
        super().__init__(layer, rule)
        words, outputs = self._take("qweight", _WORDS).shape
        self._take_groups(outputs, words * 32 // rule.bits)
        self._take_order("g_idx")
        self._symmetric = not rule.needs_zeros and self._are_middles(self._zero_words())

    def _are_middles(self, words: Tensor) -> bool:
        return bool((words.view(torch.uint8) == (0x88 if self._rule.bits == 4 else 0x80)).all())

    def _values(self, outputs: range) -> Tensor:
        return _unpack_across(self._view("qweight").T[_slice(outputs)], self._rule.bits)

    def _zeros(self, outputs: range) -> Tensor:
        return _unpack_down(self._zero_words().T, outputs, range(32 // self._rule.bits))

    def _zero_words(self) -> Tensor:
        return self._view("qzeros")


class GptqV1(GptqV2):
    """Each zero is stored less one. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next.

    Symmetric weights have the middle of the range as every zero, and Qwen3.5's files store that as it is.
    """

    def _zero_words(self) -> Tensor:
        words = super()._zero_words()
        ones = 0x11111111 if self._rule.bits == 4 else 0x01010101
        return words if not self._rule.needs_zeros and self._are_middles(words) else words + ones


def find_weights(
    files: TensorFiles, config: Quantization | None, spare: Sequence[str], interleaved: bool, turned: bool
) -> dict[str, QuantizedWeight]:
    """The quantized weights, as `LAYER.weight`, and fused experts one by one. All but their values is checked here.

    A faulty one is left out if it matches a pattern in `spare`, as a vision tower's or an MTP layer's does.
    """
    weights: dict[str, QuantizedWeight] = {}
    needed = set(files.headers).difference(*(fnmatch.filter(files.headers, pattern) for pattern in spare))
    rules = list(dict.fromkeys(config.rules)) if config else []
    for name, header in files.headers.items():
        if (leaf := _leaf(name)) in _PACKED or (leaf in ("weight", "blocks") and header.kind in _BYTES):
            try:
                for usual, weight in _open_weights(files, name, config, rules, interleaved, turned):
                    if weights.setdefault(usual, weight) is not weight:
                        raise header.error(f"repeats {usual}")
            except ModelError:
                if name in needed:
                    raise
    needed -= {name for weight in weights.values() for name in weight.tensors}
    for name, header in files.headers.items():
        if config and name in needed and _leaf(name) in (*_COMPANIONS, *_FACTORS):
            raise header.error("belongs to no quantized weight")
    return weights


def find_unused(files: TensorFiles) -> Iterator[str]:
    """What calibration has left, such as scales of activations, and the zero biases that AutoGPTQ once added."""
    for name in files.headers:
        layer, _, leaf = name.rpartition(".")
        is_filler = leaf == "bias" and f"{layer}.qweight" in files.headers and not files.view(name).any()
        if is_filler or _leaf(name) in _CALIBRATION or _QUANTIZER_STATE.fullmatch(name):
            yield name


def _leaf(name: str) -> str:
    """What a tensor is to its layer or its stack of experts."""
    return (match["suffix"] or "weight") if (match := STACKED.fullmatch(name)) else name.rpartition(".")[2]


def _open_weights(
    files: TensorFiles, name: str, config: Quantization | None, rules: Sequence[Rule], interleaved: bool, turned: bool
) -> Iterator[tuple[str, QuantizedWeight]]:
    """Yields the weights whose values are in the tensor `name`, with their own names."""
    leaf, header = _leaf(name), files.headers[name]
    if config is None:
        raise header.error(f"is stored as {header.kind}, but config.json has no quantization_config")
    layout = _layout(config, leaf, header.kind)
    rules = [rule for rule in rules if rule.is_fp4 == (layout is PackedFp4)]
    if not layout or not rules:
        raise header.error(f"is stored as {header.kind}, which quantization_config does not provide for")
    if not (match := STACKED.fullmatch(name)):
        layer = name.rpartition(".")[0]
        if leaf in _PACKED and f"{layer}.weight" in files.headers:
            raise header.error("repeats a weight that is stored unpacked too")
        height, width = rules[0].block
        if height > 1 and (sharded := KeyValueLayer.find(files, layer, height)):
            yield f"{layer}.weight", layout(sharded, rules[0]._replace(block=(1, width)))
        else:
            yield f"{layer}.weight", _fit(layout, StoredLayer(files, layer), rules)
        return
    transposed = (interleaved or turned) and leaf != "blocks"
    check_stack(match, header, 4 if leaf == "blocks" else 3, 1 + transposed)
    for expert in range(header.shape[0]):
        whole = _fit(layout, StackedLayer(files, match["stack"], expert, transposed), rules)
        for layer, outputs in split_outputs(match, expert, whole.shape[0], interleaved).items():
            yield files.rename(f"{layer}.weight"), whole.part(outputs)


def _layout(config: Quantization, leaf: str, kind: str) -> type[QuantizedWeight] | None:
    match config, leaf:
        case Awq(), "qweight":
            return AwqGemm
        case Gptq(layout=layout), "qweight":
            return GptqV1 if layout == "gptq" else GptqV2
        case Awq() | Gptq(), _:
            return None
        case CompressedTensors(), "weight_packed":
            return PackedFp4 if kind == "U8" else PackQuantized
        case (Mxfp4(), "blocks") | (ModelOpt(), "weight") if kind == "U8":
            return PackedFp4
        case CompressedTensors() | ModelOpt(), "weight":
            return Unpacked
    return Unpacked if leaf == "weight" and kind == FP8 else None


def _fit(layout: type[QuantizedWeight], layer: StoredLayer, rules: Sequence[Rule]) -> QuantizedWeight:
    """Takes the first rule that fits the shapes. The config's patterns name modules that the files may not match."""
    faults = []
    for rule in rules:
        try:
            return layout(layer, rule)
        except ModelError as fault:
            faults.append(str(fault))
    raise ModelError("; or ".join(dict.fromkeys(faults)))


def _unpack_across(words: Tensor, bits: int) -> Tensor:
    """Each word becomes several columns."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return octets
    pairs = octets.short()  # shifting within a wider type is vectorized, as interleaving two tensors is not
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def _unpack_down(words: Tensor, rows: range, places: Sequence[int]) -> Tensor:
    """Unpacks each word into several rows; `places` gives each row's field. Only `rows` are returned."""
    count, bits = len(places), 32 // len(places)
    own = words[rows.start // count : -(-rows.stop // count)].contiguous()
    fields = (own[:, None] >> bits * torch.tensor(places, dtype=torch.int32)[:, None]).to(torch.uint8)
    return fields.bitwise_and_(2**bits - 1).flatten(0, 1)[rows.start % count :: rows.step][: len(rows)]


def _slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
