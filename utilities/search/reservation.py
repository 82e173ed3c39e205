"""GPUs that are kept for a job for as long as it runs."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from ..claims.ledger import Ledger, LedgerError
from ..policy.request import RESERVATION, parse_request
from ..system.processes import CLAIMS_VARIABLE
from ..vendors.nvidia.job_mask import job_variables
from . import holdings
from .attempt import Grant
from .waiting import acquire_or_raise


class Reservation:
    """Reserved GPUs, from `reserve_cuda_devices`.

    They are freed by `release`, by the end of a `with` block, or by the end of the process.

    Attributes:
        devices: Their ordinals in this process. A MIG instance that has none is None.
        uuids: Their UUIDs, in the same order.
    """

    def __init__(self, grant: Grant) -> None:
        self.devices = [gpu.ordinal for gpu in grant.gpus]
        self.uuids = [gpu.uuid for gpu in grant.gpus]
        self._holding = grant.holding
        self._variables = job_variables(grant.inventory, grant.gpus)

    def __repr__(self) -> str:
        return f"<Reservation of {self.devices}{'' if self._holding.entry.is_open else ', ended'}>"

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def environ(self) -> dict[str, str]:
        """Return a copy of `os.environ` that gives a job exactly these GPUs."""
        if not self._holding.entry.is_open:
            raise RuntimeError(
                f"The reservation of {self.devices} was released or handed to a job. Reserve again, or "
                "run several commands under one with subprocess.run(command, env=reservation.environ())."
            )
        return holdings.environment_for_job([self._holding], self._variables)

    def popen(self, command: Sequence[str | os.PathLike[str]] | str, **kwargs: Any) -> subprocess.Popen[Any]:
        """Start a job on these GPUs and hand it the reservation, which then ends when the job does.

        The arguments are `subprocess.Popen`'s. An `env` gets the mask added. If the job cannot start,
        the GPUs are released.
        """
        environment, job_entry = self.environ(), None
        if kwargs.get("env") is not None:
            environment = {**kwargs["env"], **self._variables, CLAIMS_VARIABLE: environment[CLAIMS_VARIABLE]}
        try:
            # The job gets locks of its own, so that neither this process nor its forks hold them.
            job_entry = Ledger(self._holding.entry.directory).join(self._holding.entry.record)
            if job_entry is None:
                raise LedgerError(f"The record that reserved {self.devices} was deleted. Reserve again.")
            if self._holding.entry.seat is not None:
                job_entry.take_seat(self._holding.entry.seat)
            job_entry.kept_by_forks_of = threading.get_ident()  # With preexec_fn, Popen is a real fork.
            job_entry.move_high()
            passed = (*kwargs.get("pass_fds", ()), *job_entry.descriptors)
            return subprocess.Popen(command, **{**kwargs, "env": environment, "pass_fds": passed})
        finally:
            if job_entry:
                job_entry.close()
            self.release()

    def release(self) -> None:
        """Free the GPUs, unless a job or another rank holds them. Calling it again does nothing."""
        holdings.release(self._holding)


def reserve_cuda_devices(
    num_devices: int = 1,
    *,
    min_free: int | str | None = None,
    allow_busy: bool = False,
    budget: int | str | None = None,
    timeout: float | None = 0,
) -> Reservation:
    """Reserve GPUs for a job. Every call takes fresh ones, all or nothing.

    With a `budget` of memory, each GPU is shared with other jobs that have budgets. The other
    arguments and the errors are those of `find_usable_cuda_devices`. It also raises `RuntimeError`
    where claims cannot be recorded.
    """
    request = parse_request(RESERVATION, num_devices, min_free, allow_busy, timeout, budget=budget)
    return Reservation(acquire_or_raise(request))
