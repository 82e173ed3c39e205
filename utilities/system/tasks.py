"""Starting a fresh process for each task. Whatever a task has started ends with it.

A task runs `main(channel)` of a module. `task_main` is the other side of this file.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import channels
from .channels import Channel
from .forks import opening_descriptors
from .host import interpreter

# Windows has no fork, and macOS's system libraries do not survive one.
CAN_FORK = sys.platform == "linux"
SERVER, TASK = "server", "task"

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[4:]; from {__package__}.task_main import main; main()"


class Interrupted(Exception):
    """Ctrl-C has ended every task."""


class TaskProcess:
    """One thread calls `greet`, uses the channel and calls `wait`. Any thread may call `kill`."""

    def __init__(self, channel: Channel, wait_for_status: Callable[[], int | None]) -> None:
        self.channel, self._wait_for_status = channel, wait_for_status
        self._pid: int | None = None
        self._is_killed = False

    def greet(self) -> None:
        """Wait until the process runs, or will never run."""
        self._pid = next(self.channel.messages, None)
        if self._is_killed:
            self.kill()

    def kill(self) -> None:
        self._is_killed = True
        if pid := self._pid:
            kill_task(pid)

    def wait(self) -> int | None:
        """Return the exit status as `subprocess` does, or None if it is lost. May raise `Interrupted`."""
        try:
            return self._wait_for_status()
        finally:
            pid, self._pid = self._pid, None
            if pid and sys.platform != "win32":  # What it left behind would keep its claim alive.
                kill_task(pid)
            self.channel.close()


def kill_task(pid: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


class Spawner:
    """Starts an interpreter for each task. Only one thread at a time may call its methods."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._module, self._environment = module, environment
        self._path = [entry for entry in sys.path if type(entry) is str]

    def start(self) -> TaskProcess:
        with contextlib.ExitStack() as undo:
            orders, replies = channels.new_pipe(undo), channels.new_pipe(undo)
            wait_for_status = self._launch(orders[0], replies[1])
            undo.pop_all()
        channels.close(orders[0], replies[1])
        return TaskProcess(Channel(replies[0], orders[1]), wait_for_status)

    def stop(self) -> None:
        """End what the tasks had in common."""

    def _launch(self, orders: int, replies: int) -> Callable[[], int | None]:
        return self._start_python(TASK, [orders, replies]).wait

    def _start_python(self, role: str, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
        options: dict[str, Any]
        if sys.platform == "win32":
            import msvcrt

            descriptors = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
            for handle in descriptors:
                os.set_handle_inheritable(handle, True)
            options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": descriptors})}
        else:
            options = {"pass_fds": descriptors}
        arguments = [role, self._module, ",".join(map(str, descriptors)), *self._path]
        python, variables = interpreter()
        with opening_descriptors():
            return subprocess.Popen(
                [python, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                env={**self._environment, **variables},
                **options,
            )


class Forker(Spawner):
    """Forks each task from a server, which has called the module's `preload()` once for all of them."""

    _server: subprocess.Popen[bytes] | None = None
    _control: int

    def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            channels.close(self._control)
            server.terminate()  # It may be in the middle of its imports.
            server.wait()

    def _launch(self, orders: int, replies: int) -> Callable[[], int | None]:
        server = self._running_server()
        with contextlib.ExitStack() as undo:
            status, servers_end = channels.new_pipe(undo)
            control = socket.socket(fileno=self._control)
            try:
                socket.send_fds(control, [b"."], [orders, replies, servers_end])
            finally:
                control.detach()
            undo.pop_all()
        channels.close(servers_end)
        return lambda: _read_status(status, server)

    def _running_server(self) -> subprocess.Popen[bytes]:
        if self._server and self._server.poll() is None:
            return self._server
        self.stop()
        with opening_descriptors():
            ours, theirs = socket.socketpair()
            with ours, theirs:
                server = self._start_python(SERVER, [theirs.fileno()])
                self._server, self._control = server, channels.private(ours.detach())
        return server


def _read_status(descriptor: int, server: subprocess.Popen[bytes]) -> int | None:
    try:
        text = os.read(descriptor, 16)
    finally:
        channels.close(descriptor)
    if text:
        return int(text)
    if server.wait() == -signal.SIGINT:
        raise Interrupted
    return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def task_starter(module: str, environment: Mapping[str, str]) -> Spawner:
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError("A frozen application has no Python to run tasks in. Use reserve_devices instead.")
    return (Forker if CAN_FORK else Spawner)(module, environment)
