"""Measure how soon a freed GPU reaches the next waiter, and what 200 waiters cost."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import ANYDEVICE, JOB, fleetsim, machine, report

WAITERS, HANDOVERS, WINDOW_SECONDS = 200, 8, 10
BUSY = {"used_mib": 40000}


def waiter(stack, env, *command):
    process = subprocess.Popen(
        [ANYDEVICE, "run", *command], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def cpu_seconds(pid):
    """Return the time used by a process, by its children that have ended, and by those that run."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = " ".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))
    return 0


def measure(what, is_reserved):
    fleet = {"defaults": {"nvlink": "switch"}, "gpus": [{} if is_reserved else BUSY] * 8}
    job = ["--", sys.executable, JOB, "--seconds=1000"]
    with machine(fleet) as env, contextlib.ExitStack() as stack:
        state = env["FLEETSIM_STATE"]
        holders = [waiter(stack, env, *job) for _ in range(8 * is_reserved)]
        for holder in holders:
            holder.stdout.readline()
        queue = []
        for _ in range(WAITERS):
            queue.append(waiter(stack, env, *job))
            queue[-1].stderr.readline()
        time.sleep(3)
        before = sum(cpu_seconds(process.pid) for process in queue)
        time.sleep(WINDOW_SECONDS)
        share = (sum(cpu_seconds(process.pid) for process in queue) - before) / WINDOW_SECONDS
        report(f"{WAITERS} waiters, {what}", f"{share:.1%} of one core", "under 20%", share < 0.2)

        delays = []
        for turn in range(HANDOVERS):
            freed = time.monotonic()
            if is_reserved:
                holders[turn].kill()
            else:
                fleet["gpus"][turn] = {}
                fleetsim.environment(fleet, state)
            queue[turn].stdout.readline()
            # The probe's first call to the driver.
            delays.append(
                min(event["time"] for event in fleetsim.events(state, "cuInit") if event["time"] > freed)
                - freed
            )
            time.sleep(0.7 + turn / 50)
        figure = f"median {statistics.median(delays) * 1000:.0f} ms, worst {max(delays) * 1000:.0f} ms"
        report(f"From freed to the next waiter's probe, {what}", figure, "at most 300 ms", max(delays) <= 0.3)


if __name__ == "__main__":
    print(f"Simulated driver; 8 GPUs, {HANDOVERS} hand-overs, CPU time over {WINDOW_SECONDS} s.")
    measure("GPUs reserved", is_reserved=True)
    measure("GPUs occupied", is_reserved=False)
