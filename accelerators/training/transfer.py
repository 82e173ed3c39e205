"""`Accelerator.to`. It imports no torch, so that the base class need not import it anew for every batch."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...utilities.exceptions import warn_once
from ..common import torch_internals
from ..common.backend import Backend
from ..common.lazy_torch import torch
from .nested import map_nested
from .precision import Precision, named_dtype


class _HasTo(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def transfer(backend: Backend, value: Any, device: torch.device, dtype: Precision, non_blocking: bool) -> Any:
    floats = None if dtype is None else named_dtype(dtype)
    if dtype is not None and not (floats and floats.is_floating_point):
        raise ValueError(f"dtype is what floating-point tensors become, such as 'bf16', not {dtype!r:.60}.")
    # Toward the CPU or MPS, reading a copy that was not waited for gives garbage.
    move = _Move(backend, device, floats, non_blocking and device.type not in ("cpu", "mps"))
    if isinstance(value, torch.Tensor):
        return move.copy(value)
    try:
        return map_nested(value, (torch.Tensor, _HasTo, torch.optim.Optimizer), move.item)
    except BaseException:
        move.undo()
        raise


def in_stored_dtype(backend: Backend, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in a dtype that the device can hold. If that is another, it is on the CPU."""
    dtype = backend.stored_dtype(tensor.dtype, device)
    if dtype is tensor.dtype:
        return tensor
    lack = f"{backend.name()}:{device.index or 0} has no {tensor.dtype}"
    tensor = tensor.cpu()
    narrow = tensor.to(dtype)
    if dtype.itemsize < tensor.dtype.itemsize:
        values = tensor._values() if tensor.is_sparse else tensor
        # Rounding a fraction does little harm, but timestamps and ids would merge, or become infinite.
        changed = values.detach()[(values.to(dtype) - values).abs() >= 1]
        if len(changed):
            raise ValueError(
                f"{lack}, and in {dtype} the value {changed[0].item()!r} would be "
                f"{changed[0].to(dtype).item()!r}. Subtract an offset, or use int64. To accept the loss, "
                f"convert the tensor yourself."
            )
    warn_once(f"{lack}, so such tensors become {dtype}. Convert them yourself to avoid this warning.")
    return narrow


class _Move:
    """One call of `to`. Modules and optimizers change in place, so each notes how to go back."""

    def __init__(
        self, backend: Backend, device: torch.device, floats: torch.dtype | None, non_blocking: bool
    ) -> None:
        self._backend, self._device, self._floats, self._non_blocking = backend, device, floats, non_blocking
        self._steps_back: list[Callable[[], object]] = []
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By id, which the first one keeps.

    def item(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            has_arrived = self._floats is None and item.device == self._device
            return item if has_arrived else self._copy_once(item)
        if isinstance(item, torch.nn.Module):
            self._module(item)
        elif isinstance(item, torch.optim.Optimizer):
            self._optimizer(item)
        else:
            from .moving import CopyingThrough

            with CopyingThrough(self._device, self._copy_once):
                moved = item.to(self._device)
            return item if moved is None else moved
        return item

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        device, source, dtype = self._device, tensor.device, tensor.dtype
        if self._floats is not None and dtype.is_floating_point:
            dtype = self._floats
        if source == device and dtype is tensor.dtype:
            return tensor
        is_held = self._backend.stored_dtype(dtype, device) is dtype
        if not tensor.is_cpu and not (is_held and _copies_directly(source, device)):
            tensor = tensor.cpu()
        if dtype is not tensor.dtype:
            tensor = tensor.to(dtype)
        if not is_held:
            tensor = in_stored_dtype(self._backend, tensor, device)
        return tensor.to(device, non_blocking=self._non_blocking)

    def undo(self) -> None:
        with ExitStack() as stack:  # In reverse, and all of them even if one fails.
            for step in self._steps_back:
                stack.callback(step)

    def _copy_once(self, tensor: torch.Tensor) -> torch.Tensor:
        key = id(tensor)
        if key not in self._copies:
            self._copies[key] = tensor, self.copy(tensor)
        return self._copies[key][1]

    def _module(self, module: torch.nn.Module) -> None:
        from .moving import keeping_parameters

        buffers = set(map(id, module.buffers()))
        ways_back: dict[int, tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]] = {}

        def forward(tensor: torch.Tensor) -> torch.Tensor:
            # A parameter changes in place, so a tied one has arrived when it is met again.
            is_buffer = id(tensor) in buffers
            moved = self._copy_once(tensor) if is_buffer else self.copy(tensor)
            if moved is not tensor:
                way_back = _way_back(tensor, is_exact=moved.dtype is tensor.dtype and not is_buffer)
                ways_back.update({id(each): (each, way_back) for each in (tensor, moved)})
            return moved

        def back(tensor: torch.Tensor) -> torch.Tensor:
            return ways_back[id(tensor)][1](tensor) if id(tensor) in ways_back else tensor

        self._steps_back.append(lambda: module._apply(keeping_parameters(module, back)))
        module._apply(keeping_parameters(module, forward))
        if type(module).to is not torch.nn.Module.to:  # It may note the device, as Lightning's modules do.
            module.to(self._device)

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        can_fuse = self._backend.properties(self._device).supports_fused_optimizer is not False
        for group in optimizer.param_groups:
            # Loading a checkpoint also restores the choice that was made for another device.
            if group.get("fused") and not can_fuse:
                self._update(group, {"fused": False})
            counts_on = self._device if group.get("fused") or group.get("capturable") else "cpu"
            for state in filter(None, map(optimizer.state.get, group["params"])):
                moments = {name: item for name, item in state.items() if name != "step"}
                self._update(state, map_nested(moments, (torch.Tensor,), self._copy_once))
                if torch.is_tensor(state.get("step")):  # In its own dtype, since bfloat16 counts only to 256.
                    self._update(state, {"step": state["step"].cpu().to(counts_on)})

    def _update(self, entries: dict[str, Any], changes: dict[str, Any]) -> None:
        before = dict(entries)
        self._steps_back.append(lambda: entries.update(before))
        entries.update(changes)


def _copies_directly(source: torch.device, target: torch.device) -> bool:
    """torch cannot copy between two vendors, and between two DirectML adapters it gives zeros."""
    return source == target or source.type == target.type != torch_internals.plugin_device_type()


def _way_back(tensor: torch.Tensor, is_exact: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """An exact copy can be copied back, so a model need not fit in memory twice."""
    if is_exact:
        source = tensor.device
        return lambda moved: moved if moved.device == source else moved.cpu().to(source)
    original = tensor.data
    return lambda moved: original
