"""The `quantization_config` of config.json, for each `quant_method` that loads.

The tensors show which layers are quantized, so lists of layer names are ignored. So are the settings for activations.
"""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct

from headlong.types.options import Count

ALL = 0  # as a block dimension: the whole axis

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense")
_FORMATS_OF_BLOCKS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")


class Rule(NamedTuple):
    """One way in which a checkpoint may have quantized a weight."""

    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale
    needs_zeros: bool = False
    needs_order: bool = False
    is_fp4: bool = False  # MXFP4 with exponents, and else NVFP4
    has_exponents: bool = False  # its scales may be E8M0: powers of two, in a byte each


_BY_TENSOR, _BY_OUTPUT = Rule(8, (ALL, ALL)), Rule(8, (1, ALL))
_MXFP4, _NVFP4 = Rule(4, (1, 32), is_fp4=True, has_exponents=True), Rule(4, (1, 16), is_fp4=True)


class _Method(Struct, frozen=True, tag_field="quant_method"):
    pass


class Fp8(_Method, frozen=True, tag="fp8", forbid_unknown_fields=True):
    weight_block_size: tuple[Count, Count] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    kv_cache_scheme: Literal["static"] | None = None
    scale_fmt: Literal["float", "ue8m0"] | None = None  # ue8m0 scales are powers of two
    modules_to_not_convert: list[str] | None = None
    modules_to_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    packed_modules_mapping: dict[str, list[str]] | None = None  # for those lists
    expert_dtype: Literal["fp8"] | None = None
    store_dtype: Literal["fp8"] | None = None
    dequantize: bool = False
    weight_per_tensor: bool = False  # the scales' shapes show that too
    act_per_tensor: bool = False

    @property
    def rules(self) -> list[Rule]:
        block = self.weight_block_size
        return [Rule(8, block, has_exponents=self.scale_fmt == "ue8m0")] if block else [_BY_TENSOR, _BY_OUTPUT]


class FbgemmFp8(_Method, frozen=True, tag="fbgemm_fp8"):
    @property
    def rules(self) -> list[Rule]:
        return [_BY_OUTPUT]


class Mxfp4(_Method, frozen=True, tag="mxfp4"):
    @property
    def rules(self) -> list[Rule]:
        return [_MXFP4]


class _Algorithm(Struct, frozen=True):
    quant_algo: str | None = None
    group_size: Count | None = None

    @property
    def rules(self) -> list[Rule]:
        match name := (self.quant_algo or "").upper():
            case "":  # only the KV cache
                return []
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" | "W8A16":
                return [_BY_TENSOR, _BY_OUTPUT]
            case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
                return [Rule(8, (self.group_size or 128, self.group_size or 128))]
            case "MXFP8":
                return [Rule(8, _MXFP4.block, has_exponents=True)]
            case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
                return [_NVFP4._replace(block=(1, self.group_size or (32 if name == "W4A8_NVFP4_FP8" else 16)))]
            case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" | "W4A8_MXFP4_MXFP8":
                return [_MXFP4]
        raise ValueError(f"quant_algo is {self.quant_algo}, not a form of FP8, NVFP4 or MXFP4 that leaves inputs alone")


class ModelOpt(_Method, frozen=True, tag="modelopt"):
    quant_algo: str | None = None
    group_size: Count | None = None
    quantized_layers: dict[str, _Algorithm] | None = None  # for MIXED_PRECISION
    weight_block_size: tuple[Count, Count] | None = None  # of layers that stay as an FP8 checkpoint had them
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _ = self.rules

    @property
    def rules(self) -> list[Rule]:
        is_mixed = self.quant_algo == "MIXED_PRECISION"
        algorithms = (
            (self.quantized_layers or {}).values() if is_mixed else [_Algorithm(self.quant_algo, self.group_size)]
        )
        left = [Rule(8, self.weight_block_size, has_exponents=True)] if self.weight_block_size else []
        return [rule for each in dict.fromkeys(algorithms) for rule in each.rules] + left

    @property
    def has_fp4_cache(self) -> bool:
        """Then its `k_scale` and `v_scale` may not suit FP8."""
        return "FP4" in f"{self.kv_cache_quant_algo} {self.kv_cache_scheme}"


class Awq(_Method, frozen=True, tag="awq"):
    bits: Literal[4]
    group_size: int = 128
    version: str | None = None
    format: str = "gemm"  # the newer name of `version`
    backend: str | None = None

    def __post_init__(self) -> None:
        _allow("AWQ's layout", (self.version or self.format).lower(), "gemm")
        if self.backend == "llm-awq":
            raise ValueError("the backend llm-awq has a layout of its own")
        _row_groups(self.group_size)

    @property
    def rules(self) -> list[Rule]:
        return [Rule(self.bits, _row_groups(self.group_size))]


class _GptqOverride(Struct, frozen=True):
    bits: Literal[4, 8] | None = None
    group_size: int | None = None


class Gptq(_Method, frozen=True, tag="gptq"):
    bits: Literal[4, 8]
    group_size: int = 128
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of `checkpoint_format`
    is_marlin_format: Literal[False] | None = None
    pack_dtype: Literal["int32"] = "int32"
    rotation: str | None = None
    dynamic: dict[str, _GptqOverride | bool | None] | None = None  # by pattern of layers' names

    def __post_init__(self) -> None:
        _allow("GPTQ's layout", self.layout, "gptq", "gptq_v2")
        if self.rotation:
            raise ValueError(f"the rotation {self.rotation} transforms activations")
        _ = self.rules

    @property
    def layout(self) -> str:
        return (self.checkpoint_format or self.format).lower()

    @property
    def rules(self) -> list[Rule]:
        overrides = [each for each in (self.dynamic or {}).values() if isinstance(each, _GptqOverride)]
        return [
            Rule(each.bits or self.bits, _row_groups(each.group_size or self.group_size), not self.sym, self.desc_act)
            for each in (_GptqOverride(), *overrides)
        ]


class _WeightSettings(Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | Annotated[str, Meta(pattern=r"^[1-9]\d*x[1-9]\d*$")] | None = None
    actorder: str | bool | None = None

    @property
    def rule(self) -> Rule:
        _allow("the weights' type", f"{self.type}{self.num_bits}", "float8", "float4", "int8", "int4")
        needs_order = self.actorder in (True, "group", "dynamic")  # its other kinds leave the groups in place
        if (self.type, self.num_bits) == ("float", 4):
            if self.group_size not in (16, 32) or not self.symmetric:
                raise ValueError("float4 must be symmetric, with a group_size of 16 (NVFP4) or 32 (MXFP4)")
            return (_NVFP4 if self.group_size == 16 else _MXFP4)._replace(needs_order=needs_order)
        match self.strategy or ("group" if self.group_size else "tensor"):
            case "tensor":
                block = ALL, ALL
            case "channel":
                block = 1, ALL
            case "group" if self.group_size:
                block = _row_groups(self.group_size)
            case "block" if isinstance(self.block_structure, str):  # the older form, such as "128x128"
                outputs, inputs = map(int, self.block_structure.split("x"))
                block = outputs, inputs
            case "block" if isinstance(self.block_structure, tuple):
                block = self.block_structure
            case other:
                raise ValueError(f"the strategy {other} is unknown, or lacks its group_size or block_structure")
        is_mxfp8 = self.type == "float" and block == _MXFP4.block
        return Rule(self.num_bits, block, not self.symmetric, needs_order, has_exponents=is_mxfp8)


class _ConfigGroup(Struct, frozen=True):
    weights: _WeightSettings | None = None
    format: str | None = None


class CompressedTensors(_Method, frozen=True, tag="compressed-tensors"):
    config_groups: dict[str, _ConfigGroup] | None = None
    format: str = "dense"
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for own in (self.format, *(group.format for group in (self.config_groups or {}).values() if group.format)):
            _allow("the format", own, *_FORMATS, *_FORMATS_OF_BLOCKS)
        _allow("the format in sparsity_config", (self.sparsity_config or {}).get("format", "dense"), "dense")
        for name in ("moe_sparsity_config", "transform_config"):
            if getattr(self, name):
                raise ValueError(f"{name} must be empty")
        _ = self.rules

    @property
    def rules(self) -> list[Rule]:
        return [group.weights.rule for group in (self.config_groups or {}).values() if group.weights]


Quantization: TypeAlias = Fp8 | FbgemmFp8 | Mxfp4 | ModelOpt | CompressedTensors | Awq | Gptq


def _row_groups(group_size: int) -> tuple[int, int]:
    if group_size < 1 and group_size != -1:
        raise ValueError(f"group_size must be positive or -1, not {group_size}")
    return 1, ALL if group_size == -1 else group_size


def _allow(what: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise ValueError(f"{what} is {value}, not {' or '.join(allowed)}")
