"""Facts about this machine and its torch that can be had without importing torch."""

import functools
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

IS_WINDOWS = sys.platform == "win32"

if IS_WINDOWS:
    SYSTEM_LOG = "the Event Viewer"
    OPEN_FILES_REMEDY = "Close some of this program's files"
    BAD_PROGRAM_REMEDY = "Check the command, and that it names a program or a batch file"
    CANNOT_START_REMEDY = "Check the free memory, and whether security software blocks Python."
else:
    SYSTEM_LOG = "dmesg"
    OPEN_FILES_REMEDY = "Raise the limit on open files (ulimit -n)"
    BAD_PROGRAM_REMEDY = "Check its path, mode and #! line"
    CANNOT_START_REMEDY = "Check the limits on open files, processes and memory (ulimit -n, -u and -v)."


class HostMemory(NamedTuple):
    total: int | None
    available: int | None


class TorchBuild(NamedTuple):
    """torch's version, and that of each toolkit it was built with."""

    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None


def read_text(path: str) -> str:
    """Return a small system file, or "" if it is gone, forbidden or not on this platform."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _word_after(label: str, text: str) -> str | None:
    return next(iter(text.partition(label)[2].split(maxsplit=1)), None)


def host_memory() -> HostMemory:
    """Return the RAM, and how much of it can be had, counting the cache that the kernel would drop."""
    text = read_text("/proc/meminfo")
    total, available = _word_after("MemTotal:", text), _word_after("MemAvailable:", text)
    if total and available:
        return HostMemory(int(total) * 1024, int(available) * 1024)
    if sys.platform != "linux":
        import psutil

        memory = psutil.virtual_memory()
        return HostMemory(memory.total, memory.available)
    return HostMemory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), None)


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in os.uname().release.lower()


def has_library(name: str) -> bool:
    """Say whether Linux's loader knows a library, without loading it. Elsewhere it may always be there."""
    if sys.platform != "linux":
        return True
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    is_in_path = any(os.path.exists(os.path.join(folder, name)) for folder in folders)
    return is_in_path or name in read_text("/etc/ld.so.cache")


def has_interpreter() -> bool:
    """A frozen application, such as one of PyInstaller's, has no Python to start."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def interpreter() -> tuple[str, dict[str, str]]:
    """Return the program that starts this Python in one process, and the variables that it needs.

    On Windows, a virtual environment's python.exe starts a second process, whose pid we would not know.
    """
    base = getattr(sys, "_base_executable", sys.executable)
    if IS_WINDOWS and base != sys.executable:
        return base, {"__PYVENV_LAUNCHER__": sys.executable}  # As multiprocessing does.
    return sys.executable, {}


def boot_time() -> float:
    if sys.platform != "linux":
        import psutil

        return float(psutil.boot_time())
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


@functools.cache
def kernel_id() -> str | None:
    """Name the running kernel, which containers share with their host, and sandboxes and reboots do not."""
    boot_id = read_text("/proc/sys/kernel/random/boot_id").strip()
    return boot_id or _word_after("\nbtime ", read_text("/proc/stat"))  # gVisor may have only the latter.


def network_identity() -> list[int]:
    """Return what tells this container and user from others that may use the same port numbers."""
    path = "/proc/self/ns/net"
    return [os.stat(path).st_ino, os.geteuid()] if os.path.exists(path) else []


def torch_folder() -> str | None:
    if "torch" in sys.modules:
        origin = getattr(sys.modules["torch"], "__file__", None)
    else:
        origin = spec.origin if (spec := find_spec("torch")) else None
    return os.path.dirname(origin) if origin else None


@functools.cache
def torch_build() -> TorchBuild:
    """Describe the installed torch from its `version.py`. Every field is None if there is no torch."""
    if loaded := sys.modules.get("torch.version"):
        found = vars(loaded)
    else:
        folder = torch_folder()
        source = read_text(os.path.join(folder, "version.py")) if folder else ""
        assignments = (line.replace('"', "'").partition("=") for line in source.splitlines())
        found = {
            target.partition(":")[0].rstrip(): value.split("'")[1] or None
            for target, _, value in assignments
            if value.lstrip().startswith("'")
        }
    return TorchBuild(*(found.get(name) for name in ("__version__", "cuda", "hip", "xpu")))


def resident_memory() -> tuple[int, int | None]:
    """Return the bytes now, and at their peak. Only Linux keeps a peak that can be reset."""
    text = read_text("/proc/self/status")
    if now := _word_after("VmRSS:", text):
        peak = _word_after("VmHWM:", text)
        return int(now) * 1024, int(peak) * 1024 if peak else None
    import psutil

    return psutil.Process().memory_info().rss, None


def reset_peak_resident_memory() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # See proc_pid_clear_refs(5).


def own_memory_map() -> str:
    """Return the files that this process has mapped, each at the end of a line, or "" if that is unknown."""
    return read_text("/proc/self/maps")
