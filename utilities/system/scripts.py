"""What to call a job: its script's name, and never an argument, which may hold a secret."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from .processes import arguments_of, printable, program_of, status_of

_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_SHELLS = ("sh", "bash", "dash", "zsh")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "accelerate", "deepspeed")
_WRAPPERS = (["env"], ["nohup"], ["nice"], ["uv", "run"])


def script_in(command: Sequence[str]) -> str | None:
    """Return the script or module that an interpreter, a launcher or a wrapper is told to run."""
    program, arguments = os.path.basename(command[0]), command[1:]
    if wrapper := next((each for each in _WRAPPERS if [program, *arguments][: len(each)] == each), None):
        inner = list(dropwhile(lambda word: "=" in word, command[len(wrapper) :]))
        # After an option, nothing tells its value from the program.
        return (
            None if not inner or inner[0].startswith("-") else script_in(inner) or os.path.basename(inner[0])
        )
    if _PYTHON.fullmatch(program):
        return _python_script(arguments)
    if program in _SHELLS:
        return os.path.basename(arguments[0]) if arguments and arguments[0][:1] not in "-+" else None
    if program in _LAUNCHERS:
        # What follows a module or inline code is its own arguments.
        words = takewhile(lambda word: word not in ("-m", "--module", "-c"), arguments)
        return next((os.path.basename(word) for word in words if re.fullmatch(r"[^-=][^=]*\.py", word)), None)
    return None


def script_of(pid: int) -> str | None:
    """Return the script that a live process runs, or else its program."""
    command = arguments_of(pid) or [""]
    if "--multiprocessing-fork" in command and (status := status_of(pid)):
        return script_of(status.parent)  # A spawned worker's own command line names no script.
    return printable(script_in(command) or "") or program_of(pid)


def _python_script(arguments: Sequence[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if word == "-":
            return None
        if not word.startswith("-"):
            return _beyond_launcher(os.path.basename(word), list(words))
        # Short options may be joined, as in -um or -Wignore.
        if option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", word, re.DOTALL):
            value = option[2] or next(words, "")
            if option[1] in "cm":
                return _beyond_launcher(value, list(words)) if option[1] == "m" else None
    return None


def _beyond_launcher(script: str, arguments: Sequence[str]) -> str:
    return (script in _LAUNCHERS and script_in([script, *arguments])) or script
