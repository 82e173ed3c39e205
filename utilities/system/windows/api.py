"""Calling Windows, for what Python does not wrap."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

POINTER, DWORD = ctypes.c_void_p, wintypes.DWORD
THIS_PROCESS = -1
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)

_INVALID_HANDLE = POINTER(-1).value


def declare(function: Any, *arguments: Any, result: Any = wintypes.BOOL) -> Callable[..., Any]:
    """Give a function its types, and make it raise where it returns false, null or an invalid handle."""

    def check(value: Any, *_: object) -> Any:
        if not value or value == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function.argtypes, function.restype, function.errcheck = arguments, result, check
    return function


close_handle = declare(kernel32.CloseHandle, POINTER)
