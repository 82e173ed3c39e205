"""`anydevice redirect`: become a CUDA-only program, on another accelerator."""

import os
import sys
from argparse import Namespace
from importlib.machinery import PathFinder

from ..accelerators.accelerator import Accelerator
from ..accelerators.redirect.handle import describe
from ..accelerators.redirect.inheritance import environment
from ..accelerators.registry import AcceleratorRegistry, get_accelerator
from ..utilities.imports import find_module
from ..utilities.system.jobs import become_job
from ..utilities.system.terminal import CANNOT_START, NOT_FOUND, status


def main(options: Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ValueError("Give a script, or -m and a module, as in: anydevice redirect train.py")
    if obstacle := (_why_no_module if options.m else _why_no_script)(program[0]):
        status.say(obstacle[1])
        return obstacle[0]
    accelerator = get_accelerator(options.to)
    name = _settled_name(options.to, accelerator)
    variables = environment(os.environ, name, accelerator, options.slice_attention)
    status.finish()
    return become_job([sys.executable, "-m" if options.m else "--", *program], variables, None)


def _why_no_script(path: str) -> tuple[int, str] | None:
    if not os.path.exists(path):
        return NOT_FOUND, f"There is no script {path!r}. Give its path, or -m and a module."
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "__main__.py")):
        return CANNOT_START, f"{path!r} is a folder without a __main__.py. Name a script in it."
    if not os.access(path, os.R_OK):
        return CANNOT_START, f"{path!r} cannot be read. Check its permissions."
    return None


def _why_no_module(name: str) -> tuple[int, str] | None:
    """What a package holds shows only once it has run, and it may need CUDA for that. Python tells then."""
    top, _, inner = name.partition(".")
    spec = find_module(top, [os.getcwd(), *sys.path]) if top else None
    folders = spec and spec.submodule_search_locations
    if spec is None or (inner and not folders):
        return NOT_FOUND, f"There is no module {name!r}. Check its name, or install it."
    if folders and not inner and not PathFinder.find_spec("__main__", list(folders)):
        return CANNOT_START, f"The package {name!r} has no __main__. Name a module in it."
    return None


def _settled_name(asked: str, accelerator: Accelerator) -> str:
    """Return a name that means the same in every worker, as "auto" might not."""
    name = accelerator.name()  # A plug-in may be registered under another.
    is_registered = name in AcceleratorRegistry and asked not in AcceleratorRegistry
    is_same = is_registered and AcceleratorRegistry[name]["accelerator"] is type(accelerator)
    return describe(accelerator) if is_same else asked
