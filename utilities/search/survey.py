"""Putting the devices and the ledger side by side."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..claims.ledger import Ledger
from ..claims.orphans import mark_orphans
from ..claims.record import Record
from ..policy.models import lacks_model
from ..policy.occupancy import jobs_on
from ..policy.plan import offered_devices
from ..policy.request import Request
from ..units import plural
from ..vendors.base import Vendor
from ..vendors.device import Inventory


class TooFewVisible(Exception):
    """The driver does not show what was asked for. A waiter outlasts this; others get ValueError."""

    def __init__(self, message: str, starting: bool = False) -> None:
        super().__init__(message)
        self.starting = starting


def check_visible(vendor: Vendor, inventory: Inventory, request: Request) -> None:
    offered, problem = offered_devices(inventory, request), inventory.problem
    if not offered:
        cause = problem.text if problem else "`anydevice doctor` says more."
        raise TooFewVisible(f"No GPU is visible. {cause}", starting=bool(problem and problem.starting))
    if lacks_model(offered, request.models):
        names = ", ".join(sorted({device.name or "one without a name" for device in offered}))
        raise TooFewVisible(
            f"No visible GPU is a {' or '.join(map(repr, request.models))}. Choose among: {names}."
        )
    if len(offered) < request.size:
        under = f" under {masks}" if (masks := vendor.masks_in_force()) else ""
        shown = plural(len(offered), "device")
        sentences = [
            f"{request.size} GPUs were requested, but {vendor.runtime} shows only {shown}{under}.",
            *(f"{device.label} is {device.fault}." for device in inventory.devices if not device.id),
            inventory.why_so_few,
            f"Ask for at most {len(offered)}.",
        ]
        raise TooFewVisible(" ".join(filter(None, sentences)))


def read_records(ledger: Ledger, inventory: Inventory) -> list[Record]:
    computing = {device.id: [job.pid for job in jobs_on(device)] for device in inventory.devices}
    return mark_orphans(ledger.read(), computing)


def claimed_ids(records: Sequence[Record]) -> set[str]:
    return {device_id for record in records if record.blocks(time.time()) for device_id in record.gpus}
