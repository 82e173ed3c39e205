"""Short-lived child processes that make driver calls, so that the caller makes none.

Threads cannot do this: they would poison fork, and one that hangs keeps the library's lock.
`subprocess.run(timeout=)` cannot either, as it waits for ever on a child that the kill does not end.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..units import parse_seconds

Message = dict[str, Any]
_Self = TypeVar("_Self")

_MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child_main.py")
_SLICE_SECONDS = 0.25
_EXIT_SECONDS = 1.0

worker_pids: set[int] = set()  # So that nobody takes a worker for one of the user's jobs.


def driver_timeout() -> float:
    """Return how long one driver call may take. The default allows for a cold host."""
    text = os.environ.get("ANYDEVICE_DRIVER_TIMEOUT", "").strip()
    seconds = parse_seconds(text, "ANYDEVICE_DRIVER_TIMEOUT") if text else 30.0
    if not seconds:
        raise ValueError("ANYDEVICE_DRIVER_TIMEOUT is 0, which no driver can meet. Give seconds, such as 30.")
    return seconds


def no_answer() -> str:
    return f"no answer within {driver_timeout():g} s (ANYDEVICE_DRIVER_TIMEOUT)"


class Child:
    """One worker. It starts at once, and waits for its request.

    `worker` names a file in `workers`, or, with dots, any module, which then gets a full interpreter.
    """

    def __init__(self, worker: str, inbox: SimpleQueue[tuple[Child, Message]]) -> None:
        self._worker, self._inbox = worker, inbox
        self._process = None
        if getattr(sys, "frozen", False) or not sys.executable:
            return  # There is no interpreter to start.
        self._process = subprocess.Popen(
            [sys.executable, *([] if "." in worker else ["-I", "-S"]), _MAIN, worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ.copy(),
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        worker_pids.add(self._process.pid)
        self._reader = threading.Thread(target=self._read, args=(self._process,), daemon=True)
        self._reader.start()

    def send(self, request: Message, variables: Mapping[str, str] | None = None) -> Child:
        if not self._process:
            threading.Thread(target=self._work_here, args=(request,), daemon=True).start()
            return self
        assert self._process.stdin
        path = [entry for entry in sys.path if type(entry) is str]
        with contextlib.suppress(OSError):  # If the child has died, its reader says so.
            self._process.stdin.write(marshal.dumps((request, path, dict(variables or {}))))
            self._process.stdin.flush()
        return self

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def reap(self, give_up: float) -> None:
        """Wait for the killed child, but not for one that is stuck in the kernel."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._reader.join(max(0, give_up - time.monotonic()))
            if not self._reader.is_alive():
                worker_pids.discard(self._process.pid)

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout, contextlib.suppress(EOFError, ValueError):
            while True:
                self._inbox.put((self, marshal.load(process.stdout)))
        self._inbox.put((self, {"ended": True, "error": f"its process ended with status {process.wait()}"}))

    def _work_here(self, request: Message) -> None:
        try:
            name = self._worker if "." in self._worker else f"..vendors.nvidia.{self._worker}"
            for message in import_module(name, __package__).work(request):
                self._inbox.put((self, message))
        except Exception as error:
            self._inbox.put((self, {"error": f"{type(error).__name__}: {error}", "raised": True}))


class Children:
    """Workers that share one inbox and one deadline. None of them outlives the `with` block."""

    def __init__(self) -> None:
        self.seconds_left = driver_timeout()
        self._inbox: SimpleQueue[tuple[Child, Message]] = SimpleQueue()
        self._children: list[Child] = []

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, worker: str) -> Child:
        self._children.append(Child(worker, self._inbox))
        return self._children[-1]

    def receive(self, at_most: float = float("inf")) -> tuple[Child, Message] | None:
        """Return the next message, or None after `at_most` seconds or at the deadline."""
        while True:
            wait, began = max(0, min(at_most, self.seconds_left, _SLICE_SECONDS)), time.monotonic()
            try:
                return self._inbox.get(timeout=wait)
            except Empty:
                at_most -= wait
                if at_most <= 0 or self.seconds_left <= wait:
                    return None
            finally:
                # Time spent under Ctrl-Z is no fault of the driver's.
                self.seconds_left -= min(time.monotonic() - began, 2 * _SLICE_SECONDS)

    def close(self) -> None:
        for child in self._children:
            child.kill()
        give_up = time.monotonic() + _EXIT_SECONDS
        while self._children:
            self._children.pop().reap(give_up)


def ask(worker: str, request: Message) -> Message:
    """Return a worker's first message. One that stays silent gives an error marked `hung`."""
    with Children() as children:
        children.start(worker).send(request)
        answer = children.receive()
    return answer[1] if answer else {"error": no_answer(), "hung": True}
