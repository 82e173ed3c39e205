"""What job.py does on Intel's GPUs. It shares no code with the product, so that it can check it."""

from __future__ import annotations

import ctypes
import os
import re
import struct
import sys
import uuid
from ctypes import byref, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

_PROPERTIES = struct.Struct("<I24xI64x16s256s")  # Of ze_device_properties_t: stype, flags, uuid and name.


class Gpu(NamedTuple):
    driver: c_void_p
    handle: c_void_p
    uuid: uuid.UUID
    name: str
    integrated: bool


def level_zero_gpus() -> list[Gpu]:
    gpus = []
    has_any = not ctypes.CDLL("libze_loader.so.1").zeInit(1)
    for driver in _handles("zeDriverGet") if has_any else ():
        for handle in _handles("zeDeviceGet", driver):
            properties = _structure(0x3)
            _call("zeDeviceGetProperties", handle, properties)
            _, flags, raw, name = _PROPERTIES.unpack_from(properties)
            gpus.append(
                Gpu(driver, handle, uuid.UUID(bytes=raw), name.rstrip(b"\0").decode(), bool(flags & 1))
            )
    return gpus


def torch_gpus() -> list[Gpu]:
    """Choose as SYCL and torch 2.7 do. Of the selector, only indices of Level Zero's devices are read."""
    gpus = level_zero_gpus()
    for negated, listed in re.findall(
        r"(!?)level_zero:([\d,]+)", os.environ.get("ONEAPI_DEVICE_SELECTOR", "")
    ):
        gpus = [gpu for index, gpu in enumerate(gpus) if (str(index) in listed.split(",")) != bool(negated)]
    gpus = [gpu for gpu in gpus if not gpu.integrated] or gpus
    return [gpu for gpu in gpus if gpu.driver is gpus[0].driver]


def take_devices(gib: float) -> list[str]:
    if not (gpus := torch_gpus()):
        sys.exit("zeInit: no GPU")
    context, result = c_void_p(), c_void_p()
    _call("zeContextCreate", gpus[0].driver, _structure(0xD), byref(context))
    for gpu in gpus:
        size = c_size_t(int(gib * 2**30) or 1)
        _call("zeMemAllocDevice", context, _structure(0x15), size, c_size_t(0), gpu.handle, byref(result))
    return [f"XPU-{gpu.uuid}" for gpu in gpus]


def _call(function: str, *arguments: object) -> None:
    if result := getattr(ctypes.CDLL("libze_loader.so.1"), function)(*arguments):
        sys.exit(f"{function}: {result:#x}")


def _structure(stype: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(bytes([stype]), _PROPERTIES.size)


def _handles(function: str, *owner: c_void_p) -> list[c_void_p]:
    count = c_uint32()
    _call(function, *owner, byref(count), None)
    handles = (c_void_p * count.value)()
    _call(function, *owner, byref(count), handles)
    return list(map(c_void_p, handles))
