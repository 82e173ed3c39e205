"""Whose a process or a file is. A user is a security identifier, written as S-1-5-..."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from ctypes import byref
from ctypes.wintypes import BOOL, LPCWSTR, LPWSTR

assert sys.platform == "win32"  # On other systems, mypy reads no further.
# ruff: noqa: E402

from .api import DWORD, POINTER, THIS_PROCESS, advapi32, close_handle, declare, kernel32

_QUERY_LIMITED_INFORMATION, _TOKEN_QUERY, _TOKEN_USER, _OWNER = 0x1000, 8, 1, 1
_MOST_BYTES, _MOST_CHARACTERS = 256, 257  # Of an identifier with its header, and of a name.

_open_process = declare(kernel32.OpenProcess, DWORD, BOOL, DWORD, result=POINTER)
_open_token = declare(advapi32.OpenProcessToken, POINTER, DWORD, POINTER)
_read_token = declare(advapi32.GetTokenInformation, POINTER, DWORD, POINTER, DWORD, POINTER)
_read_security = declare(advapi32.GetKernelObjectSecurity, POINTER, DWORD, POINTER, DWORD, POINTER)
_find_owner = declare(advapi32.GetSecurityDescriptorOwner, POINTER, POINTER, POINTER)
_to_text = declare(advapi32.ConvertSidToStringSidW, POINTER, POINTER)
_from_text = declare(advapi32.ConvertStringSidToSidW, LPCWSTR, POINTER)
_look_up = declare(advapi32.LookupAccountSidW, LPCWSTR, *[POINTER] * 6)
_parse_security = declare(
    advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW, LPCWSTR, DWORD, POINTER, POINTER
)


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", POINTER), ("is_inherited", BOOL))


@functools.cache
def own_user() -> str:
    return _user_of(THIS_PROCESS)


def owner_of(pid: int) -> str | None:
    """Only an administrator is told who owns another user's process."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        process = _open_process(_QUERY_LIMITED_INFORMATION, False, pid)
        undo.callback(close_handle, process)
        return _user_of(process)
    return None


def owner_of_file(handle: int) -> str:
    descriptor, owner = ctypes.create_string_buffer(_MOST_BYTES), POINTER()
    _read_security(handle, _OWNER, descriptor, _MOST_BYTES, byref(DWORD()))
    _find_owner(descriptor, byref(owner), byref(BOOL()))
    return _written(owner) if owner else "an unknown user"  # FAT keeps no owners.


def name_of(user: str) -> str:
    identifier, kind = POINTER(), DWORD()
    name, domain = (ctypes.create_unicode_buffer(_MOST_CHARACTERS) for _ in range(2))
    name_size, domain_size = DWORD(_MOST_CHARACTERS), DWORD(_MOST_CHARACTERS)
    try:
        _from_text(user, byref(identifier))
        _look_up(None, identifier, name, byref(name_size), domain, byref(domain_size), byref(kind))
    except OSError:
        return user
    finally:
        kernel32.LocalFree(identifier)
    return name.value


@functools.cache
def readable_by_all() -> SecurityAttributes:
    """Describe a new file as mode 644 would. Left alone, an elevated process's files are a group's."""
    user, descriptor = own_user(), POINTER()
    full_access = "".join(f"(A;;FA;;;{each})" for each in (user, "BA", "SY"))  # Administrators and Windows.
    _parse_security(f"O:{user}D:{full_access}(A;;FR;;;WD)", 1, byref(descriptor), None)
    return SecurityAttributes(ctypes.sizeof(SecurityAttributes), descriptor, False)


def _user_of(process: int) -> str:
    token, answer = POINTER(), ctypes.create_string_buffer(_MOST_BYTES)
    _open_token(process, _TOKEN_QUERY, byref(token))
    try:
        _read_token(token, _TOKEN_USER, answer, _MOST_BYTES, byref(DWORD()))
    finally:
        close_handle(token)
    return _written(POINTER.from_buffer(answer))


def _written(identifier: POINTER) -> str:
    text = LPWSTR()
    _to_text(identifier, byref(text))
    try:
        return str(text.value)
    finally:
        kernel32.LocalFree(text)
