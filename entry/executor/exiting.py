"""The end of a task's process. Python's own shutdown takes torch apart for longer than a short task runs."""

from __future__ import annotations

import _io
import ctypes
import gc
import io
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from .sources import users_file

_PLAIN_STREAMS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def finish_writing(kept: list[Any]) -> None:
    """Complete the files that are still open, as the end of a script would. Raises if one cannot be.

    `kept` is emptied. It has what would else have been collected too early, in an order that loses data.
    """
    # Holding the streams keeps the collector from closing one before what still writes to it.
    streams = [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]
    kept.clear()
    _drop_users_modules()
    plain = [each for each in streams if type(each) in _PLAIN_STREAMS]
    # The others, such as gzip's, write their last bytes when they are closed.
    others = [each for each in streams if type(each) not in _PLAIN_STREAMS and not _is_standard(each)]
    errors = _on_each(plain, "flush") + _on_each(_outer_first(others), "close") + _on_each(plain, "flush")
    if errors:
        raise errors[0]


def _outer_first(streams: list[Any]) -> Iterator[Any]:
    """Yield each stream before those that it writes to."""
    # From Python 3.12, a gzip file has such a helper. It writes back into that file, which closes it.
    left = [each for each in streams if type(each).__name__ != "_WriteBufferStream"]
    while left:
        inner = {id(value) for each in left for value in getattr(each, "__dict__", {}).values()}
        outer = {id(each) for each in left} - inner or inner  # In a circle, any order is as good.
        yield from (each for each in left if id(each) in outer)
        left = [each for each in left if id(each) not in outer]


def flush_output() -> None:
    """Flush the standard streams, and all that C code has written through stdio."""
    _on_each((sys.stdout, sys.stderr), "flush")
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def _drop_users_modules() -> None:
    """Let their objects finish, such as a zip archive or an HDF5 file. Python takes the same two steps."""
    threading.excepthook = lambda _: None  # A daemon thread may find its variables gone.
    names = [name for name, module in sys.modules.copy().items() if users_file(module)]
    survivors = weakref.WeakSet(map(sys.modules.pop, names))
    gc.collect()
    for module in list(survivors):
        vars(module).clear()
    gc.collect()


def _on_each(streams: Iterable[Any], method: str) -> list[OSError]:
    errors = []
    for stream in streams:
        try:
            if method == "flush" or stream.writable():
                getattr(stream, method)()
        except OSError as error:
            is_a_files = not isinstance(error, ConnectionError | io.UnsupportedOperation)
            if is_a_files and not _is_standard(stream):
                errors.append(error)
        except Exception:  # It is closed already, or is no real stream.
            continue
    return errors


def _is_standard(stream: object) -> bool:
    return any(stream is each for each in (sys.stdout, sys.stderr, getattr(sys.stdout, "buffer", None)))
