"""Which devices tasks get, and when."""

import sys

import pytest
from fleetsim import gpu_uuid
from machine import ANYDEVICE, JOB, needs_cuda_torch, until
from sweeping import processes_on

from anydevice.utilities.claims.hangs import note_hang, note_recovery
from anydevice.utilities.claims.ledger import Ledger


def test_a_long_sweep_has_one_ticket_keeps_its_order_and_lets_others_in(lab):
    machine = lab(1)
    sweep = machine.start("""
        with DevicePoolExecutor() as pool:
            futures = [pool.submit(hold, f"task{number}") for number in range(10_000)]
            pause()
            pool.shutdown(wait=False, cancel_futures=True)
            say("cancelled")
        say([future.result() for future in futures if not future.cancelled()])
        say(len(wait(futures).done))
    """)
    first = machine.holder("task0")
    until(lambda: machine.live("ticket"))
    other = machine.box.spawn(ANYDEVICE, "run", "--", sys.executable, JOB, "--seconds=0")
    until(lambda: len({ticket.pid for ticket in machine.live("ticket")}) == 2)
    assert [(claim.pid, claim.program) for claim in machine.live("reservation")] == [(first, "script0.py")]
    machine.let_go("task0")
    machine.holder("task1")
    assert other.poll() is None
    machine.let_go("task1")
    machine.holder("task2")
    assert other.wait() == 0
    sweep.resume()
    assert sweep.hear() == "cancelled"
    until(lambda: not machine.live("ticket"))
    machine.let_go("task2")
    assert (sweep.hear(), sweep.hear()) == ([gpu_uuid(0)] * 3, 10_000)
    assert not machine.box.collisions()


def test_at_max_workers_it_is_not_in_the_queue(lab):
    machine = lab(4)
    sweep = machine.start("""
        from anydevice.utilities.system.processes import own_children
        with DevicePoolExecutor(1, num_devices=2) as pool:
            first, second = pool.submit(hold, "first"), pool.submit(use_gpus)
            pause()
            say([each.pid for each in own_children()])
        say([len(future.result().split(",")) for future in (first, second)])
    """)
    first = machine.holder("first")
    sweep.resume()
    assert set(processes_on(machine.box)) == {sweep.pid, *sweep.hear(), first} and not machine.live("ticket")
    machine.let_go("first")
    assert sweep.hear() == [2, 2]


def test_budgets_share_a_gpu_of_the_model(lab):
    machine = lab({"gpus": [{}, {"name": "NVIDIA A100-SXM4-80GB"}]})
    sweep = machine.start("""
        with DevicePoolExecutor(budget="35 gb", model=" a100") as pool:
            say(list(pool.map(hold, "abc")))
    """)
    machine.holder("a"), machine.holder("b")
    until(lambda: machine.live("ticket"))
    assert not (machine.box.folder / "c").exists()
    for name in "abc":
        machine.let_go(name)
    assert sweep.hear() == [gpu_uuid(1)] * 3


@needs_cuda_torch
def test_a_card_that_torch_has_no_kernels_for_is_left_out(lab):
    result = lab({"gpus": [{"name": "Tesla K80", "capability": [3, 7]}, {}]}, torch=True).run("""
        with DevicePoolExecutor() as pool:
            say(list(pool.map(use_gpus, [0.5, 0])))
        say(attempt(DevicePoolExecutor, num_devices=2))
    """)
    assert result.said[0] == [gpu_uuid(1)] * 2 and "has no kernels for the Tesla K80" in result.said[1]


def sweep_after_recovery(machine, gpu, expression):
    """Create a pool while `gpu` is noted as hung. Once it has recovered, the sweep says `expression`."""
    ledger = Ledger(str(machine.box.ledger))
    note_hang(ledger, gpu_uuid(gpu), 30, in_probe=False)
    sweep = machine.start(f"""
        with DevicePoolExecutor() as pool:
            say("created")
            pause()
            say({expression})
    """)
    assert sweep.hear() == "created"
    note_recovery(ledger, gpu_uuid(gpu))
    sweep.resume()
    return sweep


@needs_cuda_torch
@pytest.mark.parametrize("first", [{"name": "Tesla K80", "capability": [3, 7]}, {"used_mib": 40000}], ids=str)
def test_a_card_that_recovers_joins_the_sweep(lab, first):
    machine = lab({"gpus": [first, {}, {}]}, torch=True)
    sweep = sweep_after_recovery(machine, 2, "sorted(pool.map(hold, 'ab'))")
    machine.holder("a"), machine.holder("b")
    machine.let_go("a"), machine.let_go("b")
    assert sweep.hear() == sorted([gpu_uuid(1), gpu_uuid(2)])


@needs_cuda_torch
def test_a_card_that_recovers_stays_out_if_torch_has_no_kernels_for_it(lab):
    machine = lab({"gpus": [{"name": "Tesla K80", "capability": [3, 7]}, {}]}, torch=True)
    sweep = sweep_after_recovery(machine, 0, "list(pool.map(use_gpus, [2, 0]))")
    assert sweep.hear() == [gpu_uuid(1)] * 2


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_other_vendors(lab, vendor):
    machine = lab({"vendor": vendor, "gpus": [{"processes": [{"memory_mib": 5000}]}, {}, {}]})
    result = machine.run("""
        from anydevice import list_devices
        def visible(name):
            open(name, "w").close()
            await_file("a"), await_file("b")
            return [device.uuid for device in list_devices() if device.index is not None]
        say([[device.uuid] for device in list_devices() if device.status == "usable"])
        with DevicePoolExecutor() as pool:
            say(list(pool.map(visible, "ab")))
    """)
    usable, seen = result.said
    assert len(usable) == 2 and sorted(seen) == sorted(usable)


def test_release_devices_ends_no_tasks_claim_and_the_caller_learns_that_it_is_in_the_way(lab):
    machine = lab(1)
    sweep = machine.start("""
        import anydevice
        def trial():
            anydevice.release_devices()
            return hold("task")
        anydevice.reserve_devices()
        with DevicePoolExecutor() as pool:
            future = pool.submit(trial)
            pause()
            anydevice.release_devices()
            await_file("task")
            anydevice.release_devices()
            say(attempt(anydevice.reserve_devices))
    """)
    assert "waiting for 1 GPU" in sweep.stderr.readline()
    assert "reserved by this process itself" in sweep.stderr.readline()
    sweep.resume()
    assert f"pid {machine.holder('task')}" in sweep.hear()


@pytest.mark.parametrize(
    "launcher",
    [
        "LOCAL_RANK={0} RANK={0} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=1 TORCHELASTIC_RUN_ID=x",
        "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_LOCALID={0} SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2",
    ],
    ids=["torchrun", "slurm"],
)
def test_the_tasks_of_two_ranks_are_rivals(lab, launcher):
    machine = lab(2)
    code = "say(DevicePoolExecutor().submit(hold, os.environ['NAME']).result())"
    ranks = [
        machine.start(
            code, NAME=f"rank{rank}", **dict(each.split("=") for each in launcher.format(rank).split())
        )
        for rank in range(2)
    ]
    machine.holder("rank0"), machine.holder("rank1")
    machine.let_go("rank0"), machine.let_go("rank1")
    assert {rank.hear() for rank in ranks} == {gpu_uuid(0), gpu_uuid(1)}


def test_tasks_borrow_the_callers_gpu_while_it_is_idle_and_refuse_once_it_is_not(lab):
    machine = lab(1)
    sweep = machine.start("""
        say(find_usable_cuda_devices(1, hold=None))
        with DevicePoolExecutor() as pool:
            say(list(pool.map(use_gpus, [0, 0])))
        pause()
        use_gpus()
        say(attempt(DevicePoolExecutor().submit(use_gpus).result))
    """)
    assert (sweep.hear(), sweep.hear()) == ([0], [gpu_uuid(0)] * 2)
    assert "leased by" in machine.box.ask("reserve_devices()")
    sweep.resume()
    refusal = sweep.hear()
    assert (
        refusal.startswith("DevicesUnavailableError: The tasks need cuda:0") and "release_devices" in refusal
    )
    assert not machine.box.collisions()


def test_a_waiting_task_borrows_what_the_caller_has_leased_since(lab):
    machine = lab({"gpus": [{"used_mib": 40000}]})
    sweep = machine.start("""
        future = DevicePoolExecutor().submit(use_gpus)
        pause()
        say(find_usable_cuda_devices(1, allow_busy=True, hold=None))
        say(future.result())
    """)
    until(lambda: machine.live("ticket"))
    sweep.resume()
    assert sweep.hear() == [0]
    machine.box.change({"gpus": [{}]})
    assert sweep.hear() == gpu_uuid(0)


def test_tasks_do_not_borrow_a_gpu_that_the_caller_has_given_to_a_job(lab):
    result = lab(2).run("""
        gpu = find_usable_cuda_devices(1)
        job = subprocess.Popen(["sleep", "600"], env=cuda_environ(gpu), **QUIET)
        with DevicePoolExecutor() as pool:
            say([gpu, list(pool.map(use_gpus, [0.3, 0]))])
    """)
    assert result.said == [[[0], [gpu_uuid(1)] * 2]]


def test_what_can_never_run_is_refused_at_once(lab):
    cases = {
        "num_devices=3": "ValueError: 3 GPUs were requested",
        "num_devices=0": "ValueError: A reservation needs at least one",
        "min_free='1T'": "ImpossibleRequestError",
        "model='T4'": "ValueError: No visible GPU is a",
        "accelerator='cdua'": "ValueError: There is no accelerator 'cdua'",
        "0": "ValueError: max_workers=0",
        "'2'": "TypeError: max_workers must be",
    }
    code = "\n".join(f"say(attempt(lambda: DevicePoolExecutor({arguments})))" for arguments in cases)
    for said, expected in zip(lab(2).run(code).said, cases.values(), strict=True):
        assert said.startswith(expected)
    assert lab("driver-mismatch").run("say(attempt(DevicePoolExecutor))").said[0].startswith("ValueError")


def test_a_gpu_that_fails_only_when_tried_fails_every_task_with_the_reason(lab):
    result = lab({"gpus": [{"faults": ["cuinit_fails"]}]}).run("""
        with DevicePoolExecutor() as pool:
            say([attempt(future.result) for future in [pool.submit(int) for _ in range(3)]])
    """)
    assert all("unhealthy" in error for error in result.said[0])


def test_a_driver_that_is_away_in_mid_sweep_loses_no_task(lab):
    machine = lab(1)
    sweep = machine.start("""
        with DevicePoolExecutor() as pool:
            say(pool.submit(use_gpus).result())
            pause()
            say(pool.submit(use_gpus).result())
    """)
    sweep.hear()
    machine.box.change({"gpus": [{}], "driver": "not_loaded"})
    sweep.resume()
    assert "waiting for a fault to pass" in sweep.stderr.readline()
    machine.box.change({"gpus": [{}]})
    assert sweep.hear() == gpu_uuid(0)


@pytest.mark.parametrize(("fleet", "accelerator"), [("no-driver", "auto"), (1, " CPU")])
def test_on_the_cpu_tasks_see_no_gpu_and_share_the_cores(lab, fleet, accelerator):
    machine = lab(fleet)
    result = machine.run(f"""
        os.environ.pop("OMP_NUM_THREADS", None)
        def trial(name):
            open(name, "w").close()
            await_file("a"), await_file("b")
            return num_cuda_devices(), os.environ["ANYDEVICE_ACCELERATOR"], os.environ["OMP_NUM_THREADS"]
        with DevicePoolExecutor(4096, accelerator={accelerator!r}) as pool:
            say(list(pool.map(trial, "ab")))
    """)
    assert result.said == [[[0, "cpu", "1"]] * 2] and not machine.box.events("ctxCreate")
