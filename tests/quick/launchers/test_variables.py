"""The reader of launchers, on variables that the real ones cannot be made to set."""

import pytest

from anydevice.utilities.launchers import may_be_a_rank
from anydevice.utilities.launchers.ranks import MPI, SLURM, TORCH, Launcher, current_rank
from anydevice.utilities.launchers.rendezvous import rendezvous
from anydevice.utilities.launchers.schedulers import first_node, tasks_on_node

TASK = "SLURM_STEP_ID=0 SLURM_LOCALID=1 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2)"
HYDRA = "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_RANK=0 PMI_SIZE=4"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def meeting(text):
    return rendezvous(current_rank(variables(text)), variables(text))


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ("", None),
        ("SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=4", None),  # A batch script.
        ("SLURM_LOCALID=0 SLURM_STEP_ID=4294967290 SLURM_NTASKS=4", None),  # The shell of salloc.
        (TASK, (Launcher.SLURM, 1, 2, 3, 4)),
        (f"{TASK} PMI_RANK=3 PMI_SIZE=4", (Launcher.SLURM, 1, 2, 3, 4)),  # srun --mpi=pmi2
        (f"{TASK} RANK=0 WORLD_SIZE=4", (Launcher.SLURM, 1, 2, 3, 4)),  # Exported by the batch script.
        (f"{TASK} LOCAL_RANK=1 RANK=3 WORLD_SIZE=4", (Launcher.SLURM, 1, 2, 3, 4)),
        (f"{TASK} LOCAL_RANK=0", (Launcher.SLURM, 0, None, 3, 4)),
        (f"{TASK} LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (Launcher.PLAIN, 1, None, 1, 2)),  # Lightning
        (f"{TASK} {HYDRA}", (Launcher.MPI, 0, 2, 0, 4)),
        (f"{HYDRA} TORCHELASTIC_RUN_ID=x LOCAL_RANK=0", (Launcher.TORCHRUN, 0, None, None, None)),
        ("PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 RANK=3 WORLD_SIZE=4", (Launcher.MPI, 1, 2, 3, 4)),
        ("RANK=2 WORLD_SIZE=3", (Launcher.PLAIN, None, None, 2, 3)),
    ],
)
def test_the_innermost_launcher_is_read(environ, expected):
    assert current_rank(variables(environ)) == expected


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("n1", "n1"), ("gpu[07-09,12],cpu1", "gpu07"), ("a-1,b[2-3]", "a-1"), ("r[1-2]n[03,05]-ib", "r1n03-ib")],
)
def test_the_first_of_a_list_of_nodes(nodes, first):
    assert first_node(nodes) == first


def test_each_nodes_count_of_tasks():
    assert [tasks_on_node("4(x2),3", node) for node in (0, 1, 2, 3, None)] == [4, 4, 3, None, None]


def test_the_users_address_and_port_are_kept():
    assert meeting(f"{TASK} MASTER_ADDR=first MASTER_PORT=1234") == (3, 4, "first", 1234)


def test_each_step_has_a_port_of_its_own():
    steps = [
        f"{TASK} MASTER_ADDR=first SLURM_JOB_ID={job} SLURM_STEP_ID={step}"
        for job, step in ["10", "11", "20"]
    ]
    assert len({meeting(step).port for step in steps}) == 3


@pytest.mark.parametrize(
    ("environ", "remedy"),
    [
        ("LOCAL_RANK=1", "Set RANK and WORLD_SIZE"),
        (HYDRA, "MASTER_ADDR"),
        (f"{HYDRA} SLURM_JOB_NODELIST=n[1-2] SLURMD_NODENAME=n2", "MASTER_ADDR"),  # mpirun --host n2,n1
        (f"{HYDRA} MASTER_ADDR=first MASTER_PORT=http", "MASTER_PORT='http' is not a port"),
    ],
)
def test_ranks_that_cannot_meet_are_told_why(environ, remedy):
    with pytest.raises(RuntimeError, match=remedy):
        meeting(environ)


@pytest.mark.parametrize(
    ("environ", "is_alone"),
    [
        ("LOCAL_RANK=0", True),
        ("LOCAL_RANK=1", False),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", False),
        (HYDRA, False),
    ],
)
def test_a_bare_rank_zero_waits_for_nobody(environ, is_alone):
    assert current_rank(variables(environ)).is_alone == is_alone


@pytest.mark.parametrize("names", [TORCH, SLURM, *MPI])
def test_the_quick_look_knows_every_launchers_local_rank(monkeypatch, names):
    monkeypatch.setenv(names.local_rank, "1")
    assert may_be_a_rank()
