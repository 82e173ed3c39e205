"""Which call runs when. One process at a time waits for devices, and the oldest call goes to it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import OrderedDict
from concurrent.futures import CancelledError, Future
from typing import Any

from ..utilities.exceptions import warn_once
from ..utilities.system.terminal import log_in_background
from .messages import Call, Order, Ready
from .orders import with_callers_leases
from .sources import Sources
from .starters import Spawner, TaskProcess

_RETRY_SECONDS = 1.0
_LONGEST_FAULT_SECONDS = 600.0
_WAKE_SECONDS = 0.25  # On Windows, Ctrl-C does not interrupt a wait.


class Pool:
    """One thread attends to the process that waits, and each call that runs has another.

    Futures are settled outside the lock, since that runs callbacks.
    """

    def __init__(self, order: Order, starter: Spawner, max_workers: float) -> None:
        self._order, self._starter, self._max_workers = order, starter, max_workers
        self._lock = threading.Condition()
        self._pending: OrderedDict[Future[Any], Call] = OrderedDict()
        self._waiter: TaskProcess | None = None
        self._running: dict[TaskProcess, threading.Thread] = {}
        self._is_closed = self._has_ended = self._has_had_devices = False
        self._told: set[str] = set()
        self._fault_since: float | None = None
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        self._dispatcher.start()

    def add(self, future: Future[Any], call: Call) -> None:
        future.add_done_callback(self._forget)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._pending[future] = call
            self._on_change()

    def close(self) -> None:
        """Take no more calls, and end the server after the last."""
        with self._lock:
            self._is_closed = True
            self._on_change()

    def join(self) -> None:
        try:
            self._await_end()
        except BaseException:  # Ctrl-C, or the caller's handler of another signal.
            self.abort()
            self._await_end()
            raise

    def cancel_pending(self) -> None:
        _cancel(self._take_pending())

    def abort(self) -> None:
        """Cancel what waits, and kill what runs."""
        with self._lock:
            pending = self._take_pending()
            for process in self._running:
                process.kill()
        _cancel(pending)

    def _await_end(self) -> None:
        with self._lock:
            is_callback = threading.current_thread() in (self._dispatcher, *self._running.values())
            while not (self._has_ended or is_callback):
                self._lock.wait(_WAKE_SECONDS)

    def _take_pending(self) -> list[Future[Any]]:
        with self._lock:
            futures = list(self._pending)
            self._pending.clear()
            self._on_change()
        return futures

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            if self._pending.pop(future, None):
                future.set_running_or_notify_cancel()  # Until then, `wait` takes it for unfinished.
                self._on_change()

    def _on_change(self) -> None:
        """End the processes that are no longer needed. The lock is held."""
        if self._waiter and not self._pending:
            self._waiter.kill()
        if self._is_finished():
            self._starter.stop()
        self._lock.notify_all()

    def _is_finished(self) -> bool:
        return self._is_closed and not self._pending and not self._running

    def _dispatch(self) -> None:
        try:
            while self._await_room():
                try:
                    self._start_call()
                except CancelledError:  # The waiter was no longer needed.
                    continue
                except Exception as error:
                    self._handle_fault(error)
        finally:
            with self._lock:
                self._has_ended = True
                self._lock.notify_all()

    def _await_room(self) -> bool:
        """Wait until a call may start, or say that none ever will."""
        with self._lock:
            while not (self._pending and len(self._running) < self._max_workers):
                if self._is_finished():
                    return False
                self._lock.wait()
        return True

    def _start_call(self) -> None:
        """Start a process, and return once it has devices and a call. If it ends first, raise why."""
        with self._lock:
            waiter = self._waiter = self._starter.start(on_interrupt=self.abort)
            self._on_change()
        with waiter.ended_on_error():  # Such as a warning that the caller has made an error.
            waiter.begin(order := with_callers_leases(self._order))
            while message := waiter.receive():
                self._fault_since = None
                if isinstance(message, Ready):
                    if self._assign(waiter, message):
                        return
                elif order != with_callers_leases(self._order):  # It may now borrow more, so start afresh.
                    waiter.kill()
                else:
                    self._tell_once("queue", message.text)
        waiter.result()

    def _assign(self, waiter: TaskProcess, ready: Ready) -> bool:
        """Give a waiter that has its devices the oldest call, and say whether there was one."""
        for warning in ready.warnings:
            warn_once(warning)
        self._has_had_devices = True
        with self._lock:
            while self._pending and not waiter.killed.is_set():
                future, call = self._pending.popitem(last=False)
                if future.set_running_or_notify_cancel():
                    break
            else:
                waiter.kill()
                return False
            thread = threading.Thread(target=self._run, args=(waiter, future, call.sources), daemon=True)
            self._running[waiter], self._waiter = thread, None
        waiter.channel.send(call._replace(sources=call.sources.copy()))
        try:
            thread.start()
        except RuntimeError:  # A ulimit allows no more threads, so the next call waits for this one.
            thread.run()
        return True

    def _run(self, task: TaskProcess, future: Future[Any], sources: Sources) -> None:
        try:
            with task.ended_on_error():
                while message := task.receive():  # It is the first to have read this file.
                    sources.setdefault(*message)
            result = task.result()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        finally:
            with self._lock:
                del self._running[task]
                self._on_change()

    def _handle_fault(self, error: Exception) -> None:
        """What is wrong from the start is for the caller to mend. What goes wrong in mid-sweep may pass."""
        self._fault_since = self._fault_since or time.monotonic()
        if self._has_had_devices and time.monotonic() - self._fault_since < _LONGEST_FAULT_SECONDS:
            self._tell_once("fault", f"anydevice is waiting for a fault to pass. {error}")
            with self._lock:
                self._lock.wait_for(lambda: not self._pending, _RETRY_SECONDS)
            return
        self._has_had_devices = False
        for future in self._take_pending():
            if future.set_running_or_notify_cancel():
                future.set_exception(error)

    def _tell_once(self, topic: str, text: str) -> None:
        if (
            not self._running and topic not in self._told
        ):  # Waiting behind its own tasks is what a sweep does.
            self._told.add(topic)
            with contextlib.suppress(RuntimeError):  # The fault may be that no thread can start.
                log_in_background(text)


def _cancel(futures: list[Future[Any]]) -> None:
    for future in futures:
        future.cancel()
        future.set_running_or_notify_cancel()
