import pytest

from anydevice.accelerators import get_accelerator
from anydevice.accelerators.local_rank import local_index


def variables(text):
    return dict(pair.split("=") for pair in text.split())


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
    ],
)
def test_each_launcher_is_understood(environ, visible, index):
    assert local_index("cuda", visible, variables(environ)) == index


@pytest.mark.parametrize(
    ("environ", "visible"),
    [
        ("LOCAL_RANK=2", 2),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=3", 2),
        ("SLURM_LOCALID=1", 1),
        ("SLURM_LOCALID=1 SLURM_GPU_BIND=none", 1),
    ],
)
def test_ranks_never_share_a_gpu(environ, visible):
    with pytest.raises(RuntimeError, match=f"would share {visible} cuda device.*at most {visible}"):
        local_index("cuda", visible, variables(environ))


def test_a_rank_that_is_no_number_is_quoted():
    with pytest.raises(ValueError, match="LOCAL_RANK='one'"):
        local_index("cuda", 2, {"LOCAL_RANK": "one"})


def test_local_device_is_the_ranks(mocks, mocker, monkeypatch):
    mocks.mock_xpu(mocker)
    monkeypatch.setenv("LOCAL_RANK", " 1 ")
    assert str(get_accelerator("xpu").local_device()) == "xpu:1"
