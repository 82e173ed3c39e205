"""Adapters and their memory from DXCore, which torch-directml enumerates with and does not expose."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple
from uuid import UUID

_FACTORY = UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_ADAPTER_LIST = UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
_ADAPTER = UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_CORE_COMPUTE = UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le

# Slots in the interfaces' method tables.
_RELEASE, _CREATE_ADAPTER_LIST = 2, 3
_GET_ADAPTER, _GET_ADAPTER_COUNT, _SORT = 3, 4, 7
_GET_PROPERTY, _GET_PROPERTY_SIZE, _QUERY_STATE = 6, 7, 9

_DESCRIPTION, _DEDICATED_MEMORY, _SHARED_MEMORY, _IS_HARDWARE, _IS_INTEGRATED = 2, 7, 9, 11, 12
_HIGH_PERFORMANCE = 2
_MEMORY_BUDGET = 1


class Adapter(NamedTuple):
    name: str
    total_memory: int
    integrated: bool
    interface: c_void_p  # Held for as long as the process lives.

    def headroom(self) -> int | None:
        """Return how much more the system would let this process have, which is not device-wide."""
        first_node_local_memory, answer = (c_uint32 * 2)(0, 0), (c_uint64 * 4)()
        try:
            _call(
                self.interface,
                _QUERY_STATE,
                c_uint32(_MEMORY_BUDGET),
                *_sized(first_node_local_memory),
                *_sized(answer),
            )
        except OSError:
            return None
        budget, usage = int(answer[0]), int(answer[1])
        return min(max(budget - usage, 0), self.total_memory)


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
    except OSError:
        return None


@functools.cache
def hardware_adapters() -> tuple[Adapter, ...]:
    """List the adapters by torch-directml's own steps, and so in its order. Empty if DXCore fails."""
    dxcore, factory, listing = library(), c_void_p(), c_void_p()
    if dxcore is None or dxcore.DXCoreCreateAdapterFactory(_FACTORY, byref(factory)) < 0:
        return ()
    try:
        _call(factory, _CREATE_ADAPTER_LIST, c_uint32(1), _CORE_COMPUTE, _ADAPTER_LIST, byref(listing))
        _call(listing, _SORT, c_uint32(1), byref(c_uint32(_HIGH_PERFORMANCE)))
        adapters = [_describe(listing, index) for index in range(_call(listing, _GET_ADAPTER_COUNT))]
    except OSError:
        return ()
    finally:
        for interface in filter(None, (listing, factory)):
            _call(interface, _RELEASE)
    return tuple(filter(None, adapters))


def clean_name(name: str) -> str:
    """Drop the NUL that ends DXCore's descriptions, and that torch-directml passes on."""
    return name.partition("\0")[0].strip()


def _describe(listing: c_void_p, index: int) -> Adapter | None:
    interface = c_void_p()
    _call(listing, _GET_ADAPTER, c_uint32(index), _ADAPTER, byref(interface))

    def read(which: int) -> bytes:
        size = c_size_t()
        _call(interface, _GET_PROPERTY_SIZE, c_uint32(which), byref(size))
        value = ctypes.create_string_buffer(size.value)
        _call(interface, _GET_PROPERTY, c_uint32(which), *_sized(value))
        return value.raw

    if not any(read(_IS_HARDWARE)):
        _call(interface, _RELEASE)
        return None
    integrated = any(read(_IS_INTEGRATED))
    # An integrated GPU calls only a small carve-out dedicated, and works in shared memory.
    pools = (_DEDICATED_MEMORY, _SHARED_MEMORY) if integrated else (_DEDICATED_MEMORY,)
    total = sum(int.from_bytes(read(pool), "little") for pool in pools)
    return Adapter(clean_name(read(_DESCRIPTION).decode(errors="replace")), total, integrated, interface)


def _sized(buffer: Any) -> tuple[c_size_t, object]:
    return c_size_t(ctypes.sizeof(buffer)), byref(buffer)


def _call(interface: c_void_p, slot: int, *arguments: object) -> int:
    """Call a COM method. Raises `OSError` if it reports a failure."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p))).contents
    result: int = ctypes.CFUNCTYPE(c_int32)(table[slot])(interface, *arguments)
    if result < 0:
        raise OSError(f"DXCore method {slot} failed with {result & 0xFFFFFFFF:#010x}.")
    return result
