"""A simulated machine on which tests run the real code in real processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import fleetsim
import pytest

from anydevice.utilities.system.host import torch_build

ROOT = Path(__file__).resolve().parents[2]
JOB = str(ROOT / "tests/fleetsim/job.py")
ANYDEVICE = str(Path(sys.executable).with_name("anydevice"))
PATIENCE = 120

needs_cuda_torch = pytest.mark.skipif(
    not (torch_build().cuda or "").startswith("13."),
    reason="the simulated runtime serves only a CUDA 13 build of torch",
)

PRELUDE = f"""
import json, os, subprocess, sys, time, warnings
from anydevice.utilities import *
import anydevice
if "reserve_devices" in dir(anydevice):  # The first release has none of these.
    from anydevice import list_devices, release_devices, reserve_devices
JOB = [sys.executable, {JOB!r}]
QUIET = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
def say(value):
    os.write(1, json.dumps(value).encode() + b"\\n")
def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return f"{{type(error).__name__}}: {{error}}"
def pause():
    sys.stdin.readline()
"""
_INHERITED = (
    *fleetsim.MASK_PREFIXES,
    "ANYDEVICE_",
    "SLURM_",
    "LOCAL_RANK",
    "RANK",
    "MASTER_",
    "FORCE_COLOR",
    "COLUMNS",
)


def until(condition):
    """Wait for something that another process does, and return it."""
    give_up = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Process(subprocess.Popen):
    def hear(self):
        """Return the next value that the script passed to `say`."""
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return json.loads(line)

    def resume(self):
        """End the script's `pause`."""
        self.stdin.write("\n")
        self.stdin.flush()

    def crash(self):
        self.kill()
        self.wait()


class Machine:
    def __init__(self, fleet, folder, cudart=False, **variables):
        self.folder, self.state, self.ledger = folder, folder / "state", folder / "ledger"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
        self.env |= fleetsim.environment(fleet, self.state, cudart=cudart)
        self.env |= {"ANYDEVICE_DIR": str(self.ledger), **variables}
        self._started = []

    def change(self, fleet):
        fleetsim.environment(fleet, self.state)

    def with_torch(self, version, **toolkits):
        """Give it a build of torch that a search can read of, and nothing can import."""
        package = self.folder / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise AssertionError('torch was imported')")
        facts = {"__version__": version, **toolkits}
        (package / "version.py").write_text("".join(f"{name} = {facts[name]!r}\n" for name in facts))
        self.env["PYTHONPATH"] = str(self.folder)
        return self

    def spawn(self, *command, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = Process(
            fleetsim.wrapped(list(map(str, command)), self.env),
            env=self.env | variables,
            cwd=self.folder,
            text=True,
            start_new_session=True,
            **pipes,
        )
        self._started.append(process)
        return process

    def run(self, *command, **variables):
        process = self.spawn(*command, **variables)
        output = process.communicate(timeout=PATIENCE)
        result = subprocess.CompletedProcess(command, process.returncode, *output)
        result.pid = process.pid
        return result

    def cli(self, *arguments, **variables):
        return self.run(ANYDEVICE, *arguments, **variables)

    def script(self, code):
        """Write a script that has the public names, `say`, `attempt`, `pause` and `JOB`."""
        path = self.folder / f"script{len(list(self.folder.glob('script*.py')))}.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        return path

    def start(self, code, **variables):
        return self.spawn(sys.executable, self.script(code), **variables)

    def python(self, code, **variables):
        """Run a script to its end. `.said` holds what it passed to `say`."""
        result = self.run(sys.executable, self.script(code), **variables)
        assert result.returncode == 0, result.stderr
        result.said = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    def ask(self, expression, **variables):
        """Return the expression's value in a new process, or "ErrorType: message"."""
        return self.python(f"say(attempt(lambda: {expression}))", **variables).said[0]

    def listing(self, **variables):
        return json.loads(self.cli("list", "--json", **variables).stdout)

    def events(self, call=None, beside=""):
        """`beside` names the second vendor of a machine that has two, to get its log."""
        return fleetsim.events(self.state / beside, call)

    def collisions(self):
        return [event for event in self.events("ctxCreate") if event["others"] or event["result"]]

    def shut_down(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            for pipe in (process.stdin, process.stdout, process.stderr):
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()
