"""What the public classes have in common."""

from pathlib import Path
from typing import Self

from headlong.api import checks
from headlong.api.client import Client
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import ModelError
from headlong.types.messages import EngineInfo
from headlong.types.outputs import Stats
from headlong.types.requests import AdapterSource, Folder


class ClientOwner:
    _client: Client

    @property
    def info(self) -> EngineInfo:
        """The device, precisions and limits that the engine settled on."""
        return self._client.info

    @property
    def folder(self) -> Path:
        """Where the model's files are."""
        return self._client.folder

    def stats(self) -> Stats:
        return self._client.stats

    def get_tokenizer(self, lora: AdapterSource | None = None) -> Tokenizer:
        """For requests with this adapter: its folder's tokenizer and chat template, or else the model's."""
        if (tokenizer := self._client.adapters.text_config("lora", lora).tokenizer) is None:
            raise ModelError("this model has no tokenizer.json")
        return tokenizer

    def load_lora(self, name: str, path: Folder) -> None:
        """Registers a PEFT folder, in place of any other of that name. Open requests keep what they began with."""
        self._client.adapters.register("path", checks.text("name", name), path)

    def unload_lora(self, name: str) -> None:
        """Forgets a name. Open requests that use it still finish."""
        self._client.adapters.unregister(name)

    def list_loras(self) -> list[str]:
        return list(self._client.adapters.names)

    def close(self) -> None:
        """Stops the engine and frees its memory. Open requests end with an error."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
