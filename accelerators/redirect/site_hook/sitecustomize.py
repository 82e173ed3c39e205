"""Arms the redirect in a process under `anydevice redirect`, then runs the file that this one hides."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)  # The import that is running expects to find one.
        _arm()


def _arm() -> None:
    try:
        inheritance = import_module("anydevice.accelerators.redirect.inheritance")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("anydevice"):
            raise
        return  # The program has started some other Python, such as the system's.
    inheritance.redirect_with_torch()


if __name__ == "sitecustomize":
    _start()
