"""Which of Level Zero's devices torch numbers, and in what order. It is also the worker that asks torch."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...system.children import Message, ask, driver_timeout
from ...system.host import torch_build, torch_folder
from ...units import parse_version
from ..device import Device
from ..torch_state import started_torch
from . import masks
from .readings import traits_of, uuid_of

_IPEX = "intel_extension_for_pytorch"
_INSTALL = "install an XPU build of torch, 2.5 or later"


class Unmatched(Exception):
    """torch's devices cannot be told among Level Zero's."""


@functools.cache
def problem_with_build() -> str | None:
    build = torch_build()
    if not build.version:
        return f"torch is missing. For an Intel GPU, {_INSTALL}."
    if build.xpu or "xpu" in build.version:
        return None
    # Intel's own builds, which go with IPEX, and early ones do not name their toolkit.
    if not _is_for_other_hardware() and (
        find_spec(_IPEX) or glob.glob("lib/*c10_xpu*", root_dir=torch_folder())
    ):
        return None
    return f"torch {build.version} was built without XPU. For an Intel GPU, {_INSTALL}."


@functools.cache
def import_extension() -> None:
    """Import IPEX, if it is there, on torch 2.4, which has few XPU kernels of its own."""
    if parse_version(torch_build().version) == (2, 4) and find_spec(_IPEX):
        import_module(_IPEX)


def work(request: Message) -> Iterator[Message]:
    import_extension()
    xpu = import_module("torch").xpu
    yield {"devices": _describe(xpu)} if request["describe"] else {"count": xpu.device_count()}


def running_torch() -> Any:
    """Return `torch.xpu` if it has started in this process. In a fork of one, it cannot be asked."""
    xpu = started_torch("xpu")
    return xpu if xpu and xpu.is_initialized() else None


def torch_order(shown: Sequence[Device], known: Sequence[Device]) -> list[Device]:
    """Return the devices by ordinal. `shown` is in Level Zero's order, and `known` has hidden ones too."""
    predicted = _predict(shown)
    if xpu := running_torch():  # Its devices are fixed, whatever the masks say by now.
        return _match(_describe(xpu), predicted or shown, known)
    if predicted is not None or not shown:
        return predicted or []
    if problem_with_build():
        raise Unmatched("no XPU build of torch is installed that could be asked")
    answer = ask_torch(describing=True, present=tuple(device.id for device in shown))
    if "error" in answer:
        raise Unmatched(f"asking torch failed: {answer['error']}")
    return _match(answer["devices"], shown, known)


def ask_torch(describing: bool, present: tuple[str, ...] = ()) -> Message:
    """Return a child's `devices` or `count`. The answer is kept while the masks and `present` stay."""
    return _ask_torch(describing, (*map(os.environ.get, masks.VARIABLES), driver_timeout(), present))


def _describe(xpu: Any) -> list[Message]:
    """Describe the devices of `torch.xpu`, which starts it. They have a UUID from torch 2.9."""
    found = [xpu.get_device_properties(ordinal) for ordinal in range(xpu.device_count())]
    return [{"name": each.name, "uuid": str(getattr(each, "uuid", "")).replace("-", "")} for each in found]


@functools.cache
def _ask_torch(describing: bool, cache_key: object) -> Message:
    return ask(__name__, {"describe": describing})


def _predict(shown: Sequence[Device]) -> list[Device] | None:
    """Follow c10/xpu/XPUFunctions.cpp, or return None where that needs more than Level Zero has said."""
    selected = masks.selected_indices()
    if selected is None or (spans_drivers(shown) and not masks.selector_keeps(len(shown))):
        return None
    left = [device for index, device in enumerate(shown) if index in selected]
    if _drops_integrated():
        left = [device for device in left if not device.integrated] or left
    # Each driver is a platform of SYCL's, which need not keep the loader's order.
    return None if spans_drivers(left) else left


def spans_drivers(devices: Sequence[Device]) -> bool:
    return len({traits_of(device).driver for device in devices}) > 1


def _drops_integrated() -> bool:
    """torch does from 2.7. Beside a torch for other hardware, a job is taken to have a recent one."""
    return _is_for_other_hardware() or not (2, 0) <= parse_version(torch_build().version) < (2, 7)


def _is_for_other_hardware() -> bool:
    build = torch_build()
    return bool(build.cuda or build.hip or "+cpu" in (build.version or ""))


def _match(described: Sequence[Message], expected: Sequence[Device], known: Sequence[Device]) -> list[Device]:
    by_uuid = {uuid_of(device).hex(): device for device in known}
    if all(each["uuid"] in by_uuid for each in described):
        return [by_uuid[each["uuid"]] for each in described]
    # Without UUIDs, names will do if torch has all devices of each name, since it keeps their order.
    names = [each["name"] for each in described]
    namesakes = {name: [device for device in expected if device.name == name] for name in names}
    if any(len(devices) != names.count(name) for name, devices in namesakes.items()):
        raise Unmatched("torch does not say which of the GPUs it has")
    return [namesakes[name].pop(0) for name in names]
