import pytest

from anydevice.utilities.launchers import commands
from anydevice.utilities.launchers.commands import check_command
from anydevice.utilities.system.host import torch_build


def why_command_leaves_its_gpus(command, variables=None):
    try:
        return check_command(command, variables or {})
    except ValueError as error:
        return str(error)


@pytest.fixture(autouse=True)
def saved_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr(commands, "_DEFAULT_HOST_FILE", str(tmp_path / "hostfile"))
    (tmp_path / "accelerate").mkdir()
    return tmp_path / "accelerate/default_config.yaml"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("deepspeed --num_gpus 2 train.py", "--num_gpus"),
        ("env A=1 /opt/bin/deepspeed --include=localhost:0 train.py", "--include"),
        ("python -m deepspeed.launcher.runner --num_nodes 2 train.py", "--num_nodes"),
        ("accelerate launch --gpu_ids 0,1 train.py", "--gpu_ids"),
        ("tmux new -d train", "tmux"),
        ("uv run --frozen accelerate launch --gpu-ids=1 train.py", "--gpu_ids"),
        ("nohup srun --gpus 1 python train.py", "srun"),
        ("conda run -n big --no-capture-output deepspeed --num_gpus 2 train.py", "--num_gpus"),
        ("uv run --no-sync deepspeed --num_gpu 2 train.py", "--num_gpu"),
        ("uv run -n deepspeed -ilocalhost:0 train.py", "-i"),
        ("numactl -m 0 --localalloc deepspeed --num_gpus 2 train.py", "--num_gpus"),
        ("sudo -n srun python train.py", "srun"),
        ("uv run --frozen srun python train.py", "srun"),
        ("apptainer exec --nv image.sif ds -i localhost:0 train.py", "-i"),
        ("conda run -n ds accelerate launch --gpu_ids 0 train.py", "--gpu_ids"),
        ("python -m accelerate.commands.accelerate_cli launch --gpu_ids 0 train.py", "--gpu_ids"),
    ],
)
def test_a_command_that_drops_the_mask_is_named(command, named):
    assert named in why_command_leaves_its_gpus(command.split())


@pytest.mark.parametrize(
    "command",
    [
        "deepspeed --num_nodes=1 train.py --num_gpus 2",
        "python train.py --strategy deepspeed -e 3",
        "fine-tune --backend deepspeed -e 3",
        "python -m package.train deepspeed -e 3",
        "fabric run --strategy deepspeed --num-nodes 2 train.py",
        "uv run --extra deepspeed python -m train -e 3",
        "pixi run -e deepspeed deepspeed train.py",
        "tool run --launcher srun config.yaml",
        "accelerate launch --mixed_precision bf16 train --backend deepspeed -e 3",
        "deepspeed --module train --in data",
        "conda run -n ds python -m train -e 10",
        "uv run --with deepspeed fine-tune --backend deepspeed -e 3",
        "accelerate launch train.py --gpu_ids 0",
        "accelerate launch --gpu_ids=all train.py",
        "torchrun --nproc-per-node 2 train.py",
    ],
)
def test_a_command_that_keeps_the_mask_is_left_alone(command):
    assert why_command_leaves_its_gpus(command.split()) is None


def test_a_folder_is_no_launcher(tmp_path):
    (tmp_path / "ds").mkdir()
    assert why_command_leaves_its_gpus(["./train", str(tmp_path / "ds"), "-e", "3"]) is None


@pytest.mark.parametrize(
    ("name", "option"), [("hostfile", ""), ("own", "-H {}"), ("own", "--hostfile={}"), ("own", "--hostf {}")]
)
def test_deepspeeds_host_file_is_named_even_if_it_is_the_default(tmp_path, name, option):
    (hosts := tmp_path / name).write_text("localhost slots=8")
    assert str(hosts) in why_command_leaves_its_gpus(["deepspeed", *option.format(hosts).split(), "train.py"])
    assert why_command_leaves_its_gpus(["deepspeed", "-H", "/dev/null", "train.py"]) is None


@pytest.mark.parametrize(
    ("text", "leaves"),
    [
        ("debug: false\ngpu_ids: 0,1\n", True),
        ("gpu_ids: '0'\n", True),
        ('{"debug": false, "gpu_ids": "1"}', True),
        ("gpu_ids: all  # of them\n", False),
        ("gpu_ids:\nnum_processes: 2\n", False),
        ("# gpu_ids: 0\n", False),
    ],
)
def test_accelerates_configuration_is_read(saved_configuration, text, leaves):
    def why(*options):
        return why_command_leaves_its_gpus(["accelerate", "launch", *options, "train.py"]) or ""

    saved_configuration.write_text(text)
    assert (str(saved_configuration) in why(), why("--gpu_ids", "all")) == (leaves, "")
    moved = saved_configuration.rename(saved_configuration.with_name("own.yaml"))
    assert (why(), "own.yaml" in why(f"--config-file={moved}")) == ("", leaves)


@pytest.mark.parametrize(
    ("variables", "version", "prefix", "remedy"),
    [
        ({"HIP_VISIBLE_DEVICES": "0,1"}, "2.13.0", "", "env -u HIP_VISIBLE_DEVICES"),
        ({"HIP_VISIBLE_DEVICES": "0,1"}, "2.13.0", "env -u HIP_VISIBLE_DEVICES", None),
        ({"HIP_VISIBLE_DEVICES": "0,1"}, "2.16.0", "", None),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"}, "2.13.0", "", None),
        ({"ZE_AFFINITY_MASK": "0,1"}, "2.16.0", "", "Leave that option out"),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "ZE_AFFINITY_MASK": "-1"}, "2.13.0", "", None),
    ],
)
def test_virtual_ranks_that_would_share_a_gpu_are_named(monkeypatch, variables, version, prefix, remedy):
    monkeypatch.setattr(commands, "torch_build", lambda: torch_build()._replace(version=version))
    why = why_command_leaves_its_gpus(f"{prefix} torchrun --virtual-local-rank train.py".split(), variables)
    assert remedy in why if remedy else why is None
