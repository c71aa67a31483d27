"""Puts an engine together and runs it, in whichever thread or process calls."""

import logging
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from headlong.api.outputs import make_text_stream
from headlong.engine.cache import Cache
from headlong.engine.chunking import make_chunking
from headlong.engine.loop import Engine
from headlong.engine.scheduler import Scheduler
from headlong.engine.sequence import StopMatcher
from headlong.text.tokenizer import Tokenizer
from headlong.types.errors import HeadlongError
from headlong.types.messages import Command, Event, Job, Started, Stopped
from headlong.types.options import EngineOptions
from headlong.types.steps import StepRunner

logger = logging.getLogger(__name__)


def build_engine(runner: StepRunner, options: EngineOptions, tokenizer: Tokenizer | None) -> Engine:
    def make_stop_matcher(job: Job) -> StopMatcher:
        assert tokenizer is not None, "stop strings are refused at submit when there is no tokenizer"
        return make_text_stream(tokenizer, job)

    limits = runner.limits
    cache = Cache(limits.num_pages, limits.page_size, reuse_prefixes=options.enable_prefix_caching)
    chunking = make_chunking(options.chunking_policy, limits.page_size)
    return Engine(Scheduler(limits, cache, options.scheduler_policy, chunking), runner, make_stop_matcher)


def run_engine(
    folder: Path,
    options: EngineOptions,
    tokenizer: Tokenizer | None,
    commands: SimpleQueue[Command],
    emit: Callable[[Event], None],
) -> None:
    """Emits `Started`, reports until shut down, and ends with `Stopped` whatever happens."""
    last_word = Stopped("the engine was closed")
    try:
        from headlong.runner import startup  # imports torch, which a server's own process never needs

        runner, info = startup.start_runner(folder, options)
        emit(Started(info))
        build_engine(runner, options, tokenizer).run(commands, emit)
        del runner
        startup.release_memory()
    except HeadlongError as error:
        last_word = Stopped(str(error), type(error).__name__)
    except Exception as error:
        logger.exception("The engine failed")
        last_word = Stopped(f"the engine failed: {type(error).__name__}: {error}")
    finally:
        emit(last_word)
