"""Read a page of the manual as sessions at a shell, and run them. tests/README.md gives the rules."""

import getpass
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import hostdevice
import pytest
from machine import ROOT, needs_cuda_torch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_PIECE = re.compile(r"^<!-- machine: ([^\n]+?) -->$|^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
_END_OF_STEP = "\x1e"
# What differs from run to run, so that the manual can still show real output.
_PASSING = {
    r"\bpid \d+": "pid N",
    r'("(?:pid|holder|since|created|expires)": )[\d.]+': r"\1N",
    r"(for |after |\()\d+ s\b": r"\1N s",
    rf"\b(?:root|{re.escape(getpass.getuser())})\b": "USER",
    r"\s+": " ",
}


class Step(NamedTuple):
    command: str
    shown: str  # Its output, as the page has it.


class Session(NamedTuple):
    machine: str
    steps: list[Step]


def sessions(page):
    found, follows_script = [], False
    for machine, language, text in _PIECE.findall(page.read_text()):
        is_script = language == "python" and not _FILE_NAME.match(text)
        if machine:
            found.append(Session(machine, []))
        elif language == "output":
            assert follows_script, f"{page.name} has an output block that follows no script"
            found[-1].steps[-1] = found[-1].steps[-1]._replace(shown=text)
        elif steps := _steps(language, text):
            assert found, f"{page.name} does not say which machine its first block runs on"
            found[-1].steps.extend(steps)
        follows_script = is_script
    return found


def _steps(language, text):
    if language in ("python", "toml", "yaml") and (named := _FILE_NAME.match(text)):
        name = shlex.quote(named[1])
        return [Step(f'mkdir -p "$(dirname {name})" && printf %s {shlex.quote(text)} > {name}', "")]
    if language == "python":
        return [Step(f"printf %s {shlex.quote(text)} > example.py && python example.py", "")]
    if language == "console":
        parts = re.split(r"^\$ (.*)\n", text, flags=re.MULTILINE)
        return [Step(*pair) for pair in zip(parts[1::2], parts[2::2], strict=True)]
    return []


def as_parameter(session, name):
    marks = [needs_cuda_torch] if session.machine.endswith(" with torch") else []
    return pytest.param(session, id=name, marks=marks)


def boot(machine, name, examples=ROOT / "examples"):
    """Return the machine that a session names, as a user at a terminal in a clone would find it."""
    if name in ("cpu", "directml"):
        box = machine("no-driver")
    else:
        box = machine(name.removesuffix(" with torch"), cudart=name.endswith(" with torch"))
    if name == "directml":
        box.env |= hostdevice.environment()
    box.env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "100"}
    box.env["PYTHONUNBUFFERED"] = "1"  # As on a terminal, stdout and stderr then come in order.
    (box.folder / "examples").symlink_to(examples)
    (box.folder / "tests").symlink_to(ROOT / "tests")
    return box


def check(session, box, compare_output=True):
    """Run the steps in one shell. Each must print what is shown and, unless that is an error, succeed."""
    lines = [f"{step.command}\nprintf '{_END_OF_STEP}%s{_END_OF_STEP}' $?" for step in session.steps]
    log = box.folder / ".log"  # Not a pipe, which a job left in the background would keep open.
    script = "\n".join([f"exec > {shlex.quote(str(log))} 2>&1 < /dev/null", *lines])
    shell = box.spawn("bash", "-o", "pipefail", "-c", script)
    shell.wait()
    *fields, rest = log.read_text().split(_END_OF_STEP)
    assert len(fields) == 2 * len(session.steps), f"the shell ended early:\n{rest}"
    wrong = [
        f"$ {step.command[-200:]}\nThe page shows:\n{step.shown}It printed, with status {status}:\n{printed}"
        for step, printed, status in zip(session.steps, fields[::2], fields[1::2], strict=True)
        if (compare_output and not matches(step.shown, printed))
        or (status != "0" and not _is_meant_to_fail(step))
    ]
    assert not wrong, "\n".join([*wrong, *_hidden_logs(box.folder, log)])


def _hidden_logs(folder, own_log):
    """A page may send stderr to a file, which then has the cause of a failure."""
    return [f"{file.name} has:\n{file.read_text()}" for file in folder.glob("*log") if file != own_log]


def _is_meant_to_fail(step):
    return bool(re.search(r"^anydevice: |^\S*Error: |\bfault\b", step.shown, re.MULTILINE))


def matches(shown, printed):
    """Three dots stand for any text."""
    for pattern, constant in _PASSING.items():
        shown, printed = re.sub(pattern, constant, shown), re.sub(pattern, constant, printed)
    parts = [re.escape(part.strip()) for part in shown.split("...")]
    return re.fullmatch(".*".join(parts), printed.strip()) is not None
