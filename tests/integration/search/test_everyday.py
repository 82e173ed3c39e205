"""What must stay easy, though every GPU is kept for one job."""

import os
import signal
import subprocess
import sys

import pytest
from machine import JOB, needs_cuda_torch, until

from anydevice.utilities.claims.ledger import Ledger

ONE = {"gpus": [{}]}
TRAIN = """
import torch
device = anydevice.get_accelerator().select_device()
weights = torch.empty(2**31, dtype=torch.uint8, device=device)
say(weights.is_cuda)
pause()
"""


@needs_cuda_torch
def test_two_of_my_scripts_share_my_only_gpu(machine):
    box = machine(ONE, cudart=True)
    first = box.start(TRAIN)
    assert first.hear() is True and box.start(TRAIN).hear() is True
    assert "leased by" in box.ask("find_usable_cuda_devices(1)")


@needs_cuda_torch
def test_a_pod_with_one_gpu_and_a_read_only_tmp_trains(machine):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode:
        pytest.skip("a private file system needs unshare")
    box = machine(ONE, cudart=True)
    box.ledger.mkdir()
    read_only = 'mount -t tmpfs -o ro none "$ANYDEVICE_DIR" && exec "$@"'
    assert (
        box.spawn("unshare", "-rm", "sh", "-c", read_only, "sh", sys.executable, box.script(TRAIN)).hear()
        is True
    )


def test_a_trainer_that_crashed_reruns_at_once_beside_what_it_had_started(machine):
    box = machine({"gpus": [{}, {"used_mib": 9000}]})
    script = """
        from anydevice.accelerators.common.arguments import request_for
        from anydevice.utilities.api import find_ordinals
        from anydevice.utilities.vendors.choice import cuda_vendor
        found = find_ordinals(cuda_vendor(), request_for(1, {}, for_trainer=True))
        subprocess.Popen(["sleep", "100"], **QUIET)
        say(found)
        pause()
    """
    for _ in range(2):
        trainer = box.start(script)
        assert trainer.hear() == [0]
        trainer.crash()


def test_a_notebook_with_little_on_its_gpu_keeps_it_past_the_time_to_start(machine):
    box = machine(ONE)
    assert box.start("say(find_usable_cuda_devices(1, hold=0.01))\npause()").hear() == [0]
    box.change({"gpus": [{"used_mib": 400}]})
    refused = box.cli("run", "--timeout=0", "--", "true")
    assert refused.returncode == 75 and "leased by" in refused.stderr


def test_under_run_a_launcher_that_starts_its_trainer_and_exits_keeps_the_gpu(machine):
    box = machine(ONE)
    launcher = box.script("say(subprocess.Popen([*JOB, '--startup=100'], **QUIET).pid)")
    trainer = int(box.cli("run", "--", sys.executable, launcher).stdout)
    assert f"end pid {trainer} to free it" in box.cli("run", "--timeout=0", "--", "true").stderr
    os.kill(trainer, signal.SIGKILL)
    assert box.cli("run", "--", "true").returncode == 0


@pytest.mark.parametrize(
    "call", ["find_usable_cuda_devices(1)", "reserve_cuda_devices()", "reserve_devices()"]
)
def test_ctrl_c_just_after_a_grant_leaves_no_claim(machine, call):
    box = machine(ONE)
    notebook = box.start(f"""
        def interrupt(frame, event, value):
            if event == "return" and frame.f_code.co_name == "claim_or_raise":
                raise KeyboardInterrupt
        sys.setprofile(interrupt)
        try:
            {call}
        except KeyboardInterrupt:
            say("interrupted")
        pause()
    """)
    assert notebook.hear() == "interrupted" and Ledger(str(box.ledger)).read() == []


def test_a_budget_that_is_overrun_counts_as_its_use(machine):
    box = machine(ONE)
    greedy = ["run", "--budget=10G", "--", sys.executable, JOB, "--gib=60", "--seconds=100"]
    box.spawn(sys.executable, "-m", "anydevice", *greedy).stdout.readline()
    late = "say(attempt(lambda: reserve_cuda_devices(budget='15G').devices))\npause()"
    assert box.start(late).hear() == [0] and "0 are usable" in box.start(late).hear()


def test_a_job_sees_no_other_vendors_gpus(machine):
    box = machine({"gpus": [{}], "beside": {"vendor": "amd", "gpus": [{}]}})
    job = [sys.executable, JOB, "--seconds=0", "--vendor"]
    assert box.cli("run", "--", *job, "nvidia").stdout.startswith("GPU-")
    box.cli("run", "--", *job, "amd")
    assert not box.events("ctxCreate", beside="amd")


@pytest.mark.parametrize("how", ["variable", "logger"])
def test_the_debug_log_tells_a_searchs_story_and_no_argument(machine, how):
    box = machine({"gpus": [{"used_mib": 9000}, {}]})
    if how == "variable":
        assert box.cli("run", "--", "true", "hunter2").stderr == "anydevice: starting on cuda:1\n"
        story = box.cli("run", "--", "true", "hunter2", ANYDEVICE_LOG=" Debug").stderr
        story += box.cli("run", "-n2", "--timeout=2", "--", "true", "hunter2", ANYDEVICE_LOG="debug").stderr
    else:
        story = box.python("""
            import logging
            logging.getLogger("anydevice").setLevel(logging.DEBUG)
            find_usable_cuda_devices(1), attempt(find_usable_cuda_devices, 2, timeout=2)
        """).stderr
    steps = (
        "read cuda:0",
        "cuda:0 occupied: 8.8 GiB",
        "posted",
        "probed cuda:1",
        "granted",
        "watching",
        "giving_up",
    )
    assert [step for step in steps if step not in story] == [] and "hunter2" not in story


def test_the_debug_log_has_each_new_reading_of_a_waiter(machine):
    box = machine({"gpus": [{"used_mib": 9000}]})
    waiter = box.start("say(find_usable_cuda_devices(1, timeout=None))", ANYDEVICE_LOG="debug")
    until(lambda: len(box.events("nvmlInit")) == 2)  # The scan's, and the monitor's.
    box.change({"gpus": [{"used_mib": 9000, "utilization": 77}]})
    assert any("read cuda:0" in line and "load=77" in line for line in waiter.stderr)
    assert len(box.events("nvmlInit")) == 2
