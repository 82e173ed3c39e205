"""Which devices a rank takes, under each launcher's variables. The search is replaced by a table."""

import os
from types import SimpleNamespace

import pytest

from anydevice.accelerators.common.arguments import request_for
from anydevice.accelerators.common.rank_zero import inform_on_rank_zero
from anydevice.accelerators.placement import shares
from anydevice.utilities.launchers.searching import ranks_seeing


@pytest.fixture
def rank(monkeypatch):
    """Return a function that makes this process a rank, and returns a backend whose last devices are free."""

    def become(environ, visible):
        for pair in environ.split():
            monkeypatch.setenv(*pair.split("="))
        backend = SimpleNamespace(masks=(), name=lambda: "npu", auto_device_count=lambda: visible, asked=[])
        backend.vendor_for = lambda request: SimpleNamespace(name="npu")

        def search(vendor, request):
            backend.asked.append(request.among or request.size)
            return list(range(visible))[1 if request.size == -1 else -request.size :]

        devices = [SimpleNamespace(id=f"NPU-{index}") for index in range(visible)]
        monkeypatch.setattr(shares, "find_ordinals", search)
        monkeypatch.setattr(shares, "known_inventory", lambda vendor: SimpleNamespace(visible=devices))
        return backend

    monkeypatch.setattr(shares.latest, "value", {})
    return become


def take(backend, count):
    return shares.take_share(backend, request_for(count, {}, for_trainer=True))[:2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("environ", "visible", "index"),
    [
        ("", 4, None),
        ("LOCAL_RANK=", 4, None),
        ("LOCAL_RANK=-1", 4, None),
        ("LOCAL_RANK=0", 4, 0),
        ("LOCAL_RANK=3 LOCAL_WORLD_SIZE=4", 4, 3),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", 4, None),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", 1, 0),  # torchrun --virtual-local-rank
        ("LOCAL_RANK=1 SLURM_LOCALID=0", 2, 1),
        ("SLURM_LOCALID=0", 2, None),  # A batch script.
        ("SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2(x4)", 2, 1),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=4,2", 2, 0),
        ("SLURM_LOCALID=3 SLURM_GPUS_PER_TASK=1", 1, 0),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", 2, 1),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 SLURM_LOCALID=0 SLURM_GPUS_PER_TASK=1", 2, 1),
        ("MPI_LOCALRANKID=1 SLURM_LOCALID=0 SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=1", 2, 1),
        ("MV2_COMM_WORLD_LOCAL_RANK=1", 2, 1),
        ("PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2", 2, 1),
        ("RANK=1 WORLD_SIZE=2", 2, None),
        ("LOCAL_RANK=3 SLURM_LOCALID=3 SLURMD_TRES_BIND=gpu:per_task:1", 1, 0),  # A script's copy.
        ("LOCAL_RANK=0 SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4", 1, 0),  # A script's own mask.
        ("LOCAL_RANK=2 SLURM_LOCALID=0 SLURM_STEP_ID=0 SLURM_GPUS_PER_TASK=4", 4, 2),  # Spawned by a task.
        ("LOCAL_RANK=1 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_GPUS_PER_TASK=2", 2, 1),
        ("SLURM_LOCALID=3 SLURM_GPUS_PER_TASK=a100:2", 2, 0),
        ("SLURM_LOCALID=3 SLURM_GPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=4", 4, 3),  # Before Slurm bound by it.
        ("SLURM_LOCALID=3 SLURM_TRES_BIND=gres/nic:closest+gres/gpu:verbose,per_task:2", 2, 0),
        ("SLURM_LOCALID=3 SLURM_GPU_BIND=single:1", 1, 0),
        ("SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=3 SLURM_GPU_BIND=mask_gpu:0x3*2,0xC", 2, 1),
        ("SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=2 SLURM_GPU_BIND=mask_gpu:3,1", 2, 1),
        ("SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4 SLURM_TRES_BIND=gres/gpu:map:0,1,2,3", 1, 0),
        ("SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_TRES_BIND=gres/gpu:verbose,mask:C,c", 2, 1),
    ],
)
def test_each_launcher_is_understood(rank, environ, visible, index):
    assert shares.local_index(rank(environ, visible)) == index


@pytest.mark.parametrize(
    ("environ", "visible"),
    [
        ("LOCAL_RANK=2", 2),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=3", 2),
        ("SLURM_LOCALID=1", 1),
        ("SLURM_LOCALID=1 SLURM_GPU_BIND=none", 1),
        ("SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=1 SLURMD_TRES_BIND=gpu:none", 1),
        ("SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),3", 2),
        ("MPI_LOCALRANKID=1 SLURM_LOCALID=0 SLURM_STEP_ID=0 SLURMD_TRES_BIND=gpu:per_task:1", 1),
    ],
)
def test_ranks_never_share_a_gpu(rank, environ, visible):
    with pytest.raises(RuntimeError, match=f"would share {visible} npu device.*at most {visible}"):
        shares.local_index(rank(environ, visible))


@pytest.mark.filterwarnings("error")
def test_tasks_with_overlapping_masks_get_a_gpu_each_wherever_that_is_possible(rank):
    binding = "SLURM_STEP_TASKS_PER_NODE=3 SLURM_GPU_BIND=mask_gpu:0x3,0x6,0x3"
    gpus = [[0, 1], [1, 2], [0, 1]]
    taken = {gpus[task][shares.local_index(rank(f"SLURM_LOCALID={task} {binding}", 2))] for task in range(3)}
    assert taken == {0, 1, 2}


@pytest.mark.filterwarnings("ignore:.* may share")
def test_tasks_that_ask_to_share_are_spread_evenly(rank):
    binding = "SLURM_STEP_TASKS_PER_NODE=4 SLURM_GPU_BIND=mask_gpu:0x3,0x1,0x2,0x2"
    assert shares.local_index(rank(f"SLURM_LOCALID=0 {binding}", 2)) == 0


FOUR_TASKS = "SLURM_LOCALID=2 SLURM_STEP_TASKS_PER_NODE=4 SLURM_GPUS_ON_NODE=2 SLURMD_TRES_BIND=gpu:"


@pytest.mark.parametrize("binding", ["single:2", "map_gpu:0,1,0,1", "mask_gpu:1*4"])
def test_a_binding_that_asks_for_two_tasks_on_a_gpu_warns(rank, binding):
    with pytest.warns(UserWarning, match="task 2 may share npu:0.*--gpus-per-task"):
        assert shares.local_index(rank(FOUR_TASKS + binding, 1)) == 0


@pytest.mark.parametrize("binding", ["closest", "single:1", "map:0,1", "map:0,1,2", "map:x", "per_task:1"])
def test_one_that_may_put_them_there_unasked_is_refused(rank, binding):
    backend = rank(FOUR_TASKS + binding, 1)
    with pytest.raises(RuntimeError, match=r"may get one GPU.*--gpus-per-task"):
        take(backend, 1)
    assert ranks_seeing(1) == 4  # So a plain search and `run` refuse too.


@pytest.mark.parametrize(
    ("environ", "count", "asked", "own", "needed"),
    [
        ("", 2, [2], [2, 3], [2, 3]),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", 1, [2], [3], [2, 3]),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 1, [4], [1], [0, 1, 2, 3]),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", 2, [4], [2, 3], [2, 3]),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", -1, [-1], [2], [1, 2, 3]),
        ("LOCAL_RANK=1", 1, [{"NPU-1"}], [1], [0, 1, 2, 3]),
        ("LOCAL_RANK=1", 4, [4], [0, 1, 2, 3], [0, 1, 2, 3]),  # Lightning runs the script again.
        ("MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", 1, [2], [3], [2, 3]),
        ("MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 LOCAL_RANK=1", 1, [2], [3], [2, 3]),
    ],
)
def test_ranks_search_together_and_deal_the_answer_out(rank, environ, count, asked, own, needed):
    backend = rank(environ, 4)
    assert (take(backend, count), backend.asked) == ((own, needed), asked)


def test_a_rank_keeps_its_device_without_another_search(rank):
    backend = rank("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", 4)
    assert take(backend, 1) == take(backend, 1) == ([2], [2, 3])
    assert (shares.local_index(backend), backend.asked) == (2, [2])
    with pytest.raises(ValueError, match="Ask for all 2 in the first call"):
        take(backend, 2)


def test_ranks_of_unknown_number_cannot_take_several_each(rank):
    with pytest.raises(ValueError, match="Set LOCAL_WORLD_SIZE"):
        take(rank("LOCAL_RANK=1", 4), 2)


def test_a_rank_keeps_to_the_devices_that_its_job_was_told(rank):
    backend = rank("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 ANYDEVICE_ACCELERATOR=npu:2,npu:3", 4)
    assert shares.local_index(backend) == 3


def test_one_index_for_several_ranks_warns_but_each_ranks_own_does_not(rank):
    backend = rank("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", 2)
    with pytest.warns(UserWarning, match="Local rank 1 was told to use npu:0") as seen:
        for index in (1, 0):
            shares.warn_if_shared(backend, index)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("environ", "speaks"),
    [("", True), ("RANK=1", False), ("MPI_LOCALRANKID=0 PMI_RANK=2", False), ("LOCAL_RANK=one", True)],
)
def test_only_the_first_rank_gives_advice(rank, caplog, environ, speaks):
    rank(environ, 1)
    inform_on_rank_zero("advice")
    assert caplog.messages == ["advice"] * speaks


def test_a_rank_that_is_no_number_is_quoted_and_blanks_are_ignored(rank):
    backend = rank("LOCAL_RANK=one", 2)
    with pytest.raises(ValueError, match="LOCAL_RANK='one'"):
        shares.local_index(backend)
    os.environ["LOCAL_RANK"] = " 1 "
    assert shares.local_index(backend) == 1
