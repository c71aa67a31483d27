"""Finds all that an engine's options name, and downloads what is on the Hub."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headlong.loader.files import download_adapter, is_hub_repo, locate_model, locate_tokenizer
from headlong.loader.overrides import read_raw_config
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import EngineOptions, HubAccess, SizeCheck


def resolve(
    model: str | os.PathLike[str], options: EngineOptions, check_size: SizeCheck | None = None
) -> tuple[Path, EngineOptions]:
    """The model's folder, and options that name only local paths. They hold no token, so any process may see them."""
    hub = hub_access(options)
    needs = {
        "weights": options.load_format != "dummy",
        "pickles": options.load_format != "safetensors",
        "code": options.trust_remote_code,
    }
    changes: dict[str, Any] = {"hf_token": None}
    # The small things come first, so that a mistake in one shows before the weights are downloaded.
    if options.generation_config not in ("auto", "none"):
        changes["generation_config"] = str(_find_generation_config(options.generation_config))
    if options.tokenizer is not None:
        revision = options.tokenizer_revision or (options.revision if options.tokenizer == model else None)
        with _blaming("tokenizer"):
            changes["tokenizer"] = str(locate_tokenizer(options.tokenizer, revision, hub).absolute())
    elif options.tokenizer_revision not in (None, options.revision):
        with _blaming("tokenizer_revision"):
            changes["tokenizer"] = str(locate_tokenizer(os.fspath(model), options.tokenizer_revision, hub).absolute())
    if options.lora_modules:
        with _blaming("lora_modules"):
            changes["lora_modules"] = {
                name: str(download_adapter(path, None, hub)) if is_hub_repo(path) else path
                for name, path in options.lora_modules.items()
            }
    folder = locate_model(model, options.revision, hub=hub._replace(check_size=check_size), **needs).absolute()
    if options.draft_model is not None:
        with _blaming("draft_model"):
            changes["draft_model"] = str(
                locate_model(options.draft_model, None, drafter=True, hub=hub, **needs).absolute()
            )
    if options.quantization == "fp8" and _is_fp8(read_raw_config(folder, options.hf_overrides)):
        changes["quantization"] = None  # it names the checkpoint's format, and must not round it again
    return folder, dataclasses.replace(options, tokenizer_revision=None, **changes)


def hub_access(options: EngineOptions) -> HubAccess:
    return HubAccess(options.download_dir and os.path.expanduser(options.download_dir), options.hf_token)


def _find_generation_config(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    folder = path.parent if path.name == "generation_config.json" else path
    if not (folder / "generation_config.json").is_file():
        raise OptionError(
            f"generation_config must be auto, none, or a folder with a generation_config.json, not {name}"
        )
    return folder


def _is_fp8(config: dict[str, Any]) -> bool:
    return isinstance(own := config.get("quantization_config"), dict) and own.get("quant_method") == "fp8"


@contextlib.contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{option}: {error}") from None
