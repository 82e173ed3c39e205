"""What a name means, and the vendors that are read without torch. Each is imported only when it is needed."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

from ..exceptions import AcceleratorUnavailableError
from ..system.host import IS_WINDOWS, has_library, is_wsl, torch_build
from .base import ACCELERATOR_VARIABLE, Vendor

IMPORT_VARIABLE = "ANYDEVICE_IMPORT"  # Modules that add a device to torch.

AUTO, GPU, CPU = "auto", "gpu", "cpu"
CHOICES = (AUTO, GPU)  # These ask for a choice, and name no backend.
BUILT_IN_NAMES = ("cuda", "xpu", "mps", "directml", "xla", CPU)  # In the order in which "auto" tries them.
HARDWARE = {"nvidia": "cuda", "amd": "cuda", "intel": "xpu"}  # Each vendor's accelerator, the best first.
ALIASES = {"rocm": "amd", "dml": "directml", "tpu": "xla"}


class Name(NamedTuple):
    """What somebody asked for. It may yet be unknown."""

    kind: str  # An accelerator's name, or one of `CHOICES`.
    vendor: str | None = None  # The key in `HARDWARE`, if it is a vendor that was named.
    indices: tuple[int, ...] = ()

    @property
    def suits_torch(self) -> bool:
        """Whether the installed torch means the same vendor by this kind."""
        return self.kind != "cuda" or self.vendor in (None, _torchs_cuda_vendor())


def read_name(text: str) -> Name:
    """Read "cuda", " ROCm:1 " or "npu:2,npu:3". torch knows neither our names nor other cases."""
    parts = [[each.strip() for each in part.split(":")] for part in text.lower().split(",")]
    word, indices = parts[0][0], [part[-1] for part in parts]
    if parts == [[word]]:
        indices = []
    elif not all(part[:-1] == [word] and part[-1].isdecimal() and len(part[-1]) < 9 for part in parts):
        raise ValueError(f"{text!r:.60} is not a device. Write one index after the colon, as in '{word}:0'.")
    word = ALIASES.get(word, word)
    return Name(HARDWARE.get(word, word), word if word in HARDWARE else None, tuple(map(int, indices)))


def preset() -> str:
    """Return what the environment says that "auto" means, or "" if it says nothing."""
    return os.environ.get(ACCELERATOR_VARIABLE, "").strip()


@contextmanager
def resolving(typed: object) -> Iterator[Name]:
    """Give the name that an argument means. If that is the environment's, an error in the block says so."""
    if not isinstance(typed, str):
        raise TypeError(f"accelerator must be a name, such as 'cuda' or 'auto', not {typed!r:.60}.")
    name = read_name(typed)
    if name.kind != AUTO or not preset():
        yield name
        return
    try:
        from_environment = read_name(preset())
        yield from_environment._replace(indices=name.indices or from_environment.indices)
    except (ValueError, AcceleratorUnavailableError) as error:
        error.args = (f"{ACCELERATOR_VARIABLE}={preset()!r:.60}: {error}",)
        raise


def given_indices(accelerator: str) -> tuple[int, ...]:
    """Return the devices that the environment names for this accelerator.

    For a backend that has no mask, that is how a job is told which devices are its own.
    """
    try:
        name = read_name(preset())
    except ValueError:  # Whoever asks for "auto" hears of it.
        return ()
    return name.indices if name.kind == accelerator else ()


def preset_for_job() -> dict[str, str]:
    """A job's mask numbers its GPUs anew, so it must not inherit an index from ANYDEVICE_ACCELERATOR."""
    kind = next(filter(given_indices, HARDWARE.values()), None)
    return {ACCELERATOR_VARIABLE: kind} if kind else {}


@functools.cache
def hardware(name: str) -> Vendor:
    vendor: Vendor = getattr(import_module(f".{name}.vendor", __package__), name.capitalize())()
    return vendor


def is_hardware(vendor: Vendor) -> bool:
    return vendor.name.lower() in HARDWARE


def cuda_vendor() -> Vendor:
    """Return the vendor whose devices the installed torch calls "cuda"."""
    return hardware(_torchs_cuda_vendor())


def installed_hardware() -> list[Vendor]:
    """Return the vendors that may be here, and always the one that torch calls "cuda"."""
    return [hardware(name) for name in HARDWARE if name == _torchs_cuda_vendor() or seems_present(name)]


def seems_present(name: str) -> bool:
    """Ask a vendor whether its driver may be here, unless that can be ruled out without importing it."""
    if name == "amd" and not (torch_has(name) or IS_WINDOWS or is_wsl() or os.path.exists("/sys/class/kfd")):
        return False
    # A conda environment has a loader of its own, which the system does not know.
    if name == "intel" and not (torch_has(name) or has_library("libze_loader.so.1")):
        return False
    return hardware(name).seems_present()


def torch_has(vendor: str) -> bool:
    """Say whether the installed torch names this vendor's toolkit."""
    build = torch_build()
    return bool({"nvidia": build.cuda, "amd": build.hip, "intel": build.xpu}[vendor])


def torch_is_for_cpu() -> bool:
    return "+cpu" in (torch_build().version or "")  # Intel's own builds name no toolkit either.


def _torchs_cuda_vendor() -> str:
    return "amd" if torch_has("amd") else "nvidia"
