"""Run many jobs through `anydevice run` on a simulated machine while killing and stopping them at random.

Some have a terminal under Ctrl-S for stderr, and some are programs that reserve one GPU and then another.
As root it runs them under three user ids. It exits 1 if a GPU was overbooked, a claim outlived its job,
or a job that was left alone did not finish.
"""

import argparse
import contextlib
import math
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import termios
import time
from dataclasses import dataclass
from pathlib import Path

from harness import JOB, fleetsim

import anydevice
from anydevice.utilities.claims.ledger import Ledger

FLEET = {"latency_ms": {"nvml_init": 5, "cu_init_per_gpu": 10, "context": 30}, "gpus": [{}] * 8}
RUN = "import sys; from anydevice.cli import main; sys.exit(main())"
# Were all GPUs held by first steps, no queue could help. So at most three of these run at once.
TWO_STEPS = """
import ctypes, sys, time
from anydevice.utilities import reserve_cuda_devices
first = reserve_cuda_devices(timeout=None)
time.sleep(0.2)
second = reserve_cuda_devices(timeout=None)
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not cuda.cuInit(0)
for ordinal in first.devices + second.devices:
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
time.sleep(0.1)
"""
USERS = (61001, 61002, 61003)
AT_ONCE, TWO_STEPS_AT_ONCE, STARVED_SECONDS = 12, 3, 180


@dataclass
class Job:
    process: subprocess.Popen
    budget: int | None  # Percent.
    began: float
    signals: list[tuple[float, int]]
    in_two_steps: bool
    is_blocked: bool
    killed: bool = False
    ended: float = math.inf

    def send(self, number):
        self.killed |= number == signal.SIGKILL
        with contextlib.suppress(ProcessLookupError):
            # A kill spares the probes, as a user's would. A stop takes them too.
            (os.kill if number == signal.SIGKILL else os.killpg)(self.process.pid, number)


def stage(folder):
    """Copy all that a job needs to where any user can read it, and return the job's environment."""
    shutil.copytree(anydevice.__path__[0], folder / "anydevice")
    for file in (JOB, *fleetsim.build().iterdir()):
        shutil.copy(file, folder)
    env = fleetsim.environment(FLEET, folder / "state")
    for name in ("ledger", "events.jsonl"):
        (folder / "state" / name).touch()
    subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
    return {
        **env,
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(folder),
        "ANYDEVICE_DIR": f"{folder}/claims",
    }


def interpreter_for(users):
    for candidate in (sys.executable, "/usr/bin/python3"):
        with contextlib.suppress(OSError):
            check = [candidate, "-c", "import sys; assert sys.version_info >= (3, 10)"]
            if not subprocess.run(check, user=users[0], cwd="/", capture_output=True, check=False).returncode:
                return candidate
    sys.exit("Other users can run no Python 3.10 here. Install the system's python3.")


def launch(chance, python, users, env, log, stopped_terminal, running):
    in_two_steps = chance.random() < 0.1 and sum(job.in_two_steps for job in running) < TWO_STEPS_AT_ONCE
    is_blocked = chance.random() < 0.1 and not in_two_steps
    budget = None if in_two_steps else chance.choice([None, None, 19, 30, 45])
    options = ["-n", str(chance.randint(1, 4)), *([f"--budget={budget}%"] if budget else [])]
    job = [python, "job.py", f"--startup={chance.uniform(0, 0.1)}", f"--seconds={chance.uniform(0, 0.3)}"]
    # Early moments catch a job searching or probing, and later ones waiting or running.
    now, moment, fate = time.monotonic(), chance.uniform(0, chance.choice([0.5, 3])), chance.random()
    signals = [(now + moment, signal.SIGKILL)] if fate < 0.2 else []
    if fate > 0.8:
        pause = chance.choice([0.05, 0.3, 0.3, 4])
        signals = [(now + moment, signal.SIGSTOP), (now + moment + pause, signal.SIGCONT)]
    process = subprocess.Popen(
        [python, "-c", TWO_STEPS] if in_two_steps else [python, "-c", RUN, "run", *options, "--", *job],
        env=env,
        cwd=env["PYTHONPATH"],
        user=chance.choice(users),
        umask=0o077,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=stopped_terminal if is_blocked else log,
    )
    return Job(process, budget, now, signals, in_two_steps, is_blocked)


def overbookings(jobs, state):
    """Return the contexts, a probe's too, that were made beside a job that they may not share with."""

    def is_overbooked(event):
        # A long run uses every pid, so a probe may have that of a job which ran at another time.
        alive = {
            job.process.pid: job.budget or 100 for job in jobs if job.began <= event["time"] <= job.ended
        }
        return alive.get(event["pid"], 1) + sum(alive.get(pid, 0) for pid in event["others"]) > 100

    return list(filter(is_overbooked, fleetsim.events(state, "ctxCreate")))


def stress(count, chance, folder):
    users = USERS if os.geteuid() == 0 else (None,)
    env, python = stage(folder), interpreter_for(users)
    ledger, jobs, running = Ledger(env["ANYDEVICE_DIR"]), [], []
    outlived, longest = 0, 0.0
    _, stopped_terminal = pty.openpty()
    termios.tcflow(stopped_terminal, termios.TCOOFF)
    with open(folder / "log", "a") as log:
        try:
            while (len(jobs) < count or running) and longest < STARVED_SECONDS:
                if len(jobs) < count and len(running) < AT_ONCE:
                    jobs.append(launch(chance, python, users, env, log, stopped_terminal, running))
                    running.append(jobs[-1])
                for job in list(running):
                    longest = max(longest, time.monotonic() - job.began)
                    if job.process.poll() is not None:
                        running.remove(job)
                        job.ended = time.monotonic()
                        outlived += has_claim(ledger, job)
                    elif job.signals and job.signals[0][0] <= time.monotonic():
                        job.send(job.signals.pop(0)[1])
                time.sleep(0.01)
        finally:
            for job in running:
                job.process.kill()
                job.process.wait()
    failed = [job for job in jobs if job.process.returncode and not job.killed]
    overbooked = overbookings(jobs, env["FLEETSIM_STATE"])
    killed = sum(job.killed for job in jobs)
    print(f"Simulated driver; {len(jobs)} jobs under {len(users)} user(s), {killed} killed,")
    two_steps, blocked = sum(job.in_two_steps for job in jobs), sum(job.is_blocked for job in jobs)
    print(f"{two_steps} in two steps, {blocked} with a stopped terminal.")
    print(f"overbooked: {len(overbooked)}, claims that outlived their job: {outlived}, ", end="")
    print(f"starved or failed: {len(failed)}, longest from start to end: {longest:.1f} s")
    for event in overbooked:
        print(event)
    if failed:
        print(
            *(
                line
                for line in (folder / "log").read_text().splitlines()
                if "queue" not in line and "starting" not in line
            ),
            sep="\n",
        )
    return 1 if overbooked or outlived or failed else 0


def has_claim(ledger, job):
    for _ in range(20):  # A probe that is between fork and exec still has its parent's descriptors.
        if not any(record.alive and record.pid == job.process.pid for record in ledger.read()):
            return False
        time.sleep(0.01)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        sys.exit(stress(arguments.jobs, random.Random(arguments.seed), Path(scratch)))
