"""One claim that this process was granted, and what the process has done with it since."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from ..claims.entry import Entry
from ..claims.record import LEASE
from ..system.processes import ProcessStatus, own_children
from ..vendors.base import ACCELERATOR_VARIABLE, Vendor
from ..vendors.device import Device, Inventory


class Holding:
    def __init__(
        self, entry: Entry, vendor: Vendor, devices: Sequence[Device], contexts: Collection[str], in_use: bool
    ) -> None:
        self.entry, self.vendor = entry, vendor
        self.token, self.is_lease = entry.record.token, entry.record.kind == LEASE
        self.ordinals = {device.id: device.ordinal for device in devices}
        self.ids = set(self.ordinals)  # Less those that a later search has given out since this one expired.
        self.thread = threading.current_thread()  # Other threads are rivals, like other processes.
        self.earmarked = False  # A job's environment has been made for it.
        self.has_had_a_job = False
        self.is_of_all = False  # It answered a search for all usable devices.
        self._was_in_use, self._untouched = in_use, self.ids.difference(contexts)
        self._earlier_children = own_children() if self.is_lease else set()
        self._later_children: set[ProcessStatus] = set()

    def is_in_use(self, contexts: Collection[str]) -> bool:
        """Say whether this process began to compute on the devices after it was given them."""
        return self._was_in_use or not self._untouched.isdisjoint(contexts)

    def find_job(
        self, children: Set[ProcessStatus], carried: Mapping[int, Set[str]], earmarked: Set[str]
    ) -> int | None:
        """Return the pid of a job that runs under this lease.

        A job carries the token, as `carried` tells. One whose environment was built by hand may not, so a
        child that was started before the next search counts too, unless it was given another lease.
        """
        if not self.has_had_a_job:
            self._later_children = set(children - self._earlier_children)
        carriers = [pid for pid, tokens in carried.items() if self.token in tokens]
        presumed = [
            child.pid
            for child in self._later_children & children
            if earmarked.isdisjoint(carried.get(child.pid, ()))
        ]
        return min(carriers or presumed, default=None)


class Grant(NamedTuple):
    inventory: Inventory
    devices: list[Device]
    holding: Holding

    def job_variables(self, is_named: bool = False) -> dict[str, str]:
        """A job whose vendor `is_named` must not pick another's devices, which stay visible."""
        vendor = self.holding.vendor
        named = {ACCELERATOR_VARIABLE: vendor.accelerator} if is_named else {}
        return named | vendor.job_environment(self.inventory, self.devices)
