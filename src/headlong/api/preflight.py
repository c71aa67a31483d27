"""Finds what would stop models from loading, from their configs. That takes PyTorch, so a child process does it."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from headlong.types.errors import EngineError, HeadlongError
from headlong.types.options import EngineOptions
from headlong.workers.processes import Channel, start_child

_Question: TypeAlias = list[tuple[str, EngineOptions]]
_Answer: TypeAlias = list[str | None]


def find_problems(models: Sequence[tuple[Path, EngineOptions]]) -> list[str | None]:
    """For each folder with its resolved options, why it cannot run, or None."""
    process, socket = start_child(__name__)
    with process, contextlib.closing(Channel[_Question, _Answer](socket.detach(), _Answer)) as channel:
        try:
            channel.send([(str(folder), options) for folder, options in models])
            return channel.receive()
        except (EOFError, OSError):
            raise EngineError("the process that checks the models has died") from None
        finally:
            process.kill()


def _find_problem(folder: Path, options: EngineOptions) -> str | None:
    from headlong.loader.config import read_config
    from headlong.runner import compatibility
    from headlong.runner.sizing import wanted_limits

    try:
        device, (_, config) = compatibility.choose_device(options), read_config(folder, options)
        compatibility.check_shards(options, config, numa_shards=1)
        wanted_limits(options, config, device)
    except HeadlongError as error:
        return str(error)
    return None


def _main(socket_fd: str) -> None:
    logging.disable(logging.WARNING)  # an engine gives these as it loads
    channel = Channel[_Answer, _Question](int(socket_fd), _Question)
    channel.send([_find_problem(Path(folder), options) for folder, options in channel.receive()])


if __name__ == "__main__":
    _main(sys.argv[1])
