"""What the doctor's checks report."""

from __future__ import annotations

from typing import NamedTuple

OK, ABSENT, NOTE, FAULT = "ok", "absent", "note", "fault"


class Finding(NamedTuple):
    check: str  # A backend's name, or "driver", "mask", "order", "gpu" or "ledger".
    status: str
    message: str
