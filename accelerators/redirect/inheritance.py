"""How `anydevice redirect` reaches a program and every Python process below it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from ...utilities.imports import after_import
from ..accelerator import Accelerator
from .handle import redirect_cuda

_VARIABLE = "_ANYDEVICE_REDIRECT"
_SITE_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site_hook")


def environment(
    base: Mapping[str, str], to: str, accelerator: Accelerator, slice_attention: bool | None
) -> dict[str, str]:
    """Return an environment in which Python redirects CUDA when it imports torch."""
    variables = {name: value for name, value in base.items() if name != _VARIABLE}
    if accelerator.device_type == "cuda":
        return variables
    package = type(accelerator).__module__.partition(".")[0]
    variables[_VARIABLE] = json.dumps({"to": to, "slice_attention": slice_attention, "package": package})
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (_SITE_HOOK, base.get("PYTHONPATH"))))
    return variables


def redirect_with_torch() -> None:
    """Wait for torch's import, so that the program can set variables first and others pay nothing."""
    if _VARIABLE not in os.environ:
        return
    request = json.loads(os.environ[_VARIABLE])
    # A backend's package that is importing torch cannot be asked for devices until it has finished.
    modules = ["torch", "torch_directml", request["package"]]
    after_import(modules, lambda _: redirect_cuda(request["to"], slice_attention=request["slice_attention"]))
