"""`anydevice run`: reserve devices, and then become the job."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace
from collections.abc import Sequence

from ..utilities.claims.ledger import Ledger
from ..utilities.claims.record import RESERVATION
from ..utilities.exceptions import warn
from ..utilities.launchers.commands import check_command
from ..utilities.launchers.seats import as_own_devices
from ..utilities.search.own_claims import environment_for_job
from ..utilities.system.folders import DEFAULT_FOLDER, why_private
from ..utilities.system.host import BAD_PROGRAM_REMEDY
from ..utilities.system.jobs import become_job
from ..utilities.system.locks import FlagFile
from ..utilities.system.scripts import script_in
from ..utilities.system.terminal import CANNOT_START, NOT_FOUND, status
from ..utilities.vendors.device import Device
from .find import claim_by_name, request_from


def main(options: Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: anydevice run -n 2 -- python train.py")
    request = request_from(RESERVATION, options)
    if not shutil.which(command[0]):  # Better to learn this before the wait than after it.
        exists = os.path.exists(command[0]) if os.sep in command[0] else shutil.which(command[0], os.F_OK)
        return _cannot_start(command[0], PermissionError() if exists else FileNotFoundError())
    check_command(command, {})
    # Whoever names a folder has thought about who sees it.
    if Ledger().directory == DEFAULT_FOLDER and (privacy := why_private(DEFAULT_FOLDER)):
        warn(privacy)
    name = (options.name or "").strip() or script_in(command)
    claim, variables = claim_by_name(options.accelerator, request, command, name)
    if claim is None:
        return _start(command, environment_for_job([], variables), "the CPU", None)
    try:
        variables |= claim.job_variables()
        check_command(command, variables)
        if claim.record.job is None:  # No other rank has these devices.
            variables |= as_own_devices()
        where = ", ".join(map(_name_of, claim.devices))
        return _start(command, environment_for_job([claim], variables), where, claim.posted.file)
    finally:
        claim.release()


def _name_of(device: Device) -> str:
    """A log is read later, when the mask that gave the ordinal is forgotten."""
    is_renumbered = device.ordinal is not None and device.number not in (None, device.ordinal)
    return f"{device.label} (GPU {device.number})" if is_renumbered else device.label


def _start(command: Sequence[str], environment: dict[str, str], where: str, claim: FlagFile | None) -> int:
    status.say(f"starting on {where}")
    status.finish()
    try:
        return become_job(command, environment, claim)
    except OSError as error:
        return _cannot_start(command[0], error)


def _cannot_start(program: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    cause = error.strerror or ("there is no such command" if missing else "it is not executable")
    hint = BAD_PROGRAM_REMEDY
    if " " in program:
        hint = "Give the program and its arguments as separate words"
    elif "=" in program:
        hint = f"No shell reads it, so write: env {program} COMMAND"
    status.say(f"cannot run {program!r}: {cause}. {hint}.")
    return NOT_FOUND if missing else CANNOT_START
