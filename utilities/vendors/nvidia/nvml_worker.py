"""Read NVML, a message per GPU, so that a GPU that hangs can be named."""

from __future__ import annotations

import time

import pynvml

TYPE_CHECKING = False  # Importing typing would add half to this child's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Fields = dict[str, Any]

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_P2P_NVLINK = 2  # Some releases of nvidia-ml-py define this constant as a tuple.
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases lack.
# The actions that NVIDIA wants taken before new work starts. The other, 5, is about links between machines.
_RECOVERIES = {
    1: "a reset (nvidia-smi -r)",
    2: "a reboot",
    3: "its peer-to-peer jobs to end",
    4: "a reset (nvidia-smi -r) once its jobs have ended",
    6: "a reset of its PCIe bus",
    7: "a reboot",
}


def work(request: Fields) -> Iterator[Fields]:
    """Yield the count, each GPU's identity, the links, and each GPU's usage.

    The request may hold `only` (indices), `usage` (false to stop early) and `repeat` (seconds).
    """
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield {
            "error": str(error),
            "absent": error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            "not_loaded": error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
            "mismatch": error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
        }
        return
    yield {"count": count}
    reader = _Reader(pynvml)
    found = {}
    for index in request.get("only", range(count)):
        found[index] = reader.identify(index)
        yield {"index": index, "devices": [fields for _, fields in found[index]]}
    if not request.get("usage"):
        return
    if "only" not in request and count > 2:
        handles = {index: parts[0][0] for index, parts in found.items() if parts[0][0]}
        for a in handles:
            yield {"links": {(a, b): reader.link(handles[a], handles[b]) for b in handles if a < b}}
    while True:
        for index, parts in found.items():
            yield {"index": index, "devices": reader.measure(parts)}
        if not request.get("repeat"):
            return
        time.sleep(request["repeat"])


class _Reader:
    def __init__(self, pynvml: Any) -> None:
        self.nvml = pynvml
        # This asks libcuda, without starting it, so None may mean that there is no such library.
        self.cuda_version = self.optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)

    def optional(self, query: Callable[..., Any], *arguments: object) -> Any:
        """Return None for what this board, driver or container does not tell."""
        try:
            return query(*arguments)
        except (self.nvml.NVMLError, UnicodeDecodeError):  # Some WSL drivers garble the name.
            return None

    def fault(self, error: Any) -> str:
        if error.value == self.nvml.NVML_ERROR_NO_PERMISSION:
            return "forbidden: this user may not open it; check its permissions (on Linux, /dev/nvidia*)"
        return f"lost ({error}); it needs a reset or a reboot"

    def identify(self, index: int) -> list[tuple[Any, Fields]]:
        """Return the handle and description of a GPU, and then of its MIG instances."""
        nvml = self.nvml
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
        except nvml.NVMLError as error:
            return [(None, {"number": index, "fault": self.fault(error)})]
        pci = self.optional(nvml.nvmlDeviceGetPciInfo, handle)
        shared = {
            "number": index,
            "bus": pci and (pci.domain, pci.bus, pci.device),
            "chip": (pci and pci.pciDeviceId, self.optional(nvml.nvmlDeviceGetNumGpuCores, handle)),
            "cuda_version": self.cuda_version,
            "capability": self.optional(nvml.nvmlDeviceGetCudaComputeCapability, handle),
            "mode": _MODES.get(self.optional(nvml.nvmlDeviceGetComputeMode, handle), "default"),
        }
        partitioned = bool((self.optional(nvml.nvmlDeviceGetMigMode, handle) or [0])[0])
        name = self.optional(nvml.nvmlDeviceGetName, handle)
        parts = [(handle, {**shared, "id": uuid, "name": name, "mig": partitioned})]
        slots = partitioned and self.optional(nvml.nvmlDeviceGetMaxMigDeviceCount, handle)
        for slot in range(slots or 0):
            instance = self.optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
            if instance and (own_uuid := self.optional(nvml.nvmlDeviceGetUUID, instance)):
                ids = nvml.nvmlDeviceGetGpuInstanceId, nvml.nvmlDeviceGetComputeInstanceId
                fields = {
                    "id": own_uuid,
                    "name": self.optional(nvml.nvmlDeviceGetName, instance),
                    "parent": uuid,
                    "instance": "/".join(str(self.optional(query, instance)) for query in ids),
                }
                parts.append((instance, shared | fields))
        return parts

    def measure(self, parts: list[tuple[Any, Fields]]) -> list[Fields]:
        gpu = parts[0][0]
        if not gpu:
            return [{**parts[0][1], "measured": True}]
        health = self.health(gpu)  # An instance is as healthy as its GPU.
        return [{**fields, **health, **self.usage(handle), "measured": True} for handle, fields in parts]

    def usage(self, handle: Any) -> Fields:
        nvml = self.nvml
        rates = self.optional(nvml.nvmlDeviceGetUtilizationRates, handle)
        display = self.optional(nvml.nvmlDeviceGetDisplayActive, handle)
        drawing = self.processes(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)
        computing = self.processes(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        if computing:  # One may be the server of the Multi-Process Service, whose clients are listed apart.
            computing |= self.processes(nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
        return {
            **self.memory(handle),
            "load": rates and rates.gpu,
            "display": None if display is None else bool(display),
            "processes": [
                (pid, memory, pid in drawing, pid in computing)
                for pid, memory in (drawing | computing).items()
            ],
        }

    def processes(self, query: Callable[..., Any], handle: Any) -> dict[int, int | None]:
        """Return each listed process's memory. Windows and WSL give all ones for "unknown"."""
        listed = {process.pid: process.usedGpuMemory for process in self.optional(query, handle) or ()}
        return {pid: None if memory is None or memory >= 2**63 else memory for pid, memory in listed.items()}

    def memory(self, handle: Any) -> Fields:
        nvml = self.nvml
        try:
            # Version 1, all that older drivers have, counts the driver's own reserve as used.
            info = self.optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
            info = info or nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_NOT_SUPPORTED:
                return {"unified": True}
            return {} if error.value == nvml.NVML_ERROR_NO_PERMISSION else {"fault": self.fault(error)}
        return {"total": info.total, "used": info.used, "free": info.free}

    def health(self, handle: Any) -> Fields:
        nvml = self.nvml
        counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        errors = self.optional(nvml.nvmlDeviceGetTotalEccErrors, handle, *counter)
        rows = self.optional(nvml.nvmlDeviceGetRemappedRows, handle)
        pending = rows[2] if rows else self.optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
        if rows and rows[3]:
            return {"fault": "its memory could not be repaired; it needs service"}
        if errors and pending:
            return {"fault": f"{errors} uncorrected memory errors; it needs a reset"}
        if recovery := self.recovery(handle):
            return {"fault": f"its driver has met a fault, and asks for {recovery}"}
        if errors or pending:
            return {"repair": "a memory repair is pending" if pending else "it has had memory errors"}
        return {}

    def recovery(self, handle: Any) -> str | None:
        fields = self.optional(self.nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
        is_told = fields and fields[0].nvmlReturn == self.nvml.NVML_SUCCESS
        return _RECOVERIES.get(fields[0].value.uiVal) if is_told else None

    def link(self, a: Any, b: Any) -> str:
        """Return the name of a member of `Link`."""
        nvml = self.nvml
        if self.optional(nvml.nvmlDeviceGetP2PStatus, a, b, _P2P_NVLINK) == nvml.NVML_P2P_STATUS_OK:
            return "DIRECT"
        level = self.optional(nvml.nvmlDeviceGetTopologyCommonAncestor, a, b)
        if level is None or level >= nvml.NVML_TOPOLOGY_SYSTEM:
            return "FAR"
        return "PCIE_SWITCH" if level <= nvml.NVML_TOPOLOGY_MULTIPLE else "NUMA_NODE"
