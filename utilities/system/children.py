"""Short-lived child processes that make driver calls, so that the caller makes none.

Threads cannot do this: they would poison fork, and one that hangs keeps the library's lock.
`subprocess.run(timeout=)` cannot either, as it waits for ever on a child that the kill does not end.

A worker is a module with a generator `work(request)` that yields dicts of plain values. A *bare* one runs
under `python -I -S`, outside the package, and imports as little as it can: every search pays for its start.
It may also have a function `prepare`, which runs at once, before the request and its variables have come.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # Every search would pay for `signal`'s enums.
import contextlib
import marshal
import os
import sys
import threading
import time
from _queue import Empty, SimpleQueue
from collections.abc import Collection, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..exceptions import HostError
from ..log import debug, is_debugging
from ..units import parse_seconds
from .forks import PerProcess, no_fork, opening_descriptors, private_pipe
from .host import CANNOT_START_REMEDY, has_interpreter, interpreter

if sys.platform == "linux":
    from .unix.processes import Popen
else:
    from subprocess import Popen

Message = dict[str, Any]
Question = tuple[Message, Mapping[str, str]]  # A request, and the variables to set before it is worked on.

TORCH_IMPORT_SECONDS = 90  # On top of the driver's deadline: a network file system can be that slow.

_MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child_main.py")
_SLICE_SECONDS = 0.25
_EXIT_SECONDS = 1.0
_NO_WINDOW: dict[str, Any] = {"creationflags": 0x8000000} if sys.platform == "win32" else {}

_pids: PerProcess[set[int]] = PerProcess(set)
_spares = threading.local()  # By its name, the workers of a kind that this thread has started ahead.


def worker_pids() -> set[int]:
    """Return the pids of this process's workers, so that nobody takes one for a job of the user's."""
    with no_fork():  # One that is being started has a pid, and is not listed yet.
        return set(_pids.value)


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
    """One worker. Its last message has `ended`, and an exception in it gives one with `raised`.

    A thread starts it, feeds it and reads it. KeyboardInterrupt reaches only the main thread, so it cannot
    leave a process half started.
    """

    def __init__(self, worker: str, bare: bool) -> None:
        self._worker = worker
        # Not left to the thread: Ctrl-C in an import can leave the import lock with the caller for good.
        spec = find_spec(worker) if bare else None
        self._arguments = ["-I", "-S", _MAIN, spec.origin] if spec and spec.origin else [_MAIN, worker]
        self.inbox: SimpleQueue[tuple[Child, Message]] = SimpleQueue()  # Its user may put another here.
        self._path = [entry for entry in sys.path if type(entry) is str]
        self._environment = os.environ.copy()
        self._requests: SimpleQueue[Question | None] = SimpleQueue()
        self._process: Popen | None = None
        self._logger: threading.Thread | None = None
        self._is_stopped = False
        target = self._attend if has_interpreter() else self._work_here
        self.thread = threading.Thread(target=target, daemon=True)

    def launch(self) -> None:
        try:
            self.thread.start()
        except RuntimeError as error:
            if error.__context__ and "unlocked lock" in str(error):  # Ctrl-C broke into Thread.start's wait.
                raise error.__context__ from None
            raise _cannot_start(error) from None

    def send(self, request: Message, variables: Mapping[str, str] | None = None) -> Child:
        """Give the worker its one request, and variables to set before it starts on that."""
        self._requests.put((request, dict(variables or {})))
        return self

    def stop(self) -> None:
        self._is_stopped = True
        self._requests.put(None)
        if self._process:
            self._process.kill()

    def _attend(self) -> None:
        began = time.monotonic()
        with contextlib.ExitStack() as our_ends:  # A worker ends when these are closed.
            try:
                process, requests, replies = self._spawn(our_ends)
            except (OSError, RuntimeError) as error:
                self._requests.get()  # A child speaks only once it is asked, and by then it has its inbox.
                self.inbox.put((self, {"not_started": getattr(error, "strerror", error)}))
                return
            debug("worker %d started: %s", process.pid, self._worker)
            with contextlib.suppress(EOFError, ValueError, OSError):  # It has died, or been stopped.
                self._converse(requests, replies)
        if self._is_stopped:
            process.kill()
        status = process.wait()
        _pids.value.discard(process.pid)
        if self._logger:
            self._logger.join(_SLICE_SECONDS)  # What the worker has started may keep its stderr open.
        ending = "was stopped" if self._is_stopped and status else f"ended with status {status}"
        debug("worker %d %s after %.0f ms", process.pid, ending, (time.monotonic() - began) * 1000)
        self.inbox.put((self, {"ended": True, "error": f"its process ended with status {status}"}))

    def _spawn(self, our_ends: contextlib.ExitStack) -> tuple[Popen, int, int]:
        """Return the process, and our ends of its stdin and stdout."""
        python, variables = interpreter()
        if hasattr(signal, "pthread_sigmask"):
            # The worker inherits this. Schedulers and terminals signal a whole process group, and a probe
            # that died of a signal which the caller handles would make a healthy device look broken.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
        is_logged = is_debugging()
        with opening_descriptors(), contextlib.ExitStack() as its_ends:
            stdin, requests = private_pipe(its_ends, our_ends)
            replies, stdout = private_pipe(our_ends, its_ends)
            if is_logged:
                stderr = self._start_logging(its_ends)
            else:
                stderr = its_ends.enter_context(open(os.devnull, "wb", buffering=0)).fileno()
            command, environment = [python, *self._arguments], self._environment | variables
            process = Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, **_NO_WINDOW)
            self._process = process
            _pids.value.add(process.pid)
        return process, requests, replies

    def _converse(self, requests: int, replies: int) -> None:
        _write(requests, self._path)
        if (question := self._requests.get()) and not self._is_stopped:
            _write(requests, question)
            with open(replies, "rb", closefd=False) as stream:
                while True:
                    self.inbox.put((self, marshal.load(stream)))

    def _start_logging(self, its_ends: contextlib.ExitStack) -> int:
        """Return a stderr whose lines are logged as they come, since the worker may hang after one."""

        def log_lines() -> None:
            with read_end, open(reading, errors="replace", encoding="utf-8", closefd=False) as stream:
                for line in stream:
                    debug("worker %s wrote: %s", self._process and self._process.pid, line.rstrip())

        read_end = contextlib.ExitStack()
        reading, writing = private_pipe(read_end, its_ends)
        self._logger = threading.Thread(target=log_lines, daemon=True)
        self._logger.start()
        return writing

    def _work_here(self) -> None:
        """Without a process, fork is not safe afterwards, and a call that hangs keeps its thread."""
        try:
            question = self._requests.get()
            for message in import_module(self._worker).work(question[0]) if question else ():
                if self._is_stopped:
                    return
                self.inbox.put((self, message))
        except Exception as error:
            self.inbox.put((self, {"error": f"{type(error).__name__}: {error}", "raised": True}))


def _cannot_start(cause: object) -> HostError:
    return HostError(f"The child process that asks the driver cannot start: {cause}. {CANNOT_START_REMEDY}")


def _write(pipe: int, value: Any) -> None:
    # A worker that has died may still have said why.
    with contextlib.suppress(OSError), open(pipe, "wb", closefd=False) as stream:
        marshal.dump(value, stream)


class Children:
    """Workers that share one inbox and one deadline. None of them outlives the `with` block."""

    def __init__(self) -> None:
        self.seconds_left = driver_timeout()
        self._inbox: SimpleQueue[tuple[Child, Message]] = SimpleQueue()
        self._children: list[Child] = []

    def __enter__(self) -> Children:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, worker: str, bare: bool = False) -> Child:
        """Return a worker that waits for its request. `worker` is a module's full name."""
        spares = vars(_spares).get(worker)
        child = spares[-1] if spares else Child(worker, bare)
        child.inbox = self._inbox
        self._children.append(child)  # First, so that `close` finds it whenever an interrupt comes.
        if spares:
            spares.pop()
        else:
            child.launch()
        return child

    def receive(self, at_most: float = float("inf")) -> tuple[Child, Message] | None:
        """Return the next message, or None after `at_most` seconds or at the deadline."""
        while True:
            began, limit = time.monotonic(), min(at_most, self.seconds_left)
            try:
                child, message = self._inbox.get(timeout=max(0, min(limit, _SLICE_SECONDS)))
            except Empty:
                if limit <= _SLICE_SECONDS:
                    return None
                at_most -= _SLICE_SECONDS
                continue
            finally:
                # A wait that took far longer than asked was spent under Ctrl-Z, and not by the driver.
                self.seconds_left -= min(time.monotonic() - began, 2 * _SLICE_SECONDS)
            if "not_started" in message:
                raise _cannot_start(message["not_started"])
            return child, message

    def ask_each(self, worker: str, *questions: Question, bare: bool = True) -> list[Message]:
        """Give each question to a child, all at once. One that stays silent gives an error marked `hung`."""
        asked = [self.start(worker, bare).send(*question) for question in questions]
        answers: dict[Child, Message] = {}
        while len(answers) < len(asked) and (answer := self.receive()):
            if answer[0] in asked:
                answers.setdefault(*answer)
        return [answers.get(child, {"error": no_answer(), "hung": True}) for child in asked]

    def close(self) -> None:
        """End every child, and renew the deadline."""
        _end(self._children)
        self._children, self.seconds_left = [], driver_timeout()


@contextlib.contextmanager
def started_ahead(worker: str | None, count: int = 1) -> Iterator[None]:
    """Start bare workers for `Children.start` to hand to this thread, so that they are up when needed."""
    spares = vars(_spares).setdefault(worker or "", [])
    try:
        if worker and not spares:  # Else an outer block has started them.
            spares += [Child(worker, bare=True) for _ in range(count)]
            for child in spares:
                child.launch()
        yield
    finally:
        vars(_spares).pop(worker or "", None)
        _end(spares)


def _end(children: Collection[Child]) -> None:
    """Kill the children. One that is stuck in the kernel is not waited for."""
    for child in children:
        child.stop()
    give_up = time.monotonic() + _EXIT_SECONDS
    for child in children:
        if child.thread.is_alive():
            child.thread.join(max(0, give_up - time.monotonic()))


def ask(worker: str, request: Message, variables: Mapping[str, str] = {}, bare: bool = False) -> Message:
    with Children() as children:
        return children.ask_each(worker, (request, variables), bare=bare)[0]
