"""A stand-in for torch-directml 0.2.5.dev240914, on top of the host-memory device.

Importing it installs the device. The oddities and omissions are the real package's: code that
copes with them here copes with them there, so do not mend them.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch


def _load_hostdevice() -> Any:
    """Import hostdevice.py by its path, so that only this directory has to be importable."""
    path = Path(__file__).resolve().parents[1] / "hostdevice.py"
    spec = importlib.util.spec_from_file_location("_hostdevice_for_directml", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _visible(positions: list[int]) -> list[int]:
    """Apply DML_VISIBLE_DEVICES as on Windows: only entries that a comma follows count, in order."""
    entries = os.environ.get("DML_VISIBLE_DEVICES", "").split(",")[:-1]
    if not any(entries):
        return positions
    indices = dict.fromkeys(int(entry) for entry in entries if entry.strip().isdigit())
    return [positions[index] for index in indices if index < len(positions)]


_hostdevice = _load_hostdevice()
_positions = _visible(_hostdevice._adapter_order())
_names: list[str] = [_hostdevice.configured_adapters()[position].name for position in _positions]
_tiled = True


def is_available() -> bool:
    return bool(_names)


def device_count() -> int:
    return len(_names)


def default_device() -> int:
    """Return 0, even when there is no adapter."""
    return 0


def device(device_id: int | None = None) -> torch.device:
    """Take an index only. A bad one raises plain ``Exception``, a ``torch.device`` TypeError."""
    if device_id is not None and not 0 <= device_id < len(_names):
        message = f"Invalid device_id {device_id}: there are {len(_names)} adapters"
        raise Exception(message)
    return torch.device(_hostdevice.DEVICE_TYPE, device_id or 0)


def device_name(device_id: int) -> str:
    """Return the name with a trailing NUL, or "" for a bad index."""
    return f"{_names[device_id]}\0" if 0 <= device_id < len(_names) else ""


def has_float64_support(device_id: int = 0) -> bool:
    return bool(_hostdevice.has_float64(device_id))


def gpu_memory(device_id: int = 0, mb_per_tile: float = 1) -> list[float]:
    """Return the used fraction of each tile of this process's heap; a tile is in 10**6 bytes.

    The heap is as large as its peak use, so the list's length is neither use nor capacity.
    """
    if not _tiled:
        return []
    tile = round(mb_per_tile * 10**6)
    used = _hostdevice.memory_allocated(device_id)
    heap = _hostdevice.max_memory_allocated(device_id)
    return [min(max(used - start, 0), tile) / tile for start in range(0, heap, tile)]


def disable_tiled_resources(is_disabled: bool) -> None:
    """Without tiled resources, ``gpu_memory`` reports an empty list."""
    global _tiled
    _tiled = not is_disabled


# The fused ops are here so that the package has the same names, and do not compute.


def _not_simulated(name: str) -> NoReturn:
    raise NotImplementedError(f"the torch_directml stand-in does not simulate {name}")


def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim: int,
    num_heads: int,
    past_key: Any,
    past_value: Any,
    mask_opt: Any = None,
) -> NoReturn:
    _not_simulated("multi_head_attention")


def mlp_phi2(input: Any, weight1: Any, weight2: Any, bias1: Any = None, bias2: Any = None) -> NoReturn:
    _not_simulated("mlp_phi2")


def mlp_phi3(input: Any, weight1: Any, weight2: Any, bias1: Any = None, bias2: Any = None) -> NoReturn:
    _not_simulated("mlp_phi3")


def mlp_llama(
    input: Any,
    weight1: Any,
    weight2: Any,
    weight3: Any,
    bias1: Any = None,
    bias2: Any = None,
    bias3: Any = None,
) -> NoReturn:
    _not_simulated("mlp_llama")


def rmsnorm(input: Any, weight: Any, eps: float) -> NoReturn:
    _not_simulated("rmsnorm")


def apply_rotary_position_emb(
    query: Any,
    key: Any,
    cos: Any,
    sin: Any,
    min_input_pos: int,
    sequence_length: int,
    embed_dim: int,
) -> NoReturn:
    _not_simulated("apply_rotary_position_emb")


def _seed_cpu_generator(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


class PrivateUse1Module:
    """Becomes ``torch.privateuseone``. It has no synchronize, current device or RNG state."""

    is_available = staticmethod(is_available)
    device_count = staticmethod(device_count)
    default_device = staticmethod(default_device)
    device = staticmethod(device)
    device_name = staticmethod(device_name)
    has_float64_support = staticmethod(has_float64_support)
    gpu_memory = staticmethod(gpu_memory)
    disable_tiled_resources = staticmethod(disable_tiled_resources)

    manual_seed_all = staticmethod(_seed_cpu_generator)
    _is_in_bad_fork = staticmethod(lambda: False)

    get_amp_supported_dtype = staticmethod(lambda: [torch.float16])
    get_autocast_dtype = staticmethod(lambda: torch.float16)
    set_autocast_dtype = staticmethod(lambda dtype: None)
    is_autocast_enabled = staticmethod(lambda: False)
    set_autocast_enabled = staticmethod(lambda enable: None)


def _storage_to_device(self: Any, dev: int | None = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    """Check the index, and return a copy that is still on the CPU: the device has no storages."""
    device(dev)
    return self.clone()


_hostdevice._register(PrivateUse1Module, _positions, directml=True)
torch.storage._StorageBase.privateuseone = _storage_to_device  # type: ignore[attr-defined]
# Once loaded, DXCore is found by its bare name even without LD_LIBRARY_PATH.
ctypes.CDLL(str(_hostdevice.build_dxcore()))
