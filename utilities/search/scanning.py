"""Asking a vendor for its devices. The answer is kept, so that only the first count starts a child."""

import time
from collections.abc import Sequence, Set

from ..claims.hangs import Note, note_hang, note_recovery, read_hangs
from ..claims.ledger import Ledger
from ..log import debug
from ..system.children import Children, driver_timeout
from ..units import format_seconds
from ..vendors.base import Scan, Vendor
from ..vendors.device import Condition, Device, Inventory

# A process that has seen a device hang does not give it a whole deadline at every later scan.
SHORT_PATIENCE_SECONDS = 2.0
BLIND_RESCAN_SECONDS = 3.0  # Where no monitor sees what matters.
_SHORTEST_FEED_SECONDS = 1.0

# With its cache key, and whether it has usage. A forked child has the same devices, and keeps this.
_latest: dict[Vendor, tuple[Inventory, object, bool]] = {}


def count_devices(vendor: Vendor) -> int:
    return len(known_inventory(vendor).visible)


def known_inventory(vendor: Vendor, usage: bool = False) -> Inventory:
    """Return the latest inventory that was taken under the current mask. Its usage may be old."""
    inventory, cache_key, has_usage = _latest.get(vendor, (None, None, False))
    if inventory and cache_key == vendor.cache_key() and (has_usage or not usage):
        return inventory
    return scan(vendor, Scan(usage=usage))


def scan(vendor: Vendor, wanted: Scan, retried: Set[str] | None = frozenset()) -> Inventory:
    """Devices that are noted as hung are not waited for, other than the `retried` ones. None retries all."""
    cache_key, latest = vendor.cache_key(), _latest.get(vendor)
    has_seen_a_hang = latest and any(device.is_(Condition.HUNG) for device in latest[0].devices)
    if has_seen_a_hang and wanted.patience is None:
        wanted = wanted._replace(patience=SHORT_PATIENCE_SECONDS)
    inventory = _scan_past_hangs(vendor, wanted, retried) if wanted.usage else vendor.scan(wanted)
    _log_readings(inventory.devices)
    if inventory.problem:
        debug("%s shows no device: %s", vendor.name, inventory.problem)
    _latest[vendor] = inventory, cache_key, wanted.usage
    return inventory


def probe(vendor: Vendor, devices: Sequence[Device], children: Children) -> list[Device]:
    """Return the devices, each now proven, full, with a fault or, if their ordinals were wrong, untried."""
    if not devices:
        return []
    outcomes = vendor.probe(devices, children)
    children.close()  # Before anyone is given a device, the probe's context on it must be gone.
    probed = [outcomes[device.id].applied_to(device) for device in devices]
    ledger = Ledger()
    noted = read_hangs(ledger)
    for device in probed:
        debug("probed %s: %s", device.label, device.health)
        if device.is_(Condition.HUNG):
            note_hang(ledger, device.id, driver_timeout(), in_probe=True)
        elif device.id in noted and not device.is_(Condition.UNTRIED):
            note_recovery(ledger, device.id)
    return probed


def measure_by_probe(vendor: Vendor, inventory: Inventory, spared: Set[str]) -> Inventory:
    """Read the devices that the scan could not, through a context. The `spared` ones are left in peace."""
    unread = [
        device
        for device in inventory.devices
        if device.permitted and not device.reading.measured and device.id not in spared
    ]
    with Children() as children:
        return inventory.updated(probe(vendor, unread, children))


class Feed:
    """An inventory that a monitor keeps up to date, which costs far less than scans."""

    def __init__(
        self,
        vendor: Vendor,
        inventory: Inventory,
        watched: Sequence[Device],
        children: Children,
        rescan_after: float,
        pause: float = 0,
    ) -> None:
        self.inventory, self._children, self._began = inventory, children, time.monotonic()
        self._monitor = vendor.monitor(watched, children, pause) if watched else None
        self._silent_at = self._began + pause + driver_timeout()
        self._rescan_after = BLIND_RESCAN_SECONDS if watched and not self._monitor else rescan_after

    @property
    def needs_scan(self) -> bool:
        return time.monotonic() >= self._began + self._rescan_after

    def update(self) -> bool:
        """Take in the new readings, and say whether any differs from the one before."""
        if not self._monitor:
            return False
        latest: dict[str, Device] = {}
        while (answer := self._children.receive(0)) and "error" not in answer[1]:
            self._silent_at = time.monotonic() + self._monitor.patience
            latest |= {device.id: device for device in self._monitor.to_devices(answer[1])}
        is_complete = all(device.reading.measured for device in latest.values())
        # Only a scan can tell what has become of a device that fails or falls silent.
        if answer or not is_complete or time.monotonic() > self._silent_at:
            debug("the monitor has stopped giving readings")
            self._monitor, self._rescan_after = None, _SHORTEST_FEED_SECONDS
            return False
        changed = [device for device in latest.values() if device not in self.inventory.devices]
        _log_readings(changed)
        self.inventory = self.inventory.updated(changed)
        return bool(changed)


def _scan_past_hangs(vendor: Vendor, wanted: Scan, retried: Set[str] | None) -> Inventory:
    ledger, began = Ledger(), time.monotonic()
    notes = read_hangs(ledger)
    # A device that missed a short deadline may well meet a longer one.
    heeded = {
        id_: note
        for id_, note in notes.items()
        if retried is not None and id_ not in retried and driver_timeout() <= note.missed
    }
    inventory = vendor.scan(wanted._replace(unread={id_ for id_ in heeded if not heeded[id_].in_probe}))
    passed_over = []
    for device in inventory.devices:
        note = notes.get(device.id)
        if device.is_(Condition.HUNG):
            if device.id and (wanted.patience is None or time.monotonic() - began >= driver_timeout()):
                note_hang(ledger, device.id, driver_timeout(), in_probe=False)
        elif note and not note.in_probe and device.reading.measured:
            note_recovery(ledger, device.id)
        elif note and note.in_probe and device.id in inventory.contexts:
            continue  # The caller needs no probe there, so another's probe must not drive it away.
        elif note and device.id in heeded and not device.fault:
            passed_over.append(device.with_health(Condition.PASSED_OVER, _describe(note)))
    return inventory.updated(passed_over)


def _describe(note: Note) -> str:
    age, what = format_seconds(time.time() - note.created), "its probe" if note.in_probe else "it"
    return f"hung {age} ago: {what} gave no answer within {note.missed:g} s; it may need a reset"


def _log_readings(devices: Sequence[Device]) -> None:
    for device in devices:
        debug("read %s, %s %s: %s, %s", device.label, device.name, device.id, device.reading, device.health)
