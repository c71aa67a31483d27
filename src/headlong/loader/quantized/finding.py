"""Which of a checkpoint's tensors make up quantized weights, and which are of no use."""

from collections.abc import Iterator

from headlong.loader.quantized.layouts import FP8, AwqGemm, GptqV1, GptqV2, PackQuantized, Unpacked
from headlong.loader.quantized.weight import QuantizedWeight
from headlong.loader.tensor_files import TensorFiles
from headlong.types.errors import ModelError
from headlong.types.quantization import Awq, CompressedTensors, Gptq, Quantization

_PACKED = ("qweight", "weight_packed")
_COMPANIONS = ("scales", "qzeros", "g_idx", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx")
_CALIBRATED = ("input", "output", "activation", "q", "k", "v", "kv", "prob")
_CALIBRATION = {f"{what}_{part}" for what in _CALIBRATED for part in ("scale", "zero_point")} | {"input_scale_ub"}


def find_weights(files: TensorFiles, config: Quantization | None) -> dict[str, QuantizedWeight]:
    """The quantized weights, under the names that families use. Everything but their values is checked here."""
    weights: dict[str, QuantizedWeight] = {}
    for name, header in files.headers.items():
        layer, _, leaf = name.rpartition(".")
        if leaf in _PACKED or (leaf == "weight" and header.kind in (FP8, "I8")):
            if config is None:
                raise header.error(f"is stored as {header.kind}, but config.json has no quantization_config")
            if not config.rules or not (layout := _layout(config, leaf, header.kind)):
                raise header.error(f"is stored as {header.kind}, which quantization_config does not provide for")
            if leaf in _PACKED and f"{layer}.weight" in files.headers:
                raise header.error("repeats a weight that is stored unpacked too")
            weights[f"{layer}.weight"] = _fit(layout, files, layer, config)
    taken = {name for weight in weights.values() for name in weight.tensors}
    for name, header in files.headers.items():
        if config and name not in taken and name.rpartition(".")[2] in _COMPANIONS:
            raise header.error("belongs to no quantized weight")
    return weights


def find_unused(files: TensorFiles) -> Iterator[str]:
    """Static scales of activations and the KV cache, and the zero biases that AutoGPTQ once gave every layer."""
    for name in files.headers:
        layer, _, leaf = name.rpartition(".")
        is_filler = leaf == "bias" and f"{layer}.qweight" in files.headers and not files.view(name).any()
        if is_filler or leaf in _CALIBRATION:
            yield name


def _layout(config: Quantization, leaf: str, kind: str) -> type[QuantizedWeight] | None:
    match config, leaf:
        case Awq(), "qweight":
            return AwqGemm
        case Gptq(layout=layout), "qweight":
            return GptqV1 if layout == "gptq" else GptqV2
        case Awq() | Gptq(), _:
            return None
        case CompressedTensors(), "weight_packed":
            return PackQuantized
        case CompressedTensors(), "weight":
            return Unpacked
    return Unpacked if leaf == "weight" and kind == FP8 else None


def _fit(layout: type[QuantizedWeight], files: TensorFiles, layer: str, config: Quantization) -> QuantizedWeight:
    """Takes the first rule that fits the shapes. The config's patterns name modules that the files may not match."""
    faults = []
    for rule in dict.fromkeys(config.rules):
        try:
            return layout(files, layer, rule)
        except ModelError as fault:
            faults.append(str(fault))
    raise ModelError("; or ".join(dict.fromkeys(faults)))
