"""The run folder: the files of an unfinished run. Each is written atomically, so an interrupted run can resume."""

import fcntl
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from headlong.training.recorder import Transcript
from headlong.types.errors import OptionError

_VERSION = 2  # version 1 has no such key, and identifies the model by its path


class RunFolder:
    def __init__(self, output: Path, identity: Mapping[str, str]) -> None:
        """A new run records `identity`. When resuming, `self.identity` is the one that the earlier run recorded."""
        self._output, self._folder = output, output / "unfinished"
        record = self._folder / "run.json"
        self.version, self.identity = _VERSION, identity
        if record.exists():
            recorded = json.loads(record.read_text())
            self.version, self.identity = recorded.pop("version", 1), recorded
            if self.version > _VERSION:
                raise OptionError(f"{self._folder} is of a later Headlong; upgrade, or choose another --output")
        elif output.is_file():
            raise OptionError(f"--output {output} is a file, and must be a folder")
        elif output.exists() and not set(output.rglob("*")) <= {self._folder, self._folder / "partial"}:
            raise OptionError(f"--output {output} is not empty")
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "partial").write_text(json.dumps({"version": _VERSION, **identity}))
            (self._folder / "partial").replace(record)
        self._lock = record.open("a")  # released when the process ends, however it ends
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise OptionError(f"--output {output} is being written by another run") from None

    def refuse(self, difference: str) -> NoReturn:
        self.close()
        raise OptionError(
            f"{self._folder} is of a run that differs in its {difference}; remove it, or choose another --output"
        )

    def close(self) -> None:
        self._lock.close()

    @property
    def seconds_spent(self) -> float:
        """The run's elapsed time when its last file was saved."""
        return max((float(_metadata(path)["seconds"]) for path in self._folder.glob("*.safetensors")), default=0.0)

    @property
    def is_full(self) -> bool:
        """Transcripts may take at most half of the disk space that was free."""
        return sum(path.stat().st_size for path in self._folder.glob("*-*")) > shutil.disk_usage(self._folder).free

    def save(self, name: str, tensors: Mapping[str, Tensor], seconds: float) -> None:
        self._write(self._folder / f"{name}.safetensors", tensors, {"seconds": str(seconds)})

    def load(self, name: str) -> dict[str, Tensor]:
        """Maps the file, if there is one."""
        path = self._folder / f"{name}.safetensors"
        return safetensors.torch.load_file(path) if path.exists() else {}

    def add_transcripts(self, purpose: str, transcripts: list[Transcript], seconds: float) -> None:
        tensors = {
            "tokens": torch.cat([each.tokens for each in transcripts]),
            "states": torch.cat([each.states for each in transcripts]),
            "lengths": torch.tensor([(len(each.tokens), each.prompt_length) for each in transcripts]),
        }
        self.save(f"{purpose}-{len(self._names(purpose)):06}", tensors, seconds)

    def transcripts(self, purpose: str) -> list[Transcript]:
        found: list[Transcript] = []
        for tensors in map(self.load, self._names(purpose)):
            lengths, prompt_lengths = tensors["lengths"].T.tolist()
            states = tensors["states"].split([length - 1 for length in lengths])
            found += map(Transcript, tensors["tokens"].split(lengths), states, prompt_lengths)
        return found

    def finish(self, config: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
        self._write(self._output / "model.safetensors", tensors, {"format": "pt"})
        (self._output / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        # safetensors makes its files private, and a server may run as another user.
        shutil.copymode(self._output / "config.json", self._output / "model.safetensors")
        (self._folder / "run.json").unlink()  # first, so that what is left cannot be resumed
        self.close()
        shutil.rmtree(self._folder)

    def _names(self, purpose: str) -> list[str]:
        return sorted(path.stem for path in self._folder.glob(f"{purpose}-*.safetensors"))

    def _write(self, path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
        try:
            safetensors.torch.save_file(
                {name: x.detach().cpu().contiguous() for name, x in tensors.items()}, self._folder / "partial", metadata
            )
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
        (self._folder / "partial").replace(path)


def _metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return dict(file.metadata())
