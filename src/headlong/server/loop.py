"""An event loop that serves only a few sockets in each turn.

asyncio's own serves all that are ready before it runs anything else. When thousands of clients leave or send at once,
every stream would wait for the last of them.
"""

import asyncio
import select
import selectors

SOCKETS_IN_A_TURN = 32


def new_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_FewAtOnce())


class _FewAtOnce(selectors.EpollSelector):
    """epoll returns ready sockets round-robin, so one that is always ready starves no other."""

    _selector: select.epoll

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys, ready = self.get_map(), []
        for fd, flags in self._selector.poll(timeout, SOCKETS_IN_A_TURN):
            # An error or a hang-up wakes both the reader and the writer.
            reads = selectors.EVENT_READ if flags & ~select.EPOLLOUT else 0
            writes = selectors.EVENT_WRITE if flags & ~select.EPOLLIN else 0
            if key := keys.get(fd):
                ready.append((key, (reads | writes) & key.events))
        return ready
