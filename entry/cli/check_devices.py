"""The doctor's checks of each vendor's driver, mask and devices."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from ..accelerators.registry import AcceleratorRegistry
from ..utilities.claims.ledger import GRANTED
from ..utilities.policy.request import ALL, Request
from ..utilities.search.acquiring import acquire
from ..utilities.search.own_claims import Claim
from ..utilities.search.scanning import scan
from ..utilities.system.host import torch_build
from ..utilities.vendors.base import ABSENT, FAULT, NOTE, Finding, Scan, Vendor
from ..utilities.vendors.choice import cuda_vendor, installed_hardware
from ..utilities.vendors.device import Condition, Device, Inventory


def examine(
    inventories: dict[Vendor, Inventory], claims: ExitStack
) -> tuple[list[Finding], dict[str, list[int]]]:
    """Return the findings and, by accelerator, one device of each model on which torch may be tried.

    Those stay claimed until `claims` is closed, so that the trial disturbs no job.
    """
    report: list[Finding] = []
    ordinals: dict[str, list[int]] = {vendor.accelerator: [] for vendor in inventories}
    for vendor, scanned in inventories.items():
        why_untried = "no GPU can be had. Run this again when one is free."
        try:
            inventory, proven = _probe(vendor, scanned)
        except ValueError as refusal:  # As in a Slurm job that asked for no GPU.
            inventory, proven, why_untried = scanned, [], f"the search is refused. {refusal}"
        findings = [*vendor.check(inventory), *_check_health(inventory)]
        others = [other for other, found in inventories.items() if other is not vendor and found.visible]
        if obstacle := _why_torch_cannot_be_tried(vendor, inventory, findings, others):
            findings.append(obstacle)
        elif samples := _claim_one_of_each_model(vendor, proven, claims):
            ordinals[vendor.accelerator] += sorted(each.ordinal or 0 for each in samples)
        else:
            findings.append(Finding(vendor.accelerator, NOTE, f"torch was not tried, as {why_untried}"))
        whose = f"{vendor.name}: " if len(inventories) > 1 else ""
        report += [each._replace(message=whose + each.message) for each in findings]
    return report, ordinals


def scan_hardware() -> dict[Vendor, Inventory]:
    """Scan the vendors that are here. If none of them serves "cuda", torch's own says why not."""
    scanned = {vendor: scan(vendor, Scan(hidden_too=True), retried=None) for vendor in installed_hardware()}
    here = {vendor: inventory for vendor, inventory in scanned.items() if not inventory.is_absent}
    has_cuda = any(vendor.accelerator == "cuda" for vendor in here)
    return here if has_cuda else {cuda_vendor(): scanned[cuda_vendor()], **here}


def _probe(vendor: Vendor, inventory: Inventory) -> tuple[Inventory, Sequence[Device]]:
    """Probe every free device or, if there is none, one busy one. Return the faults too, and which passed."""
    all_free = Request(size=ALL, hold=0, needs_ordinals=True)
    for request in (all_free, all_free._replace(size=1, allow_busy=True)):
        answering = {device.id for device in inventory.visible if not device.is_(Condition.HUNG)}
        if not answering:
            break
        with warnings.catch_warnings():  # They are about a job's choice of devices, and this is none.
            warnings.simplefilter("ignore")
            # People run this after a reset, so a note that a probe hung is no reason to leave a device out.
            outcome = acquire(vendor, request._replace(among=answering, retried=answering))
        inventory = inventory.updated(
            device for device in outcome.inventory.devices if device.fault and device.id in answering
        )
        if isinstance(outcome, Claim):
            outcome.release()
            return inventory, outcome.devices
    return inventory, []


def _claim_one_of_each_model(vendor: Vendor, proven: Sequence[Device], claims: ExitStack) -> list[Device]:
    samples = []
    for name in dict.fromkeys(device.name for device in proven):
        ids = {device.id for device in proven if device.name == name}
        outcome = acquire(
            vendor, Request(size=1, allow_busy=len(proven) == 1, needs_ordinals=True, among=ids)
        )
        if isinstance(outcome, Claim):
            claims.callback(outcome.release)
            # While a claim is pending, other callers outlast it instead of failing.
            outcome.posted.set_flag(GRANTED, False)
            samples += outcome.devices
    return samples


def _check_health(inventory: Inventory) -> Iterator[Finding]:
    for device in inventory.devices:
        name = device.label if device.number is None else f"GPU {device.number}"
        if device.fault:
            yield Finding("gpu", FAULT, f"{name}: {device.fault}.")
        elif device.health.repair:
            yield Finding("gpu", NOTE, f"{name}: {device.health.repair}; reset it when it is idle.")


def _why_torch_cannot_be_tried(
    vendor: Vendor, inventory: Inventory, findings: Sequence[Finding], others: Sequence[Vendor]
) -> Finding | None:
    reason = _problem_with_torch(vendor) if inventory.visible else None
    # A driver that is too old for torch has been reported already.
    if reason and all(reason != each.message for each in findings):
        # One build of torch drives one vendor, and the processor's graphics are rarely meant for it.
        is_no_loss = all(device.integrated for device in inventory.visible) and vendor is not cuda_vendor()
        is_no_loss = is_no_loss or not all(map(_problem_with_torch, others))
        return Finding(vendor.accelerator, NOTE if is_no_loss else FAULT, reason)
    if not inventory.visible or any(each.check == "driver" and each.status == FAULT for each in findings):
        return Finding(vendor.accelerator, ABSENT, "torch can use no GPU, for the reason above.")
    return None


def _problem_with_torch(vendor: Vendor) -> str | None:
    if vendor.accelerator == "cuda" and vendor is not cuda_vendor():
        version = torch_build().version
        installed = f"torch {version} was built without {vendor.runtime}" if version else "torch is missing"
        return f"There is a GPU, but {installed}. Install a {vendor.runtime} build of torch."
    reason: str | None = AcceleratorRegistry.get(vendor.accelerator).unavailable_reason()
    return reason
