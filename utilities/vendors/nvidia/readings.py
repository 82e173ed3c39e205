"""From what the workers report to `Device`s."""

from collections.abc import Sequence
from typing import NamedTuple

from ...system.children import Message
from ...system.host import IS_WINDOWS, is_wsl
from ...units import MIB
from ..card_reader import with_doubts
from ..device import Condition, Device, DeviceProcess, Health, Reading, health_from

DEFAULT_MODE, _PROHIBITED_MODE, _EXCLUSIVE_MODES = 0, 2, (1, 3)
ERROR_NO_PERMISSION, ERROR_GPU_IS_LOST = 4, 15  # NVML's.

# Some drivers report a memory figure for these, but it counts the host's page cache as used.
_UNIFIED_MODELS = {"GB10", "Orin", "Thor"}
# Their own memory is a NUMA node, where the kernel leaves file cache and the pages of ended jobs.
_SYSTEM_MANAGED_MODELS = {"GH200", "GB200", "GB300"}
_MPS_SERVER_MEMORY = 128 * MIB  # It holds 25 to 60 MiB. A job taken for it only costs a probe.
# The actions that NVIDIA wants taken before new work starts. The other, 5, is about links between machines.
_RECOVERIES = {
    1: "a reset (nvidia-smi -r)",
    2: "a reboot",
    3: "its peer-to-peer jobs to end",
    4: "a reset (nvidia-smi -r) once its jobs have ended",
    6: "a reset of its PCIe bus",
    7: "a reboot",
}


class Traits(NamedTuple):
    """What only NVIDIA's side needs to know of a GPU or a MIG instance: a device's `vendor_data`."""

    bus: tuple[int, int, int] | None = None
    chip: tuple[int | None, int | None] = (None, None)  # Its PCI device id and its number of cores.
    parent: str | None = None  # Of an instance: its GPU's UUID, and "gpu instance/compute instance".
    instance: str | None = None
    mode: int | None = None  # Its compute mode.
    cuda_version: int | None = None  # The newest that its driver supports, as in 12040.
    # A value of CUDA_DEVICE_ORDER under which CUDA should know it by its number. The probe tests that.
    order: str | None = None


def traits_of(device: Device) -> Traits:
    return device.vendor_data or Traits()


def is_instance(device: Device) -> bool:
    return device.id.startswith("MIG-")


def described(answers: Message, number: int | None = None) -> Device:
    """Return a device as CUDA or NVML describes it, without its use."""
    bus, product = answers.get("pci", (None, None))
    mode, words = answers.get("mode"), set(answers.get("name", "").split())
    traits = Traits(
        bus,
        (product, answers.get("cores")),
        answers.get("parent"),
        answers.get("instance"),
        mode,
        answers.get("cuda_version"),
    )
    device = Device(
        id=answers.get("id", ""),
        number=number,
        card=number,
        name=answers.get("name"),
        capability=answers.get("capability"),
        exclusive=mode in _EXCLUSIVE_MODES,
        vendor_data=traits,
        reading=Reading(total=answers.get("total")),
    )
    if is_instance(device):
        device = device._replace(alone="a process can use only one MIG instance")
    elif answers.get("instances") is not None:
        device = device._replace(divided="it is in MIG mode, so only its instances can be used")
    if mode == _PROHIBITED_MODE:
        fault = "its compute mode is prohibited; an administrator can allow it (nvidia-smi -c 0)"
        device = device.with_health(Condition.BROKEN, fault)
    if answers.get("integrated") or _UNIFIED_MODELS & words:
        return device.with_host_memory()._replace(integrated=True)
    return device


def devices_of(report: Message) -> list[Device]:
    """Return the GPU that NVML reports on, and then its MIG instances, without their use."""
    gpu, *instances = (described(answers, report["card"]) for answers in _parts_of(report))
    if not gpu.id:
        return [gpu.with_health(Condition.BROKEN, _lost(*report["errors"].get("id", ("no UUID", None))))]
    return [gpu, *instances]


def _parts_of(report: Message) -> list[Message]:
    answers = report["answers"]
    if "instances" in report["errors"]:  # It may be in MIG mode. Without its place on the bus, CUDA is asked.
        answers = {**answers, "pci": (None, None)}
    return [answers, *({**answers, **own, "parent": answers["id"]} for own in answers.get("instances") or ())]


def measured(known: Device, report: Message) -> Device:
    """Return a GPU or an instance with its share of the GPU's report, of which any part may be missing."""
    answers, parts = report["answers"], _parts_of(report)
    part = next((place for place, own in enumerate(parts) if own.get("id") == known.id), None)
    if part is None:  # It has been lost since, or divided anew.
        return known.with_reading(measured=False)
    device = known.updated_from(described(parts[part], known.number))._replace(vendor_data=known.vendor_data)
    if not device.fault:
        device = device._replace(health=_health(report))  # An instance is as healthy as its GPU.
    memory, listed = (answers[name][part] if name in answers else None for name in ("memory", "processes"))
    processes = tuple(map(DeviceProcess._make, listed or ()))
    device = device.with_reading(
        measured=bool(memory or device.reading.unified or device.fault or device.divided),
        load=answers.get("load"),
        display=answers.get("display", IS_WINDOWS or is_wsl() or None),  # There, NVML may not see a desktop.
        processes=processes,
        holds_cache=not _SYSTEM_MANAGED_MODELS.isdisjoint((device.name or "").split()),
        **(memory if memory and not device.reading.unified else {}),
    )
    # The Multi-Process Service holds an exclusive GPU in order to share it among its clients.
    is_exclusive = device.exclusive and not any(map(_is_like_mps_server, processes))
    return with_doubts(device._replace(exclusive=is_exclusive), report)


def _is_like_mps_server(process: DeviceProcess) -> bool:
    """Go by size, since a container is not told the names of the host's processes."""
    return not process.draws and process.memory is not None and process.memory <= _MPS_SERVER_MEMORY


def _health(report: Message) -> Health:
    answers = report["answers"]
    errors, (is_pending, has_failed) = answers.get("ecc"), answers.get("repair", (False, False))
    for text, code in report["errors"].values():
        if code == ERROR_GPU_IS_LOST:
            return health_from(_lost(text, code))
    if has_failed:
        return health_from("its memory could not be repaired; it needs service")
    if errors and is_pending:
        return health_from(f"{errors} uncorrected memory errors; it needs a reset")
    if recovery := _RECOVERIES.get(answers.get("recovery")):
        return health_from(f"its driver has met a fault, and asks for {recovery}")
    if is_pending:
        return Health(repair="a memory repair is pending")
    return Health(repair="it has had memory errors" if errors else None)


def _lost(error: str, code: int | None) -> str:
    if code == ERROR_NO_PERMISSION:
        return "forbidden: this user may not open it; check its permissions (on Linux, /dev/nvidia*)"
    return f"lost ({error}); it needs a reset or a reboot"


def has_plain_numbers(devices: Sequence[Device]) -> bool:
    """Say whether, in the order of the PCI bus, CUDA's integers should be nvidia-smi's."""
    whole = [device for device in devices if device.capability and not device.divided]
    buses = [bus for device in whole if (bus := traits_of(device).bus)]
    return 0 < len(buses) == len(devices) and buses == sorted(buses)


def has_one_model(devices: Sequence[Device]) -> bool:
    """Say whether CUDA's default order, fastest first, should be the bus's. Namesakes can differ."""
    facts = [(gpu.name, *traits_of(gpu).chip) for gpu in devices if gpu.id and not is_instance(gpu)]
    # An unknown value is no difference: a GPU in MIG mode does not tell its cores.
    return bool(facts) and all(len(set(values) - {None}) <= 1 for values in zip(*facts, strict=True))
