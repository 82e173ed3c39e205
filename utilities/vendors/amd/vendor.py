"""AMD's GPUs, each joined to the ordinal that HIP gives it in the caller."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from importlib.util import find_spec

from ...exceptions import warn
from ...system.children import Children, Message
from ...system.host import IS_WINDOWS, is_wsl, torch_build
from ...units import parse_version
from ..base import NOTE, Finding, Monitor, ProbeResult, Scan, Vendor, warn_of_late_mask
from ..card_reader import RUNTIME_WORKER, WORKERS, CardReader, monitor_cards
from ..device import Condition, Device, Inventory
from ..problem import Problem
from . import hip, kfd, masks, problems
from .masks import CUDA_MASK, HIP_MASK, NO_DEVICE, ROCR_MASK
from .readings import (
    RESET_REMEDY,
    describe_nodes,
    described_by_hip,
    is_integrated,
    links_between,
    measured,
    traits_of,
)

_EVERY_INDEX = ",".join(map(str, range(128)))  # HIP reads a mask as far as it has GPUs.


class Amd(Vendor):
    name = "AMD"
    accelerator = "cuda"
    runtime = "ROCm"
    masks = (HIP_MASK, CUDA_MASK, ROCR_MASK)
    scan_worker = f"{WORKERS}.amdgpu"
    probe_worker = RUNTIME_WORKER

    def seems_present(self) -> bool:
        if IS_WINDOWS or is_wsl() or torch_build().hip:
            return True
        nodes = kfd.read_nodes()
        # Most Ryzens have graphics. Without ROCm, their owner means to compute on another card, or the CPU.
        return not all(map(is_integrated, nodes)) or (bool(nodes) and hip.has_hip())

    def has_started(self) -> bool:
        return (bool(torch_build().hip) and super().has_started()) or hip.started_hip() is not None

    def scan(self, wanted: Scan) -> Inventory:
        nodes = kfd.read_nodes()
        usable = kfd.usable_nodes(nodes)
        known = describe_nodes(nodes, usable)
        inventory = Inventory(list(known.values()), links_between(known))
        if nodes and not usable:
            return inventory._replace(problem=problems.no_access(nodes))
        with Children() as children:
            inventory = _with_ordinals(inventory, [known[node] for node in usable], children)
            to_read = [each for each in inventory.devices if each.card and wanted.measures(each)]
            if not to_read or children.seconds_left <= 0:  # A HIP that hung has used up the deadline.
                return inventory
            reader = CardReader(children, self.scan_worker, _request_for(to_read), wanted.patience)
            reader.opening()
            return inventory.updated(reader.measure(to_read, measured, lambda _: RESET_REMEDY))

    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, ProbeResult]:
        """Each probe runs under a job's masks. ROCr's keeps a sick neighbour out of the runtime's start."""
        questions = [
            (hip.hip_request(probe=traits_of(each).address), self.job_environment(Inventory(), [each]))
            for each in devices
        ]
        answers = children.ask_each(self.probe_worker, *questions)
        return {device.id: _result_of(answer) for device, answer in zip(devices, answers, strict=True)}

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        """ROCr's mask fences the job, so that a launcher in it can narrow CUDA's for each of its workers."""
        build = torch_build()
        if not devices:
            # Without HIP's mask, torch counts each entry of ROCr's as a GPU. Windows has no ROCr.
            # Elsewhere it is there for Ray, and empty, or torchrun would share it out in place of CUDA's.
            return {ROCR_MASK: NO_DEVICE, HIP_MASK: NO_DEVICE if build.hip or IS_WINDOWS else ""}
        entries = [entry for device in devices if (entry := traits_of(device).rocr_entry)]
        if len(entries) < len(devices):  # Without the kernel's files, only HIP's numbers are known.
            fence, indices = {}, self.standalone_mask(inventory, devices)
        else:
            fence, indices = {ROCR_MASK: ",".join(entries)}, ",".join(map(str, range(len(devices))))
        if masks.has_nvidias_driver():  # CUDA's mask has to hide NVIDIA's GPUs.
            return {**fence, HIP_MASK: indices, CUDA_MASK: NO_DEVICE}
        # HIP's mask overrides CUDA's, so where there are GPUs to share out it is set only if it must be.
        needs_hip_mask = (
            len(devices) == 1
            or HIP_MASK in os.environ
            or (build.hip and parse_version(build.version) < (2, 5))  # It counts by that mask alone.
            or find_spec("ray")  # Its import fails under ROCr's mask alone.
        )
        return {**fence, CUDA_MASK: indices, **({HIP_MASK: indices} if needs_hip_mask else {})}

    def standalone_mask(self, inventory: Inventory, devices: Sequence[Device]) -> str:
        return ",".join(traits_of(device).hip_entry or NO_DEVICE for device in devices) or NO_DEVICE

    def monitor(self, devices: Sequence[Device], children: Children, pause: float = 0) -> Monitor | None:
        request = _request_for(devices) | {"pause": pause}
        return monitor_cards(devices, measured, children, self.scan_worker, request)

    def empty_cache(self, ordinals: Collection[int]) -> None:
        if torch_build().hip:  # Under another build, torch's "cuda" is NVIDIA's.
            super().empty_cache(ordinals)

    def check(self, inventory: Inventory) -> Iterator[Finding]:
        if inventory.problem and inventory.problem.masked and masks.is_meant_for_nvidia():
            return iter([Finding("mask", NOTE, str(inventory.problem))])
        return super().check(inventory) if inventory.problem else problems.check(inventory)


def _request_for(devices: Sequence[Device]) -> Message:
    nodes: dict[str, list[str]] = {}
    for device in devices:
        nodes.setdefault(device.card, []).append(traits_of(device).gpu_id)
    return {"only": list(nodes), "nodes": nodes, "rounds": 1}


def _result_of(answer: Message) -> ProbeResult:
    if not answer.get("absent") or torch_build().hip:
        return ProbeResult.of(answer)
    # The job may bring its own HIP, as in a container.
    warn("HIP was not found, so AMD's GPUs are judged by the kernel's files, without a probe.")
    return ProbeResult(
        Condition.PROVEN, "the kernel does not tell its use; install ROCm, so that a probe can"
    )


def _with_ordinals(inventory: Inventory, usable: Sequence[Device], children: Children) -> Inventory:
    left, flaw = masks.read_rocr_mask(os.environ.get(ROCR_MASK), _uuids(usable))
    listed, problem = _listed_by_hip([usable[index] for index in left], usable, children)
    listed = [
        device._replace(vendor_data=traits_of(device)._replace(hip_entry=str(index)))
        for index, device in enumerate(listed)
    ]
    indices, hips_flaw = masks.read_hip_mask(os.environ.get(masks.hip_mask_name()), _uuids(listed))
    # On Windows, HIP keeps its own order whatever the mask's.
    visible = [listed[index] for index in (sorted(indices) if IS_WINDOWS else indices)]
    if started := hip.started_hip():
        expected, visible = visible, _recognised(started["devices"], [*listed, *inventory.devices])
        contexts = {visible[ordinal].id: memory for ordinal, memory in started["contexts"].items()}
        inventory = inventory._replace(contexts=contexts)
        if visible != expected:
            warn_of_late_mask(Amd.masks, "HIP")
    numbered = [device._replace(ordinal=ordinal, permitted=True) for ordinal, device in enumerate(visible)]
    return inventory._replace(
        devices=list({device.id: device for device in (*inventory.devices, *listed, *numbered)}.values()),
        problem=None if visible else problem or problems.masked(hips_flaw if listed else flaw),
        why_so_few=problems.UNKNOWN_TO_ROCM if len(left) > len(listed) else None,
    )


def _uuids(devices: Sequence[Device]) -> list[str]:
    return [traits_of(device).uuid for device in devices]


def _listed_by_hip(
    left: list[Device], usable: Sequence[Device], children: Children
) -> tuple[list[Device], Problem | None]:
    """Return what HIP would number without a mask of its own. `left` is what ROCr's mask leaves."""
    # ROCm passes over a GPU whose instruction set it does not know, and the numbers of later ones shift.
    if len({device.architecture for device in usable}) == 1:
        return left, None
    answer = hip.ask_hip(children, {HIP_MASK: _EVERY_INDEX})
    if usable and answer.get("absent"):
        return left, None
    if not answer.get("devices"):
        return [], problems.hip_shows_none(answer, bool(usable))
    return _recognised(answer["devices"], usable), None


def _recognised(reported: Sequence[Message], known: Sequence[Device]) -> list[Device]:
    """Return the known device for each that HIP reports, or else one made from HIP's own description."""
    found: dict[str, Device] = {}
    for fields in reported:
        matches = [each for each in known if traits_of(each).address == fields["id"] and each.id not in found]
        device = matches[0] if matches else described_by_hip(fields, reported)
        found[device.id] = device
    return list(found.values())
