"""The machine's GPUs, each joined to its entry in the mask and to the ordinal that torch gives it.

Level Zero's core is asked under the caller's mask, so it opens no hidden GPU. Sysman tells of those.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import combinations

from ...system.children import Child, Children, Message, no_answer
from ..base import Scan
from ..device import Device, Inventory, Link
from . import masks, problems, sysman
from .ordinals import Unmatched, running_torch, torch_order
from .readings import parts_of, place_of, shown_device

CORE_WORKER = f"{__package__}.core_worker"

_MOST_ASKED_ENTRIES = 32  # Each costs a process.


def scan(wanted: Scan) -> Inventory:
    entries = masks.mask_entries()
    # What a plain index names follows from the order. Of any other entry, the driver is asked.
    to_ask = entries if entries and masks.plain_indices(entries) is None else []
    if len(to_ask) > _MOST_ASKED_ENTRIES:
        cause = f"it has over {_MOST_ASKED_ENTRIES} entries, and not all are indices"
        return Inventory(problem=problems.mistyped(cause))
    with Children() as children:
        listers = [_start_core(children, {}), *(_start_core(children, {masks.MASK: each}) for each in to_ask)]
        reader, readings = sysman.start(children, wanted.usage), sysman.Readings()
        managed, core, *alone = _first_answers(children, [reader, *listers], readings.note)
        if managed.get("hung") and wanted.usage:
            return Inventory(problem=problems.broken(managed))
        cards, by_entry = managed.get("cards", []), dict(zip(to_ask, alone, strict=True))
        shown = [shown_device(each, cards, _entry_of(each, by_entry)) for each in core.get("devices", ())]
        inventory = _with_ordinals(shown, _with_hidden(shown, cards), core)
        if not wanted.usage:
            return inventory
        to_measure = list(filter(wanted.measures, inventory.devices))
        inventory = inventory.updated(readings.measure(to_measure, children, reader, wanted))
    return inventory._replace(warnings=list(problems.warnings(inventory.visible)))


def _start_core(children: Children, variables: dict[str, str]) -> Child:
    return children.start(CORE_WORKER, bare=True).send({}, variables)


def _first_answers(
    children: Children, asked: Sequence[Child], note_later: Callable[[Message], None]
) -> list[Message]:
    answers: dict[Child, Message] = {}
    while len(answers) < len(asked) and (answer := children.receive()):
        child, message = answer
        if child in answers:
            note_later(message)
        answers.setdefault(child, message)
    return [answers.get(child, {"error": no_answer(), "hung": True}) for child in asked]


def _entry_of(fields: Message, by_entry: dict[str, Message]) -> str | None:
    entries = masks.mask_entries()
    if entries is None:
        return str(fields["position"])
    if (indices := masks.plain_indices(entries)) is not None:
        return str(indices[fields["position"]]) if fields["position"] < len(indices) else None
    for key in ("uuid", "address"):  # A card that is named tile by tile has a UUID of its own.
        naming = [
            entry
            for entry, answer in by_entry.items()
            if any(other[key] == fields[key] for other in answer.get("devices", ()))
        ]
        if naming:
            return ",".join(naming)
    return None


def _with_hidden(shown: Sequence[Device], cards: Sequence[Message]) -> list[Device]:
    """Add what only Sysman knows, and number all as the core does with no mask."""
    by_tile = os.environ.get(masks.HIERARCHY) != "COMPOSITE"
    # Two drivers may list one GPU.
    devices = list({device.id: device for device in reversed(shown)}.values())
    for card in cards:
        tiles = {place_of(device).tile for device in shown if place_of(device).card == card["uuid"]}
        if None not in tiles:
            parts = parts_of(card, by_tile or bool(tiles))
            devices += [part for part in parts if place_of(part).tile not in tiles]
    is_by_bus = os.environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER") == "1"
    devices.sort(key=lambda each: (each.integrated and not is_by_bus, place_of(each).address, each.id))
    return [device._replace(number=number) for number, device in enumerate(devices)]


def _with_ordinals(shown: Sequence[Device], known: Sequence[Device], core: Message) -> Inventory:
    try:
        order = [device.id for device in torch_order(shown, known)] if known else []
    except Unmatched as error:
        return Inventory(known, problem=problems.unmatched(str(error)))
    devices = [
        device._replace(ordinal=order.index(device.id), permitted=True) if device.id in order else device
        for device in known
    ]
    drops_integrated = any(device.integrated and device.id not in order for device in shown)
    return Inventory(
        devices,
        links=_links(devices),
        contexts=_contexts(order),
        problem=None if order else problems.none_shown(core, devices),
        why_so_few=problems.INTEGRATED_IS_LEFT_OUT if drops_integrated else None,
    )


def _links(devices: Sequence[Device]) -> dict[frozenset[str], Link]:
    tiles = [device for device in devices if place_of(device).tile is not None]
    return {
        frozenset((one.id, other.id)): Link.DIRECT
        for one, other in combinations(tiles, 2)
        if place_of(one).card == place_of(other).card
    }


def _contexts(order: Sequence[str]) -> dict[str, int | None]:
    """torch has one context for all GPUs, so the caller is on those where it holds memory."""
    reserved = getattr(running_torch(), "memory_reserved", None)
    held = {device_id: reserved(ordinal) for ordinal, device_id in enumerate(order)} if reserved else {}
    return {device_id: memory for device_id, memory in held.items() if memory}
