"""Many tests for the price of one import of torch, each in a process of its own.

A child imports the code once and forks for each case, so that a case may install a device or change the
environment for good. The parent reports every case as a test. tests/README.md shows how to use it.
"""

import fcntl
import gc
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
from _pytest.runner import runtestprotocol

SECONDS_PER_CHECK = 300


def names(path, prefix="check_"):
    return re.findall(rf"^def ({prefix}\w+)", Path(path).read_text(), re.MULTILINE)


def verify(request, path, environment=dict):
    """End as this test's `call` did: a tuple of the name of a check in `path`, and its arguments.

    The first case of a test function runs all of its cases that were selected.
    """
    cases = (item for item in request.session.items if getattr(item, "function", None) is request.function)
    calls = [case.callspec.params["call"] for case in cases]
    _report(request, ["checks", str(path)], calls, request.node.callspec.params["call"], environment)


def rerun(request, tests, environment=dict):
    """End as this very test did in a child, which runs all of `tests` with their fixtures and marks."""
    ids = [test.nodeid for test in tests]
    _report(request, ["tests", str(request.config.rootpath)], ids, request.node.nodeid, environment)


def is_rerun(config):
    """Say whether this pytest is the child that `rerun` started."""
    return config.pluginmanager.has_plugin(_ForkForEachTest.__name__)


def _report(request, source, cases, case, environment):
    root = request.getfixturevalue("tmp_path_factory").getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root  # Workers share one run.
    folder = root / f"checks-{hashlib.sha256(repr((source, cases)).encode()).hexdigest()[:12]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "log").exists():
            env = os.environ | {"OMP_NUM_THREADS": "1"} | environment()
            with (folder / "log").open("w") as log:
                command = [sys.executable, __file__, *source, json.dumps(cases)]
                subprocess.run(command, env=env, cwd=folder, stdout=log, stderr=log, check=False)
    own = folder / str(cases.index(case))
    if (own / "skipped").exists():
        pytest.skip((own / "skipped").read_text())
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


def _run_case(number, function, *arguments):
    """Run a case in a fork, in a folder that receives its output and its verdict."""
    folder = Path(str(number)).resolve()
    folder.mkdir()

    def run():
        os.chdir(folder)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            function(*arguments)
        except pytest.skip.Exception as reason:
            (folder / "skipped").write_text(str(reason))

    if in_fork(run)():
        (folder / "passed").touch()


def _run_checks(path, calls):
    sys.path.insert(0, str(Path(path).parent))
    module = importlib.import_module(Path(path).stem)
    prepare = getattr(module, "prepare", lambda *arguments: arguments)

    def check(name, *arguments):
        getattr(module, name)(*prepare(*arguments))

    for number, call in enumerate(calls):
        _run_case(number, check, *call)


class _ForkForEachTest:
    def __init__(self, ids):
        self.ids = ids
        self.__name__ = type(self).__name__

    def pytest_runtestloop(self, session):
        gc.freeze()  # Or each fork's first collection would copy every page that holds an object.
        for item in session.items:
            _run_case(self.ids.index(item.nodeid), self.run, item)
        return True

    def run(self, item):
        for report in runtestprotocol(item, log=False):
            if report.skipped:
                pytest.skip(report.longrepr[2].removeprefix("Skipped: "))
            if report.failed:
                pytest.fail(report.longreprtext)


def _run_tests(root, ids):
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]  # The parent's options, and its place among xdist's workers.
    options = ["-s", "--tb=short", "-m", "", "-p", "no:cacheprovider", f"--basetemp={Path.cwd() / 'temp'}"]
    pytest.main([*options, *(os.path.join(root, each) for each in ids)], [_ForkForEachTest(ids)])


if __name__ == "__main__":
    kind, where, cases = sys.argv[1:]
    {"checks": _run_checks, "tests": _run_tests}[kind](where, json.loads(cases))
