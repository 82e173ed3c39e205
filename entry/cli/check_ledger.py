"""The doctor's check that claims can be recorded, and that others see them."""

from __future__ import annotations

import os
import stat

from ..utilities.claims.ledger import Ledger, LedgerError
from ..utilities.claims.record import Record
from ..utilities.policy.request import LEASE
from ..utilities.system import locks
from ..utilities.system.host import read_text
from .findings import ABSENT, FAULT, NOTE, OK, Finding

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = (
    "container",
    "KUBERNETES_SERVICE_HOST",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
)


def check_ledger(matters: bool) -> Finding:
    if not locks.SUPPORTED:
        return Finding("ledger", ABSENT, "Leases and reservations need Linux.")
    ledger = Ledger()
    try:
        ledger.post(Record(LEASE)).withdraw()
    except LedgerError as error:
        return Finding("ledger", FAULT if matters else NOTE, str(error))
    directory = ledger.directory
    if _is_private(os.path.realpath(directory)):
        remedy = "If other jobs can use these GPUs, mount the host's directory there"
        return Finding("ledger", NOTE, f"{directory} is private to this container or service. {remedy}.")
    if not os.stat(directory).st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return Finding(
            "ledger", NOTE, f"Other users cannot write to {directory}. To share, give it mode 1777."
        )
    return Finding("ledger", OK, f"Claims are recorded in {directory}.")


def _is_private(directory: str) -> bool:
    root = file_system = longest = ""
    for line in read_text("/proc/self/mountinfo").splitlines():
        fields = line.split()
        point = fields[4].replace("\\040", " ")
        if os.path.commonpath([point, directory]) == point and len(point) >= len(longest):
            root, file_system, longest = fields[3], fields[fields.index("-") + 1], point
    in_container = any(map(os.path.exists, _CONTAINER_FILES)) or any(
        map(os.environ.get, _CONTAINER_VARIABLES)
    )
    # What is mounted from the host is neither the container's own root nor the whole of a tmpfs.
    is_own = longest == "/" or (file_system == "tmpfs" and root == "/")
    return "systemd-private-" in root or "overlay" in file_system or (in_container and is_own)
