"""NVIDIA's GPUs, each joined to the ordinal that CUDA gives it in the caller.

What a search on a healthy machine does not need is imported on use.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ...system.children import Children, Message
from ...system.host import has_library
from ..base import Finding, Monitor, ProbeResult, Scan, Vendor, warn_of_late_mask
from ..card_reader import RUNTIME_WORKER, WORKERS, CardReader, monitor_cards
from ..device import Condition, Device, Inventory, Link
from .cuda import LIBRARY, ask_cuda, cuda_request, driver_folder, started_cuda
from .masks import FASTEST_FIRST, MASK, NO_DEVICE, ORDER, PCI_BUS_ID, UUID_PREFIXES, read_mask
from .readings import (
    described,
    devices_of,
    has_one_model,
    has_plain_numbers,
    is_instance,
    measured,
    traits_of,
)

_EVERY_INDEX = ",".join(map(str, range(64)))  # CUDA reads a mask as far as it has GPUs.
_MIG_HIDES_DEVICES = "MIG is the cause: a process that sees one MIG instance may see no other device."
_RESET_REMEDY = f"reset it, or hide it with {MASK}"


class Nvidia(Vendor):
    name = "NVIDIA"
    accelerator = "cuda"
    runtime = "CUDA"
    masks = (MASK,)
    scan_worker = f"{WORKERS}.nvml"
    probe_worker = RUNTIME_WORKER

    # CUDA promises no order among cards of one model, and the Multi-Process Service can renumber them.
    _trusts_numbers = True
    _has_seen_gpus = False

    def seems_present(self) -> bool:
        has_libraries = has_library(LIBRARY) or has_library("libnvidia-ml.so.1") or bool(driver_folder())
        return has_libraries or os.path.exists("/proc/driver/nvidia")

    def has_started(self) -> bool:
        return super().has_started() or started_cuda() is not None

    def scan(self, wanted: Scan) -> Inventory:
        request = {"folder": driver_folder(), "rounds": int(wanted.usage), "unread": set(wanted.unread)}
        with Children() as children:
            reader = CardReader(children, self.scan_worker, request, wanted.patience)
            started, opening = started_cuda(), reader.opening()
            known = _identified(reader, range(opening.get("count", 0)))
            # The NVML of JetPack 6 gives a bare UUID, and no memory, load or processes. CUDA tells more.
            if any(device.id and not device.id.startswith(UUID_PREFIXES) for device in known):
                known, opening = [], {"error": "it is a Jetson's", "absent": True}
            if known:
                inventory = _with_ordinals(known, started, wanted.exact, self._trusts_numbers)
                to_read = [each for each in inventory.devices if each.id and wanted.measures(each)]
                inventory = inventory.updated(reader.measure(to_read, measured, lambda _: _RESET_REMEDY))
                inventory = inventory._replace(links=_links(reader.reports))
            else:
                inventory = _without_nvml(opening, started, wanted, self._has_seen_gpus)
        self._has_seen_gpus |= bool(inventory.devices)
        return inventory

    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, ProbeResult]:
        """A probe finds its GPU by the number that a job or the caller would use, and so tests that too."""
        questions = [(cuda_request(probe=each.id), self._variables_for_probe(each)) for each in devices]
        answered = list(zip(devices, children.ask_each(self.probe_worker, *questions), strict=True))
        if any(self._order_of(device) and "unlisted" in answer for device, answer in answered):
            self._trusts_numbers = False
            return {device.id: ProbeResult(Condition.UNTRIED) for device in devices}
        if not any("error" in answer for _, answer in answered):
            return {device.id: ProbeResult.of(answer) for device, answer in answered}
        from .problems import probe_result

        return {device.id: probe_result(device, answer) for device, answer in answered}

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        # Integers where they cannot mislead, since some frameworks call int() on the mask.
        if devices and all(map(self._order_of, devices)):
            return {MASK: ",".join(str(device.number) for device in devices), ORDER: PCI_BUS_ID}
        is_only_gpu = len(devices) == len(inventory.devices) == 1
        if is_only_gpu and devices[0].number is None and not is_instance(devices[0]):
            return {MASK: os.environ.get(MASK, "0")}  # A Jetson's GPU need not answer to a UUID.
        return {MASK: ",".join(device.id for device in devices) or NO_DEVICE}

    def standalone_mask(self, inventory: Inventory, devices: Sequence[Device]) -> str:
        variables = self.job_environment(inventory, devices)
        if ORDER in variables and not has_one_model(inventory.devices):
            return ",".join(device.id for device in devices)
        return variables[MASK]

    def cache_key(self) -> object:
        return super().cache_key(), os.environ.get(ORDER), self._trusts_numbers

    def monitor(self, devices: Sequence[Device], children: Children, pause: float = 0) -> Monitor | None:
        request = {"folder": driver_folder(), "rounds": 1, "pause": pause}
        return monitor_cards(devices, measured, children, self.scan_worker, request)

    def with_torch_problems(self, inventory: Inventory) -> Inventory:
        from .torch_fit import torch_problem

        return inventory.updated(
            device._replace(torch_problem=problem)
            for device in inventory.devices
            if device.permitted and (problem := torch_problem(device))
        )

    def check(self, inventory: Inventory) -> Iterator[Finding]:
        from .problems import check

        yield from super().check(inventory)
        yield from check(inventory)

    def _order_of(self, device: Device) -> str | None:
        return traits_of(device).order if self._trusts_numbers else None

    def _variables_for_probe(self, device: Device) -> dict[str, str]:
        if order := self._order_of(device):
            return {MASK: str(device.number), ORDER: order}
        # A Jetson's GPU need not answer to its UUID in a mask. The worker finds it anyway.
        return {} if device.number is None and device.integrated else {MASK: device.id}


def _identified(reader: CardReader, indices: range) -> list[Device]:
    reader.wait(indices)
    known = []
    for index in indices:
        if silence := reader.hung.get(index):
            known.append(Device(number=index).with_health(Condition.HUNG, f"{silence}; {_RESET_REMEDY}"))
        else:
            known += devices_of(reader.reports[index])
    return known


def _links(reports: dict[int, Message]) -> dict[frozenset[str], Link]:
    ids = {index: report["answers"].get("id") for index, report in reports.items()}
    return {
        frozenset((ids[index], ids[peer])): Link[name]
        for index, report in reports.items()
        for peer, name in report["answers"].get("links", {}).items()
    }


def _with_ordinals(
    known: list[Device], started: Message | None, exact: bool, trusts_numbers: bool
) -> Inventory:
    """Give out ordinals: by reading the mask where CUDA's order can be foreseen, else by asking CUDA."""
    mask, order = os.environ.get(MASK), os.environ.get(ORDER, FASTEST_FIRST)
    named_devices, flaw = read_mask(mask, known)
    named, by_uuid = [device.id for device in named_devices], (mask or "").startswith(UUID_PREFIXES)
    is_by_bus = order == PCI_BUS_ID or (order == FASTEST_FIRST and has_one_model(known))
    has_numbers = trusts_numbers and has_plain_numbers(known)
    can_guess = has_numbers and is_by_bus and _is_mask_foreseeable(known, named, flaw)
    guesses = can_guess and (by_uuid or len(known) == 1 or not exact)
    answer = started or ({"devices": [{"id": uuid} for uuid in named]} if guesses else ask_cuda())
    shown = [fields["id"] for fields in answer.get("devices", ())]

    differs = shown != named if can_guess else len(shown) != len(named)
    is_mask_late = bool(started and differs and mask is not None)
    if is_mask_late and can_guess:
        warn_of_late_mask([MASK], "CUDA")
    if has_numbers and (is_mask_late or not differs):
        known = _numbered_under(order if is_by_bus else PCI_BUS_ID, known)
    has_mig = any(device.divided for device in known)
    is_read_rightly = mask is None or by_uuid or (is_by_bus and all(device.id for device in known))
    reachable = _reachable_by_a_job(known, named) if has_mig and is_read_rightly and not started else set()
    inventory = Inventory(
        _numbered(known, answer, reachable),
        contexts=_contexts(answer),
        why_so_few=_MIG_HIDES_DEVICES if has_mig else None,
    )
    if shown:
        return inventory
    from .problems import none_shown

    return inventory._replace(problem=none_shown(inventory.devices, answer))


def _is_mask_foreseeable(known: Sequence[Device], named: Sequence[str], flaw: str | None) -> bool:
    has_cuda = traits_of(known[0]).cuda_version is not None  # Else NVML has found no CUDA library.
    return has_cuda and not (flaw and named)  # Drivers may differ on what follows a good entry and a bad one.


def _numbered_under(order: str, known: Sequence[Device]) -> list[Device]:
    """Note the order under which a mask can name these devices by NVML's numbers."""
    return [each._replace(vendor_data=traits_of(each)._replace(order=order)) for each in known]


def _numbered(known: Sequence[Device], answer: Message, reachable: set[str]) -> list[Device]:
    shown = answer.get("devices", ())
    ordinals = {fields["id"]: ordinal for ordinal, fields in enumerate(shown)}
    # CUDA can know devices that NVML does not: in a container, or if NVML fails to tell their UUIDs.
    ids = [device.id for device in known]
    unknown = [described(fields) for fields in shown if fields["id"] not in ids]
    if len(unknown) >= ids.count(""):
        known = [device for device in known if device.id]
    return [
        device._replace(ordinal=ordinals.get(device.id), permitted=device.id in ordinals.keys() | reachable)
        for device in (*known, *unknown)
    ]


def _contexts(answer: Message) -> dict[str, int | None]:
    return {answer["devices"][ordinal]["id"]: held for ordinal, held in answer.get("contexts", {}).items()}


def _reachable_by_a_job(known: Sequence[Device], named: Sequence[str]) -> set[str]:
    """A MIG instance hides every other device from a process, but a job's own mask can still name those."""
    return {
        device.id
        for device in known
        if device.id and not device.divided and (device.id in named or traits_of(device).parent in named)
    }


def _without_nvml(nvml: Message, started: Message | None, wanted: Scan, has_seen_gpus: bool) -> Inventory:
    """List through the CUDA driver, as on a Jetson. The search then measures each device by a probe."""
    answer = started or ({} if nvml.get("hung") else ask_cuda())  # CUDA would cost a second deadline.
    if not answer.get("devices"):
        from .problems import without_nvml

        return Inventory(problem=without_nvml(nvml, answer, has_seen_gpus))
    unmasked = ask_cuda({MASK: _EVERY_INDEX}) if wanted.hidden_too and MASK in os.environ else {}
    known = [described(fields) for fields in unmasked.get("devices", ())]
    return Inventory(_numbered(known, answer, set()), contexts=_contexts(answer))
