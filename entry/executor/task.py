"""A task's process: it waits in the machine's queue, takes its devices, and only then is given its call.

So the claim is the task's own from the start. It ends with the task, and the caller never holds it.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from importlib import import_module, invalidate_caches
from queue import SimpleQueue
from typing import Any

from ..utilities.exceptions import DevicesUnavailableError
from ..utilities.fork_safety import fork_safe_cuda_checks
from ..utilities.imports import is_awaited
from ..utilities.policy import words
from ..utilities.policy.plan import Plan
from ..utilities.policy.safety import Obstacle
from ..utilities.search import own_claims
from ..utilities.search.acquiring import acquire, claim_or_raise
from ..utilities.search.sleeping import Observer
from ..utilities.system.host import torch_build
from ..utilities.vendors.nvidia.torch_fit import built_targets
from .exiting import finish_writing, flush_output
from .messages import Call, Channel, Order, Ready, Reply, Waiting, pack
from .sources import PinningFinder

_REPORT_SECONDS = 5.0


def preload() -> None:
    """Import what the tasks of a fork server have in common."""
    if torch_build().cuda:
        built_targets()  # Each task's search asks which GPUs torch has kernels for.
    if is_awaited("torch"):  # `anydevice redirect` would start a device now, before any task has its own.
        return
    # A task that needs torch will say what is wrong with it.
    with contextlib.suppress(Exception), fork_safe_cuda_checks():
        import_module("torch")
        # The first optimizer imports this, for half as long again. Only CUDA's checks can be made safe.
        if not torch_build().xpu:
            import_module("torch._dynamo")


class Task:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._reply: Reply | None = None
        self._kept: list[Any] = []  # The function, whose variables may hold open files.

    def run(self) -> None:
        self._channel.send(self._pid)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._take_devices(self._inbox.get())
            _freshen()
            self._reply = Reply(pack(self._call(self._inbox.get())))
        except BaseException as error:
            if os.getpid() != self._pid:  # A fork that the call has made ends as a script's would.
                raise
            self._reply = Reply.of_error(error)

    def finish(self) -> None:
        """Reply only now that its threads and exit handlers are done, or it could vouch for lost files."""
        if os.getpid() != self._pid:
            return
        try:
            finish_writing(self._kept)
        except OSError as error:
            if self._reply and self._reply.trace is None:
                self._reply = Reply.of_error(error)
        finally:
            flush_output()
            if self._reply:
                self._channel.send(self._reply)
            os._exit(0 if self._reply else 1)

    def _listen(self) -> None:
        """Pass messages on, and end this task when its caller goes."""
        while (message := next(self._channel.messages, None)) is not None:
            self._inbox.put(message)
            del message  # It may be large, and the next read lasts as long as the task.
        if sys.platform != "win32":  # There its group has ended with the caller.
            os.killpg(0, signal.SIGKILL)

    def _take_devices(self, order: Order) -> None:
        sys.argv = order.argv
        _refuse_to_rerun(os.path.abspath(next(iter(order.argv), "")))
        with warnings.catch_warnings(record=True) as caught:
            if vendor := pickle.loads(order.vendor):
                observer = _Reporter(self._channel, order)
                claim = claim_or_raise(acquire(vendor, order.request, observer, name=order.program))
                environment = own_claims.environment_for_job([claim], claim.job_variables())
                own_claims.disown_all()
                for name in os.environ.keys() - environment.keys():
                    del os.environ[name]
                os.environ.update(environment)
        self._channel.send(Ready([str(warning.message) for warning in caught]))

    def _call(self, call: Call) -> object:
        os.chdir(call.folder)
        sys.path[:] = call.path
        sys.meta_path.insert(0, PinningFinder(call.sources, self._channel.send))
        function, args, kwargs = pickle.loads(call.packed)
        self._kept.append(function)
        return function(*args, **kwargs)


def _freshen() -> None:
    """Undo what forks of one server have in common, and new interpreters have not."""
    # Else every trial would draw the same numbers. Python's own `random` sees to itself.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    invalidate_caches()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Else a killed task's last lines would miss the log.
        sys.stdout.reconfigure(line_buffering=True)


def _refuse_to_rerun(script: str) -> None:
    """Lightning starts its other ranks by running the script again, which would repeat the whole sweep."""

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen" and script in arguments[1] and "LOCAL_RANK" in (arguments[3] or ()):
            raise RuntimeError(
                f"This task would start a rank by running {script} again, and with it the whole sweep. "
                'Give Lightning strategy="ddp_fork", or have the task run a training script of its own.'
            )

    sys.addaudithook(check)


class _Reporter(Observer):
    """Tells the caller who is in the way, and ends a wait for devices that the caller itself is using."""

    def __init__(self, channel: Channel, order: Order) -> None:
        self._channel, self._order = channel, order
        self._report_at = self._refuse_at = time.monotonic() + _REPORT_SECONDS

    def on_tick(self, plan: Plan) -> None:
        now = time.monotonic()
        if not (in_use := self._needed_from_caller(plan)):
            self._refuse_at = now + _REPORT_SECONDS  # The load of a task that has ended shows for a moment.
        elif now >= self._refuse_at:
            raise DevicesUnavailableError(
                f"The tasks need {', '.join(in_use)}, which the executor's caller holds and which is in use. "
                "Delete your tensors there and call release_devices(), or do that work in a task too.",
                dict(words.reasons_in(plan).items()),
            )
        if now >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
            # The caller is who reads this, so its claims are "this process's own".
            callers = {record.token for record in plan.rivals if record.pid == self._order.caller_pid}
            as_caller = plan._replace(caller=plan.caller._replace(holds=callers))
            self._channel.send(Waiting(words.who_is_in_the_way(as_caller)))

    def _needed_from_caller(self, plan: Plan) -> list[str]:
        """Name the caller's devices that are in use, if the others are too few."""
        suitable = [each for each in plan.verdicts if each.could_ever_serve]
        in_use = [
            each.device.label
            for each in suitable
            if each.refusal not in (None, Obstacle.KEPT) and not each.situation.rivals
            if any(parent.token in plan.request.borrowed for parent in each.situation.parents)
        ]
        return in_use if len(suitable) - len(in_use) < plan.request.fewest else []
