import json
import os
import re
import subprocess

import pytest
from machine import ANYDEVICE

TWO = {"gpus": [{}, {}]}


def without_torch(machine, fleet, **options):
    """Its torch cannot be imported, which saves the time of doing so."""
    return machine(fleet, **options).with_torch("2.99", cuda="13.0")


@pytest.mark.parametrize(
    ("mask", "pattern"),
    [
        ("", "hides every GPU"),
        ("[0, 1]", r"'\[0' names no GPU"),
        ("0,l", "'l' names no GPU"),
        ("0-1", "first number of '0-1'"),
        ("0,0", "'0' repeats"),
    ],
)
def test_masks(machine, mask, pattern):
    box = without_torch(machine, TWO)
    findings = json.loads(box.cli("doctor", "--json", CUDA_VISIBLE_DEVICES=mask).stdout)["findings"]
    (finding,) = [each for each in findings if each["check"] == "mask"]
    assert finding["status"] == "fault" and re.search(pattern, finding["message"])


def test_a_slurm_job_without_a_gpu_gets_a_report_and_probes_none(machine):
    box = without_torch(machine, TWO)
    (scontrol := box.folder / "scontrol").write_text("#!/bin/sh\necho Gres=gpu:2\n")
    scontrol.chmod(0o755)
    job = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "5", "PATH": f"{box.folder}:{os.environ['PATH']}"}
    findings = json.loads(box.cli("doctor", "--json", **job).stdout)["findings"]
    (finding,) = [each for each in findings if each["check"] == "cuda"]
    assert finding["status"] == "note" and "Slurm manages this node's GPUs" in finding["message"]
    assert not box.events("ctxCreate")


@pytest.mark.parametrize(("fleet", "status"), [(TWO, "fault"), ("no-driver", "note")])
def test_an_unusable_ledger_is_a_fault_only_where_there_are_gpus(machine, fleet, status):
    box = without_torch(machine, fleet)
    box.ledger.touch()
    assert re.search(f"^{status} +ledger .*Not a directory", box.cli("doctor").stdout, re.MULTILINE)


@pytest.mark.parametrize(("mount", "status"), [("-t tmpfs none", "note"), ("--bind host/shared", "ok")])
def test_a_ledger_is_private_unless_it_comes_from_the_host(machine, mount, status):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode:
        pytest.skip("a private file system needs unshare")
    box = without_torch(machine, "no-driver", container="podman")
    for folder in (box.ledger, box.folder / "host"):
        folder.mkdir()
    script = f'mount -t tmpfs none host; mkdir -m 1777 host/shared; mount {mount} ledger; "$0" doctor'
    output = box.run("unshare", "-rm", "sh", "-c", script, ANYDEVICE).stdout
    assert re.search(f"^{status} +ledger", output, re.MULTILINE)
