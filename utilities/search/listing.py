"""Every GPU and how it stands, for people and for tools."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..claims.ledger import Ledger
from ..claims.orphans import claimed_uuids, claims_by_gpu
from ..claims.record import Record
from ..policy.request import LEASE, RESERVATION, Request
from ..policy.verdicts import Viewpoint, judge
from ..system.processes import owner_of, program_of, user_name
from ..vendors.device import Gpu, GpuProcess
from ..vendors.nvidia.inventory import Inventory, measure_by_probe
from ..vendors.nvidia.masks import MASK
from . import holdings
from .counting import fresh_inventory


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    pid: int
    user: str | None
    program: str | None
    memory: int | None
    graphics: bool


@dataclass(frozen=True, kw_only=True)
class HolderInfo:
    kind: str  # "lease" or "reservation".
    user: str
    program: str | None
    pid: int | None
    since: float | None  # Unix time.
    budget: int | None


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device. Sizes are bytes, and an unknown value is None.

    `status` is "usable", "occupied", "reserved", "unhealthy", "hidden" (from CUDA, as by the mask) or
    "partitioned" (its MIG instances follow it).
    """

    accelerator: str = "cuda"
    index: int | None  # As torch sees it in this process.
    nvml_index: int | None = None  # As nvidia-smi shows it.
    uuid: str | None = None
    name: str | None = None
    total_memory: int | None = None
    used_memory: int | None = None
    free_memory: int | None = None
    shared_memory: bool = False  # The memory is the host's.
    utilization: int | None = None  # Percent.
    processes: tuple[ProcessInfo, ...] = ()
    holders: tuple[HolderInfo, ...] = ()
    status: str
    reason: str | None = None


def list_cuda_devices() -> list[DeviceInfo]:
    """Return every GPU in nvidia-smi's order, the sick and the hidden ones too. Nothing is claimed.

    Where NVML answers, nothing is probed either, so a GPU that fails only when it is used looks usable.
    """
    return describe_devices(*survey())


def survey() -> tuple[Inventory, list[Record]]:
    inventory, records = fresh_inventory(hidden_too=True), Ledger().read()
    return measure_by_probe(inventory, claimed_uuids(records)), records


def describe_devices(inventory: Inventory, records: Sequence[Record]) -> list[DeviceInfo]:
    claims = claims_by_gpu(inventory.gpus, records)
    view = Viewpoint(time.time(), os.getpid(), set(holdings.inherited_tokens()), contexts=inventory.contexts)
    return [_describe(gpu, claims[gpu.uuid], view) for gpu in inventory.gpus]


def _describe(gpu: Gpu, claims: list[Record], view: Viewpoint) -> DeviceInfo:
    verdict = judge(gpu, claims, Request(), view)
    status, reason = verdict.status, verdict.reason
    if gpu.partitioned and not gpu.fault:
        status, reason = "partitioned", "it is in MIG mode, so only its instances can be used"
    elif status != "unhealthy" and not gpu.permitted:
        status, reason = "hidden", f"by {MASK}" if MASK in os.environ else "CUDA does not list it"
    return DeviceInfo(
        index=gpu.ordinal,
        nvml_index=gpu.nvml_index,
        uuid=gpu.uuid or None,
        name=gpu.name,
        total_memory=gpu.total,
        used_memory=gpu.used,
        free_memory=gpu.free,
        shared_memory=gpu.unified,
        utilization=gpu.load,
        processes=tuple(map(_describe_process, gpu.processes)),
        holders=tuple(_describe_holder(record, gpu.uuid) for record in claims if record.blocks(view.now)),
        status=status,
        reason=reason,
    )


def _describe_process(process: GpuProcess) -> ProcessInfo:
    uid = owner_of(process.pid)
    return ProcessInfo(
        pid=process.pid,
        user=None if uid is None else user_name(uid),
        program=program_of(process.pid),
        memory=process.memory,
        graphics=process.graphics,
    )


def _describe_holder(record: Record, uuid: str) -> HolderInfo:
    return HolderInfo(
        kind=LEASE if record.kind == LEASE else RESERVATION,
        user=user_name(record.uid),
        program=record.program or None,
        pid=record.pid or None,
        since=record.created or None,
        budget=record.budgets.get(uuid),
    )
