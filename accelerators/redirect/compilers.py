"""torch keeps tables of its own functions. They must come to hold the originals, never the patches."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .journal import Function, Journal, is_insider
from .target import Target

_TABLES = (
    ("torch._dynamo.trace_rules", "get_tensor_method"),
    ("torch._dynamo.variables.torch", "TorchInGraphFunctionVariable._get_handlers"),
    ("torch._dynamo.variables.user_defined", "UserDefinedClassVariable._in_graph_classes"),
    ("torch._prims.context", "torch_to_refs_map"),
    ("torch.overrides", "get_overridable_functions"),
    ("torch.utils._device", "_device_constructors"),
)


def fill_tables(journal: Journal) -> None:
    """Fill the tables that torch fills on first use."""
    journal.set(torch, "manual_seed", torch.manual_seed)  # Importing the compiler wraps it.
    # Many of the compiler's tables are built by its import, and could not be repaired after the undo.
    rules = import_module("torch._dynamo.trace_rules")
    rule_map = rules.get_torch_obj_rule_map()
    for module, path in _TABLES:
        # These are private, and a torch that has dropped one has nothing there to go wrong.
        with contextlib.suppress(ImportError, AttributeError):
            attrgetter(path)(import_module(module))()

    def forget_patches() -> None:
        if rules.get_torch_obj_rule_map() is not rule_map:  # The compiler rebuilds this one at times.
            rules.get_torch_obj_rule_map.cache_clear()

    journal.on_undo(forget_patches)


def admit_patches(journal: Journal, target: Target) -> None:
    """Tell the compiler and lazy modules about the patches."""

    def is_cuda(original: Function, tensor: Any, tracer: Any) -> Any:
        if tensor.device is None or tensor.device.type != target.type or is_insider(tracer.f_globals):
            return original(tensor, tracer)
        return torch._dynamo.variables.ConstantVariable.create(True)

    journal.intercept(torch._dynamo.variables.TensorVariable, "method_attr_is_cuda", is_cuda)
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            _never_compile(module)
    lazy = import_module("torch.nn.parameter").UninitializedTensorMixin
    allowed = lazy._allowed_methods
    patched = [getattr(torch.Tensor, getattr(method, "__name__", ""), method) for method in allowed]
    journal.set(lazy, "_allowed_methods", [*allowed, *patched])


def _never_compile(module: ModuleType) -> None:
    """Let torch.compile inline a module's code, but never take it for a frame of the program's."""
    own = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
    members = [member for each in own if isinstance(each, type) for member in vars(each).values()]
    codes = [each.__code__ for each in (*own, *members) if isinstance(each, FunctionType)]
    while codes:
        code = codes.pop()
        if code.co_filename == module.__file__:
            torch._dynamo.eval_frame.skip_code(code)
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]
