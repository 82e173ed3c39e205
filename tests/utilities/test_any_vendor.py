"""The top-level calls, which serve every vendor."""

import pytest

TWO = {"gpus": [{}, {}]}
VENDOR = "getattr(__import__('anydevice.utilities.api').utilities.api.vendor_for(), 'name', None)"


@pytest.mark.parametrize(
    ("fleet", "variables", "name"),
    [
        ("single-busy", {}, "NVIDIA"),
        ("driver-mismatch", {}, "NVIDIA"),
        ("no-driver", {}, None),
        ("single-busy", {"CUDA_VISIBLE_DEVICES": ""}, None),
        ("single-busy", {"CUDA_VISIBLE_DEVICES": "gpu0"}, "NVIDIA"),
        ("single-busy", {"ANYDEVICE_ACCELERATOR": " CPU "}, None),
    ],
)
def test_auto_is_the_cpu_only_without_a_gpu_or_by_choice(machine, fleet, variables, name):
    assert machine(fleet).ask(VENDOR, **variables) == name


def test_releasing_ends_own_claims_but_no_jobs_and_no_inherited_one(machine):
    box = machine("idle-8xh100")
    said = box.python("""
        from anydevice import list_devices, release_devices, reserve_devices
        held = lambda: [device.index for device in list_devices() if device.holders]
        releasing = [sys.executable, "-c", "import anydevice; anydevice.release_devices(); print(1); input()"]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        jobs = [reserve_devices().popen(releasing, **pipes)]
        jobs.append(subprocess.Popen(releasing, env=cuda_environ(find_usable_cuda_devices(1)), **pipes))
        jobs.append(subprocess.Popen(releasing, env=reserve_devices().environ(), **pipes))
        kept = held()
        reservation, _ = reserve_devices(), find_usable_cuda_devices(1)
        [job.stdout.readline() for job in jobs]
        say([len(kept), len(held())])
        release_devices()
        say([held() == kept, repr(reservation).endswith("ended>")])
        [job.communicate(b"\\n") for job in jobs]
        release_devices()
        say(held())
    """).said
    assert said == [[3, 5], [True, True], []]


def test_a_wait_says_once_that_the_caller_is_in_its_own_way(machine):
    result = machine({"gpus": [{}]}).python("""
        from anydevice import reserve_devices
        from anydevice.utilities.search import observers
        observers._TELL_AFTER_SECONDS = 0
        first = reserve_devices()
        import logging, threading
        class Releasing(logging.StreamHandler):
            def emit(self, record):
                super().emit(record)
                threading.Timer(0.3, first.release).start()
        logging.getLogger("anydevice").addHandler(Releasing())
        say(reserve_devices(timeout=None).devices)
    """)
    assert result.said == [[0]] and result.stderr.count("reserved by this process itself") == 1
    assert "release_devices()" in result.stderr


def test_the_cpu_reserves_nothing_and_hides_the_gpus(machine):
    box = machine(TWO)
    said = box.python("""
        from anydevice import list_devices, reserve_devices
        with reserve_devices(accelerator="cpu") as nothing:
            job = nothing.popen(["printenv", "CUDA_VISIBLE_DEVICES"], stdout=subprocess.PIPE, text=True)
            say([nothing.devices, job.communicate()[0], list_devices("cpu"), len(list_devices("CUDA"))])
    """).said
    assert said == [[[], "-1\n", [], 2]] and not box.ledger.exists()
