"""AMD GPUs, as a ROCm build of torch shows them in a child."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ...system.children import Children, Message, ask
from ...system.host import torch_build
from ..base import Scan, Vendor
from ..device import Device, Inventory, Problem, ProblemKind
from ..probing import Outcome, collect_outcomes
from ..torch_state import started_torch

_WORKER = "anydevice.accelerators.rocm_worker"
_CUDA_MASK, _HIP_MASK, _ROCR_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


class Amd(Vendor):
    name = "AMD"
    accelerator = "cuda"
    runtime = "ROCm"
    masks = (_CUDA_MASK, _HIP_MASK, _ROCR_MASK)

    def seems_present(self) -> bool:
        return bool(torch_build().hip)

    def scan(self, wanted: Scan) -> Inventory:
        cuda = started_torch(self.accelerator)
        answer = {"devices": describe(cuda)} if cuda else ask(_WORKER, {})
        found = answer.get("devices", [])
        ids = [fields["id"] for fields in found]
        if len(set(filter(None, ids))) < len(ids):
            ids = [f"ROCM-{entry}" for entry in _mask_entries(len(ids), physical=True)]
        devices = [
            Device(**{**fields, "id": ids[ordinal]}, ordinal=ordinal, permitted=True)
            for ordinal, fields in enumerate(found)
        ]
        held = {ids[ordinal]: cuda.memory_reserved(ordinal) for ordinal in range(len(ids)) if cuda}
        return Inventory(
            [device.with_host_memory() if device.integrated else device for device in devices],
            contexts={device_id: memory for device_id, memory in held.items() if memory},
            problem=None if devices else self._problem(answer),
        )

    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, Outcome]:
        probes = {device.id: children.start(_WORKER).send({"ordinal": device.ordinal}) for device in devices}
        return collect_outcomes(children, probes)

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        entries = _mask_entries(len(inventory.devices))
        mask = ",".join(entries[device.ordinal or 0] for device in devices) or "-1"
        return {_CUDA_MASK: mask, _HIP_MASK: mask}

    def _problem(self, answer: Message) -> Problem:
        if "devices" not in answer:
            return Problem(
                ProblemKind.BROKEN, f"ROCm does not work ({answer['error']}). See what rocminfo says."
            )
        if masks := self.masks_in_force():
            order = "ROCR's mask applies first; the others index what is left."
            return Problem(ProblemKind.MASKED, f"ROCm shows no GPU under {masks}. {order}")
        text = "This torch is a ROCm build, and it finds no AMD GPU. See what rocminfo says."
        return Problem(ProblemKind.ABSENT, text)


def describe(cuda: Any) -> list[dict[str, Any]]:
    """Describe the devices of a started `torch.cuda`. An id that this torch lacks is None."""
    found = []
    for ordinal in range(cuda.device_count()):
        properties = cuda.get_device_properties(ordinal)
        uuid = str(getattr(properties, "uuid", ""))
        found.append(
            {
                "id": f"GPU-{uuid}" if uuid.strip("0-") else None,
                "name": properties.name,
                "total": properties.total_memory,
                "integrated": bool(properties.is_integrated),
            }
        )
    return found


def _mask_entries(count: int, physical: bool = False) -> list[str]:
    """Return what HIP's mask calls each ordinal or, if `physical`, what ROCR's mask under it does."""
    entries = [str(ordinal) for ordinal in range(count)]
    upper = os.environ.get(_HIP_MASK, os.environ.get(_CUDA_MASK))
    for mask in (upper, os.environ.get(_ROCR_MASK) if physical else None):
        if mask:
            listed = {str(index): entry.strip() for index, entry in enumerate(mask.split(","))}
            entries = [listed.get(entry, entry) for entry in entries]
    return entries
