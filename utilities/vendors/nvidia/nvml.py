"""Read every GPU through NVML children, so that one that hangs does not hide the others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Set

from ...system.children import Child, Children, Message, driver_timeout, no_answer
from ..device import Gpu

_WORKER = "nvml_worker"
_STALL_SECONDS = 1.0
_MONITOR_SECONDS = 0.15


class NvmlScan:
    """One pass over NVML. All of its waits together take at most one deadline."""

    def __init__(self, children: Children, usage: bool, suspects: Set[int | None]) -> None:
        self.links: dict[tuple[int, int], int] = {}
        self.failure: Message | None = None
        self._children, self._usage, self._suspects = children, usage, suspects
        self._count: int | None = None
        self._found: dict[int, list[Gpu]] = {}
        children.start(_WORKER).send({"usage": usage})
        self._helpers: dict[Child, int] = {}

    def identities(self) -> list[Gpu]:
        """Return the GPUs, each followed by its MIG instances. If NVML fails, `failure` says why."""
        while self._count is None and not self.failure:
            answer = self._children.receive()
            message: Message = answer[1] if answer else {"error": no_answer(), "hung": True}
            self._count, self.failure = message.get("count"), message if "error" in message else None
        return self._collect(range(self._count or 0), self._found.__contains__)

    def usage(self, wanted: Collection[int]) -> list[Gpu]:
        """Return the GPUs again, once the wanted ones are measured or have missed the deadline."""
        return self._collect(wanted, lambda index: self._found[index][0].measured)

    def _collect(self, wanted: Collection[int], is_done: Callable[[int], bool]) -> list[Gpu]:
        stall = min(_STALL_SECONDS, driver_timeout() / 4)
        while not self.failure and (missing := [index for index in wanted if not is_done(index)]):
            answer = self._children.receive(stall)
            if answer:
                self._note(*answer)
            elif self._children.seconds_left > 0 and not self._suspects >= set(missing):
                # The first child is stuck on one GPU, or has crashed. Give each of the rest its own.
                for index in set(missing).difference(self._helpers.values()):
                    request = {"usage": self._usage, "only": [index]}
                    self._helpers[self._children.start(_WORKER).send(request)] = index
            else:
                remedy = "reset it, or hide it with CUDA_VISIBLE_DEVICES"
                for index in missing:
                    self._give_up_on(index, f"hung: {no_answer()}; {remedy}", hung=True)
        return [] if self.failure else [gpu for _, parts in sorted(self._found.items()) for gpu in parts]

    def _note(self, child: Child, message: Message) -> None:
        self.links.update(message.get("links", ()))
        if "devices" in message:
            parts = [Gpu.from_fields(fields) for fields in message["devices"]]
            if parts[0].measured or message["index"] not in self._found:
                self._found[message["index"]] = parts
        elif message.get("raised"):
            self.failure = message
        elif message.get("ended") and child in self._helpers:
            self._give_up_on(self._helpers[child], f"NVML crashed on it ({message['error']}); reset it")

    def _give_up_on(self, index: int, fault: str, hung: bool = False) -> None:
        parts = self._found.get(index, [Gpu(nvml_index=index)])
        if index not in self._found or (self._usage and not parts[0].measured):
            self._found[index] = [gpu._replace(measured=True, fault=fault, hung=hung) for gpu in parts]


class UsageMonitor:
    """A child that keeps reading some GPUs, for a waiter. A new one for each look would cost too much."""

    def __init__(self, children: Children, indices: Collection[int]) -> None:
        self._children = children
        children.start(_WORKER).send({"usage": True, "only": sorted(indices), "repeat": _MONITOR_SECONDS})

    def news(self) -> dict[str, Gpu]:
        """Return, by UUID, the readings that have arrived since the last call."""
        latest = {}
        while answer := self._children.receive(0):
            latest.update({fields.get("uuid", ""): fields for fields in answer[1].get("devices", ())})
        return {uuid: Gpu.from_fields(fields) for uuid, fields in latest.items() if fields.get("measured")}
