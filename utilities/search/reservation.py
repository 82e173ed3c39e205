"""Devices that are kept for a job for as long as it runs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from typing import Any

from ..claims.ledger import Ledger, LedgerError
from ..system.jobs import start_job
from ..system.processes import CLAIMS_VARIABLE
from . import holdings
from .holding import Grant


class Reservation:
    """Reserved devices.

    They are freed by `release`, by the end of a `with` block, or by the end of the process.

    Attributes:
        devices: Their ordinals in this process. A partition that has none is None.
        uuids: Their UUIDs, in the same order.
    """

    def __init__(self, grant: Grant, is_named: bool = False) -> None:
        self.devices = [device.ordinal for device in grant.devices]
        self.uuids = [device.id for device in grant.devices]
        self._holding = grant.holding
        self._variables = grant.job_variables(is_named)

    def __repr__(self) -> str:
        return f"<Reservation of {self.devices}{'' if self._holding.entry.is_open else ', ended'}>"

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def environ(self) -> dict[str, str]:
        """Return a copy of `os.environ` that gives a job exactly these devices."""
        if not self._holding.entry.is_open:
            raise RuntimeError(
                f"The reservation of {self.devices} was released or handed to a job. Reserve again, or "
                "run several commands under one with subprocess.run(command, env=reservation.environ())."
            )
        return holdings.environment_for_job([self._holding], self._variables)

    def popen(self, command: Sequence[str | os.PathLike[str]] | str, **kwargs: Any) -> subprocess.Popen[Any]:
        """Start a job on these devices and hand it the reservation, which then ends when the job does.

        The arguments are `subprocess.Popen`'s. An `env` gets the mask added. If the job cannot start,
        the devices are released.
        """
        environment, own = self.environ(), self._holding.entry
        if kwargs.get("env") is not None:
            environment = {**kwargs["env"], **self._variables, CLAIMS_VARIABLE: environment[CLAIMS_VARIABLE]}
        try:
            # The job gets a grip of its own, so that this process's forks do not keep the record alive.
            grip = Ledger(os.path.dirname(own.file.path)).join(own.record) if own.file else None
            if grip is None or grip.file is None:
                raise LedgerError(f"The record that reserved {self.devices} was deleted. Reserve again.")
            if own.seat is not None:
                grip.take_seat(own.seat)
            return start_job(command, grip.file, **{**kwargs, "env": environment})
        finally:
            self.release()

    def release(self) -> None:
        """Free the devices, unless a job or another rank holds them. Calling it again does nothing."""
        holdings.release(self._holding)


class NoDevices(Reservation):
    """What a job on the CPU gets: nothing is claimed, and every GPU is hidden."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.devices, self.uuids, self._variables = [], [], variables

    def __repr__(self) -> str:
        return "<Reservation of no GPU>"

    def environ(self) -> dict[str, str]:
        return holdings.environment_for_job([], self._variables)

    def popen(self, command: Sequence[str | os.PathLike[str]] | str, **kwargs: Any) -> subprocess.Popen[Any]:
        given = kwargs.pop("env", None)
        environment = self.environ() if given is None else {**given, **self._variables}
        return subprocess.Popen(command, env=environment, **kwargs)

    def release(self) -> None:
        pass
