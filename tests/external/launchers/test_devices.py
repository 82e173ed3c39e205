"""Which GPU each rank gets under real Slurm, Open MPI and MPICH. These ranks import no torch."""

import pytest

ON_A_TERMINAL = "python -c 'import pty, sys; pty.spawn(sys.argv[1:])'"
SEAT = """
from anydevice.accelerators import CUDAAccelerator
from anydevice.accelerators.placement.shares import local_index
from anydevice.utilities.launchers.ranks import current_rank
from anydevice.utilities.launchers.rendezvous import rendezvous
rank = current_rank()
with warnings.catch_warnings(record=True) as caught:
    index = attempt(local_index, CUDAAccelerator())
mask = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
seat = {
    "gpu": index if isinstance(index, str) else int(mask[index or 0]),
    "warned": any("may share" in str(each.message) for each in caught),
    "meeting": rank and rendezvous(rank),
}
report(seat, wait_for=rank.world_size if rank else 0)
"""
TAKE = """
from anydevice.accelerators import CUDAAccelerator
from anydevice.accelerators.common.arguments import request_for
from anydevice.accelerators.placement.shares import take_share
def take(**options):
    return attempt(lambda: take_share(CUDAAccelerator(), request_for(1, options, for_trainer=True)).own[0])
"""


def seats(cluster, line):
    return sorted(cluster().reports(line, SEAT), key=lambda seat: seat["meeting"])


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("srun -n3 --gpus 3", [0, 1, 2]),
        ("srun -n4 --gpus-per-task 1", [0, 1, 2, 3]),
        ("srun -n2 --gpus-per-task 2", [0, 2]),
        ("srun -n2 --gpus-per-task 1 --gpu-bind none", [0, 1]),
        ("srun -n2 --gpus 2 --ntasks-per-gpu 1", [0, 1]),
        ("srun -n2 --gpus 2 --gpu-bind closest", [0, 1]),
        ("srun -n2 --gpus 4 --gpu-bind verbose,map_gpu:3,1", [3, 1]),
        ("srun -n4 --gpus 4 --gpu-bind mask_gpu:0x3,0xC", [0, 2, 1, 3]),
        ("srun -N2 -n3 --gpus-per-node 2", [0, 1, 0]),
        ("srun -n2 --gpus-per-task 1 bash -c 'LOCAL_RANK=$SLURM_LOCALID exec $0 $1'", [0, 1]),
        ("LOCAL_RANK=0 TORCHELASTIC_RUN_ID=outer srun -n2 --gpus 2", [0, 1]),
        ("mpiexec.mpich -n 1 srun -n2 --gpus 2", [0, 1]),
        ("mpirun.openmpi -n 2", [0, 1]),
        ("mpiexec.mpich -n 2", [0, 1]),
        ("LOCAL_RANK=0 TORCHELASTIC_RUN_ID=outer mpirun.openmpi -n 2", [0, 1]),
    ],
)
def test_each_rank_has_its_own_gpu_and_all_meet_in_one_place(cluster, line, gpus):
    assert_one_world(seats(cluster, f"{line} $RANK_SCRIPT"), gpus)


@pytest.mark.parametrize("launcher", ["srun", "mpirun.openmpi", "mpiexec.mpich"])
def test_so_it_is_on_two_nodes_inside_sbatch(cluster, launcher):
    line = f"batch -N2 --ntasks-per-node 2 --gpus-per-node 2 --wrap '{launcher} $RANK_SCRIPT'"
    assert_one_world(seats(cluster, line), [0, 1, 0, 1])


def assert_one_world(found, gpus):
    assert [(seat["gpu"], seat["warned"]) for seat in found] == [(gpu, False) for gpu in gpus]
    port = found[0]["meeting"][3]
    assert [seat["meeting"] for seat in found] == [
        [rank, len(gpus), "127.0.0.1", port] for rank in range(len(gpus))
    ]


@pytest.mark.parametrize("binding", ["single:2", "map_gpu:0*2,1"])
def test_the_tasks_that_a_binding_puts_on_one_gpu_are_warned(cluster, binding):
    found = seats(cluster, f"srun -n3 --gpus 2 --gpu-bind {binding} $RANK_SCRIPT")
    assert [(seat["gpu"], seat["warned"]) for seat in found] == [(0, True), (0, True), (1, False)]


@pytest.mark.parametrize("binding", ["closest", "map_gpu:0,1"])
def test_a_binding_that_would_do_so_unasked_is_refused_by_every_task(cluster, binding):
    found = seats(cluster, f"srun -n3 --gpus 2 --gpu-bind {binding} $RANK_SCRIPT")
    assert [str(seat["gpu"]).startswith("RuntimeError") for seat in found] == [True] * 3


@pytest.mark.parametrize("line", ["srun -n3 --gpus 2", "CUDA_VISIBLE_DEVICES=0,1 mpiexec.mpich -n 3"])
def test_too_many_ranks_are_refused(cluster, line):
    refusals = [seat["gpu"] for seat in seats(cluster, f"{line} $RANK_SCRIPT")]
    assert len(refusals) == 3 and all("3 ranks on this node would share 2" in text for text in refusals)


def test_open_mpi_under_gpus_per_task_sees_one_gpu_and_says_so(cluster):
    found = seats(cluster, "batch -n2 --gpus-per-task 1 --wrap 'mpirun.openmpi $RANK_SCRIPT'")
    assert "2 ranks on this node would share 1 cuda device" in found[1]["gpu"]


@pytest.mark.parametrize(
    "line",
    [
        "batch -n4 --gpus 2 --wrap '$RANK_SCRIPT'",
        f"echo '$RANK_SCRIPT; exit' | {ON_A_TERMINAL} srun -n4 --gpus 2 --pty bash --norc",
    ],
    ids=["a batch script", "a shell"],
)
def test_a_lone_process_in_a_job_of_many_tasks_is_no_rank(cluster, line):
    assert seats(cluster, line) == [{"gpu": 0, "warned": False, "meeting": None}]


@pytest.mark.parametrize("launcher", ["srun -n2 --gpus 4", "mpirun.openmpi -n 2"])
def test_ranks_with_gpus_to_spare_avoid_the_busy_ones(cluster, launcher):
    busy = {"processes": [{"memory_mib": 40_000, "type": "compute"}]}
    code = TAKE + "report(take(), wait_for=2)"
    assert sorted(cluster({"gpus": [busy, {}, busy, {}]}).reports(f"{launcher} $RANK_SCRIPT", code)) == [1, 3]


@pytest.mark.parametrize("launcher", ["mpirun.openmpi", "mpiexec.mpich"])
def test_mpi_ranks_that_accept_busy_gpus_do_not_take_each_others(cluster, launcher):
    busy = [{"processes": [{"memory_mib": used, "type": "compute"}]} for used in (40_000, 50_000)]
    code = TAKE + "report([take(allow_busy=True, min_free=size) for size in ('60G', '20G')], wait_for=2)"
    line = f"{launcher} -n 2 bash -c '$RANK_SCRIPT; exit $?'"  # Each rank has a parent of its own.
    refusals, seats = zip(*cluster({"gpus": [{}, *busy]}).reports(line, code), strict=True)
    assert all(str(text).startswith("DevicesUnavailableError") for text in refusals)
    assert sorted(seats) == [0, 1]
