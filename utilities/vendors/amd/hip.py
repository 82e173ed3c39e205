"""Where HIP's library is, and what it shows: in a child, or in this process if it runs here."""

from __future__ import annotations

import functools
import os
import re
from importlib.util import find_spec

from ...system.children import Children, Message
from ...system.host import IS_WINDOWS, has_library, own_memory_map, torch_build
from ..card_reader import RUNTIME_WORKER
from ..torch_state import runtimes_view, started_torch

_FILE_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so")
if IS_WINDOWS:
    _FILE_NAMES = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64_5.dll", "amdhip64.dll")
# Older wheels of torch carry the library, and newer ones depend on a package that does.
_PACKAGE_FOLDERS = (("torch", "lib"), ("_rocm_sdk_core", "bin" if IS_WINDOWS else "lib"))


@functools.cache
def libraries() -> list[str]:
    """Return what to try loading: the library that torch would use, and then the system's."""
    specs = [(find_spec(package), folder) for package, folder in _PACKAGE_FOLDERS if torch_build().hip]
    own = [
        os.path.join(os.path.dirname(spec.origin), folder) for spec, folder in specs if spec and spec.origin
    ]
    system = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    return [*_files_in(*own), *_FILE_NAMES, *_files_in(system)]


def has_hip() -> bool:
    return any(os.path.isabs(library) or has_library(library) for library in libraries())


def hip_request(**question: object) -> Message:
    return {"runtime": "HIP", "libraries": libraries(), **question}


def ask_hip(children: Children, masks: dict[str, str] | None = None) -> Message:
    """Return its `devices` and its `version`, or else an `error`. `masks` replace the current ones."""
    return children.ask_each(RUNTIME_WORKER, (hip_request(), masks or {}))[0]


def started_hip() -> Message | None:
    """Return this process's `devices` and `contexts`, if something else has started HIP in it.

    Every call into HIP starts it, so other signs must tell.
    """
    cuda = started_torch("cuda") if torch_build().hip else None
    maps = own_memory_map()
    # A running HIP has part of /dev/kfd mapped, and a fork has not. Windows and WSL have only torch's word.
    loaded = re.search(r"/.*/libamdhip64\.so[.\d]*$", maps, re.MULTILINE) if "libamdhip64" in maps else None
    if not ((loaded and "/dev/kfd\n" in maps) or (cuda and cuda.is_initialized())):
        return None
    return runtimes_view("HIP", [loaded[0]] if loaded else libraries(), cuda)


def _files_in(*folders: str) -> list[str]:
    paths = [os.path.join(folder, name) for folder in folders for name in _FILE_NAMES]
    return [path for path in paths if os.path.exists(path)]
