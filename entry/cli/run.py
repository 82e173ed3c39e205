"""`anydevice run`: reserve GPUs, and then become the job."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from typing import Any

from ..utilities.exceptions import warn
from ..utilities.policy.request import LEASE, RESERVATION
from ..utilities.search import holdings
from ..utilities.system import locks
from ..utilities.system.host import read_text
from ..utilities.vendors.nvidia.job_mask import job_variables
from . import CANNOT_START, NOT_FOUND
from .searching import request_from, search


def main(options: Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: anydevice run -n 2 -- python train.py")
    request = request_from(RESERVATION, options, options.timeout, options.budget)
    if not shutil.which(command[0]):  # Better to learn this before the wait than after it.
        exists = os.path.exists(command[0]) if os.sep in command[0] else shutil.which(command[0], os.F_OK)
        return _cannot_start(command[0], PermissionError() if exists else FileNotFoundError())
    if not locks.SUPPORTED:
        warn("This platform has no reservations, so another job may be given the same GPUs.")
        request = request._replace(kind=LEASE)
    with _Status() as status:
        inventory, gpus, holding = search(request, "--timeout", command, status.show)
    variables = job_variables(inventory, gpus)
    if status.has_waited:
        print(f"anydevice: starting on {', '.join(gpu.label for gpu in gpus)}", file=sys.stderr, flush=True)
    environment = holdings.environment_for_job([holding], variables)
    if (at_start := read_text("/proc/self/environ")) and "\0LC_CTYPE=" not in f"\0{at_start}":
        environment.pop("LC_CTYPE", None)  # Python sets it for itself where there is no locale.
    try:
        if sys.platform == "win32":  # Its exec does not keep the process.
            return subprocess.call(command, env=environment)
        holding.entry.move_high()
        for descriptor in holding.entry.descriptors:
            os.set_inheritable(descriptor, True)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the job.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        return _cannot_start(command[0], error)
    finally:
        holdings.release(holding)


def _cannot_start(program: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    cause = error.strerror or ("there is no such command" if missing else "it is not executable")
    hint = "Check its path, mode and #! line"
    if " " in program:
        hint = "Give the program and its arguments as separate words"
    elif "=" in program:
        hint = f"No shell reads it, so write: env {program} COMMAND"
    print(f"anydevice: cannot run {program!r}: {cause}. {hint}.", file=sys.stderr)
    return NOT_FOUND if missing else CANNOT_START


class _Status:
    """The wait, on stderr: one live line on a terminal, and a line per change in a log."""

    def __init__(self) -> None:
        self._shown = ""
        self._live: Any = None

    def __enter__(self) -> _Status:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def has_waited(self) -> bool:
        return bool(self._shown)

    def show(self, place: int, obstacles: str) -> None:
        line = f"anydevice: number {place} in the queue, waiting for {obstacles}"
        if line == self._shown:
            return
        self._shown = line
        if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            print(line, file=sys.stderr, flush=True)
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if not self._live:
            self._live = Live(
                console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
            self._live.console.show_cursor()  # A kill would leave it hidden.
        self._live.update(Text(line), refresh=True)
