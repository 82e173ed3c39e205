"""Counting Intel GPUs without starting their runtime, which would poison fork and freeze the masks."""

from __future__ import annotations

import functools
import math
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from ..utilities.host import torch_build
from ..utilities.units import parse_seconds

_IPEX = "intel_extension_for_pytorch"
_MASKS = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "ZE_FLAT_DEVICE_HIERARCHY")
_ANSWER = "xpu devices: "  # Drivers and IPEX write to stdout too.
_INSTALL = "pip install torch --index-url https://download.pytorch.org/whl/xpu"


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
    if runtime_has_started() or getattr(sys, "frozen", False):  # A frozen program has no Python to start.
        import_extension()
        return _describe(import_module("torch.xpu").device_count())
    # From torch 2.13 this asks Sysman, which is safe, but which does not know SYCL's selector.
    through_sysman = getattr(sys.modules.get("torch.xpu"), "_device_count_zes", None)
    if through_sysman and "ONEAPI_DEVICE_SELECTOR" not in os.environ and (found := through_sysman()) > 0:
        return Count(found)
    return _count_in_child(_masks(), os.environ.get("ANYDEVICE_DRIVER_TIMEOUT", "").strip() or "30")


def _extensions() -> list[str]:
    return [_IPEX] if (torch_build().version or "").startswith("2.4.") else []


@functools.cache
def _problem_with_build() -> str | None:
    build = torch_build()
    if not build.version:
        return f"torch is missing. Run: {_INSTALL}"
    has_ipex = not (build.cuda or build.hip) and find_spec(_IPEX) is not None
    if _extensions() and not has_ipex:
        return f"torch {build.version} drives Intel GPUs only with {_IPEX}. Upgrade it: {_INSTALL}"
    # Intel's own builds, which go with IPEX, and early ones do not name their toolkit.
    if not (build.xpu or "xpu" in build.version or has_ipex):
        return f"torch {build.version} was built without XPU. For an Intel GPU run: {_INSTALL}"
    return None


def _masks() -> str:
    return " and ".join(f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ)


def _describe(devices: int) -> Count:
    if devices:
        return Count(devices)
    remedy = f"Check {_masks()}." if _masks() else "Install Intel's GPU driver and Level Zero."
    return Count(problem=f"torch finds no Intel GPU. {remedy}")


@functools.cache
def _count_in_child(masks: str, timeout: str) -> Count:
    seconds = parse_seconds(timeout, "ANYDEVICE_DRIVER_TIMEOUT")
    code = (
        f"import sys; sys.path[:] = sys.argv[1:]; import {', '.join(['torch', *_extensions()])}; "
        f"print({_ANSWER!r} + str(torch.xpu.device_count()))"
    )
    child = subprocess.Popen(
        [sys.executable, "-c", code, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        output = child.communicate(timeout=None if seconds == math.inf else seconds)[0]
    except subprocess.TimeoutExpired:
        problem = f"Counting Intel GPUs took over {seconds:g} s. Check the driver, or raise "
        return Count(problem=problem + "ANYDEVICE_DRIVER_TIMEOUT.", broken=True)
    finally:
        child.kill()  # And do not wait: a process that hangs in a driver may never end.
    if _ANSWER in output:
        return _describe(int(output.rpartition(_ANSWER)[2].split()[0]))
    cause = output.strip().rpartition("\n")[2][:300] or f"exit status {child.returncode}"
    problem = f"Counting Intel GPUs failed ({cause}). Check {masks or 'the driver'}, and the torch install."
    return Count(problem=problem, broken=True)
