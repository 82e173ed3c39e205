"""Keep reading every card through Sysman, which takes no context and knows no mask.

Each card has a thread, so that one that hangs does not hide the others.
"""

from __future__ import annotations

import _thread
import time
from _queue import SimpleQueue
from ctypes import byref, c_void_p

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

if TYPE_CHECKING or __package__:
    from . import level_zero as ze
else:
    import level_zero as ze  # A bare worker runs outside the package.

_LOAD_SECONDS = 0.1  # The engines' counters are not renewed more often.
_SPARE_PROCESSES = 64
_LOST = ze.ZE_RESULT_ERROR_DEVICE_LOST, ze.ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET


class Card:
    """Figures are kept by tile, and under None if they are the whole card's."""

    def __init__(self, loader: ze.Loader, handle: c_void_p) -> None:
        self._loader, self._handle = loader, handle
        self._engines: list[tuple[int | None, c_void_p]] | None = None
        self._counters: dict[int, ze.zes_engine_stats_t] = {}

    def describe(self) -> dict[str, Any] | None:
        try:
            properties = self._loader.read("zesDeviceGetProperties", self._handle, ze.zes_device_properties_t)
            pci = self._loader.read("zesDevicePciGetProperties", self._handle, ze.zes_pci_properties_t)
        except ze.DriverError:
            return None
        if properties.core.type != ze.ZE_DEVICE_TYPE_GPU:  # An NPU has a Level Zero driver too.
            return None
        return {
            **ze.identity(properties.core),
            "tiles": properties.numSubdevices,
            "address": tuple(pci.address),
        }

    def read(self) -> dict[str, Any]:
        parts: dict[str, Callable[[], object]] = {
            "reset": self._reset_reasons,
            "memory": self._memory,
            "processes": self._processes,
            "loads": self._loads,
        }
        reading = {}
        for name, part in parts.items():
            try:
                reading[name] = part()
            except ze.DriverError as error:
                # Any other error is a figure that this driver lacks, or keeps from this user.
                if error.code in _LOST:
                    return {"lost": str(error)}
        return reading

    def _reset_reasons(self) -> int:
        return int(self._loader.read("zesDeviceGetState", self._handle, ze.zes_device_state_t).reset)

    def _memory(self) -> list[tuple[int | None, int, int, int]]:
        modules = []
        for module in self._loader.handles("zesDeviceEnumMemoryModules", self._handle):
            properties = self._loader.read("zesMemoryGetProperties", module, ze.zes_mem_properties_t)
            if properties.location == ze.ZES_MEM_LOC_DEVICE:
                state = self._loader.read("zesMemoryGetState", module, ze.zes_mem_state_t)
                modules.append((_tile(properties), state.size, state.free, state.health))
        return modules

    def _processes(self) -> list[tuple[int, int, int]]:
        listed = self._loader.read_all(
            "zesDeviceProcessesGetState", self._handle, ze.zes_process_state_t, _SPARE_PROCESSES
        )
        return [(process.processId, process.memSize, process.engines) for process in listed]

    def _loads(self) -> list[tuple[int | None, int | None]]:
        """Return each group of engines' load since the last call, which at the first is None."""
        if self._engines is None:
            self._engines = []
            for engine in self._loader.handles("zesDeviceEnumEngineGroups", self._handle):
                properties = self._loader.read("zesEngineGetProperties", engine, ze.zes_engine_properties_t)
                if properties.type in (ze.ZES_ENGINE_GROUP_ALL, ze.ZES_ENGINE_GROUP_COMPUTE_ALL):
                    self._engines.append((_tile(properties), engine))
        loads = []
        for number, (tile, engine) in enumerate(self._engines):
            before, now = self._counters.get(number), ze.zes_engine_stats_t()
            self._loader.call("zesEngineGetActivity", engine, byref(now))
            self._counters[number] = now
            loads.append((tile, _percent_active(before, now) if before else None))
        return loads


def work(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the cards and then, if `request["every"]` gives the seconds between them, readings for ever."""
    try:
        loader = ze.Loader()
        loader.call("zesInit", 0)
        drivers = loader.handles("zesDriverGet")
        cards = [
            Card(loader, handle) for driver in drivers for handle in loader.handles("zesDeviceGet", driver)
        ]
    except (OSError, ze.DriverError) as error:
        yield {"error": str(error)}
        return
    known = [(card, fields) for card in cards if (fields := card.describe())]
    yield {"cards": [fields for _, fields in known]}
    if not (request.get("every") and known):
        return
    readings: SimpleQueue[dict[str, Any]] = SimpleQueue()
    is_wanted = True

    def keep_reading(card: Card, uuid: bytes) -> None:
        pause = _LOAD_SECONDS
        while is_wanted:
            readings.put({"card": uuid, "reading": card.read()})
            time.sleep(pause)
            pause = request["every"]

    for card, fields in known:
        _thread.start_new_thread(keep_reading, (card, fields["uuid"]))
    try:
        while True:
            yield readings.get()
    finally:
        is_wanted = False  # In a frozen application, no process ends with the worker.


def _tile(properties: ze.Typed) -> int | None:
    return properties.subdeviceId if properties.onSubdevice else None


def _percent_active(before: ze.zes_engine_stats_t, now: ze.zes_engine_stats_t) -> int | None:
    active, elapsed = now.activeTime - before.activeTime, now.timestamp - before.timestamp
    return min(100, round(100 * active / elapsed)) if elapsed > 0 and active >= 0 else None
