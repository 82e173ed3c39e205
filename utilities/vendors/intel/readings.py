"""From what the workers report to `Device`s."""

from collections.abc import Sequence
from typing import NamedTuple

from ...system.children import Message
from ...units import MIB
from ..card_reader import with_doubts
from ..device import Device, DeviceProcess, Reading, dashed, health_from
from ..workers import level_zero as ze

_PREFIX = "XPU-"
_MOST_TILES = 4
_IDLE_MEMORY = 64 * MIB  # What the driver itself holds, or a process that has only listed the GPUs.
_DRAWING = ze.ZES_ENGINE_TYPE_FLAG_3D | ze.ZES_ENGINE_TYPE_FLAG_RENDER | ze.ZES_ENGINE_TYPE_FLAG_MEDIA
_LOST = ze.ZE_RESULT_ERROR_DEVICE_LOST, ze.ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET
_HIDDEN_USE = (
    "the driver does not say how much of its memory is in use; give the user CAP_PERFMON or update the "
    "driver, until `xpu-smi stats` shows it"
)


class Traits(NamedTuple):
    """What only Intel's side needs to know of a card or a tile: a device's `vendor_data`."""

    address: tuple[int, ...] = ()  # On the PCI bus.
    tile: int | None = None  # None for a whole card.
    driver: int | None = None  # Which of Level Zero's drivers shows it, if one does.
    entry: str | None = None  # What the mask calls it.
    largest_allocation: int | None = None


def traits_of(device: Device) -> Traits:
    return device.vendor_data or Traits()


def uuid_of(device: Device) -> bytes:
    return bytes.fromhex(device.id.removeprefix(_PREFIX).replace("-", ""))


def is_same_card(one: Message, other: Message) -> bool:
    return bool(
        one["uuid"][:-1] == other["uuid"][:-1] or (one["address"] and one["address"] == other["address"])
    )


def shown_device(fields: Message, cards: Sequence[Message], entry: str | None) -> Device:
    """Return a device that the core lists, joined to its card. Sysman's order says nothing of the core's."""
    uuid, address = fields["uuid"], fields["address"]
    traits = Traits(address, driver=fields["driver"], entry=entry, largest_allocation=fields["limit"])
    for card in cards:
        if is_same_card(card, fields):
            # Under a mask a tile poses as a card. Only its UUID, which ends in its number plus 1, tells.
            tile = uuid[-1] - 1 if card["tiles"] > 1 and uuid[-1] else None
            traits = traits._replace(address=card["address"] or address, tile=tile)
            return _device(uuid, fields, traits, card["tiles"], card["index"])
    return _device(uuid, fields, traits, _MOST_TILES, None)


def parts_of(card: Message, by_tile: bool) -> list[Device]:
    """Return the devices that the core would make of a card."""
    uuids: dict[int | None, bytes] = {None: card["uuid"]}
    if card["tiles"] > 1 and by_tile:
        uuids = {tile: card["uuid"][:-1] + bytes([tile + 1]) for tile in range(card["tiles"])}
    return [
        _device(uuid, card, Traits(card["address"], tile), card["tiles"], card["index"])
        for tile, uuid in uuids.items()
    ]


def measured(device: Device, report: Message) -> Device:
    """Return the device with its share of its card's report, of which any part may be missing."""
    answers, tile = report["answers"], traits_of(device).tile
    modules = [module for module in answers.get("memory", ()) if tile in (None, module[0])]
    loads = [load for on, load in answers.get("load", ()) if tile in (None, on) and load is not None]
    health = max((module[3] for module in modules), default=0)
    wants_repair = answers.get("reset") or health == ze.ZES_MEM_HEALTH_DEGRADED
    repair = "it has a repair pending" if wants_repair else None
    device = device._replace(health=health_from(_fault(device, report, health), repair)).with_reading(
        measured=True, load=max(loads, default=None), processes=_processes(answers, tile), doubt=None
    )
    size, free = sum(module[1] for module in modules), sum(module[2] for module in modules)
    if device.integrated:
        device = device.with_host_memory()
    elif free < size:
        device = device.with_reading(total=size, used=size - free, free=free, estimated=False)
    else:
        # The driver always holds something. Some kernels call everything free to a user without CAP_PERFMON.
        # Sysman may list only the user's own processes, and a probe cannot measure.
        failure = report["errors"].get("memory")
        doubt = (
            f"its memory could not be read ({failure[0]}); see `xpu-smi stats`" if failure else _HIDDEN_USE
        )
        device = device.with_reading(used=None, free=None, doubt=doubt)
        if size:
            listed = sum(process.memory or 0 for process in device.reading.processes)
            device = device.with_reading(total=size, free=max(0, size - listed), estimated=True)
    return with_doubts(device, report)


def reset_advice(device: Device) -> str:
    """xpu-smi numbers cards, not tiles, so only the address is sure to name the right one."""
    address = traits_of(device).address
    name = "{:04x}:{:02x}:{:02x}.{:x}".format(*address) if address else "ADDRESS"
    return f"reset it (xpu-smi config -d {name} --reset) or reboot"


def _device(uuid: bytes, fields: Message, traits: Traits, tiles: int, card: int | None) -> Device:
    # Jobs may differ in ZE_FLAT_DEVICE_HIERARCHY, so one may claim a card while another asks for its tile.
    endings = [0] if uuid[-1] else range(1, tiles + 1)
    return Device(
        id=_PREFIX + dashed(uuid),
        accelerator="xpu",
        name=fields["name"],
        integrated=fields["integrated"],
        overlaps=tuple(_PREFIX + dashed(uuid[:-1] + bytes([each])) for each in endings) if tiles > 1 else (),
        reading=Reading(total=fields.get("total"), unified=fields["integrated"]),
        card=card,  # Its place in Sysman's list.
        vendor_data=traits,
    )


def _processes(answers: Message, tile: int | None) -> tuple[DeviceProcess, ...]:
    processes = []
    for pid, memory, engines in answers.get("processes", ()):
        draws, computes = bool(engines & _DRAWING), bool(engines & ze.ZES_ENGINE_TYPE_FLAG_COMPUTE)
        # Sysman lists whoever has the card open, as every search does for a moment.
        if draws or computes or memory > _IDLE_MEMORY:
            processes.append(DeviceProcess(pid, memory or None, draws, computes or not draws))
    used = {on: size - free for on, size, free, _ in answers.get("memory", ())}
    if tile is None or not used.get(tile):
        return tuple(processes)
    # Processes are listed by card, and memory by tile.
    in_use = [on for on in used if used[on] > _IDLE_MEMORY]
    if tile not in in_use:
        return ()
    return tuple(process if in_use == [tile] else process._replace(memory=None) for process in processes)


def _fault(device: Device, report: Message, health: int) -> str | None:
    for text, code in report["errors"].values():
        if code in _LOST:
            return f"lost ({text}); {reset_advice(device)}"
    if report["answers"].get("reset", 0) & ze.ZES_RESET_REASON_FLAG_WEDGED:
        return f"the kernel has declared it wedged; {reset_advice(device)}"
    if health in (ze.ZES_MEM_HEALTH_CRITICAL, ze.ZES_MEM_HEALTH_REPLACE):
        return "its memory is failing; see what `xpu-smi health -l` says"
    return None
