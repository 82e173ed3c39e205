"""The doctor's checks of one vendor's driver, mask and devices."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..accelerators.registry import AcceleratorRegistry
from ..utilities.claims.entry import GRANTED
from ..utilities.policy.request import ALL, Request
from ..utilities.search import holdings
from ..utilities.search.holding import Grant
from ..utilities.search.scanning import scan
from ..utilities.search.waiting import acquire
from ..utilities.vendors.base import Scan, Vendor
from ..utilities.vendors.device import Device, Inventory
from ..utilities.vendors.findings import ABSENT, FAULT, NOTE, Finding


class Examination(NamedTuple):
    findings: list[Finding]
    has_devices: bool
    ordinals: list[int]  # One device of each model, on which torch may be tried.


@contextmanager
def examine(vendor: Vendor) -> Iterator[Examination]:
    """The devices to try stay claimed inside the block, so that the trial disturbs no job. No others do."""
    inventory, proven = _probe(vendor, scan(vendor, Scan(hidden_too=True)))
    findings = [*vendor.check(inventory), *_check_health(inventory)]
    with ExitStack() as claims:
        obstacle = _why_torch_cannot_be_tried(vendor, inventory, findings)
        samples = [] if obstacle else _claim_one_of_each_model(vendor, proven, claims)
        if not (obstacle or samples):
            text = "torch was not tried, as no GPU can be had. Run this again when one is free."
            obstacle = Finding(vendor.accelerator, NOTE, text)
        findings += [obstacle] if obstacle else []
        yield Examination(findings, bool(inventory.devices), sorted(each.ordinal or 0 for each in samples))


def _probe(vendor: Vendor, inventory: Inventory) -> tuple[Inventory, Sequence[Device]]:
    """Probe every free device or, if there is none, one busy one. Return the faults too, and which passed."""
    if not inventory.visible:
        return inventory, []
    all_free = Request(
        size=ALL, hold=0, needs_ordinals=True, among={device.id for device in inventory.visible}
    )
    for request in (all_free, all_free._replace(size=1, allow_busy=True)):
        with warnings.catch_warnings():  # They are about a job's choice of devices, and this is none.
            warnings.simplefilter("ignore")
            outcome = acquire(vendor, request)
        inventory = inventory.updated(device for device in outcome.inventory.devices if device.fault)
        if isinstance(outcome, Grant):
            holdings.release(outcome.holding)
            return inventory, outcome.devices
    return inventory, []


def _claim_one_of_each_model(vendor: Vendor, proven: Sequence[Device], claims: ExitStack) -> list[Device]:
    samples = []
    for name in dict.fromkeys(device.name for device in proven):
        ids = {device.id for device in proven if device.name == name}
        outcome = acquire(
            vendor, Request(size=1, allow_busy=len(proven) == 1, needs_ordinals=True, among=ids)
        )
        if isinstance(outcome, Grant):
            claims.callback(holdings.release, outcome.holding)
            # While a claim is pending, other callers outlast it instead of failing.
            outcome.holding.entry.set_flag(GRANTED, False)
            samples += outcome.devices
    return samples


def _check_health(inventory: Inventory) -> Iterator[Finding]:
    for device in inventory.devices:
        name = device.label if device.number is None else f"GPU {device.number}"
        if device.fault:
            yield Finding("gpu", FAULT, f"{name}: {device.fault}.")
        elif device.repair:
            yield Finding("gpu", NOTE, f"{name}: {device.repair}; reset it when it is idle.")


def _why_torch_cannot_be_tried(
    vendor: Vendor, inventory: Inventory, findings: Sequence[Finding]
) -> Finding | None:
    if inventory.visible and (reason := AcceleratorRegistry.get(vendor.accelerator).unavailable_reason()):
        return Finding(vendor.accelerator, FAULT, reason)
    if not inventory.visible or any(each.check == "driver" and each.status == FAULT for each in findings):
        return Finding(vendor.accelerator, ABSENT, "torch can use no GPU, for the reason above.")
    return None
