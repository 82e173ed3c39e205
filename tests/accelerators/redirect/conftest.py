"""Tests that take the `target` fixture run in one child pytest for each target.

The simulated device cannot be uninstalled, and importing torch costs seconds. The parent reports each
of the child's results as a test of its own.
"""

import fcntl
import json
import os
import subprocess
import sys

import hostdevice
import pytest

from anydevice.accelerators import get_accelerator, redirect_cuda

REPORT = os.environ.get("REDIRECT_TESTS_REPORT")  # Set in the child.
ADAPTERS = (
    hostdevice.Adapter("Integrated GPU", 8 * 2**30, integrated=True),  # DirectML sorts it last.
    hostdevice.Adapter("Large GPU", 8 * 2**30),
    hostdevice.Adapter("Small GPU", 64 * 2**20, float64=False),
)


@pytest.fixture(params=["cpu", "directml"])
def target(request):
    """The name of an accelerator. Nothing is redirected yet."""
    return request.param


@pytest.fixture
def accelerator(target):
    return get_accelerator(target) if REPORT else None


@pytest.fixture
def device(target, accelerator):
    """Where "cuda" goes while the test runs."""
    if not REPORT:
        yield None
        return
    with redirect_cuda(target), accelerator.use_device(0):
        yield accelerator.device(0)


@pytest.fixture(scope="session")
def directml_environment(compiler):
    hostdevice.build()
    return {**os.environ, **hostdevice.environment(ADAPTERS)}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    target = _target_of(pyfuncitem)
    if REPORT or target is None:
        return None
    results, output = _results(pyfuncitem, target)
    outcome, text = results.get(pyfuncitem.nodeid, ("failed", f"The child never got here:\n{output}"))
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    return True


def pytest_runtest_logreport(report):
    if REPORT and (report.when == "call" or not report.passed):
        text = report.longrepr[2] if report.skipped else report.longreprtext
        with open(REPORT, "a") as file:
            print(json.dumps([report.nodeid, [report.outcome, text]]), file=file)


def _target_of(item):
    is_here = item.path.is_relative_to(os.path.dirname(__file__))
    return item.callspec.params.get("target") if is_here and hasattr(item, "callspec") else None


def _results(item, target):
    fixture = item._request.getfixturevalue
    folder = fixture("tmp_path_factory").getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # One child for all workers.
    report, log = folder / f"redirect-{target}.jsonl", folder / f"redirect-{target}.log"
    environment = os.environ if target == "cpu" else fixture("directml_environment")
    with open(folder / f"redirect-{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not report.exists():
            report.touch()
            tests = [each.nodeid for each in item.session.items if _target_of(each) == target]
            options = [
                "-q",
                "-m",
                "",
                "-p",
                "no:cacheprovider",
                f"--basetemp={folder / f'redirect-{target}'}",
            ]
            with log.open("w") as output:
                subprocess.run(
                    [sys.executable, "-m", "pytest", *options, *tests],
                    cwd=item.config.rootpath,
                    env={
                        **{name: value for name, value in environment.items() if "PYTEST" not in name},
                        "REDIRECT_TESTS_REPORT": str(report),
                        "OMP_NUM_THREADS": "1",
                    },
                    stdout=output,
                    stderr=output,
                    timeout=900,
                )
    return dict(map(json.loads, report.read_text().splitlines())), log.read_text()[-4000:]
