"""Messages between a process and one that it has started, over two pipes."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator
from typing import Any

from .forks import after_fork, no_fork, opening_descriptors

_private: set[int] = set()


def private(descriptor: int) -> int:
    """Keep a descriptor from this process's children. The other side takes its closing for our death."""
    os.set_inheritable(descriptor, False)
    _private.add(descriptor)
    return descriptor


def new_pipe(undo: contextlib.ExitStack) -> tuple[int, int]:
    """Return the read end and the write end, both private. `undo` closes them."""
    with opening_descriptors():
        reading, writing = map(private, os.pipe())
    undo.callback(close, reading, writing)
    return reading, writing


def close(*descriptors: int) -> None:
    with no_fork():
        for descriptor in descriptors:
            _private.discard(descriptor)
            os.close(descriptor)


class Channel:
    """One thread may send while another receives."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._descriptors = private(incoming), private(outgoing)
        self.messages = self._read(incoming)  # They end when the other side does.

    def send(self, message: object) -> None:
        """Send, unless the other side has ended, which `messages` shows."""
        with contextlib.suppress(OSError), open(self._descriptors[1], "wb", closefd=False) as stream:
            pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        close(*self._descriptors)

    @staticmethod
    def _read(descriptor: int) -> Iterator[Any]:
        # A sender that is killed halfway leaves a truncated message.
        ended = contextlib.suppress(EOFError, OSError, pickle.UnpicklingError)
        with ended, open(descriptor, "rb", closefd=False) as stream:
            while True:
                yield pickle.load(stream)


def _close_in_fork() -> None:
    while _private:
        with contextlib.suppress(OSError):  # A daemon may have closed all of its descriptors.
            os.close(_private.pop())


after_fork(_close_in_fork)
