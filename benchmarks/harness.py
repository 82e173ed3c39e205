"""What the benchmarks share: simulated machines, and interleaved timing in fresh processes."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIMULATOR = Path(__file__).resolve().parents[1] / "tests/fleetsim"
sys.path.insert(0, str(SIMULATOR))

import fleetsim  # noqa: E402

ANYDEVICE = str(Path(sys.executable).with_name("anydevice"))
JOB = str(SIMULATOR / "job.py")


@contextlib.contextmanager
def machine(fleet, cudart=False):
    """Yield the environment of a new simulated machine with an empty ledger. None is the real one."""
    with tempfile.TemporaryDirectory() as folder:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not (fleet and name.startswith(fleetsim.MASK_PREFIXES))
        }
        simulated = fleetsim.environment(fleet, folder, cudart=cudart) if fleet else {}
        yield {**inherited, **simulated, "ANYDEVICE_DIR": f"{folder}/claims"}


def python(code):
    return [sys.executable, "-c", code]


def seconds(command, env):
    command = fleetsim.wrapped(command, env)
    began = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - began


def interleave(measures, rounds):
    """Call each function in turn, round after round, and return the medians. The first round warms up."""
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(sample[name] for sample in samples[1:]) for name in measures}


def report(what, figure, target, is_met):
    print(f"{what:58} {figure:44} {target:18} {'met' if is_met else 'MISSED'}", flush=True)


def compare(what, ours, other, limit):
    figure = f"{ours * 1000:.0f} ms / {other * 1000:.0f} ms = {ours / other:.2f}"
    report(what, figure, f"at most {limit}", ours / other <= limit)
