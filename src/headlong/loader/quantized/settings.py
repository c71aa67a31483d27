"""ModelOpt's settings, which its versions put in config.json, in a file of their own, or in both."""

from pathlib import Path
from typing import Any

from headlong.loader.files import read_optional_json
from headlong.models.base import text_config


def with_modelopt_settings(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A config.json whose `quantization_config` has them all, under one `quant_method`.

    ModelOpt may leave that out, or leave the `fp8` of the checkpoint from which it started.
    """
    own = text_config(raw).get("quantization_config") or {}
    if not isinstance(own, dict) or not str(own.get("quant_method", "fp8")).startswith(("fp8", "modelopt")):
        return raw
    settings = _flattened(own) | _flattened(read_optional_json(folder / "hf_quant_config.json"))
    return raw | {"quantization_config": settings | {"quant_method": "modelopt"}} if "quant_algo" in settings else raw


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | inner if isinstance(inner := settings.get("quantization"), dict) else settings
