"""The architectures that are read from GGUF, and the config.json of a file."""

from collections.abc import Callable

from headlong.loader.gguf.architectures import Recipe, classic, dense, gemma, hybrid, moe
from headlong.loader.gguf.header import GgufHeader
from headlong.loader.gguf.settings import Json, Settings
from headlong.types.errors import ModelError

ARCHITECTURES: dict[str, Callable[[Settings], Recipe]] = {
    "deepseek2": moe.deepseek2,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4-assistant": gemma.gemma4_assistant,
    "glm4moe": moe.glm4_moe,
    "gpt-oss": moe.gpt_oss,
    "gpt2": classic.gpt2,
    "granite": dense.granite,
    "granitehybrid": hybrid.granite_hybrid,
    "granitemoe": dense.granite,
    "laguna": moe.laguna,
    "lfm2": hybrid.lfm2,
    "lfm2moe": hybrid.lfm2,
    "llama": dense.llama,
    "mimo2": moe.mimo2,
    "minimax-m2": moe.minimax_m2,
    "mistral3": dense.mistral3,
    "mistral4": moe.mistral4,
    "muse-glimmer": dense.muse_glimmer,
    "nemotron_h": hybrid.nemotron_h,
    "nemotron_h_moe": hybrid.nemotron_h,
    "olmo2": dense.olmo2,
    "phi3": dense.phi3,
    "qwen2": dense.qwen,
    "qwen3": dense.qwen,
    "qwen35": hybrid.qwen35,
    "qwen35moe": hybrid.qwen35,
    "qwen3moe": moe.qwen3_moe,
    "qwen3next": hybrid.qwen35,
    "smollm3": dense.smollm3,
    "t5": classic.t5,
}
# Any other value would change the result, so it is refused unless the architecture has read the key.
_NEUTRAL = {"attention.temperature_scale": 0.0, "rope.scaling.yarn_ext_factor": 1.0}


def read_architecture(header: GgufHeader) -> str:
    name = header.need("general.architecture", str)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"{header.path}: the architecture {name!r} is not supported; from GGUF, Headlong runs {known}")
    if (kind := header.get("general.type", "model")) != "model":
        raise ModelError(f"{header.path} has the general.type {kind!r}, and only a whole model is supported")
    return name


def read_recipe(header: GgufHeader) -> tuple[Settings, Recipe]:
    file = Settings(header, read_architecture(header))
    if "prism.hadamard.version" in header.values:
        raise ModelError(f"{header.path}: weights that are rotated, as prism.hadamard.version says, are not supported")
    recipe = ARCHITECTURES[file.architecture](file)
    for key, neutral in _NEUTRAL.items():
        if key not in file.used and file.get(key, neutral) != neutral:
            raise file.error(key, f"must be {neutral}")
    return file, recipe


def make_config(header: GgufHeader) -> Json:
    return read_recipe(header)[1].config
