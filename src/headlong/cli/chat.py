"""Talk with a model in the terminal."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from headlong.cli.flags import add_lora_flag, add_sampling_flags, chosen_lora, given_sampling
from headlong.cli.generate import print_answer
from headlong.types.errors import ContextLengthError, ModelError, RequestError
from headlong.types.requests import SamplingParams
from headlong.workers.processes import handling_signals

if TYPE_CHECKING:
    from headlong.api.executor import Executor

USAGE = "[--system TEXT] [options]"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="The system message that opens the conversation.")
    add_lora_flag(parser)
    add_sampling_flags(parser)


def run(args: argparse.Namespace) -> int:
    from headlong.api.executor import Executor
    from headlong.inputs.text.sources import require_text_input

    flags, lora = given_sampling(args), chosen_lora(args)
    with Executor(args.model, **args.engine) as executor:
        require_text_input(executor.info.model)
        session = Session(executor, executor.get_default_sampling_params(lora, **flags), lora, args.system)
        for text in _user_lines():
            if text == "/clear":
                session.clear()
                _note("Starting afresh.")
            else:
                session.say(text)
    return 0


class Session:
    def __init__(self, executor: "Executor", params: SamplingParams, lora: str | None, system: str | None) -> None:
        self._executor = executor
        self._params = params
        self._lora = lora
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()
        try:  # A template that is missing, or takes no system message, should show before anything has been typed.
            executor.chat_request([*self._opening, {"role": "user", "content": "Hello"}], params, lora=lora)
        except RequestError as error:
            raise ModelError(f"cannot chat: {error}") from None

    def clear(self) -> None:
        self._history = self._opening

    def say(self, text: str) -> None:
        """Prints the answer. A turn that is refused leaves the history as it was."""
        from headlong.inputs.text.chat_prompt import ChatOptions  # which `--help` need not wait for

        messages = [*self._history, {"role": "user", "content": text}]
        try:
            conversation = self._executor.read_chat(messages, ChatOptions(), self._lora)
            request = conversation.request(self._params, self._lora)
            request.streaming = True
            request_id = self._executor.submit(request)
        except ContextLengthError as error:
            _note(f"Not sent: the chat {error.problem}. Say less, or /clear.")
            return
        except RequestError as error:
            _note(f"Not sent: {error}.")
            return
        # A KeyboardInterrupt could strike between taking an update and printing it. Cancelling loses none.
        with handling_signals(lambda *_: self._executor.cancel(request_id), signal.SIGINT):
            answer = print_answer(self._executor, request_id)
        # Store it as a client of the server would send it back, so the template decides what to do with reasoning.
        self._history = [*messages, conversation.read_message(answer.text)]
        context = self._executor.info.limits.max_model_len
        if answer.finish_reason == "cancelled":
            _note("Stopped.")
        elif answer.finish_reason == "length" and answer.total_tokens == context:
            _note(f"The context of {context:,} tokens is full. Type /clear to start afresh.")
        elif answer.finish_reason == "length":
            _note("Cut off at --max-tokens.")


def _user_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and recall)
        _note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    try:
        while True:
            if text := input(">>> " if interactive else "").strip():
                yield text
    except EOFError:
        return
    finally:
        if interactive:
            print()


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr)
