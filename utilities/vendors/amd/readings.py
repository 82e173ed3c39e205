"""From the kernel's nodes, HIP's descriptions and the worker's reports to `Device`s."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from ...system.children import Message
from ...system.host import read_text
from ...units import MIB, plural
from ..card_reader import with_doubts
from ..device import Device, DeviceProcess, Health, Link, Reading, dashed, health_from
from .kfd import Node, unique_ids_of_cards

RESET_REMEDY = "see dmesg, and reset it with amd-smi or rocm-smi"

_NAME_TABLES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
# The kernel's files do not say whether a GPU is part of the processor. These instruction sets always are.
_INTEGRATED_GFX = {80001, 80100, 90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003}
_INTEGRATED_FAMILY = range(110500, 110600)
_MI300A = 0x74A0
_NO_UUID = b"XX".ljust(16, b"\0")  # What HIP gives for a card without a unique id.
_DRIVERS_OWN = 320 * MIB  # An idle MI300X shows 284 MiB in use.


class Traits(NamedTuple):
    """What only AMD's side needs to know of a device: its `vendor_data`."""

    address: str
    uuid: str  # As the masks spell it.
    gpu_id: str = ""  # What KFD's list of processes calls it.
    rocr_entry: str | None = None  # Its index in ROCr's mask, if that is known.
    hip_entry: str | None = None  # Its index in HIP's mask, under the inherited mask of ROCr.
    memory: int | None = None  # As KFD tells it.
    is_partition: bool = False  # As far as KFD shows: a container may have only the first, which has no mark.


def traits_of(device: Device) -> Traits:
    traits: Traits = device.vendor_data
    return traits


def is_integrated(node: Node) -> bool:
    return node.gfx in _INTEGRATED_GFX or node.gfx in _INTEGRATED_FAMILY or node.device_id == _MI300A


def describe_nodes(nodes: Sequence[Node], usable: Sequence[Node]) -> dict[Node, Device]:
    """Return the devices in rocm-smi's order, which is that of the PCI bus."""
    owners = unique_ids_of_cards() | {node.card: node.unique_id for node in nodes if not node.partition}
    entries = {node: str(index) for index, node in enumerate(usable)}
    divided = {node.card for node in nodes if node.partition}
    devices = {}
    for number, node in enumerate(sorted(nodes, key=lambda node: (node.card, node.partition))):
        uuid = f"{node.unique_id:016x}".encode() if node.unique_id else _NO_UUID
        major, minor = node.gfx // 10000, node.gfx // 100 % 100
        architecture = f"gfx{major}{minor:x}{node.gfx % 100:x}"
        devices[node] = Device(
            id=_id_of(node, uuid, owners),
            number=number,
            card=node.card,
            name=_name_of(node) or f"AMD {architecture}",
            capability=(major, minor) if node.gfx else None,
            architecture=architecture if node.gfx else None,
            integrated=is_integrated(node),
            reading=Reading(total=node.memory),
            vendor_data=Traits(
                node.address,
                _in_masks(uuid),
                node.gpu_id,
                entries.get(node),
                None,
                node.memory,
                node.card in divided,
            ),
        )
    return devices


def described_by_hip(fields: Message, all_reported: Sequence[Message]) -> Device:
    uuid = fields["uuid"]
    has_uuid = [each["uuid"] for each in all_reported].count(uuid) == 1 and any(uuid) and uuid != _NO_UUID
    device = Device(
        id=f"GPU-{dashed(uuid)}" if has_uuid else f"AMD-{fields['id']}",
        name=fields["name"],
        capability=fields["capability"],
        integrated=fields["integrated"],
        reading=Reading(total=fields["total"]),
        vendor_data=Traits(fields["id"], _in_masks(uuid)),
    )
    return device.with_host_memory() if device.integrated else device


def links_between(devices: dict[Node, Device]) -> dict[frozenset[str], Link]:
    places = {card: (_root_port(card), read_text(f"{card}/numa_node")) for card in {n.card for n in devices}}
    links = {}
    for one, other in combinations(devices, 2):
        pair = frozenset((devices[one].id, devices[other].id))
        (port, numa_node), (others_port, others_numa_node) = places[one.card], places[other.card]
        if one.card == other.card or (one.hive and one.hive == other.hive):
            links[pair] = Link.DIRECT
        elif port and port == others_port:
            links[pair] = Link.PCIE_SWITCH
        elif numa_node and numa_node == others_numa_node:
            links[pair] = Link.NUMA_NODE
    return links


def measured(device: Device, report: Message) -> Device:
    """Return the device with its share of its card's report, of which any part may be missing."""
    answers, node = report["answers"], traits_of(device)
    is_divided, load = answers.get("is_divided") or node.is_partition, answers.get("load")
    processes = tuple(DeviceProcess(*each) for each in answers.get("processes", {}).get(node.gpu_id, ()))
    device = device._replace(health=_health(answers)).with_reading(
        processes=processes,
        load=None if is_divided or load == "lost" else load,  # A card has one figure for all its partitions.
        display=answers.get("display"),
        measured=True,
    )
    return with_doubts(_with_memory(device, answers, bool(is_divided)), report)


def _with_memory(device: Device, answers: Message, is_divided: bool) -> Device:
    node, processes = traits_of(device), device.reading.processes
    total, used = answers.get("memory", (None, None))
    free = None if total is None or used is None else max(0, total - used)
    # An integrated GPU computes in the host's memory, unless the firmware has set aside more for it.
    if (device.integrated and not total) or (total and node.memory and node.memory > total):
        return device._replace(integrated=True).with_reading(total=node.memory).with_host_memory()
    knows_each = "processes" in answers and all(each.memory is not None for each in processes)
    if is_divided and node.memory and knows_each:
        # The kernel has no figure for a partition, so its processes are added up.
        left = max(0, node.memory - sum(each.memory or 0 for each in processes))
        free = left if free is None or not total else min(left, free)
        return device.with_reading(used=node.memory - free, free=free)
    if not is_divided and free is not None:
        return device.with_reading(total=total, used=used, free=free, idle_use=_DRIVERS_OWN)
    return device.with_reading(measured=bool(device.fault), used=None, free=None)  # A probe can tell.


def _health(answers: Message) -> Health:
    if answers.get("load") == "lost":
        return health_from(f"lost: its driver gets no answer from it, or is resetting it; {RESET_REMEDY}")
    # The count of errors outlives the reset that retires their pages, so alone it is no fault.
    uncorrected, bad_pages = answers.get("ecc", (0, 0))
    if uncorrected and bad_pages:
        errors = plural(uncorrected, "uncorrectable ECC error")
        return health_from(f"it has had {errors}, in memory that is not yet retired; {RESET_REMEDY}")
    return Health(repair=f"{plural(bad_pages, 'bad page')} of memory to retire" if bad_pages else None)


def _in_masks(uuid: bytes) -> str:
    return "GPU-" + uuid.rstrip(b"\0").decode(errors="replace")


def _id_of(node: Node, uuid: bytes, owners: dict[str, int]) -> str:
    """Return the id that torch shows, made unique. It does not depend on what a mask or a container hides."""
    is_shared = any(card != node.card and unique_id == node.unique_id for card, unique_id in owners.items())
    plain = f"AMD-{os.path.basename(node.card)}" if is_shared else f"GPU-{dashed(uuid)}"
    # Most kernels give each partition the id of its card. Newer ones give it one of its own.
    has_its_own = not is_shared and owners.get(node.card) not in (None, 0, node.unique_id)
    return f"{plain}-p{node.partition}" if node.partition and not has_its_own else plain


def _name_of(node: Node) -> str | None:
    revision = read_text(f"{node.card}/revision").strip().removeprefix("0x").upper()
    return read_text(f"{node.card}/product_name").strip() or _marketing_name(node.device_id, revision)


@functools.cache
def _marketing_name(device_id: int, revision: str) -> str | None:
    """Look in libdrm's table, as HIP does. Only server cards carry their own name."""
    tables = "\n".join(map(read_text, _NAME_TABLES))
    found = re.search(rf"^{device_id:04X},\s*{revision},\s*(.+)", tables, re.MULTILINE)
    return found[1].strip() if found else None


def _root_port(card: str) -> str | None:
    """Cards under one port of the processor meet at a switch."""
    with contextlib.suppress(OSError):
        if found := re.search(r"/pci[^/]+/[^/]+(?=/)", os.readlink(card)):
            return found[0]
    return None
