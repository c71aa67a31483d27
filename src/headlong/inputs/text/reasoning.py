"""Parses the `<think>` block with which a reasoning model opens its answer."""

from collections.abc import Callable

from headlong.inputs.text.scanner import Piece, Scanner, Wait

THINK, END_THINK = "<think>", "</think>"


def read_thought(scanner: Scanner, emit: Callable[[Piece], None], *, opened: bool) -> Wait[None]:
    """`opened` says that the prompt ends inside the block. If there is none, what was consumed stays held."""
    if (yield from scanner.accept_after_space(THINK)):
        scanner.release()
    elif not opened:
        return
    while True:
        more = yield from scanner.before(END_THINK)
        if text := scanner.release():
            emit(Piece("reasoning", text))
        if not more:
            break
    yield from scanner.accept(END_THINK)
    yield from scanner.skip_space()
    scanner.release()
