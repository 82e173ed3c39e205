"""Counting Intel GPUs without starting their runtime, which would poison fork and freeze the masks."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from ..utilities.system.children import Message, ask, driver_timeout
from ..utilities.system.host import torch_build

_IPEX = "intel_extension_for_pytorch"
_MASKS = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ZE_FLAT_DEVICE_HIERARCHY")
_INSTALL = "install an XPU build of torch, 2.5 or later"


class Count(NamedTuple):
    devices: int = 0
    problem: str | None = None
    broken: bool = False


def runtime_has_started() -> bool:
    module = sys.modules.get("torch.xpu")
    return module is not None and module.is_initialized()


@functools.cache
def import_extension() -> None:
    """Import IPEX where torch has no XPU kernels of its own."""
    for name in _extensions():
        import_module(name)


def count_devices() -> Count:
    if problem := _problem_with_build():
        return Count(problem=problem)
    if runtime_has_started():
        import_extension()
        return _describe(import_module("torch.xpu").device_count())
    # From torch 2.13 this asks Sysman, which is safe, but which does not know SYCL's selector.
    through_sysman = getattr(sys.modules.get("torch.xpu"), "_device_count_zes", None)
    if through_sysman and "ONEAPI_DEVICE_SELECTOR" not in os.environ and (found := through_sysman()) > 0:
        return Count(found)
    return _count_in_child(_masks(), driver_timeout())


def _extensions() -> list[str]:
    return [_IPEX] if (torch_build().version or "").startswith("2.4.") else []


@functools.cache
def _problem_with_build() -> str | None:
    build = torch_build()
    if not build.version:
        return f"torch is missing. For an Intel GPU, {_INSTALL}."
    # IPEX also comes for the CPU alone.
    has_ipex = not (build.cuda or build.hip or "+cpu" in build.version) and find_spec(_IPEX) is not None
    if _extensions() and not has_ipex:
        return f"torch {build.version} drives Intel GPUs only with {_IPEX}. To do without it, {_INSTALL}."
    # Intel's own builds, which go with IPEX, and early ones do not name their toolkit.
    if not (build.xpu or "xpu" in build.version or has_ipex):
        return f"torch {build.version} was built without XPU. For an Intel GPU, {_INSTALL}."
    return None


def _masks() -> str:
    return " and ".join(f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ)


def _describe(devices: int) -> Count:
    if devices:
        return Count(devices)
    remedy = f"Check {_masks()}." if _masks() else "Install Intel's GPU driver and Level Zero."
    return Count(problem=f"torch finds no Intel GPU. {remedy}")


@functools.cache
def _count_in_child(masks: str, seconds: float) -> Count:
    """The arguments are the circumstances under which the answer holds."""
    answer = ask(__name__, {"extensions": _extensions()})
    if "devices" in answer:
        return _describe(answer["devices"])
    problem = f"Counting Intel GPUs failed: {answer['error']}. Check {masks or 'the driver and torch'}."
    return Count(problem=problem, broken=True)


def work(request: Message) -> Iterator[Message]:
    """Count through the runtime. This is what the child runs."""
    torch, *_ = map(import_module, ["torch", *request["extensions"]])
    yield {"devices": torch.xpu.device_count()}
