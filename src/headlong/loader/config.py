"""The model registry: from config.json to a family and its typed settings."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from headlong.loader.drafters import detect_draft_head
from headlong.loader.files import is_gguf, parse_settings, source_of
from headlong.loader.overrides import read_raw_config
from headlong.loader.pooler import asks_for_pooling, read_pooler
from headlong.loader.quantized.settings import with_modelopt_settings
from headlong.models.bart import Bart
from headlong.models.base import Config, Model, text_config
from headlong.models.bert import Bert, DistilBert, MPNet, Roberta
from headlong.models.deepseek_v2 import DeepseekV2
from headlong.models.deepseek_v3 import DeepseekV3
from headlong.models.gemma2 import Gemma2
from headlong.models.gemma3 import Gemma3
from headlong.models.gemma4 import Gemma4
from headlong.models.glm4_moe import Glm4Moe
from headlong.models.glm4_moe_lite import Glm4MoeLite
from headlong.models.gpt2 import GPT2
from headlong.models.gpt_oss import GptOss
from headlong.models.granite import Granite
from headlong.models.granite_hybrid import GraniteHybrid
from headlong.models.granite_moe import GraniteMoe
from headlong.models.idefics3 import Idefics3
from headlong.models.kimi_k25 import KimiK25
from headlong.models.kimi_linear import KimiLinear
from headlong.models.laguna import Laguna
from headlong.models.lfm2 import Lfm2
from headlong.models.lfm2_moe import Lfm2Moe
from headlong.models.lfm3 import Lfm3
from headlong.models.llama import Llama
from headlong.models.mimo_v2_flash import MiMo
from headlong.models.minimax_m2 import MiniMaxM2
from headlong.models.ministral3 import Ministral3
from headlong.models.mistral import Mistral
from headlong.models.mistral4 import Mistral4
from headlong.models.mixtral import Mixtral
from headlong.models.modernbert import ModernBert
from headlong.models.muse_glimmer import MuseGlimmer
from headlong.models.nemotron_h import NemotronH
from headlong.models.olmo3 import Olmo3
from headlong.models.phi3 import Phi3
from headlong.models.qwen2 import Qwen2
from headlong.models.qwen3 import Qwen3
from headlong.models.qwen3_5 import Qwen35
from headlong.models.qwen3_5_moe import Qwen35Moe
from headlong.models.qwen3_moe import Qwen3Moe
from headlong.models.qwen3_next import Qwen3Next
from headlong.models.qwen3_vl import Qwen3VL, Qwen3VLMoe
from headlong.models.smollm3 import SmolLM3
from headlong.models.t5 import T5
from headlong.models.whisper import Whisper
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import EngineOptions

_DEFAULTS = EngineOptions()

# The architecture, and the model_type for a config that was saved without its model.
FAMILIES: list[tuple[str, str, type[Model]]] = [
    ("BartForConditionalGeneration", "bart", Bart),
    ("BartModel", "bart", Bart),
    ("DeepseekV2ForCausalLM", "deepseek_v2", DeepseekV2),
    ("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekV3),
    ("Gemma2ForCausalLM", "gemma2", Gemma2),
    ("Gemma3ForCausalLM", "gemma3_text", Gemma3),
    ("Gemma3ForConditionalGeneration", "gemma3", Gemma3),
    ("Gemma4ForCausalLM", "gemma4_text", Gemma4),
    ("Gemma4ForConditionalGeneration", "gemma4", Gemma4),
    ("Gemma4UnifiedForCausalLM", "gemma4_unified_text", Gemma4),
    ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", Gemma4),
    ("Glm4MoeForCausalLM", "glm4_moe", Glm4Moe),
    ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", Glm4MoeLite),
    ("Glm4vMoeForConditionalGeneration", "glm4v_moe", Glm4Moe),
    ("GPT2LMHeadModel", "gpt2", GPT2),
    ("GptOssForCausalLM", "gpt_oss", GptOss),
    ("GraniteForCausalLM", "granite", Granite),
    ("GraniteMoeForCausalLM", "granitemoe", GraniteMoe),
    ("GraniteMoeHybridForCausalLM", "granitemoehybrid", GraniteHybrid),
    ("GraniteMoeSharedForCausalLM", "granitemoeshared", GraniteMoe),
    ("Idefics3ForConditionalGeneration", "idefics3", Idefics3),
    ("Kimi_K25ForConditionalGeneration", "kimi_k25", KimiK25),
    ("KimiK25ForConditionalGeneration", "kimi_k25", KimiK25),
    ("KimiLinearForCausalLM", "kimi_linear", KimiLinear),
    ("LagunaForCausalLM", "laguna", Laguna),
    ("Lfm2ForCausalLM", "lfm2", Lfm2),
    ("Lfm2MoeForCausalLM", "lfm2_moe", Lfm2Moe),
    ("Lfm2VlForConditionalGeneration", "lfm2_vl", Lfm2),
    ("Lfm3ForCausalLM", "lfm3", Lfm3),
    ("Lfm3VlForConditionalGeneration", "lfm3_vl", Lfm3),
    ("LlamaForCausalLM", "llama", Llama),
    ("LLaMAForCausalLM", "llama", Llama),
    ("MiMoV2FlashForCausalLM", "mimo_v2_flash", MiMo),
    ("MiniMaxM2ForCausalLM", "minimax_m2", MiniMaxM2),
    ("Ministral3ForCausalLM", "ministral3", Ministral3),
    ("Mistral4ForCausalLM", "mistral4", Mistral4),
    ("MistralForCausalLM", "mistral", Mistral),
    ("MixtralForCausalLM", "mixtral", Mixtral),
    ("MuseGlimmerForConditionalGeneration", "muse_glimmer", MuseGlimmer),
    ("NemotronHForCausalLM", "nemotron_h", NemotronH),
    ("NemotronH_Nano_VL_V2", "NemotronH_Nano_VL_V2", NemotronH),
    ("NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3", NemotronH),
    ("NemotronH_Omni_Reasoning_V3", "nemotron_h_omni", NemotronH),
    ("Olmo3ForCausalLM", "olmo3", Olmo3),
    ("Phi3ForCausalLM", "phi3", Phi3),
    ("Qwen2ForCausalLM", "qwen2", Qwen2),
    ("Qwen3ForCausalLM", "qwen3", Qwen3),
    ("Qwen3_5ForCausalLM", "qwen3_5_text", Qwen35),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5", Qwen35),
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", Qwen35Moe),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", Qwen35Moe),
    ("Qwen3NextForCausalLM", "qwen3_next", Qwen3Next),
    ("Qwen3MoeForCausalLM", "qwen3_moe", Qwen3Moe),
    ("Qwen3VLForConditionalGeneration", "qwen3_vl", Qwen3VL),
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", Qwen3VLMoe),
    ("SmolLM3ForCausalLM", "smollm3", SmolLM3),
    ("SmolVLMForConditionalGeneration", "smolvlm", Idefics3),
    ("T5ForConditionalGeneration", "t5", T5),
    ("T5WithLMHeadModel", "t5", T5),
    ("WhisperForConditionalGeneration", "whisper", Whisper),
]
# Mistral's multimodal checkpoints have one name for several text models, which go by their own model_type.
MISTRAL3 = ("Mistral3ForConditionalGeneration", "mistral3")
_IN_MISTRAL3: dict[str, type[Model]] = {"mistral": Mistral, "ministral3": Ministral3, "mistral4": Mistral4}
# By model_type, the families that can only pool, and the decoders that can too.
ENCODERS: dict[str, type[Model]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
POOLING_DECODERS: dict[str, type[Model]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
# What follows a family's name in the architectures that pool. Any other class has other code, or another head.
_POOLING_CLASSES = ("", "Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def find_family(raw: dict[str, Any], default: str | None = None) -> tuple[str, type[Model] | None]:
    """The name that a config.json gives its model, and the family of that name."""
    named = raw.get("architectures") or raw.get("model_type") or default
    name = str(named[0] if isinstance(named, list) else named)
    if name in MISTRAL3:
        kind = str(text_config(raw).get("model_type", "mistral"))
        return f"{name} around {kind}", _IN_MISTRAL3.get(kind)
    return name, next((family for *names, family in FAMILIES if name in names), None)


def read_config(folder: Path, options: EngineOptions = _DEFAULTS) -> tuple[type[Model], Config]:
    raw, path = read_raw_config(folder, options.hf_overrides), source_of(folder / "config.json")
    if head := detect_draft_head(raw, folder):
        raise ModelError(
            f"{folder} holds a learned drafter ({head.__name__}), which cannot run alone; "
            "give it as draft_model, with the model that it was trained for"
        )
    if raw.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise ModelError(f"{path} names its weights' file in transformers_weights, which is not supported")
    name, family = find_family(raw)
    kind = str(raw.get("model_type"))
    is_encoder = kind in ENCODERS and not raw.get("is_decoder") and not name.endswith(("LMHeadModel", "ForCausalLM"))
    is_backbone = kind in POOLING_DECODERS and family is None and _class_of(name, kind) == "Model"
    if is_encoder or (is_backbone and options.runner == "auto") or asks_for_pooling(folder, name, options):
        return _read_pooling_config(folder, raw, name, options)
    if options.model_impl == "transformers" or (family is None and options.model_impl == "auto"):
        if is_gguf(folder):
            raise ModelError(f"{folder} is a GGUF file, and a model that runs through transformers needs safetensors")
        if "quantization_config" in (options.hf_overrides or ()):
            raise ModelError("hf_overrides cannot set quantization_config for a model that runs through transformers")
        from headlong.loader.fallback.config import trace_config  # imports transformers

        return trace_config(folder, raw, name, options)
    if family is None:
        raise ModelError(f"{path}: the architecture {name} is not supported with model_impl=native")
    if any(raw.get("model_type") == kind and other is not family for _, kind, other in FAMILIES):
        raise ModelError(f"{path}: the architecture {name} and the model_type {raw['model_type']} are of two families")
    config = parse_settings(with_modelopt_settings(raw, folder), family.config_type, path)
    if config.is_bidirectional:
        raise ModelError(f"{path} has use_bidirectional_attention, with which {name} can only run with runner=pooling")
    return family, config


def _read_pooling_config(
    folder: Path, raw: dict[str, Any], name: str, options: EngineOptions
) -> tuple[type[Model], Config]:
    kind, path, families = str(raw.get("model_type")), source_of(folder / "config.json"), ENCODERS | POOLING_DECODERS
    if options.runner == "generate":
        raise OptionError(f"runner=generate cannot be honoured: {name} is an encoder, which embeds or classifies")
    if kind not in families or _class_of(name, kind) not in _POOLING_CLASSES:
        advice = "; to generate with it, give runner=generate" if find_family(raw)[1] else ""
        raise ModelError(
            f"{path}: the architecture {name} is not supported as an embedder, a reranker or a classifier of whole "
            f"texts. Those have the model_type {', '.join(families)}{advice}"
        )
    if options.model_impl == "transformers" or options.draft_model:
        raise OptionError("model_impl=transformers and draft_model are for models that generate, and this one pools")
    config = parse_settings(with_modelopt_settings(raw, folder), families[kind].config_type, path)
    return families[kind], replace(config, pooler=read_pooler(folder, raw, name, config, options))


def _class_of(architecture: str, model_type: str) -> str:
    """What follows the family's name, such as ForMaskedLM."""
    family = model_type.removesuffix("_text").replace("-", "")
    if architecture == model_type or not architecture.lower().startswith(family):
        return "" if architecture == model_type else architecture
    return architecture[len(family) :].removeprefix("Text")
