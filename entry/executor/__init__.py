"""`DevicePoolExecutor`: Python calls, each in a fresh process on devices of its own."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from ..utilities.claims.record import RESERVATION
from ..utilities.device_parser import whole_number
from ..utilities.launchers.ranks import without_rank
from ..utilities.policy.request import parse_request
from ..utilities.search import own_claims
from ..utilities.system.forks import PerProcess
from ..utilities.system.host import usable_cores
from ..utilities.vendors.narrowing import without_narrowing
from ..vendors import vendor_for_tasks
from .messages import Call, pack
from .orders import order_for
from .pool import Pool
from .sources import CallersSources
from .starters import task_starter

__all__ = ["DevicePoolExecutor"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_pools: PerProcess[weakref.WeakSet[Pool]] = PerProcess(weakref.WeakSet)  # A fork has none of their threads.


class DevicePoolExecutor(Executor):
    """Runs each call in a fresh process that sees only the devices reserved for it.

    Calls wait their turn in the machine's queue, in order. Where there is no GPU, they run on the CPU.
    `submit`, `map`, `shutdown`, `wait` and `as_completed` work as for any `concurrent.futures.Executor`.

    Args:
        max_workers: The most calls that run at once. By default as many as the devices allow, which on
            the CPU is one. Several on the CPU divide the cores, unless `OMP_NUM_THREADS` is set.
        num_devices: How many devices each call gets, or -1 for all that are usable at its turn.
        accelerator: The kind of device, by name. "auto" prefers GPUs that the installed torch can drive,
            and warns if there are only others. It never means the CPU because GPUs are busy or broken.
        min_free: Memory that each device must have free: bytes, "20G", "20GB" or "90%".
        budget: Memory that a call needs on each device. Calls with budgets share devices.
        model: Words of the devices' name, in any case, or several names with commas.

    Raises:
        ValueError: The driver is broken, or shows too few such devices.
        DevicesUnavailableError: Too few are healthy and large enough, so waiting would not help.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        num_devices: int = 1,
        accelerator: str = "auto",
        min_free: int | str | None = None,
        budget: int | str | None = None,
        model: str | None = None,
    ) -> None:
        limit = _parse_max_workers(max_workers)
        request = parse_request(RESERVATION, num_devices, min_free=min_free, budget=budget, model=model)
        vendor, request, variables = vendor_for_tasks(accelerator, request)
        order = order_for(vendor, request)
        environment = _environment_for_tasks(variables if vendor else variables | _share_of_cores(limit))
        self._pool = Pool(order, task_starter(environment), limit or (math.inf if vendor else 1))
        self._sources = CallersSources()
        _pools.value.add(self._pool)
        # A notebook cell that is run again drops its executor without a word.
        weakref.finalize(self, _close, self._pool).atexit = False

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Future[_Result]:
        """Queue `fn(*args, **kwargs)`. The function and its arguments are copied now."""
        if self._pool not in _pools.value:
            raise RuntimeError("This executor belongs to the process that forked this one. Create another.")
        future: Future[_Result] = Future()
        try:
            call = Call(pack((fn, args, kwargs)), os.getcwd(), list(map(str, sys.path)), self._sources.now())
        except Exception as error:
            future.set_exception(error)
        else:
            self._pool.add(future, call)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Ctrl-C during the wait kills those that run, and cancels the rest."""
        if self._pool not in _pools.value:
            return
        self._pool.close()
        if cancel_futures:
            self._pool.cancel_pending()
        if wait:
            self._pool.join()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if _is_order_to_stop(error) and self._pool in _pools.value:
            self._pool.abort()
        self.shutdown()

    def __reduce__(self) -> Any:
        raise TypeError(
            "An executor cannot be sent to another process. Create it there, or in a module that it imports."
        )


def _parse_max_workers(value: object) -> int | None:
    if value is None:
        return None
    count = whole_number(value)
    if count is None:
        raise TypeError(f"max_workers must be an int or None, not {value!r:.60}.")
    if count < 1:
        raise ValueError(f"max_workers={count} would run nothing. Give 1 or more, or None for no limit.")
    return count


def _environment_for_tasks(variables: dict[str, str]) -> dict[str, str]:
    """Tasks are jobs of their own, even if this process is a rank or has narrowed its mask."""
    return without_rank(without_narrowing(own_claims.environment_for_job([], {})) | variables)


def _share_of_cores(max_workers: int | None) -> dict[str, str]:
    """Each task's torch would otherwise start a thread on every core."""
    if not max_workers or max_workers == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // max_workers))}


def _is_order_to_stop(error: BaseException | None) -> bool:
    """A handler of SIGTERM may call `sys.exit(143)`, and must not then wait for the rest of a sweep."""
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and bool(error.code))


def _close(pool: Pool) -> None:
    if pool in _pools.value:
        pool.close()


def _finish_at_exit() -> None:
    for pool in list(_pools.value):
        pool.close()
        if _is_order_to_stop(getattr(sys, "last_value", None)):
            pool.abort()
        pool.join()


# As the standard library's executors do. By the time of `atexit`, no thread can start.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
