"""Intel's GPUs, each joined to its entry in the mask and to the ordinal that torch gives it.

Level Zero's core is asked under the caller's mask, so as not to open a hidden GPU. Sysman tells of those.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import combinations

from ...system.children import Children, Message
from ..base import Finding, Monitor, ProbeResult, Scan, Vendor
from ..card_reader import WORKERS, CardReader, monitor_cards
from ..device import Device, Inventory, Link
from ..problem import Problem
from ..torch_state import may_have_loaded
from ..workers.level_zero import LIBRARY, Loader
from ..workers.library import DriverError
from . import masks, problems
from .masks import EVERY_DEVICE, HIERARCHY, MASK, NO_DEVICE, SELECTOR, selector_keeps
from .readings import is_same_card, measured, parts_of, reset_advice, shown_device, traits_of, uuid_of
from .torch_xpu import Unmatched, running_torch, spans_drivers, torch_order

_CORE_WORKER, _SYSMAN_WORKER = f"{WORKERS}.ze_core", f"{WORKERS}.sysman"
# The driver takes an empty mask for none. The other variable would ask for Sysman's older form.
_SYSMAN_VARIABLES = {MASK: "", "ZES_ENABLE_SYSMAN": "0"}
_ROUNDS = 2  # Load takes two readings.
_LOAD_SECONDS = 0.1  # The engines' counters are not renewed more often.
_TWO_DRIVERS = (
    f"The Intel GPUs belong to two drivers, so an index in {MASK} would give a job one of each. "
    f"Use torch 2.7 or later, which keeps to one driver, or choose one with {SELECTOR}."
)


class Intel(Vendor):
    name = "Intel"
    accelerator = "xpu"
    runtime = "torch.xpu"
    masks = (MASK, SELECTOR)
    probe_worker = _CORE_WORKER

    def has_started(self) -> bool:
        return super().has_started() or (may_have_loaded("libze_loader") and _has_drivers())

    def scan(self, wanted: Scan) -> Inventory:
        request = {"rounds": _ROUNDS if wanted.usage else 0, "pause": _LOAD_SECONDS}
        with Children() as children:
            reader = CardReader(children, _SYSMAN_WORKER, request, wanted.patience, _SYSMAN_VARIABLES)
            core, unmasked = _ask_core(wanted.hidden_too or masks.plain_indices() is None, children)
            opening = reader.opening()
            cards = _cards(reader, range(opening.get("count", 0)))
            shown = [shown_device(each, cards, _entry_of(each, unmasked)) for each in core.get("devices", ())]
            others = [shown_device(each, cards, str(each["position"])) for each in unmasked]
            inventory = _with_ordinals(shown, _with_hidden(shown, others, cards), core)
            to_read = list(filter(wanted.measures, inventory.devices))
            read = reader.measure(
                to_read, measured, lambda each: f"{reset_advice(each)}, or hide it with {MASK}"
            )
        no_report = {"answers": {}, "errors": {"memory": (opening.get("error", "Sysman lacks it"), None)}}
        return inventory.updated(
            [*read, *(measured(each, no_report) for each in to_read if each.card is None)]
        )

    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, ProbeResult]:
        """Each probe runs under the mask that a job would get, and so proves that too."""
        questions = [({"probe": uuid_of(each)}, {MASK: _mask_for([each])}) for each in devices]
        answers = children.ask_each(_CORE_WORKER, *questions)
        return {device.id: ProbeResult.of(answer) for device, answer in zip(devices, answers, strict=True)}

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        """The job has them in the driver's order: no mask of Intel's changes that."""
        # An inherited selector would index the job's devices, no longer the caller's.
        selector = {} if selector_keeps(len(devices)) else {SELECTOR: EVERY_DEVICE}
        return {MASK: _mask_for(devices), **selector}

    def standalone_mask(self, inventory: Inventory, devices: Sequence[Device]) -> str:
        if not selector_keeps(len(devices)):
            raise ValueError(
                f"No value of {MASK} is right under {SELECTOR}={os.environ[SELECTOR]!r:.80}, which would "
                f"choose again among its GPUs. Use `anydevice run`, or limit the GPUs with {MASK} instead."
            )
        return _mask_for(devices)

    def cache_key(self) -> object:
        return super().cache_key(), os.environ.get(HIERARCHY)

    def monitor(self, devices: Sequence[Device], children: Children, pause: float = 0) -> Monitor | None:
        request = {"rounds": _ROUNDS, "pause": pause}
        return monitor_cards(devices, measured, children, _SYSMAN_WORKER, request, _SYSMAN_VARIABLES)

    def check(self, inventory: Inventory) -> Iterator[Finding]:
        return super().check(inventory) if inventory.problem else problems.check(inventory)


def _has_drivers() -> bool:
    """Level Zero's loader lists no driver until something has started it."""
    try:
        return bool(Loader(LIBRARY, only_if_loaded=True).handles("zeDriverGet"))
    except (OSError, DriverError):
        return False


def _mask_for(devices: Sequence[Device]) -> str:
    # A device has no entry if the mask was narrowed after torch had started on it.
    in_order = sorted(devices, key=lambda device: device.number or 0)
    return ",".join(traits_of(device).entry or str(device.number) for device in in_order) or NO_DEVICE


def _ask_core(unmasked_too: bool, beside: Children) -> tuple[Message, list[Message]]:
    """Return the core's answer, and its devices with no mask. The time counts against `beside` too."""
    own = os.environ.get(MASK, "")
    values = [own, ""] if unmasked_too and own else [own]
    with Children() as children:
        answers = children.ask_each(_CORE_WORKER, *(({}, {MASK: value}) for value in values))
        beside.seconds_left = children.seconds_left
    return answers[0], [] if values[-1] else answers[-1].get("devices", [])


def _cards(reader: CardReader, indices: range) -> list[Message]:
    reader.wait(indices)
    return [
        {**answers["details"], "address": answers.get("address", ()), "index": index}
        for index, report in reader.reports.items()
        if "details" in (answers := report["answers"])
    ]


def _entry_of(fields: Message, unmasked: Sequence[Message]) -> str | None:
    """Return what a job's mask has to call a device that the core shows."""
    if (indices := masks.plain_indices()) is not None:
        return str(indices[fields["position"]]) if fields["position"] < len(indices) else None
    if whole := [each for each in unmasked if each["uuid"] == fields["uuid"]]:
        return str(whole[0]["position"])
    # The mask has made it of a card's tiles, by entries of the form card.tile.
    cards = [str(each["position"]) for each in unmasked if is_same_card(each, fields)]
    return ",".join(entry for entry in masks.mask_entries() if entry.partition(".")[0] in cards) or None


def _with_hidden(
    shown: Sequence[Device], unmasked: Sequence[Device], cards: Sequence[Message]
) -> list[Device]:
    """Add what the mask hides and what only Sysman knows, and number all as the core does with no mask."""
    by_tile = os.environ.get(HIERARCHY) != "COMPOSITE"
    covered = {other for device in shown for other in device.overlaps}
    # Two drivers may list one GPU.
    listed = list(
        {each.id: each for each in reversed([*shown, *unmasked]) if each.id not in covered}.values()
    )
    devices = list(listed)
    for card in cards:
        tiles = {traits_of(device).tile for device in listed if device.card == card["index"]}
        if None not in tiles:
            parts = parts_of(card, by_tile or bool(tiles))
            devices += [part for part in parts if traits_of(part).tile not in tiles]
    is_by_bus = os.environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER") == "1"
    devices.sort(key=lambda each: (each.integrated and not is_by_bus, traits_of(each).address, each.id))
    return [device._replace(number=number) for number, device in enumerate(devices)]


def _with_ordinals(shown: Sequence[Device], known: Sequence[Device], core: Message) -> Inventory:
    try:
        order = [device.id for device in torch_order(shown, known)] if known else []
    except Unmatched as error:
        return Inventory(known, problem=problems.unmatched(str(error)))
    if spans_drivers([each for each in shown if each.id in order]):
        return Inventory(known, problem=Problem(_TWO_DRIVERS, broken=True))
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
    tiles = [device for device in devices if traits_of(device).tile is not None]
    return {
        frozenset((one.id, other.id)): Link.DIRECT
        for one, other in combinations(tiles, 2)
        if one.card == other.card
    }


def _contexts(order: Sequence[str]) -> dict[str, int | None]:
    """torch has one context for all GPUs, so the caller is on those where it holds memory."""
    reserved = getattr(running_torch(), "memory_reserved", None)
    held = {device_id: reserved(ordinal) for ordinal, device_id in enumerate(order)} if reserved else {}
    return {device_id: memory for device_id, memory in held.items() if memory}
