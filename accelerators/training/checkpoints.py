"""`Accelerator.save` and `Accelerator.load`."""

from __future__ import annotations

import functools
import json
import os
import pickle
import re
import tarfile
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from ..common import torch_internals
from .cpu_copies import HOST_TYPES, CpuCopies
from .drafts import replacing

_SHARDS = ("DTensor", "ShardedTensor")  # By name, since importing them takes a second.
_UNREADABLE_STORAGE = ("xla", "mtia", "maia")  # torch pickles their tensors as if they had none.
_ZIP_MAGIC = b"PK\x03\x04"
_OLDER_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_CHUNK_BYTES = 2**20
_PIECE_ELEMENTS = 2**18
_LENGTH_BYTES = 8  # A .safetensors file starts with the length of its header.

_thread = threading.local()


def save(value: Any, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the value and then a path, not {type(path).__name__} as the path.")
    target = Path(path).expanduser()
    with replacing(target) as draft, draft.open("wb") as file:
        if _names_safetensors(target):
            _write_safetensors(value, file)
        else:
            _write_archive(value, file)


def load(path: str | os.PathLike[str]) -> Any:
    source = Path(path).expanduser()
    with source.open("rb") as file:
        start = file.read(len(_OLDER_MAGIC))
        is_zip = start.startswith(_ZIP_MAGIC)
        safetensors = _safetensors() if _names_safetensors(source) and not is_zip else None
        try:
            if safetensors:
                return safetensors.load_file(source)
            _check_archive(file, is_zip)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:  # Damage can raise almost anything in an unpickler.
            if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                raise
            raise ValueError(_why_unreadable(source, error, start == _OLDER_MAGIC)) from error


def _names_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _safetensors() -> Any:
    try:
        return import_module("safetensors.torch")
    except ModuleNotFoundError as error:
        raise ImportError(
            "A .safetensors file needs its package. Run: pip install safetensors numpy"
        ) from error


# Saving


def _write_archive(value: Any, file: BinaryIO) -> None:
    _thread.is_saving = True
    try:
        torch.save(value, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_HostPickler))
    finally:
        _thread.is_saving = False


def _tag_as_host(storage: Any) -> str | None:
    """torch fetches each storage once, while it writes. Only the label ties the file to a device."""
    return "cpu" if getattr(_thread, "is_saving", False) else None


torch.serialization.register_package(-101, _tag_as_host, lambda storage, location: None)


class _HostPickler(pickle.Pickler):
    """Stands in for tensors with no storage of their own, whose device torch would write into the pickle."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._copy, self._storage_for = CpuCopies(), functools.cache(_FetchedLater.of)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        _refuse_shard(value)
        # A parameter is pickled around a plain tensor, which comes here next.
        if type(value) is torch.nn.Parameter or not _names_its_device(value):
            return NotImplemented
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not vars(value)
        if not (is_plain and value.dtype in torch.storage._dtype_to_storage_type_map()):
            return self._copy(value).__reduce_ex__(2)
        storage = self._storage_for(self._copy.first_alias(value))
        strides = tuple(value.shape[axis + 1 :].numel() for axis in range(value.dim()))
        arguments: Any = storage, 0, tuple(value.shape), strides, value.requires_grad, OrderedDict()
        return torch._utils._rebuild_tensor_v2, arguments


class _FetchedLater(torch.UntypedStorage):
    """An empty storage whose tensor comes to the CPU only while torch writes it, and so one at a time."""

    tensor: torch.Tensor

    @classmethod
    def of(cls, tensor: torch.Tensor) -> torch.TypedStorage:
        storage = cls(tensor.nbytes, device="meta")
        storage.tensor = tensor
        return torch.TypedStorage(wrap_storage=storage, dtype=tensor.dtype, _internal=True)

    def cpu(self) -> Any:
        return self.tensor.cpu().contiguous().untyped_storage()


def _names_its_device(tensor: torch.Tensor) -> bool:
    if tensor.device.type in HOST_TYPES or torch.nn.parameter.is_lazy(tensor):
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    lacks_storage = tensor.layout is torch.strided and not torch_internals.has_storage(tensor)
    return is_wrapper or lacks_storage or tensor.device.type in _UNREADABLE_STORAGE


def _refuse_shard(tensor: torch.Tensor) -> None:
    if type(tensor).__name__ in _SHARDS:
        raise ValueError(
            f"A {type(tensor).__name__} holds only this rank's part of a tensor. For the whole state, call "
            "torch.distributed.checkpoint.state_dict.get_model_state_dict(model, options="
            "StateDictOptions(full_state_dict=True, cpu_offload=True)) on every rank, and save rank 0's."
        )


def _write_safetensors(tensors: Any, file: BinaryIO) -> None:
    """The package wants all tensors on the CPU at once, so it gets a piece at a time, under one header."""
    encode = _safetensors().save
    _check_tensors_by_name(tensors)
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # This keeps each one aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers refuses a file without it.
    end = 0
    for name in names:
        tensor = tensors[name]
        # An empty tensor shows how the package describes the dtype, and the shape of a packed one.
        sample = encode({name: torch.empty(0, *tensor.shape, dtype=tensor.dtype, device="cpu")})
        entry = json.loads(sample[_LENGTH_BYTES:])[name]
        header[name] = entry | {"shape": entry["shape"][1:], "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        for piece in tensors[name].detach().cpu().flatten().split(_PIECE_ELEMENTS):
            encoded = encode({name: piece.contiguous()})
            file.write(memoryview(encoded)[len(encoded) - piece.nbytes :])


def _check_tensors_by_name(value: Any) -> None:
    advice = "A .safetensors file holds only tensors by name, such as a model's state dict"
    if not isinstance(value, Mapping):
        raise TypeError(f"{advice}, not a {type(value).__name__}. End the path in .pt instead.")
    for name, tensor in value.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise TypeError(f"{advice}, and {name!r:.60} is a {type(tensor).__name__}. End the path in .pt.")
        _refuse_shard(tensor)


# Loading


def _check_archive(file: BinaryIO, is_zip: bool) -> None:
    """torch checks no sums, and before 2.6 `weights_only` runs the code in a tar file or TorchScript."""
    file.seek(0)
    if not is_zip:
        if tarfile.is_tarfile(file):
            raise tarfile.TarError("it reads as a tar file")
        return
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/constants.pkl"):
                raise ValueError("it is TorchScript, for torch.jit.load")
            if member.CRC:  # torch can be told to leave the sums out.
                with archive.open(member) as contents:
                    while contents.read(_CHUNK_BYTES):
                        pass


def _why_unreadable(path: Path, error: Exception, is_older_format: bool) -> str:
    is_unpickler = isinstance(error, pickle.UnpicklingError)
    if is_unpickler and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"{path} holds more than tensors and plain values ({found[1]}), and loading it could run code. "
            "Save state dicts. If you trust the file, use torch.load(path, weights_only=False)."
        )
    if "zipfile format" in str(error) and is_older_format:
        return (
            f"{path} has the format from before torch 1.6, which this torch cannot load safely. "
            "If you trust the file, use torch.load(path, weights_only=False)."
        )
    cause = "" if is_unpickler else f" ({error!s:.200})"  # The unpickler's advice is to trust the file.
    return f"{path} is damaged, cut off, or no checkpoint{cause}. Copy it again, or use an earlier one."
