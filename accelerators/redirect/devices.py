"""What torch.cuda says about devices, and which one is current."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .journal import Function, Journal, answer, asked_by_insider
from .target import Target


@dataclass(frozen=True)
class _Properties:
    name: str
    total_memory: int | None
    is_integrated: bool | None
    # No compute capability. Programs compare it with numbers, and 0.0 keeps them off CUDA-only paths.
    major: int = 0
    minor: int = 0

    def __getattr__(self, name: str) -> None:
        """Return None for what only an NVIDIA GPU has, such as `multi_processor_count`."""
        if name.startswith("_") or name not in _CUDA_FIELDS:
            raise AttributeError(f"The properties of {vars(self).get('name')} have no {name!r}.")


_CUDA_FIELDS = (
    "L2_cache_size",
    "clock_rate",
    "gcnArchName",
    "is_multi_gpu_board",
    "max_threads_per_block",
    "max_threads_per_multi_processor",
    "memory_bus_width",
    "memory_clock_rate",
    "multi_processor_count",
    "pci_bus_id",
    "pci_device_id",
    "pci_domain_id",
    "regs_per_multiprocessor",
    "shared_memory_per_block",
    "shared_memory_per_block_optin",
    "shared_memory_per_multiprocessor",
    "uuid",
    "warp_size",
)


def patch(journal: Journal, target: Target) -> None:
    accelerator = target.accelerator

    def get_device_properties(device: Any = None) -> _Properties:
        found = target.properties[target.device(device)]
        # accelerate asks this so as not to count the host's memory twice.
        shares_host_memory = target.type == "cpu" or found.integrated
        return _Properties(found.name or accelerator.name(), found.total_memory, shares_host_memory)

    def get_device_capability(device: Any = None) -> tuple[int, int]:
        found = get_device_properties(device)
        return found.major, found.minor

    def set_device(device: Any) -> None:
        if not _is_negative(device):
            accelerator.setup_device(target.device(device))

    def can_device_access_peer(device: Any, peer_device: Any) -> bool:
        target.device(device), target.device(peer_device)
        return False

    for name, value, nothing in (
        ("is_available", True, False),
        ("is_initialized", True, False),
        ("device_count", len(target.devices), 0),
    ):
        _patch_presence(journal, name, value, nothing)
    queries: dict[str, Function] = {
        "current_device": lambda: target.ordinal(),
        "get_device_properties": get_device_properties,
        "get_device_name": lambda device=None: get_device_properties(device).name,
        "get_device_capability": get_device_capability,
        "get_arch_list": list,
        "get_gencode_flags": lambda: "",
        "is_bf16_supported": lambda including_emulation=True: bool(
            target.properties[target.device()].supports_bfloat16
        ),
        "is_tf32_supported": lambda: False,
        "can_device_access_peer": can_device_access_peer,
    }
    for name, function in queries.items():
        answer(journal, name, function, is_query=True)
    answer(journal, "set_device", set_device)
    answer(journal, "synchronize", lambda device=None: accelerator.synchronize(target.device(device)))
    _patch_contexts(journal, target)
    _patch_start(journal)
    _patch_sensors(journal, target)


def _patch_presence(journal: Journal, name: str, value: object, nothing: object) -> None:
    """Insiders see no CUDA even where there is some, since all of its tensors go elsewhere."""
    original = getattr(torch.cuda, name)

    def ask() -> Any:
        if not journal.active:
            return original()
        return nothing if not is_dynamo_compiling() and asked_by_insider() else value

    journal.replace(torch.cuda, name, ask)


def _patch_start(journal: Journal) -> None:
    original: Function = torch.cuda._lazy_init

    def lazy_init() -> None:
        # C++ calls this too, before it uses real CUDA, and would never call it again if it succeeded.
        is_called_by_name = "_lazy_init" in sys._getframe(1).f_code.co_names
        if not (journal.active and is_called_by_name and not asked_by_insider()):
            original()

    journal.replace(torch.cuda, "_lazy_init", lazy_init)
    answer(journal, "_lazy_call", lambda callable, **options: callable(), spare_insiders=True)
    answer(journal, "init", lambda: None)


def _patch_sensors(journal: Journal, target: Target) -> None:
    """Loggers read these from NVIDIA's driver. No other backend's figure means the same."""

    def unknown(device: Any = None) -> None:
        target.device(device)

    for name in ("clock_rate", "memory_usage", "power_draw", "temperature", "utilization"):
        answer(journal, name, unknown)


def _patch_contexts(journal: Journal, target: Target) -> None:
    class device:
        def __init__(self, device: Any) -> None:
            self.idx = -1 if _is_negative(device) else target.ordinal(device)
            self._entered: list[ExitStack] = []

        def __enter__(self) -> None:
            stack = ExitStack()
            if self.idx >= 0:
                stack.enter_context(target.accelerator.use_device(target.devices[self.idx]))
            self._entered.append(stack)

        def __exit__(self, *exception: object) -> None:
            self._entered.pop().close()

    class device_of(device):
        def __init__(self, obj: Any) -> None:
            super().__init__(obj.device if obj.device.type == target.type else -1)

    journal.replace(torch.cuda, "device", device)
    journal.replace(torch.cuda, "device_of", device_of)


def _is_negative(device: object) -> bool:
    """torch.cuda takes a negative index to mean that the current device stays."""
    return isinstance(device, int) and device < 0
