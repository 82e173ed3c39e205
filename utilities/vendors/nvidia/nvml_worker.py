"""Read NVML, a message per GPU, so that a GPU that hangs can be named."""

from __future__ import annotations

import time

TYPE_CHECKING = False  # Importing typing would add half to this child's start.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Fields = dict[str, Any]

if TYPE_CHECKING or __package__:
    from . import nvml_library as library
else:
    import nvml_library as library  # A bare worker runs outside the package.

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
# The actions that NVIDIA wants taken before new work starts. The other, 5, is about links between machines.
_RECOVERIES = {
    1: "a reset (nvidia-smi -r)",
    2: "a reboot",
    3: "its peer-to-peer jobs to end",
    4: "a reset (nvidia-smi -r) once its jobs have ended",
    6: "a reset of its PCIe bus",
    7: "a reboot",
}

_nvml: library.Nvml | None = None


def prepare() -> None:
    """Start NVML, which is slow, while the caller is still importing the search."""
    try:
        _started_nvml()
    except (OSError, library.NvmlError):
        return  # `work` meets the same error, and reports it.


def _started_nvml() -> library.Nvml:
    global _nvml
    if _nvml is None:
        nvml = library.Nvml()
        nvml.call("InitWithFlags", 0)
        _nvml = nvml
    return _nvml


def work(request: Fields) -> Iterator[Fields]:
    """Yield the count, each GPU's identity, the links, and each GPU's usage.

    The request may hold `only` (indices), `usage` (false to stop early), `unread` (UUIDs whose usage to
    leave out) and `repeat` (seconds).
    """
    try:
        nvml = _started_nvml()
        count = nvml.number("DeviceGetCount_v2")
    except OSError as error:
        yield {"error": str(error), "absent": True}
        return
    except library.NvmlError as error:
        yield {
            "error": str(error),
            "not_loaded": error.code == library.ERROR_DRIVER_NOT_LOADED,
            "mismatch": error.code == library.ERROR_LIB_RM_VERSION_MISMATCH,
        }
        return
    yield {"count": count}
    reader = _Reader(nvml)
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
            if any(fields.get("id") not in request.get("unread", ()) for _, fields in parts):
                yield {"index": index, "devices": reader.measure(parts)}
        if not request.get("repeat"):
            return
        time.sleep(request["repeat"])


def _optional(query: Callable[..., Any], *arguments: object, **options: int) -> Any:
    """Return None for what this board, driver or container does not tell."""
    try:
        return query(*arguments, **options)
    except (library.NvmlError, UnicodeDecodeError):  # Some WSL drivers garble the name.
        return None


def _fault(error: library.NvmlError) -> str:
    if error.code == library.ERROR_NO_PERMISSION:
        return "forbidden: this user may not open it; check its permissions (on Linux, /dev/nvidia*)"
    return f"lost ({error}); it needs a reset or a reboot"


class _Reader:
    def __init__(self, nvml: library.Nvml) -> None:
        self.nvml = nvml
        # This asks libcuda, without starting it, so None may mean that there is no such library.
        self.cuda_version = _optional(nvml.number, "SystemGetCudaDriverVersion_v2")

    def identify(self, index: int) -> list[tuple[Any, Fields]]:
        """Return the handle and description of a GPU, and then of its MIG instances."""
        nvml = self.nvml
        try:
            handle = nvml.handle("DeviceGetHandleByIndex_v2", index)
            uuid = nvml.text("DeviceGetUUID", handle)
        except library.NvmlError as error:
            return [(None, {"number": index, "fault": _fault(error)})]
        pci = _optional(nvml.filled, "DeviceGetPciInfo_v3", library.PciInfo(), handle)
        shared = {
            "number": index,
            "bus": pci and (pci.domain, pci.bus, pci.device),
            "chip": (pci and pci.pciDeviceId, _optional(nvml.number, "DeviceGetNumGpuCores", handle)),
            "cuda_version": self.cuda_version,
            "capability": _optional(nvml.numbers, "DeviceGetCudaComputeCapability", handle, count=2),
            "mode": _MODES.get(_optional(nvml.number, "DeviceGetComputeMode", handle), "default"),
        }
        partitioned = bool((_optional(nvml.numbers, "DeviceGetMigMode", handle, count=2) or [0])[0])
        name = _optional(nvml.text, "DeviceGetName", handle)
        parts: list[tuple[Any, Fields]] = [(handle, {**shared, "id": uuid, "name": name, "mig": partitioned})]
        slots = partitioned and _optional(nvml.number, "DeviceGetMaxMigDeviceCount", handle)
        for slot in range(slots or 0):
            instance = _optional(nvml.handle, "DeviceGetMigDeviceHandleByIndex", handle, slot)
            if instance and (own_uuid := _optional(nvml.text, "DeviceGetUUID", instance)):
                ids = "DeviceGetGpuInstanceId", "DeviceGetComputeInstanceId"
                fields = {
                    "id": own_uuid,
                    "name": _optional(nvml.text, "DeviceGetName", instance),
                    "parent": uuid,
                    "instance": "/".join(str(_optional(nvml.number, query, instance)) for query in ids),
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
        rates = _optional(self.nvml.filled, "DeviceGetUtilizationRates", library.Utilization(), handle)
        display = _optional(self.nvml.number, "DeviceGetDisplayActive", handle)
        drawing = self.processes("DeviceGetGraphicsRunningProcesses_v3", handle)
        computing = self.processes("DeviceGetComputeRunningProcesses_v3", handle)
        if computing:  # One may be the server of the Multi-Process Service, whose clients are listed apart.
            computing |= self.processes("DeviceGetMPSComputeRunningProcesses_v3", handle)
        return {
            **self.memory(handle),
            "load": rates and rates.gpu,
            "display": None if display is None else bool(display),
            "processes": [
                (pid, memory, pid in drawing, pid in computing)
                for pid, memory in (drawing | computing).items()
            ],
        }

    def processes(self, query: str, handle: Any) -> dict[int, int | None]:
        """Return each listed process's memory. Windows and WSL give all ones for "unknown"."""
        listed = _optional(self.nvml.processes, query, handle) or ()
        return {each.pid: each.usedGpuMemory if each.usedGpuMemory < 2**63 else None for each in listed}

    def memory(self, handle: Any) -> Fields:
        nvml = self.nvml
        try:
            # Version 1, all that older drivers have, counts the driver's own reserve as used.
            info = _optional(
                nvml.filled, "DeviceGetMemoryInfo_v2", library.MemoryV2(library.MEMORY_V2), handle
            )
            info = info or nvml.filled("DeviceGetMemoryInfo", library.Memory(), handle)
        except library.NvmlError as error:
            if error.code == library.ERROR_NOT_SUPPORTED:
                return {"unified": True}
            return {} if error.code == library.ERROR_NO_PERMISSION else {"fault": _fault(error)}
        return {"total": info.total, "used": info.used, "free": info.free}

    def health(self, handle: Any) -> Fields:
        nvml = self.nvml
        counter = library.MEMORY_ERROR_TYPE_UNCORRECTED, library.VOLATILE_ECC
        errors = _optional(nvml.counter, "DeviceGetTotalEccErrors", handle, *counter)
        rows = _optional(nvml.numbers, "DeviceGetRemappedRows", handle, count=4)
        pending = rows[2] if rows else _optional(nvml.number, "DeviceGetRetiredPagesPendingStatus", handle)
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
        asked = library.FieldValue(library.FI_DEV_GET_GPU_RECOVERY_ACTION)
        field = _optional(self.nvml.filled, "DeviceGetFieldValues", asked, handle, 1)
        return _RECOVERIES.get(field.value[0]) if field and not field.nvmlReturn else None

    def link(self, a: Any, b: Any) -> str:
        """Return the name of a member of `Link`."""
        status = _optional(self.nvml.number, "DeviceGetP2PStatus", a, b, library.P2P_CAPS_INDEX_NVLINK)
        if status == library.P2P_STATUS_OK:
            return "DIRECT"
        level = _optional(self.nvml.number, "DeviceGetTopologyCommonAncestor", a, b)
        if level is None or level >= library.TOPOLOGY_SYSTEM:
            return "FAR"
        return "PCIE_SWITCH" if level <= library.TOPOLOGY_MULTIPLE else "NUMA_NODE"
