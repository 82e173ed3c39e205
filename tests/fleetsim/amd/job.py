"""What job.py does on AMD."""

from __future__ import annotations

import ctypes
import sys


def take_devices(gib: float) -> list[str]:
    hip = ctypes.CDLL("libamdhip64.so.6")
    hip.hipGetErrorName.restype = hip.fleetsimLabel.restype = ctypes.c_char_p

    def call(function: str, *arguments: object) -> None:
        if result := getattr(hip, function)(*arguments):
            sys.exit(f"{function}: {hip.hipGetErrorName(result).decode()}")

    count, pointer = ctypes.c_int(), ctypes.c_void_p()
    call("hipGetDeviceCount", ctypes.byref(count))
    for ordinal in range(count.value):
        call("hipSetDevice", ordinal)
        call("hipMalloc", ctypes.byref(pointer), ctypes.c_size_t(int(gib * 2**30)))
    return [hip.fleetsimLabel(ordinal).decode() for ordinal in range(count.value)]
