"""`anydevice run`: reserve devices, and then become the job."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace

from ..utilities.claims.record import LEASE, RESERVATION
from ..utilities.exceptions import warn
from ..utilities.launchers.mask_dropping import why_mask_is_dropped
from ..utilities.launchers.seats import as_own_devices
from ..utilities.search import holdings
from ..utilities.system.jobs import become_job
from ..utilities.system.locks import CAN_LOCK
from . import CANNOT_START, NOT_FOUND
from .searching import request_from, search
from .status import status


def main(options: Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: anydevice run -n 2 -- python train.py")
    request = request_from(RESERVATION, options, options.timeout, options.budget)
    if not shutil.which(command[0]):  # Better to learn this before the wait than after it.
        exists = os.path.exists(command[0]) if os.sep in command[0] else shutil.which(command[0], os.F_OK)
        return _cannot_start(command[0], PermissionError() if exists else FileNotFoundError())
    if not CAN_LOCK:
        warn("This platform has no reservations, so another job may be given the same GPUs.")
        request = request._replace(kind=LEASE)
    if dropped := why_mask_is_dropped(command):
        warn(dropped)
    grant = search(request, "--timeout", command, options.name and options.name.strip())
    try:
        is_shared_by_ranks = grant.holding.entry.record.job is not None
        variables = grant.job_variables() | ({} if is_shared_by_ranks else as_own_devices())
        environment = holdings.environment_for_job([grant.holding], variables)
        status.say(f"starting on {', '.join(device.label for device in grant.devices)}")
        status.finish()
        return become_job(command, environment, grant.holding.entry.file)
    except OSError as error:
        return _cannot_start(command[0], error)
    finally:
        holdings.release(grant.holding)


def _cannot_start(program: str, error: OSError) -> int:
    missing = isinstance(error, FileNotFoundError)
    cause = error.strerror or ("there is no such command" if missing else "it is not executable")
    hint = "Check its path, mode and #! line"
    if " " in program:
        hint = "Give the program and its arguments as separate words"
    elif "=" in program:
        hint = f"No shell reads it, so write: env {program} COMMAND"
    status.say(f"cannot run {program!r}: {cause}. {hint}.")
    return NOT_FOUND if missing else CANNOT_START
