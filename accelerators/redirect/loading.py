"""Checkpoints that were saved on CUDA or are loaded onto it, and the storages that they consist of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from .float64 import NARROWER
from .journal import Function, Journal
from .target import Target, names_cuda


def patch(journal: Journal, target: Target) -> None:
    def is_target(location: Any) -> bool:
        return names_cuda(location) or (target.type != "cpu" and str(location).split(":")[0] == target.type)

    def restore(original: Function, storage: Any, location: Any) -> Any:
        # Not through the target's own deserializer, which fails in torch-directml.
        return _move(storage, target.device(location)) if is_target(location) else original(storage, location)

    def cuda(original: Function, storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return _move(storage, target.device(device))

    def to(original: Function, storage: Any, *, device: Any, **options: Any) -> Any:
        if names_cuda(device):
            return _move(storage, target.device(device))
        return original(storage, device=device, **options)

    def load_script(original: Function, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(f, target.place(map_location), *args, **kwargs)

    journal.intercept(torch.serialization, "default_restore_location", restore)
    journal.intercept(torch.UntypedStorage, "cuda", cuda)
    journal.intercept(torch.UntypedStorage, "to", to)
    journal.intercept(torch.jit, "load", load_script)
    if any(map(target.lacks_float64, target.devices)):
        _patch_float64(journal, target)


def _patch_float64(journal: Journal, target: Target) -> None:
    """A storage is only bytes, so its float64 is converted when a tensor is laid over it."""
    loading = threading.local()

    def rebuild(original: Function, storage: Any, *layout: Any) -> Any:
        data = storage._untyped_storage
        if storage.dtype not in NARROWER or not target.lacks_float64(data.device):
            return original(storage, *layout)

        def on_cpu() -> Any:
            return torch.empty(0, dtype=storage.dtype, device="cpu").set_(_move(data, "cpu"), *layout)

        tensor = on_cpu().to(data.device)
        if hasattr(loading, "refills"):
            loading.refills.append(lambda: tensor.data.copy_(on_cpu().to(tensor.dtype)))
        return tensor

    def load_old_format(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """This format gives the tensors first and their bytes last."""
        refills: list[Callable[[], object]] = []
        loading.refills = refills
        try:
            result = original(*args, **kwargs)
        finally:
            vars(loading).pop("refills", None)
        for refill in refills:
            refill()
        return result

    journal.intercept(torch._utils, "_rebuild_tensor", rebuild)
    journal.intercept(torch.serialization, "_legacy_load", load_old_format)


def _move(storage: Any, device: torch.device | str) -> Any:
    if storage.device == torch.device(device):
        return storage
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to(device).untyped_storage()
