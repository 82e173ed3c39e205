"""Many checks for the price of one import of torch, each in a process of its own.

A child imports a file once and forks for each `check_*` function in it, so that a check may install
a device or change the environment for good. The parent reports every check as a test.
"""

import fcntl
import hashlib
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

SECONDS_PER_CHECK = 300


def names(path, prefix="check_"):
    return re.findall(rf"^def ({prefix}\w+)", Path(path).read_text(), re.MULTILINE)


def verify(request, path, environment=dict):
    """Fail as this test's `call` did: a tuple of a check's name and its arguments.

    The first case of a test function runs all of its cases that were selected.
    """
    call = request.node.callspec.params["call"]
    cases = (item for item in request.session.items if getattr(item, "function", None) is request.function)
    calls = [case.callspec.params["call"] for case in cases]
    root = request.getfixturevalue("tmp_path_factory").getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root  # Workers share one run.
    folder = root / f"checks-{hashlib.sha256(repr((str(path), calls)).encode()).hexdigest()[:12]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "log").exists():
            env = os.environ | {"OMP_NUM_THREADS": "1"} | environment()
            with (folder / "log").open("w") as log:
                command = [sys.executable, __file__, str(path), json.dumps(calls)]
                subprocess.run(command, env=env, cwd=folder, stdout=log, stderr=log, check=False)
    own = folder / str(calls.index(call))
    if not (own / "passed").exists():
        pytest.fail((own / "log" if own.exists() else folder / "log").read_text(), pytrace=False)


def in_fork(function, *arguments):
    """Start a function in a forked process, and return a function that waits and says if it succeeded."""
    sys.stdout.flush()
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        signal.alarm(SECONDS_PER_CHECK)
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _run(module, folder, name, arguments):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    prepare = getattr(module, "prepare", lambda *arguments: arguments)
    getattr(module, name)(*prepare(*arguments))


def main(path, calls):
    sys.path.insert(0, str(Path(path).parent))
    module = importlib.import_module(Path(path).stem)
    for number, (name, *arguments) in enumerate(json.loads(calls)):
        folder = Path(str(number))
        folder.mkdir()
        if in_fork(_run, module, folder, name, arguments)():
            (folder / "passed").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
