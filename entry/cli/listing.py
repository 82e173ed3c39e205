"""`anydevice list`."""

from __future__ import annotations

import json
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..accelerators.accelerator import Accelerator
from ..accelerators.registry import AcceleratorRegistry
from ..utilities.claims.record import Record
from ..utilities.policy.queue import waiting
from ..utilities.search.listing import DeviceInfo, describe_devices, survey
from ..utilities.vendors.choice import cuda_vendor


def main(options: Namespace) -> int:
    plan = survey(cuda_vendor())
    devices = describe_devices(cuda_vendor(), plan)
    problem = plan.inventory.problem
    has_cuda_devices = bool(devices)
    devices += _other_devices(plugins=not devices)
    queue = list(map(_describe_waiter, waiting(plan.records)))
    # Someone with another vendor's GPU need not hear that they have no NVIDIA driver.
    text = problem.text if problem and (has_cuda_devices or problem.is_fault or not devices) else None
    if options.json:
        print(json.dumps({"devices": list(map(asdict, devices)), "queue": queue, "problem": text}, indent=2))
    else:
        from .table import print_listing

        print_listing(devices, queue, text)
    return 0


def _other_devices(plugins: bool) -> Iterator[DeviceInfo]:
    """Plug-ins may import torch, which a machine with NVIDIA's GPUs is spared."""
    for name in list(AcceleratorRegistry if plugins else AcceleratorRegistry._entries):
        if name in ("cuda", "cpu"):
            continue
        try:
            accelerator = AcceleratorRegistry.get(name)
            count = accelerator.auto_device_count() if accelerator.is_available() else 0
        except Exception as error:
            yield DeviceInfo(accelerator=name, index=None, status="unhealthy", reason=str(error))
        else:
            yield from (_describe_device(name, accelerator, index) for index in range(count))


def _describe_device(name: str, accelerator: Accelerator, index: int) -> DeviceInfo:
    try:
        properties, memory = accelerator.properties(index), accelerator.memory(index)
    except Exception as error:
        return DeviceInfo(accelerator=name, index=index, status="unhealthy", reason=str(error))
    # An estimate leaves out other processes, and so says nothing here.
    free = None if memory.estimated else memory.free
    return DeviceInfo(
        accelerator=name,
        index=index,
        name=properties.name,
        total_memory=memory.total,
        used_memory=None if free is None or memory.total is None else memory.total - free,
        free_memory=free,
        shared_memory=bool(properties.integrated),
        status="usable",
    )


def _describe_waiter(ticket: Record) -> dict[str, Any]:
    return {
        "user": ticket.user,
        "program": ticket.program,
        "pid": ticket.pid,
        "since": ticket.created,
        "num_devices": ticket.size,
        "stopped": ticket.is_stopped(time.time()),
    }
