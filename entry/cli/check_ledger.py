"""The doctor's check that claims can be recorded, and that others see them."""

from __future__ import annotations

from ..utilities.claims.ledger import Ledger, LedgerError
from ..utilities.claims.record import LEASE, Record
from ..utilities.system.folders import is_private, is_writable_by_others
from ..utilities.system.locks import PLATFORM_HAS_LOCKS
from ..utilities.vendors.findings import ABSENT, FAULT, NOTE, OK, Finding


def check_ledger(matters: bool) -> Finding:
    if not PLATFORM_HAS_LOCKS:
        return Finding("ledger", ABSENT, "Leases and reservations need Linux or Windows.")
    ledger = Ledger()
    try:
        ledger.post(Record(LEASE)).withdraw()
    except LedgerError as error:
        return Finding("ledger", FAULT if matters else NOTE, str(error))
    directory = ledger.directory
    if is_private(directory):
        cause = f"{directory} is private to this container, service, job or login"
        remedy = "If others can use these GPUs, mount the host's directory there, or share an ANYDEVICE_DIR"
        return Finding("ledger", NOTE, f"{cause}. {remedy}.")
    if not is_writable_by_others(directory):
        return Finding(
            "ledger", NOTE, f"Other users cannot write to {directory}. To share, give it mode 1777."
        )
    return Finding("ledger", OK, f"Claims are recorded in {directory}.")
