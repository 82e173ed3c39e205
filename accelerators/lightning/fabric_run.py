"""The flags of `fabric run`, which reach a script as variables."""

from __future__ import annotations

import os
from typing import Any

_DEFAULTS = {"accelerator": "auto", "devices": "auto", "precision": None, "strategy": "auto"}
_taken: dict[str, str] = {}


def with_flags(**given: Any) -> dict[str, Any]:
    """Return the arguments with the flags in their place, and take the flags out of the environment.

    Fabric would otherwise put them back over what was chosen from them, such as "2" over the usable [1, 3].
    """
    for name, default in _DEFAULTS.items():
        if (variable := f"LT_{name.upper()}") in os.environ:
            _taken[name] = os.environ.pop(variable)
        flag, in_code = _taken.get(name), str(given[name]).strip().lower()
        if flag is None or in_code == flag.lower():
            continue
        if in_code != str(default).lower() and "LT_CLI_USED" in os.environ:
            raise ValueError(
                f"The script gives {name}={given[name]!r:.60}, and `fabric run` --{name} {flag}. "
                "Leave it out of the script, or make the two agree."
            )
        given[name] = flag
    return given
