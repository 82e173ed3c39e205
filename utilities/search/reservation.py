"""Devices that are kept for a job for as long as it runs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..claims.ledger import Ledger, LedgerError
from ..system.jobs import start_job
from ..system.processes import CLAIMS_VARIABLE
from .own_claims import Claim, environment_for_job

if TYPE_CHECKING:
    import subprocess


class Reservation:
    """Reserved devices.

    They are freed by `release`, by the end of a `with` block, or by the end of the process.

    Attributes:
        devices: Their ordinals in this process. A partition that has none is None.
        uuids: Their UUIDs, in the same order.
    """

    def __init__(self, claim: Claim | None, variables: Mapping[str, str] = {}) -> None:
        self._claim = claim  # A job on the CPU has none, and its variables hide every GPU.
        self.devices = [device.ordinal for device in claim.devices] if claim else []
        self.uuids = [device.id for device in claim.devices] if claim else []
        self._variables = {**variables, **(claim.job_variables() if claim else {})}

    def __repr__(self) -> str:
        return f"<Reservation of {self.devices or 'no GPU'}{'' if self._is_held else ', ended'}>"

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def _is_held(self) -> bool:
        return not self._claim or bool(self._claim.posted.file and self._claim.posted.file.is_open)

    def environ(self) -> dict[str, str]:
        """Return a copy of `os.environ` that gives a job exactly these devices."""
        if not self._is_held:
            raise RuntimeError(
                f"The reservation of {self.devices} was released or handed to a job. Reserve again, or "
                "run several commands under one with subprocess.run(command, env=reservation.environ())."
            )
        return environment_for_job([self._claim] if self._claim else [], self._variables)

    def popen(self, command: Sequence[str | os.PathLike[str]] | str, **kwargs: Any) -> subprocess.Popen[Any]:
        """Start a job on these devices and hand it the reservation, which then ends when the job does.

        The arguments are `subprocess.Popen`'s. An `env` gets the mask added. If the job cannot start,
        the devices are released.
        """
        import subprocess  # A reservation that starts no job should not pay for it.

        environment = self.environ()
        if (given := kwargs.pop("env", None)) is not None:
            tokens = {CLAIMS_VARIABLE: environment[CLAIMS_VARIABLE]} if self._claim else {}
            environment = {**given, **self._variables, **tokens}
        if not self._claim:
            return subprocess.Popen(command, env=environment, **kwargs)
        own = self._claim.posted
        try:
            # The job opens the record for itself, so that this process's forks do not keep the record alive.
            for_job = Ledger(os.path.dirname(own.file.path)).join(own.record) if own.file else None
            if for_job is None or for_job.file is None:
                raise LedgerError(f"The record that reserved {self.devices} was deleted. Reserve again.")
            if own.local_rank is not None:
                for_job.hold_as_rank(own.local_rank)
            return start_job(command, for_job.file, env=environment, **kwargs)
        finally:
            self.release()

    def release(self) -> None:
        """Free the devices, unless a job or another rank holds them. Calling it again does nothing."""
        if self._claim:
            self._claim.release()
