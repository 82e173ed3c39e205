"""The machine's GPUs, each joined to the ordinal that CUDA gives it in the caller."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from ...exceptions import warn
from ...system.children import Children, Message, ask
from ...system.host import torch_build
from ..device import Gpu
from . import problems
from .caller import StartedCuda, started_cuda
from .masks import MASK, ORDER, read_mask, rocm_entries
from .nvml import NvmlScan
from .probe import Prober


class Inventory(NamedTuple):
    gpus: list[Gpu]  # In nvidia-smi's order, the sick and the hidden ones too.
    links: dict[tuple[int, int], int]  # By pairs of NVML indices, the lower first. Lower is closer.
    contexts: dict[str, int]  # The GPUs on which the caller has a context, and its memory there.
    problem: str | None = None  # Why no GPU is visible, and the remedy.
    faulty: bool = False  # The problem is a fault, not the plain absence of a GPU.

    @property
    def visible(self) -> list[Gpu]:
        """The GPUs that have an ordinal, in that order."""
        return sorted((gpu for gpu in self.gpus if gpu.ordinal is not None), key=lambda gpu: gpu.ordinal or 0)

    @property
    def has_plain_numbers(self) -> bool:
        """Whether, under PCI_BUS_ID order, CUDA's integers are sure to be nvidia-smi's."""
        buses = [gpu.bus for gpu in self.gpus if gpu.bus and gpu.capability and not gpu.partitioned]
        return 0 < len(buses) == len(self.gpus) and buses == sorted(buses)

    @property
    def has_one_model(self) -> bool:
        """Whether CUDA's default order, fastest first, is the PCI order."""
        return len({gpu.name for gpu in self.gpus if gpu.uuid and not gpu.is_instance}) == 1

    def updated(self, gpus: Sequence[Gpu]) -> Inventory:
        by_uuid = {gpu.uuid: gpu for gpu in gpus if gpu.uuid}
        return self._replace(gpus=[by_uuid.get(gpu.uuid, gpu) for gpu in self.gpus])


def take_inventory(
    measure: bool,
    hidden_too: bool = False,
    hung: Sequence[Gpu] = (),
    meanwhile: Callable[[], None] | None = None,
) -> Inventory:
    """Ask the driver. `measure` adds usage and health, for the GPUs that the mask permits.

    GPUs that are known to have `hung` get only a moment. `meanwhile` runs while NVML starts.
    """
    started = started_cuda()
    if torch_build().hip:
        return _without_nvml(started, None)
    with Children() as children:
        scan = NvmlScan(children, measure, {gpu.nvml_index for gpu in hung})
        if meanwhile:
            meanwhile()
        known = scan.identities()
        if known:
            inventory = _number(Inventory(known, scan.links, {}), started)
            wanted = {gpu.nvml_index for gpu in inventory.gpus if measure and (hidden_too or gpu.permitted)}
            measured = scan.usage([index for index in wanted if index is not None])
    if scan.failure or not known:
        return _without_nvml(started, scan.failure or {})
    places = {gpu.uuid or gpu.nvml_index: gpu for gpu in measured}
    gpus = [with_place_of(gpu, places.get(gpu.uuid or gpu.nvml_index, gpu)) for gpu in inventory.gpus]
    return inventory._replace(gpus=gpus)


def with_place_of(old: Gpu, reading: Gpu) -> Gpu:
    return reading._replace(ordinal=old.ordinal, permitted=old.permitted)


def _number(inventory: Inventory, started: StartedCuda | None) -> Inventory:
    """Give out ordinals: by reading the mask where that is certain, else by asking CUDA."""
    mask, order = os.environ.get(MASK), os.environ.get(ORDER, "FASTEST_FIRST")
    in_pci_order = order == "PCI_BUS_ID" or (order == "FASTEST_FIRST" and inventory.has_one_model)
    reading = read_mask(mask, inventory.gpus)
    named = [gpu.uuid for gpu in reading.gpus]
    # Drivers are not known to agree on what follows a good entry and a bad one.
    certain = inventory.has_plain_numbers and in_pci_order and not (reading.flaw and named)
    answer: Message = {"devices": [{"uuid": uuid} for uuid in named]}
    if started:
        answer = {"devices": started.devices}
        if certain and named != [fields["uuid"] for fields in started.devices]:
            warn(f"{MASK} was changed after CUDA had started in this process, so the change has no effect.")
    elif not certain:
        answer = ask("cuda_worker", {})
    shown = {fields["uuid"]: fields for fields in answer.get("devices", ())}
    ordinals = {uuid: ordinal for ordinal, uuid in enumerate(shown)}

    # MIG instances hide each other and every whole GPU, but a job's own mask can still name those.
    numbers_hold = in_pci_order and all(gpu.uuid for gpu in inventory.gpus)
    trusted = not started and (mask is None or numbers_hold or mask.startswith(("GPU-", "MIG-")))
    extra = set(named) if trusted and any(gpu.partitioned for gpu in inventory.gpus) else set()
    gpus = [
        gpu._replace(
            ordinal=ordinals.get(gpu.uuid),
            permitted=gpu.uuid in shown
            or bool(gpu.uuid and not gpu.partitioned and {gpu.uuid, gpu.parent} & extra),
        )
        for gpu in inventory.gpus
    ]
    for uuid in shown.keys() - {gpu.uuid for gpu in gpus}:  # In a container, CUDA can know more.
        gpus.append(Gpu.from_fields({**shown[uuid], "ordinal": ordinals[uuid], "permitted": True}))
    inventory = inventory._replace(gpus=gpus, contexts=_contexts(started, list(shown)))
    if shown:
        return inventory
    if mask is not None and not named and "hung" not in answer:
        return inventory._replace(
            problem=problems.mask_problem(mask, reading.flaw), faulty=problems.is_mistyped(mask)
        )
    if "error" in answer:
        return inventory._replace(problem=problems.broken_driver(answer["error"]), faulty=True)
    causes = "; ".join(
        f"{gpu.label}: {gpu.fault or ('in MIG mode without instances' if gpu.partitioned else 'not listed')}"
        for gpu in gpus
    )
    under = "" if mask is None else f" under {MASK}={mask!r:.80}"
    problem = f"CUDA shows none of the GPUs{under} ({causes}). `anydevice doctor` says more."
    return inventory._replace(problem=problem, faulty=True)


def _without_nvml(started: StartedCuda | None, failure: Message | None) -> Inventory:
    """List through the CUDA driver, as on a Jetson, or, if `failure` is None, through ROCm's torch."""
    if started:
        answer: Message = {"devices": started.devices}
    elif failure and failure.get("hung"):
        answer = {}  # CUDA would cost a second deadline.
    else:
        answer = ask("rocm_worker" if failure is None else "cuda_worker", {})
    devices: list[dict[str, Any]] = answer.get("devices", [])
    uuids = [fields["uuid"] for fields in devices]
    if len(set(filter(None, uuids))) < len(uuids):
        uuids = [f"ROCM-{entry}" for entry in rocm_entries(len(uuids), physical=True)]
    gpus = [
        Gpu.from_fields({**fields, "uuid": uuids[ordinal], "ordinal": ordinal, "permitted": True})
        for ordinal, fields in enumerate(devices)
    ]
    inventory = Inventory(gpus, {}, _contexts(started, uuids))
    if not gpus:
        problem, faulty = (
            problems.rocm_problem(answer) if failure is None else problems.driver_problem(failure, answer)
        )
        return inventory._replace(problem=problem, faulty=faulty)
    if failure and failure.get("raised"):
        warn(
            f"NVML could not be read ({failure['error']}), so load and processes are unknown. "
            "Uninstall any old pynvml or nvidia-ml-py3, and reinstall nvidia-ml-py."
        )
    return inventory


def measure_by_probe(inventory: Inventory, claimed: Set[str]) -> Inventory:
    """Read the GPUs that NVML could not, through a context. Those that are claimed are left in peace."""
    unread = [gpu for gpu in inventory.visible if not gpu.measured and gpu.uuid not in claimed]
    with Prober() as prober:
        return inventory.updated(prober.probe(unread))


def _contexts(started: StartedCuda | None, uuids: list[str]) -> dict[str, int]:
    return {uuids[ordinal]: held for ordinal, held in started.contexts.items()} if started else {}
