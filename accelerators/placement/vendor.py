"""A vendor that asks an accelerator, in a child and under the deadline wherever it can."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ...utilities.policy.request import Request
from ...utilities.search import own_claims
from ...utilities.system.children import TORCH_IMPORT_SECONDS, Children, Message, driver_timeout, no_answer
from ...utilities.vendors.base import ACCELERATOR_VARIABLE, Monitor, ProbeResult, Scan, Vendor
from ...utilities.vendors.choice import HARDWARE, IMPORT_VARIABLE, given_indices, preset
from ...utilities.vendors.device import Condition, Device, Inventory
from ...utilities.vendors.problem import Problem, is_broken
from ..common.backend import Backend
from . import vendor_worker
from .vendor_worker import answer_about, read

_MONITOR_SECONDS = 1.0
_REMEDY = "check its driver, and see what `anydevice doctor` says"
_SHARED_TYPE = "privateuseone"  # Unrelated plug-ins all have it.
_SEEING_ONLY_THEMSELVES = ("mps", "directml", "xla")  # Their figures tell nothing of other processes.


class GenericVendor(Vendor):
    """The devices of an accelerator's `instance`, or of the one that `load` returns in a child.

    An instance is asked in the caller if it has started there, or if a child cannot rebuild it.
    Where the backend has no mask, the indices in ANYDEVICE_ACCELERATOR are one.
    """

    masks: tuple[str, ...] = ()
    # A subclass of CUDAAccelerator or its like drives devices that others claim through another vendor.
    served_by: str | None = None  # Without an instance, this and the masks are known after a scan.

    def __init__(
        self, name: str, instance: Backend | None = None, load: Callable[[], Backend] | None = None
    ) -> None:
        self.name = self.accelerator = self.runtime = name
        self._instance, self._load = instance, load
        self._needs_readings = name != "xla"  # Reading a TPU takes it, or fails beside the job that has it.
        self._asks_caller = instance is not None and (instance.in_use() or not _can_be_sent(instance))
        if instance is not None:
            self.served_by, self.masks = self._other_vendor(instance), self.masks or instance.masks

    @classmethod
    def for_search(cls, instance: Backend, request: Request) -> GenericVendor:
        """Reading a device may start it, so that is left out where it would decide nothing."""
        vendor = cls(instance.name(), instance)
        vendor._needs_readings = vendor.name not in _SEEING_ONLY_THEMSELVES or bool(
            request.memory_needs or request.models
        )
        return vendor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GenericVendor) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def scan(self, wanted: Scan) -> Inventory:
        if self._needs_readings:
            return self._scan(wanted)
        inventory = self._scan(wanted._replace(usage=False))
        return inventory.updated(device.with_reading(measured=True) for device in inventory.visible)

    def probe(self, devices: Sequence[Device], children: Children) -> dict[str, ProbeResult]:
        """A caller that has the accelerator is about to use it, and is spared a second import of torch."""
        if self._instance is not None:
            return {device.id: ProbeResult(Condition.PROVEN) for device in devices}
        messages = self._ask(children, {"try": [device.ordinal for device in devices]})
        return {
            device.id: ProbeResult(max(device.health.condition, Condition.PROVEN), device.health.text)
            for device in _results(messages, devices)
        }

    def job_environment(self, inventory: Inventory, devices: Sequence[Device]) -> dict[str, str]:
        variables = {ACCELERATOR_VARIABLE: self.name}
        if self.masks:
            variables[self.masks[0]] = ",".join(device.vendor_data for device in devices)
        elif devices:
            variables[ACCELERATOR_VARIABLE] = ",".join(device.label for device in devices)
        if package := getattr(self._instance, "package", None):
            variables[IMPORT_VARIABLE] = package
        return variables

    def standalone_mask(self, inventory: Inventory, devices: Sequence[Device]) -> str:
        return self.job_environment(inventory, devices)[(*self.masks, ACCELERATOR_VARIABLE)[0]]

    def has_started(self) -> bool:
        return True  # Nothing tells when a plug-in reads its mask, and it has been asked for a count.

    def cache_key(self) -> object:
        return super().cache_key(), preset()

    def masks_in_force(self) -> str:
        if not self.masks and given_indices(self.name):
            return f"{ACCELERATOR_VARIABLE}={preset()!r:.80}"
        return super().masks_in_force()

    def monitor(self, devices: Sequence[Device], children: Children, pause: float = 0) -> Monitor | None:
        if self._asks_caller or not self._needs_readings:
            return None
        watched = {device.ordinal: device.with_health(Condition.UNTRIED) for device in devices}

        def to_devices(message: Message) -> list[Device]:
            return [_with_answer(watched[message["ordinal"]], message)] if "ordinal" in message else []

        pause = max(pause, _MONITOR_SECONDS)
        self._start(children, {"read": list(watched), "repeat": pause})
        return Monitor(to_devices, patience=pause + driver_timeout())

    def empty_cache(self, ordinals: Collection[int]) -> None:
        if self._instance is None:
            super().empty_cache(ordinals)
        else:
            for ordinal in ordinals:
                self._instance.empty_cache(ordinal)

    # These three run wherever the accelerator is.

    def backend(self) -> Backend | None:
        return self._load() if self._load else self._instance

    def introduce(self, backend: Backend) -> Message:
        """Say what devices there are, or why none."""
        other = self._other_vendor(backend)
        facts: Message = {"served_by": other, "masks": tuple(backend.masks), "devices": [], "broken": False}
        if self._load and other:
            return facts | {"reason": f"{self.name} drives the devices of {other}."}
        if reason := backend.unavailable_reason():
            return facts | {"reason": str(reason), "broken": is_broken(reason)}
        return facts | {"devices": self.identify(backend), "count": backend.auto_device_count()}

    def identify(self, backend: Backend) -> list[dict[str, Any]]:
        """Return the fields of each device that can be had without starting it.

        An id has the device's entry in the mask, or else its index, so that it is the same in every process.
        """
        kind, count = _kind_of(backend, self.name).upper(), backend.auto_device_count()
        mask = os.environ.get(backend.masks[0], "") if backend.masks else ""
        entries = mask.replace(",", " ").split()
        if len(entries) < count:
            entries = list(map(str, range(count)))
        given = () if backend.masks else given_indices(self.name)
        return [
            {"id": f"{kind}-{entry}", "vendor_data": entry}
            | ({"ordinal": index} if index in given or not given else {})
            for index, entry in enumerate(entries[:count])
        ]

    def _other_vendor(self, backend: Backend) -> str | None:
        kind = _kind_of(backend, self.name)
        return kind if kind != self.name and kind in (*HARDWARE.values(), "directml") else None

    def _scan(self, wanted: Scan) -> Inventory:
        if self._instance is None or not self._asks_caller:
            with Children() as children:
                request: Message = {"read": None if wanted.usage else [], "unread": set(wanted.unread)}
                messages = self._ask(children, request)
                introduction = next(messages, {"error": no_answer(), "hung": True})
                if self._instance is None or self._trusts(introduction, self._instance):
                    inventory = self._inventory(introduction)
                    to_read = list(filter(wanted.measures, inventory.visible))
                    return inventory.updated(_results(messages, to_read))
            self._asks_caller = True
        return self._scan_here(self._instance, wanted)

    def _trusts(self, introduction: Message, instance: Backend) -> bool:
        """A child counts otherwise if the program has set the backend up."""
        return "hung" in introduction or introduction.get("count", 0) == instance.auto_device_count()

    def _scan_here(self, backend: Backend, wanted: Scan) -> Inventory:
        inventory, contexts = self._inventory(self.introduce(backend)), {}
        for device in filter(wanted.measures, inventory.visible):
            message = answer_about(read, backend, device.ordinal or 0)
            device = _with_answer(device, message)
            inventory, own = inventory.updated([device]), message.get("own")
            if own is None and own_claims.latest_on({device.id}):
                own = device.reading.used  # The backend cannot say whose it is, and the device is ours.
            if own:
                contexts[device.id] = own
        return inventory._replace(contexts=contexts)

    def _start(self, children: Children, request: Message) -> None:
        children.start(vendor_worker.__name__).send({"vendor": pickle.dumps(self), **request})

    def _ask(self, children: Children, request: Message) -> Iterator[Message]:
        """Yield a child's messages until the deadline, which runs from when it has imported torch."""
        deadline = children.seconds_left
        children.seconds_left += TORCH_IMPORT_SECONDS
        self._start(children, request)
        while received := children.receive():
            if received[1].get("has_torch"):
                children.seconds_left = deadline
            else:
                yield received[1]

    def _inventory(self, introduction: Message) -> Inventory:
        if "error" in introduction:
            text = f"{self.name} does not work ({introduction['error']}). Check its driver and its package."
            return Inventory(problem=Problem(text, broken=True, hung="hung" in introduction))
        self.served_by, self.masks = introduction["served_by"], self.masks or introduction["masks"]
        devices = [
            Device(accelerator=self.name, permitted="ordinal" in fields, **fields)
            for fields in introduction["devices"]
        ]
        if any(device.permitted for device in devices):
            return Inventory(devices)
        masks = self.masks_in_force()
        text = introduction.get("reason") or f"{self.name} finds no device{masks and f' under {masks}'}."
        return Inventory(devices, problem=Problem(text, broken=introduction["broken"], masked=bool(masks)))


def _kind_of(backend: Backend, name: str) -> str:
    """A subclass under another name drives the same devices, so the first named class speaks for it."""
    if backend.device_type and backend.device_type != _SHARED_TYPE:
        return backend.device_type
    classes: Sequence[Any] = type(backend).__mro__[::-1]
    family = (each for each in classes if vars(each).get("device_type") == _SHARED_TYPE)
    root = next(family, None)
    return root.name() if root and root.name() != _SHARED_TYPE else name


def _results(messages: Iterator[Message], devices: Sequence[Device]) -> list[Device]:
    """Return each device with its answer, or with the fault of having given none."""
    waiting = {device.ordinal: device for device in devices}
    answered, condition, fault = [], Condition.HUNG, f"hung: {no_answer()}; {_REMEDY}"
    while waiting and (message := next(messages, None)):
        if "error" in message:
            condition, fault = Condition.BROKEN, f"asking for it failed ({message['error']}); {_REMEDY}"
            break
        if device := waiting.pop(message.get("ordinal"), None):
            answered.append(_with_answer(device, message))
    return answered + [device.with_health(condition, fault) for device in waiting.values()]


def _with_answer(device: Device, message: Message) -> Device:
    if "failure" in message:
        return device.with_health(Condition.BROKEN, f"it fails ({message['failure']}); {_REMEDY}")
    if "full" in message:
        device = device.with_health(Condition.FULL, "it is full")
    device = device._replace(**message.get("identity", {}))
    return device.with_reading(measured=True, **message.get("reading", {}))


def _can_be_sent(backend: Backend) -> bool:
    try:
        pickle.dumps(backend)
    except Exception:
        return False
    return type(backend).__module__ != "__main__"
