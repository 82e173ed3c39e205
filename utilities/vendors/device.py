"""What is known about one GPU or MIG instance. An unknown value is None."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..system.host import host_memory

# Some drivers report a memory figure for these, but it counts the host's page cache as used.
_UNIFIED_MODELS = {"GB10", "Orin", "Thor"}


class GpuProcess(NamedTuple):
    pid: int  # The host's, which may mean nothing inside a container.
    memory: int | None
    graphics: bool


class Gpu(NamedTuple):
    uuid: str = ""  # Empty for a GPU that is too sick to say.
    nvml_index: int | None = None
    name: str | None = None
    capability: tuple[int, int] | None = None
    bus: tuple[int, int, int] | None = None
    mode: str = "default"  # Or "exclusive" or "prohibited".
    partitioned: bool = False  # In MIG mode, so that only its instances compute.
    parent: str | None = None  # Of a MIG instance: its GPU's UUID, and "gpu instance/compute instance".
    instance: str | None = None

    measured: bool = False  # Whether the fields of this group have been read.
    total: int | None = None
    used: int | None = None
    free: int | None = None
    unified: bool = False
    load: int | None = None
    display: bool | None = None
    processes: tuple[GpuProcess, ...] = ()
    repair: str | None = None  # It works, but wants a reset.

    fault: str | None = None  # It does not work.
    hung: bool = False  # The fault is a missed deadline, and so may pass.
    refusal: str | None = None  # It is healthy, but had no room for a probe.
    proven: bool = False  # A probe has passed during this reading.

    ordinal: int | None = None  # In the caller.
    permitted: bool = False  # By the mask. With MIG, a device can be that and have no ordinal.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Gpu:
        """Build one from a worker's message."""
        gpu = cls(**{**fields, "processes": tuple(map(GpuProcess._make, fields.get("processes", ())))})
        if gpu.unified or _UNIFIED_MODELS & set((gpu.name or "").split()):
            host = host_memory()
            total = gpu.total or host.total
            free = None if host.available is None or total is None else min(host.available, total)
            return gpu._replace(unified=True, total=total, used=None, free=free)
        return gpu

    @property
    def capacity(self) -> int | None:
        """The memory that programs can have: the total less the driver's reserve."""
        return self.total if self.used is None or self.free is None else self.used + self.free

    @property
    def is_instance(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def label(self) -> str:
        if self.ordinal is not None:
            return f"cuda:{self.ordinal}"
        return self.uuid[:12] if self.is_instance else f"GPU {self.nvml_index}"
