"""Opens `kv_cache_dir` for one model and one set of options, so that it serves no page that they would not compute."""

import json
from pathlib import Path

from headlong.api.fingerprints import hash_files
from headlong.api.params import changed_fields
from headlong.engine.cache.disk import DiskPool
from headlong.loader.files import DRAFTER_WEIGHTS, is_gguf, weight_files
from headlong.loader.gguf.header import read_parts
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import SPEED_OPTIONS, EngineOptions
from headlong.types.steps import StepRunner

# These choose files, which count by content, or they shape only tokens, which a page's key covers.
_OUTSIDE_PAGES = {
    "revision", "lora_modules", "tokenizer", "tokenizer_revision", "chat_template", "default_chat_template_kwargs",
    "generation_config", "override_generation_config", "seed", "device", "load_format",
}  # fmt: skip


class ModelFiles:
    """The files that a model is loaded from. Make it before the loading, so that a later change is noticed."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._own = _files_of(folder, options)
        self._drafter = _files_of(Path(options.draft_model), options, is_drafter=True) if options.draft_model else []
        self._stamps = self._read_stamps()

    def identify(self, *, with_drafter: bool) -> list[str]:
        hashes = hash_files(self._own + self._drafter * with_drafter)
        if self._read_stamps() != self._stamps:
            raise ModelError(
                "the model's files changed while it was loading, so kv_cache_dir cannot be used; try again"
            )
        return hashes

    def _read_stamps(self) -> list[tuple[int, int]]:
        return [(path.stat().st_size, path.stat().st_mtime_ns) for path in self._own + self._drafter if path.exists()]


def open_disk_cache(runner: StepRunner, files: ModelFiles, options: EngineOptions) -> DiskPool:
    assert options.kv_cache_dir is not None
    changed = changed_fields(options)
    settings = {name: changed[name] for name in changed.keys() - SPEED_OPTIONS - _OUTSIDE_PAGES}
    identity = json.dumps([files.identify(with_drafter=runner.limits.keys_cover_next), settings], sort_keys=True)
    folder, most = Path(options.kv_cache_dir).expanduser().absolute(), options.kv_cache_dir_bytes
    shards = runner.open_disk_cache(str(folder), most, identity)
    if (page_bytes := sum(shard.page_bytes for shard in shards)) > most:
        raise OptionError(f"kv_cache_dir_bytes={most} cannot hold one page, which takes {page_bytes} bytes")
    return DiskPool(shards, most, runner.transfer_pages)


def _files_of(folder: Path, options: EngineOptions, *, is_drafter: bool = False) -> list[Path]:
    if is_gguf(folder):
        return [part.path for part in read_parts(folder)]
    settings = [folder / "config.json", folder / "hf_quant_config.json"]
    code = sorted(folder.glob("*.py")) if options.trust_remote_code else []
    weights = [folder / name for name in DRAFTER_WEIGHTS] if is_drafter else weight_files(folder)
    return settings + code + ([] if options.load_format == "dummy" else weights)
