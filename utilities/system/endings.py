"""Ending a command as its shell expects, after Ctrl-C or when its reader has gone."""

from __future__ import annotations

import errno
import os
import signal
import sys

_STDOUT = 1


def is_closed_pipe(error: BaseException) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and not (error.filename or error.winerror):
        return error.errno in (errno.EINVAL, errno.EPIPE)  # Its C library calls that an invalid argument.
    return isinstance(error, BrokenPipeError)


def die_of(name: str) -> int:
    """A shell ends a loop only if the command died of the signal. Where none can, return the status."""
    number: int = getattr(signal, name, 13)  # Windows has no SIGPIPE.
    if sys.platform == "win32":
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # Python flushes once more as it exits.
    else:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    return 128 + number
