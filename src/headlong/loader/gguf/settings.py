"""Reads an architecture's keys as parts of a config.json. Keys that the converter omits get llama.cpp's defaults."""

import dataclasses
import struct
from typing import Any, TypeAlias, TypeVar

from headlong.loader.gguf.header import GgufHeader
from headlong.types.errors import ModelError

Json: TypeAlias = dict[str, Any]

SOFTMAX, SIGMOID = 1, 2  # as an expert_gating_func
FULL, SLIDING = "full_attention", "sliding_attention"
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Keys go without the architecture's prefix here."""

    header: GgufHeader
    architecture: str
    used: set[str] = dataclasses.field(default_factory=set)  # keys that were asked for, and tensors that were read

    def get(self, key: str, default: _T) -> _T:
        return self.header.get(self._name(key), default)

    def find(self, key: str, kind: type[_T]) -> _T | None:
        return self.header.find(self._name(key), kind)

    def need(self, key: str, kind: type[_T]) -> _T:
        return self.header.need(self._name(key), kind)

    def error(self, key: str, fault: str) -> ModelError:
        return ModelError(f"{self.header.path}: {self._name(key)} {fault}")

    def replace(self, values: Json) -> "Settings":
        """As if the file had these values. None removes a key."""
        merged = self.header.values | {self._name(key): value for key, value in values.items()}
        return dataclasses.replace(self, header=dataclasses.replace(self.header, values=merged))

    def has(self, part: str, layer: int | None = None) -> bool:
        """Whether that layer, or any, has a tensor such as `attn_q.bias`."""
        if layer is None:
            return any(name.endswith(f".{part}") for name in self.header.tensors)
        return f"blk.{layer}.{part}" in self.header.tensors

    def floats(self, name: str) -> list[float]:
        """A tensor that stands for a setting. The model does not get it as a weight."""
        stored = self.header.tensor(name)
        if stored.kind.name != "F32" or len(stored.shape) != 1:
            raise ModelError(f"{self.header.path}: {name} must be a vector of F32")
        self.used.add(name)
        return list(struct.unpack(f"<{stored.shape[0]}f", stored.read(range(1))))

    def size(self, key: str, default: int = 0, layers: list[int] | None = None) -> int:
        """A size that all layers share, or all of `layers`. In a list, those that have no use for it have 0."""
        if isinstance(self.header.values.get(self._name(key)), int | None):
            size = self.get(key, 0) or default or self.need(key, int)
        else:
            by_layer = self.by_layer(key)
            if len(sizes := {by_layer[layer] for layer in layers or range(len(by_layer))} - {0}) > 1:
                raise self.error(key, "differs between layers, which is not supported")
            size = max(sizes, default=default)
        if size < 1:
            raise self.error(key, f"must be positive, not {size}")
        return size

    def by_layer(self, key: str) -> list[int]:
        """A value for each block, from a key that has one for each or one for all."""
        blocks = self.count_blocks()
        if isinstance(self.header.values.get(self._name(key)), int):
            return [self.need(key, int)] * blocks
        if len(values := self.need(key, list[int | bool])) < self.layers:
            raise self.error(key, "must have an entry for each layer")
        return [*values, *values[-1:] * blocks][:blocks]

    def count_blocks(self, key: str = "block_count") -> int:
        if not 0 < (count := self.need(key, int)) <= len(self.header.tensors):
            raise self.error(key, f"is {count}, but there are {len(self.header.tensors)} tensors")
        return count

    @property
    def layers(self) -> int:
        """The model's own. Any layers for multi-token prediction (MTP) are the last blocks."""
        blocks = self.count_blocks()
        if self.architecture == "gemma4-assistant":  # a drafter of its own, all of whose blocks count as MTP layers
            return blocks
        if not 0 < (layers := blocks - self.get("nextn_predict_layers", 0)) <= blocks:
            raise self.error("nextn_predict_layers", f"must be less than {self._name('block_count')}")
        is_usual = self.has("attn_norm.weight", layers) and not self.has("nextn.eh_proj.weight", layers)
        return blocks if is_usual else layers  # the key may outlast the MTP layers

    def model(self, model_type: str) -> Json:
        """What every family has."""
        embedding = self.header.tensor("token_embd.weight")
        return {
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "hidden_size": self.size("embedding_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.size("attention.head_count"),
            "intermediate_size": self.size("feed_forward_length", int(self.has("ffn_gate_inp.weight"))),
            "max_position_embeddings": self.size("context_length"),
            "is_causal": self.get("attention.causal", True),
            "tie_word_embeddings": "output.weight" not in self.header.tensors,
            "dtype": {"F32": "float32", "F16": "float16"}.get(embedding.kind.name, "bfloat16"),
        }

    def decoder(self, model_type: str) -> Json:
        """The config of Llama and of the families derived from it."""
        config = self.model(model_type)
        heads = config["num_attention_heads"]
        head_dim = self.size("attention.key_length", config["hidden_size"] // heads)
        return config | {
            "head_dim": head_dim,
            "num_key_value_heads": self.size("attention.head_count_kv", heads),
            "rms_norm_eps": self.need("attention.layer_norm_rms_epsilon", float),
            "attention_bias": self.has("attn_output.bias"),
            "mlp_bias": self.has("ffn_down.bias") or self.has("ffn_down_shexp.bias"),
            "sliding_window": self.get("attention.sliding_window", 0) or None,
            "original_max_position_embeddings": self.find("rope.scaling.original_context_length", int),
            "rope_parameters": self.rope(head_dim),
            "num_nextn_predict_layers": self.count_blocks() - self.layers,
        }

    def layer_types(self, period: int, *, full_first: bool = False) -> list[str]:
        """Which layers slide. Unless the file says, all but one in each `period` do."""
        key, layers = "attention.sliding_window_pattern", range(self.layers)
        if isinstance(self.header.values.get(self._name(key)), int | None):
            period = self.get(key, period)
            slides = [not period or (layer + (not full_first)) % period != 0 for layer in layers]
        else:
            slides = [bool(each) for each in self.by_layer(key)]
        window = self.get("attention.sliding_window", 0)
        return [SLIDING if window and slides[layer] else FULL for layer in layers]

    def mlp_layer_types(self) -> list[str]:
        return ["sparse" if self.has("ffn_gate_inp.weight", layer) else "dense" for layer in range(self.layers)]

    def experts(self, count: str, gating: int, width: str = "moe_intermediate_size") -> Json:
        """`count` and `width` are the family's names for those settings, and `gating` is its kind of router."""
        if (stored := self.get("expert_gating_func", 0)) not in (0, gating):
            raise self.error("expert_gating_func", f"{stored} is not supported")
        return {
            count: self.size("expert_count"),
            width: self.size("expert_feed_forward_length"),
            "num_experts_per_tok": self.size("expert_used_count"),
        }

    def routing(self, *, normalizes: bool = False) -> Json:
        """DeepSeek's settings for a router, which many families share."""
        groups = self.get("expert_group_count", 0) or 1
        return {
            "n_group": groups,
            "topk_group": self.get("expert_group_used_count", 0) or groups,
            "routed_scaling_factor": self.get("expert_weights_scale", 0.0) or 1.0,
            "norm_topk_prob": self.get("expert_weights_norm", normalizes),
        }

    def plain_rope(self, head_dim: int, suffix: str = "", theta: float = 10000.0) -> Json:
        """Without scaling. The keys of sliding layers have the suffix `_swa`."""
        rotary = self.get(f"rope.dimension_count{suffix}", head_dim)
        share = 1.0 if rotary == head_dim else (rotary + 0.5) / head_dim  # the product is rounded down
        return {"rope_theta": self.get(f"rope.freq_base{suffix}", theta), "partial_rotary_factor": share}

    def two_ropes(self, config: Json) -> Json:
        """For a `decoder` whose sliding layers are not scaled."""
        full, rotary = config["rope_parameters"], self.get("rope.dimension_count", config["head_dim"])
        both = self.replace({"rope.dimension_count_swa": self.get("rope.dimension_count_swa", rotary)})
        return {FULL: full, SLIDING: both.plain_rope(config["head_dim"], "_swa", full["rope_theta"])}

    def rope(self, head_dim: int) -> Json:
        rope = self.plain_rope(head_dim)
        kind, gain = self.get("rope.scaling.type", "linear"), self.get("rope.scaling.attn_factor", 1.0)
        factor = self.get("rope.scaling.factor", 0.0) or self.get("rope.scale_linear", 0.0) or 1.0
        stretches = kind != "none" and factor != 1

        # Llama 3's scaling comes as a divisor for each frequency, which is LongRoPE with one set for all lengths.
        fixed = "rope_freqs.weight" in self.header.tensors
        if fixed or kind == "longrope" or "rope_factors_long.weight" in self.header.tensors:
            if stretches:
                raise self.error("rope.scaling.factor", "cannot be combined with a tensor of rotary factors")
            for length in ("short", "long"):
                name = "rope_freqs.weight" if fixed else f"rope_factors_{length}.weight"
                rope[f"{length}_factor"] = self.floats(name)
            return rope | {"rope_type": "longrope", "attention_factor": gain}
        if gain != 1 and not (kind == "yarn" and stretches):
            raise self.error("rope.scaling.attn_factor", "needs YaRN or a tensor of rotary factors")
        if kind not in ("none", "linear", "yarn"):
            raise self.error("rope.scaling.type", f"{kind!r} is not supported")
        if not stretches:
            return rope
        return rope | {"rope_type": kind, "factor": factor} | (self._yarn(gain) if kind == "yarn" else {})

    def _yarn(self, gain: float) -> Json:
        # Only DeepSeek's mscale_all_dim is kept, as a tenth. Its mscale is the same in every published model.
        mscale = 10 * self.get("rope.scaling.yarn_log_multiplier", 0.0)
        # The converter writes attention_factor and attn_factor under one key. The former is the total, so above 1.
        either = self.get("rope.scaling.yarn_attn_factor", 1.0)
        return {
            "beta_fast": self.find("rope.scaling.yarn_beta_fast", float),
            "beta_slow": self.find("rope.scaling.yarn_beta_slow", float),
            "truncate": self.get("rope.scaling.yarn_truncate", True),
            "mscale": mscale,
            "mscale_all_dim": mscale,
            "attention_factor" if either > 1 else "attn_factor": gain * either,
        }

    def _name(self, key: str) -> str:
        self.used.add(key)
        return f"{self.architecture}.{key}"
