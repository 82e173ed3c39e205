"""Every device and how it stands, for people and for tools."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..claims.ledger import Ledger
from ..claims.record import LEASE, RESERVATION, START_SECONDS, TICKET, Record
from ..policy.occupancy import is_desktop_program, is_known_to_be_idle, jobs_on
from ..policy.plan import Plan, make_plan
from ..policy.queue import ahead_of
from ..policy.request import Request
from ..policy.situation import Caller
from ..policy.words import Standing, standing_of
from ..system.processes import owner_of, program_of, sees_processes, tokens_of, user_name
from ..system.scripts import script_of
from ..units import format_bytes, format_seconds
from ..vendors.base import Scan, Vendor
from ..vendors.device import Device, DeviceProcess, Inventory
from . import own_claims, scanning
from .records import claimed_ids, claims_over, has_writer, read_records, with_heirs


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A process on a device.

    Attributes:
        pid: As the driver gives it, which inside a container is the host's.
        user: Its owner.
        program: Its executable's name.
        script: As "train.py", where the program is Python.
        memory: The bytes that it holds there.
        graphics: It is a desktop program.
        holder: The pid of the holder whose claim it runs under.
    """

    pid: int
    user: str | None
    program: str | None
    memory: int | None
    graphics: bool
    script: str | None = None
    holder: int | None = None


@dataclass(frozen=True, kw_only=True)
class HolderInfo:
    """A claim on a device.

    Attributes:
        kind: "lease" or "reservation".
        user: Who made it.
        program: The job's name, or its script's.
        pid: The process that made it or, once that has ended, one that keeps it. None if none can be seen.
        since: When it was made, in Unix time.
        budget: Its bytes on this device, if it shares it.
    """

    kind: str
    user: str
    program: str | None
    pid: int | None
    since: float | None
    budget: int | None


@dataclass(frozen=True, kw_only=True)
class Flag:
    """Something about a device that deserves a look.

    Attributes:
        kind: "over_budget", "stranger", "unused", "kept" or "repair".
        text: The same in words.
        pid: The process that it is about.
    """

    kind: str
    text: str
    pid: int | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device. Sizes are bytes, and an unknown value is None.

    Attributes:
        accelerator: The kind of device, such as "cuda".
        vendor: "NVIDIA", "AMD" or "Intel", or else the accelerator's name.
        index: As torch numbers it in this process.
        nvml_index: As the vendor's tool, such as nvidia-smi, numbers it. A MIG instance has its GPU's.
        uuid: Its id, which is the same in every process.
        name: Its model.
        total_memory: With `used_memory` and `free_memory`, the whole device's.
        shared_memory: That memory is the host's.
        utilization: Its load, in percent.
        status: "usable", "occupied", "reserved", "unhealthy", "hidden" (as by a mask) or "partitioned" (its
            partitions follow it).
        reason: Why it has that status.
        status_unmasked: Of a hidden device, its status for those who see it.
        processes: Those on it.
        holders: The claims on it.
        flags: What deserves a look.
    """

    accelerator: str = "cuda"
    index: int | None
    nvml_index: int | None = None
    uuid: str | None = None
    name: str | None = None
    total_memory: int | None = None
    used_memory: int | None = None
    free_memory: int | None = None
    shared_memory: bool = False
    utilization: int | None = None
    processes: tuple[ProcessInfo, ...] = ()
    holders: tuple[HolderInfo, ...] = ()
    status: str
    reason: str | None = None
    vendor: str | None = None
    status_unmasked: str | None = None
    flags: tuple[Flag, ...] = ()


def survey(vendor: Vendor, patience: float | None = None) -> Plan:
    """Return the plan that a newcomer who asks for one device would make. Nothing is claimed."""
    ledger = Ledger()
    inventory = scanning.scan(vendor, Scan(hidden_too=True, patience=patience))
    return newcomers_plan(scanning.measure_by_probe(vendor, inventory, claimed_ids(ledger.read())), ledger)


def newcomers_plan(inventory: Inventory, ledger: Ledger) -> Plan:
    written = read_records(ledger, inventory)
    records = [_with_live_pid(record, written, inventory.devices) for record in written]
    now = time.time()
    caller = Caller(
        now, os.getpid(), ancestors=set(own_claims.inherited_tokens()), contexts=inventory.contexts
    )
    return make_plan(
        Request(size=1), inventory, records, caller, ahead_of(Record(TICKET, created=now), records, now)
    )


def describe_devices(vendor: Vendor, plan: Plan) -> list[DeviceInfo]:
    devices = plan.inventory.devices
    unmasked = plan
    if not all(device.permitted for device in devices):
        whole = plan.inventory._replace(devices=[device._replace(permitted=True) for device in devices])
        unmasked = make_plan(plan.request, whole, plan.records, plan.caller, plan.ahead)
    return [_describe(vendor, device, plan if device.permitted else unmasked) for device in devices]


def _describe(vendor: Vendor, device: Device, plan: Plan) -> DeviceInfo:
    claims = plan.machine.claims.get(device.id, ())
    under = {process.pid: claims_over(process.pid, claims) for process in device.reading.processes}
    standing, unmasked = _standing(device, plan), None
    if not (device.permitted or device.fault or device.divided):
        masks = " and ".join(name for name in vendor.masks if name in os.environ) or vendor.masks_in_force()
        unmasked = standing.status if device.reading.measured or claims else None
        standing = Standing("hidden", f"by {masks}" if masks else f"{vendor.runtime} does not list it")
    return DeviceInfo(
        accelerator=device.accelerator,
        vendor=vendor.name,
        index=device.ordinal,
        nvml_index=device.number,
        uuid=device.id or None,
        name=device.name,
        total_memory=device.reading.total,
        used_memory=device.reading.used,
        free_memory=None if device.reading.estimated else device.reading.free,
        shared_memory=device.reading.unified,
        utilization=device.reading.load,
        processes=tuple(_describe_process(each, under[each.pid]) for each in device.reading.processes),
        holders=tuple(_describe_holder(claim, device.id) for claim in claims),
        status=standing.status,
        reason=standing.reason,
        status_unmasked=unmasked,
        flags=(*_flags_on(device, claims, under, plan.caller.now), *_other_flags(device, plan)),
    )


def _standing(device: Device, plan: Plan) -> Standing:
    if device.fault:
        return Standing("unhealthy", device.fault)
    if device.divided:
        return Standing("partitioned", device.divided)
    return standing_of(plan.verdict_on(device), plan.request, plan.caller)


def _other_flags(device: Device, plan: Plan) -> Iterator[Flag]:
    if device.fault or device.divided:
        return
    if waiter := plan.verdict_on(device).kept_for:
        yield Flag(kind="kept", text=f"kept for {waiter.user} {waiter.program}", pid=waiter.pid or None)
    if device.health.repair:
        yield Flag(kind="repair", text=f"{device.health.repair}; reset it when it is idle")


def _describe_process(process: DeviceProcess, under: Sequence[Record]) -> ProcessInfo:
    uid = owner_of(process.pid)
    return ProcessInfo(
        pid=process.pid,
        user=None if uid is None else user_name(uid),
        program=program_of(process.pid),
        memory=process.memory,
        graphics=is_desktop_program(process),
        script=script_of(process.pid),
        holder=(under[-1].pid or None) if under else None,
    )


def _describe_holder(claim: Record, device_id: str) -> HolderInfo:
    return HolderInfo(
        kind=LEASE if claim.kind == LEASE else RESERVATION,
        user=claim.user,
        program=claim.program or None,
        pid=claim.pid or None,
        since=claim.created or None,
        budget=claim.budgets.get(device_id),
    )


def _with_live_pid(claim: Record, records: Sequence[Record], devices: Sequence[Device]) -> Record:
    """A claim can outlive the process that made it. Name one that keeps it, or none."""
    if claim.kind == TICKET or not claim.blocks(time.time()) or not sees_processes() or has_writer(claim):
        return claim
    computing = [job.pid for device in devices if device.id in claim.gpus for job in jobs_on(device)]
    heirs = [pid for pid in computing if claim.token in (tokens_of(pid) or ()) or _is_owners(pid, claim)]
    return claim._replace(pid=min(heirs or with_heirs(claim, records).heirs, default=0))


def _flags_on(
    device: Device, claims: Sequence[Record], under: Mapping[int, Sequence[Record]], now: float
) -> Iterator[Flag]:
    """`under` has, for each pid on the device, the claims that it runs under."""
    reservations = [claim for claim in claims if claim.kind == RESERVATION]
    for claim in reservations:
        used = sum(process.memory or 0 for process in device.reading.processes if claim in under[process.pid])
        if used > (budget := claim.budgets.get(device.id, used)):
            text = f"over its budget of {format_bytes(budget)}"
            yield Flag(kind="over_budget", text=text, pid=claim.pid or None)
        if now - claim.created > START_SECONDS and is_known_to_be_idle(device):
            text = f"unused after {format_seconds(now - claim.created)}"
            yield Flag(kind="unused", text=text, pid=claim.pid or None)
    for job in jobs_on(device) if reservations else ():
        if not under[job.pid] and _is_stranger(job.pid, claims, pids_are_ours=any(under.values())):
            yield Flag(kind="stranger", text="stranger", pid=job.pid)


def _is_owners(pid: int, claim: Record) -> bool:
    """Another user's environment cannot be read, so any of their processes may run under their claim."""
    return owner_of(pid) == claim.uid and tokens_of(pid) is None


def _is_stranger(pid: int, claims: Sequence[Record], pids_are_ours: bool) -> bool:
    owner = owner_of(pid)
    if owner is None:  # Inside a container, the driver names the holder's own job by a pid of the host's.
        return pids_are_ours
    # Ranks join one claim without being started under it.
    return not any(_is_owners(pid, claim) or (claim.job and claim.uid == owner) for claim in claims)
