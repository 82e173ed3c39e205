"""The real Trainer, Fabric and examples on the DirectML stand-in, and DDP on a plug-in's two devices."""

import contextlib
import inspect
import io
import os
import pickle
import re
import runpy
import sys
from collections import Counter, deque, namedtuple
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import hostdevice
import lightning
import pytest
import torch
from forked import in_fork
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from lightning_models import StandaloneModel, UnifiedModel
from machine import free_port
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, TensorDataset

from anydevice.accelerators import Accelerator, get_accelerator
from anydevice.accelerators.common.arguments import SearchOptions
from anydevice.accelerators.lightning import classes, fabric_kwargs, packages, trainer_kwargs

# Before that import, each search starts a child that imports torch. test_promise.py has the trainers do so.
pytestmark = pytest.mark.in_child("directml_environment", prepare=lambda: import_module("torch_directml"))
on_a_plugin = pytest.mark.in_child("toy_environment")
in_both = pytest.mark.parametrize(
    "package", [pytest.param("lightning", marks=pytest.mark.every_torch), "pytorch_lightning"]
)

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
FABRICS = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


MODELS = {"lightning": UnifiedModel, "pytorch_lightning": StandaloneModel}


def batches():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)


def new_trainer(package, *arguments, epochs=4, options=None, **keywords):
    trainer_class = import_module(package).Trainer  # The name by which trainer_kwargs knows the package.
    keywords = trainer_kwargs(*arguments, **keywords)
    return trainer_class(**keywords, max_epochs=epochs, **QUIET, **options or {})


def new_fabric(package, *arguments, options=None, **keywords):
    fabric_class = import_module(FABRICS[package]).Fabric
    return fabric_class(**fabric_kwargs(*arguments, **keywords), **options or {})


def run_fabric(fabric, model, optimizer):
    losses = []
    for x, y in list(fabric.setup_dataloaders(batches())) * 6:
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


@in_both
def test_trainer_learns_in_float16_without_float64_and_resumes(package):
    model, trainer = MODELS[package](), new_trainer(package, " DirectML ", "1,", " 16-Mixed ")
    trainer.fit(model, batches())
    assert model.seen == {("privateuseone:1", torch.float16, True)}
    assert model.losses[-1] < model.losses[0] / 100
    assert model.twin.weight is model.layer.weight  # Back on the CPU too.

    path = trainer.checkpoint_callback.best_model_path
    resumed, again = MODELS[package](), new_trainer(package, "directml:1", precision=16, epochs=5)
    again.fit(resumed, batches(), ckpt_path=path)
    assert len(resumed.losses) == 8 and resumed.losses[0] < model.losses[0] / 100
    assert again.precision_plugin.scaler.get_scale() == trainer.precision_plugin.scaler.get_scale() < 2**16
    assert MODELS[package].load_from_checkpoint(path).device.type == "cpu"


@in_both
def test_trainer_takes_one_adapter_and_validates_without_inference_mode(package):
    model, trainer = MODELS[package](), new_trainer(package, "directml")
    assert trainer.validate(model, batches(), verbose=False) == [{"inference": 0}]
    assert model.seen == {("privateuseone:0", torch.float32, True)}
    assert trainer.accelerator.get_device_stats(trainer.strategy.root_device)["memory.total"] == 8 * 2**30


@in_both
def test_trainer_converts_a_batch_that_would_abort_directml(package):
    model, x = MODELS[package](), torch.ones(8, 4, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="has no torch.bfloat16"):
        new_trainer(package, "directml").validate(model, DataLoader(TensorDataset(x)), verbose=False)
    assert model.seen == {("privateuseone:0", torch.float32, True)}


@in_both
def test_trainer_learns_twice_with_an_optimizer_built_first(package):
    model = MODELS[package]()
    optimizer = model.configure_optimizers()
    model.configure_optimizers = lambda: optimizer
    for _ in range(2):
        new_trainer(package, "directml", epochs=1, options={"enable_checkpointing": False}).fit(
            model, batches()
        )
    assert model.losses[-1] < model.losses[7] / 5


@in_both
def test_true_precisions_reach_the_device(package):
    for precision, dtype in (("64-true", torch.float64), ("16-true", torch.float16)):
        model = MODELS[package]()
        new_trainer(package, "directml", 1, precision, epochs=1).fit(model, batches())
        assert model.seen == {("privateuseone:0", dtype, True)}


@in_both
def test_fabric_learns_with_an_optimizer_built_first_and_resumes(package):
    def start():
        fabric, module = new_fabric(package, "directml", [1], "16-mixed"), MODELS[package]()
        # Adagrad has state from the start, which must follow the parameters.
        return fabric, *fabric.setup(module, torch.optim.Adagrad(module.parameters(), lr=0.4))

    fabric, model, optimizer = start()
    losses = run_fabric(fabric, model, optimizer)
    assert model.seen == {("privateuseone:1", torch.float16, True)}
    assert losses[-1] < losses[0] / 100
    milestones = Counter([30])  # As in the state of a MultiStepLR.
    fabric.save("state.ckpt", {"model": model, "optimizer": optimizer, "milestones": milestones})
    fabric, model, optimizer = start()
    assert fabric.load("state.ckpt", {"model": model, "optimizer": optimizer}) == {"milestones": milestones}
    assert run_fabric(fabric, model, optimizer)[0] < losses[0] / 100


@in_both
def test_what_cannot_work_raises(package):
    plugins = import_module(f"{package}.pytorch" if package == "lightning" else package).plugins
    for cause, keywords in [
        ("cannot autocast to torch.bfloat16", {"precision": "bf16-mixed"}),
        ("cannot autocast to torch.bfloat16", {"precision": "bf16-true"}),
        ("directml:1 has no float64", {"devices": [1], "precision": 64}),
        ("no precision", {"precision": "transformer-engine"}),
        ("DDP cannot run on directml", {"devices": 2}),
        ("DDP cannot run on directml", {"strategy": "DDP_spawn"}),
        ("strategy='fsdp' cannot run", {"strategy": "fsdp"}),
        ("strategy='ddp_notebook' cannot run", {"strategy": "ddp_notebook"}),
        ("directml shows only 2 devices", {"devices": 3}),
        ("not both", {"precision": 16, "plugins": plugins.Precision()}),
        ("would run in float32", {"plugins": plugins.MixedPrecision("bf16-mixed", "cuda")}),
        ("each node would train alone", {"options": {"num_nodes": 2}}),
    ]:
        with pytest.raises(ValueError, match=cause):
            new_trainer(package, "directml", **keywords)
    with pytest.raises(ValueError, match="each node would train alone"):
        new_fabric(package, "directml", options={"num_nodes": 2})
    with pytest.raises(ValueError, match="names one device"):
        new_trainer(package, "directml:1", [0])


@in_both
def test_the_users_plugins_are_merged_in(package):
    plugins = import_module(f"{package}.pytorch" if package == "lightning" else package).plugins
    given = [plugins.TorchCheckpointIO()]
    trainer = new_trainer(package, "directml", precision="16-mixed", plugins=given)
    assert [trainer.strategy.checkpoint_io] == given and trainer.precision == "16-mixed"


@in_both
def test_the_cpu_gets_lightnings_own_classes_and_the_precision(package):
    model, trainer = MODELS[package](), new_trainer(package, "cpu", precision="bf16-mixed", epochs=1)
    trainer.fit(model, batches())
    assert type(trainer.accelerator).__module__.startswith(package)
    assert model.seen == {("cpu", torch.bfloat16, True)}
    assert new_fabric(package, "cpu", 2).world_size == 2


@in_both
def test_under_torchrun_auto_never_lets_each_rank_train_alone(package):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    assert (trainer_kwargs("cpu")["devices"], trainer_kwargs("cpu", 1)["devices"]) == (2, 1)
    with pytest.raises(ValueError, match="DDP cannot run on directml"):
        new_trainer(package, "directml")


@in_both
def test_the_only_imported_distribution_is_chosen(package):
    del sys.modules["lightning" if package == "pytorch_lightning" else "pytorch_lightning"]
    assert type(trainer_kwargs("directml")["strategy"]).__mro__[-3].__module__.startswith(f"{package}.")


def our(name, package="lightning"):
    """Return our Trainer or Fabric, as a program gets it that has imported this distribution."""
    _named = import_module(FABRICS[package] if name == "Fabric" else package)
    return getattr(import_module("anydevice.accelerators.lightning"), name)


@in_both
def test_trainer_takes_a_name_or_an_instance_and_mixed(package):
    for accelerator in (" DirectML:1", get_accelerator("directml:1")):
        model = MODELS[package]()
        trainer = our("Trainer", package)(accelerator=accelerator, precision=" Mixed", max_epochs=4, **QUIET)
        trainer.fit(model, batches())
        assert model.seen == {("privateuseone:1", torch.float16, True)}
        assert model.losses[-1] < model.losses[0] / 100


@in_both
def test_fabric_takes_a_name_and_mixed(package):
    fabric, module = our("Fabric", package)(accelerator="dml", precision="mixed"), MODELS[package]()
    losses = run_fabric(fabric, *fabric.setup(module, module.configure_optimizers()))
    assert module.seen == {("privateuseone:0", torch.float16, True)} and losses[-1] < losses[0] / 100


@in_both
def test_each_trainer_needs_a_result_of_its_own(package):
    trainer_class, models = import_module(package).Trainer, [MODELS[package](), MODELS[package]()]
    results = [trainer_kwargs(get_accelerator("directml"), precision="mixed") for _ in models]
    trainers = [trainer_class(**arguments, max_epochs=1, **QUIET) for arguments in results]
    with pytest.raises(Exception, match="set through both strategy class and"):
        trainer_class(**results[0])
    for trainer, model in zip(trainers, models, strict=True):
        trainer.fit(model, batches())
    assert [trainer.lightning_module for trainer in trainers] == models
    assert models[0].losses == models[1].losses  # Neither has inherited the other's scale.
    assert pickle.loads(pickle.dumps(trainer_kwargs("directml")))["devices"] == [0]


class Hungry(UnifiedModel):
    batch_size = 2

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.ones(512, 4), torch.ones(512, 1)), self.batch_size)

    val_dataloader = train_dataloader

    def training_step(self, batch):
        torch.empty(len(batch[0]), 2**20, dtype=torch.uint8, device=self.device)
        return super().training_step(batch)


def test_the_batch_size_finder_backs_off():
    trainer = our("Trainer")(accelerator="directml", **QUIET)
    hostdevice.set_memory_limit(20 * 2**20)
    assert Tuner(trainer).scale_batch_size(Hungry(), steps_per_trial=1) == 16


def test_mixed_on_the_cpu_is_what_autocast_finds_fastest():
    trainer = our("Trainer")(accelerator="cpu", precision="mixed", **QUIET)
    names = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed"}
    assert trainer.precision == names[get_accelerator("cpu").autocast_dtype("fastest")]


def test_what_is_lightnings_own_is_passed_on():
    trainer_class, theirs = our("Trainer"), lightning.pytorch.accelerators.CPUAccelerator()
    assert trainer_class(accelerator=theirs, **QUIET).accelerator is theirs
    strategy = lightning.pytorch.strategies.SingleDeviceStrategy("cpu", accelerator=theirs)
    assert trainer_class(strategy=strategy, **QUIET).strategy is strategy
    assert (
        str(trainer_class(**trainer_kwargs("directml:1"), **QUIET).strategy.root_device) == "privateuseone:1"
    )
    with pytest.raises(ModuleNotFoundError, match="torch_xla"):
        trainer_class(accelerator="tpu")
    with pytest.raises(ValueError, match="directml"):
        trainer_class(accelerator="directlm")
    with pytest.raises(TypeError, match="max_epoch"):
        trainer_class(accelerator="cpu", max_epoch=1)


class OwnTrainer(our("Trainer")):
    pass


def test_a_subclass_survives_the_pickling_that_spawning_does():
    copied = pickle.loads(pickle.dumps(OwnTrainer(accelerator="directml:1", **QUIET)))
    assert type(copied) is OwnTrainer and copied.strategy.root_device.index == 1


class WrittenForLightning(Accelerator):
    def __init__(self):
        self.calls = []

    def setup_device(self, device):
        self.calls.append(str(device))

    def setup(self, trainer):
        self.calls.append("setup")

    def teardown(self):
        self.calls.append("teardown")

    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device("cpu", index) for index in devices])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "own")


def test_an_accelerator_written_for_lightning_trains():
    accelerator, model = WrittenForLightning(), UnifiedModel()
    our("Trainer")(accelerator=accelerator, precision="bf16-mixed", max_steps=1, **QUIET).fit(
        model, batches()
    )
    assert accelerator.calls == ["cpu:0", "setup", "teardown"] and model.seen == {
        ("cpu", torch.bfloat16, True)
    }


def test_lightnings_variables_give_defaults():
    os.environ.update(
        PL_TRAINER_ACCELERATOR="directml:1", PL_TRAINER_MAX_EPOCHS="7", PL_TRAINER_MAX_STEPS="9"
    )
    trainer = our("Trainer")(max_steps=3, **QUIET)
    assert (trainer.strategy.root_device.index, trainer.max_epochs, trainer.max_steps) == (1, 7, 3)


class Spiral(UnifiedModel):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return batches()


def test_lightning_cli_takes_flags_and_yaml_and_its_own_output():
    sys.argv = sys.argv[:1]

    def fit(*arguments):
        cli = LightningCLI(Spiral, trainer_class=our("Trainer"), args=["fit", *arguments])
        assert cli.model.seen == {("privateuseone:1", torch.float16, True)} and len(cli.model.losses) == 3
        return Path(cli.trainer.log_dir, "config.yaml")

    flags = "accelerator=directml", "devices=[1]", "precision=mixed", "max_steps=3"
    fit("--config", str(fit(*(f"--trainer.{flag}" for flag in flags))))
    Path("instance.yaml").write_text("""
        trainer:
          accelerator: {class_path: anydevice.accelerators.DirectMLAccelerator, init_args: {index: 1}}
          precision: 16
          max_steps: 3
    """)
    fit("--config", "instance.yaml")


def test_the_flags_of_fabric_run_are_heeded():
    os.environ.update(LT_CLI_USED="1", LT_DEVICES="1", LT_PRECISION="16-mixed")
    fabric_class = our("Fabric")
    for fabric in (lightning.Fabric(**fabric_kwargs("directml:1")), fabric_class(accelerator="directml:1")):
        assert (str(fabric.device), fabric.strategy.precision.device) == ("privateuseone:1", "privateuseone")
    with pytest.raises(ValueError, match="devices=2, and `fabric run` --devices 1"):
        fabric_class(accelerator="directml", devices=2)


def as_slurm_task(local_rank, tasks, **more):
    os.environ.update(
        SLURM_JOB_ID="1", SLURM_STEP_ID="0", SLURM_NODEID="0", SLURM_STEP_TASKS_PER_NODE=str(tasks)
    )
    os.environ.update(SLURM_LOCALID=str(local_rank), SLURM_PROCID=str(local_rank), SLURM_NTASKS=str(tasks))
    os.environ.update(more)


def test_tasks_train_alone_only_when_told_to():
    as_slurm_task(1, 2)
    with pytest.raises(ValueError, match=r"would train alone.*'ddp'.*'single_device'"):
        trainer_kwargs("cpu", 1)
    with pytest.raises(ValueError, match="Slurm started 2 of the ranks on this node, and devices=3"):
        trainer_kwargs("cpu", 3)
    assert new_trainer("lightning", "cpu", strategy="single_device").world_size == 1
    joined = new_trainer("lightning", "cpu", 1, strategy="ddp")
    assert joined.distributed_sampler_kwargs == {"num_replicas": 2, "rank": 1}


def test_tasks_are_not_put_on_one_device_in_silence():
    as_slurm_task(1, 2)
    assert trainer_kwargs("directml", strategy="single_device")["devices"] == [1]
    with pytest.warns(UserWarning, match="Local rank 1 was told to use directml:0") as seen:
        for index in (1, 0):
            with pytest.raises(ValueError, match="DDP cannot run"):
                trainer_kwargs("directml", [index], strategy="ddp")
    assert len(seen) == 1


@pytest.mark.parametrize(
    "make", [lambda: new_fabric("lightning", "directml"), lambda: our("Fabric")(accelerator="dml")]
)
def test_fabric_converts_a_batch_that_would_abort_directml(make):
    fabric, x = make(), torch.ones(8, 4, dtype=torch.bfloat16)
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(x), batch_size=4))
    with pytest.warns(UserWarning, match="has no torch.bfloat16"):
        moved = [batch for (batch,) in loader]
    if isinstance(fabric, our("Fabric")):
        moved.append(fabric.to_device({"x": x})["x"])
    assert {(str(each.device), each.dtype) for each in moved} == {("privateuseone:0", torch.float32)}
    assert (len(loader), loader.batch_size) == (2, 4)


def test_a_lazy_devices_graph_runs_between_any_two_steps():
    accelerator, model, story = get_accelerator("directml"), UnifiedModel(), []
    accelerator.finish_step = lambda: story.append("|")
    model.register_forward_hook(lambda *_: story.append("x"))
    trainer = our("Trainer")(accelerator=accelerator, max_epochs=1, accumulate_grad_batches=2, **QUIET)
    trainer.fit(model, batches(), batches())
    fabric = our("Fabric")(accelerator=accelerator)
    run_fabric(fabric, *fabric.setup(model, model.configure_optimizers()))
    for x, _ in fabric.setup_dataloaders(batches()):
        model(x)
    assert story.count("x") == 2 + 8 + 8 + 48 + 8 and "xx" not in "".join(story)


Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    content: object


def test_a_checkpoint_holds_cpu_tensors_in_any_container():
    fabric = new_fabric("lightning", "directml")
    tensor = torch.ones(2, device=fabric.device)
    fabric.save("state.ckpt", {"nested": Pair(Box(tensor), deque([tensor]))})
    box, queue = torch.load("state.ckpt", weights_only=False)["nested"]
    assert {box.content.device.type, queue[0].device.type} == {"cpu"}


def test_type_checkers_are_told_all_of_lightnings_arguments():
    options = SearchOptions.__annotations__.keys()
    for ours, theirs in (
        (classes._TrainerArguments, lightning.Trainer),
        (classes._FabricArguments, lightning.Fabric),
    ):
        assert ours.__annotations__.keys() - options == inspect.signature(theirs).parameters.keys()


def test_missing_lightning_names_the_package():
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        packages.find_package({"no_such_distribution": "no_such_distribution"}, [])


def test_a_model_from_another_adapter_arrives_whole():
    model, expected = get_accelerator("directml:0").to(UnifiedModel()), UnifiedModel().layer.weight
    new_trainer("lightning", "directml:1").validate(model, batches(), verbose=False)
    assert torch.equal(model.layer.weight, expected)
    new_fabric("lightning", "directml:1").setup(get_accelerator("directml:0").to(model))
    assert model.layer.weight.device.index == 1 and torch.equal(model.layer.weight.cpu(), expected)


def test_a_forgotten_num_nodes_is_refused():
    as_slurm_task(0, 1, SLURM_NTASKS="2", MASTER_ADDR="127.0.0.1")
    with pytest.raises(ValueError, match="Give num_nodes=2"):
        new_trainer("lightning", "cpu").fit(UnifiedModel(), batches())


def test_a_sole_slurm_task_starts_its_own_ranks():
    as_slurm_task(0, 1)
    trainer = new_trainer("lightning", "cpu", 2)
    assert trainer.world_size == 2 and not trainer.strategy.cluster_environment.creates_processes_externally


def in_two_ranks(function, *arguments):
    port = free_port()

    def rank(number):
        os.environ.update(LOCAL_RANK=str(number), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        function(number, *arguments)

    ranks = [in_fork(rank, number) for number in (0, 1)]
    assert [wait() for wait in ranks] == [True, True]
    assert torch.equal(torch.load("weight0"), torch.load("weight1"))


@on_a_plugin
@pytest.mark.parametrize("package", MODELS)
def test_ddp_trainer_keeps_ranks_in_step_and_runs_the_hook(package):
    def rank(number):
        calls = []

        def hook(state, bucket):
            calls.append(bucket)
            return default_hooks.allreduce_hook(state, bucket)

        strategies = import_module(f"{package}.pytorch" if package == "lightning" else package).strategies
        model, strategy = MODELS[package](), strategies.DDPStrategy(ddp_comm_hook=hook)
        new_trainer(package, "toy", "auto", "16-mixed", strategy=strategy, epochs=8).fit(model, batches())
        assert model.seen == {(f"privateuseone:{number}", torch.float16, True)}
        assert len(calls) == len(model.losses) and model.losses[-1] < model.losses[0] / 100
        torch.save(model.layer.weight, f"weight{number}")

    in_two_ranks(rank)


@on_a_plugin
@pytest.mark.parametrize("package", MODELS)
def test_ddp_fabric_keeps_ranks_in_step(package):
    def rank(number):
        fabric, module = new_fabric(package, "toy", 2), MODELS[package]()
        fabric.launch()
        losses = run_fabric(fabric, *fabric.setup(module, module.configure_optimizers()))
        assert module.seen == {(f"privateuseone:{number}", torch.float32, True)}
        assert losses[-1] < losses[0] / 100
        torch.save(module.layer.weight.cpu(), f"weight{number}")

    in_two_ranks(rank)


@on_a_plugin
def test_launched_by_fabric_run():
    Path("script.py").write_text("""if True:
        import torch
        from anydevice.accelerators.lightning import Fabric
        fabric = Fabric(accelerator="toy")
        output = fabric.setup(torch.nn.Linear(1, 1))(torch.ones(1, device=fabric.device))
        seen = fabric.world_size, str(output.device), fabric.strategy.precision.precision, output.item()
        torch.save(seen, f"rank{fabric.global_rank}")
    """)
    flags = ["--devices=2", "--precision=16-mixed", f"--main-port={free_port()}"]
    import_module("lightning.fabric.cli")._main(["run", *flags, "script.py"], standalone_mode=False)
    seen = [torch.load(f"rank{rank}") for rank in (0, 1)]
    assert seen == [(2, f"privateuseone:{rank}", "16-mixed", seen[0][3]) for rank in (0, 1)]


@on_a_plugin
def test_spawn_trainer_returns_trained_weights():
    package = "pytorch_lightning"
    model, options = MODELS[package](), {"strategy": "ddp_spawn", "max_epochs": 8, **QUIET}
    our("Trainer", package)(accelerator="toy", devices=2, precision=16, **options).fit(model, batches())
    assert model(torch.ones(4)).item() == pytest.approx(4, abs=0.2)


def run_example(name, *arguments):
    sys.argv = [str(Path(__file__).parents[3] / "examples" / name), *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


@pytest.mark.every_torch
def test_example_for_lightning_learns_the_spiral():
    options = "--accelerator", "directml", "--devices", "1,", "--precision", "16-mixed", "--epochs", "3"
    output = run_example("lightning_train.py", *options)
    assert float(re.search(r"accuracy on privateuseone:1: (\S+)", output)[1]) > 0.9


@pytest.fixture
def second_adapter_only():
    return {"DML_VISIBLE_DEVICES": "1,"}


@pytest.mark.every_torch
@pytest.mark.in_child("directml_environment", "second_adapter_only")
def test_example_loop_scores_as_on_the_cpu_with_float64_refused():
    assert get_accelerator("directml").properties().supports_float64 is False

    def score(name, steps):
        output = run_example("train.py", "--accelerator", name, "--devices", "1", "--steps", steps)
        assert f"{name} on" in output
        return float(re.search(r"held-out loss: (\S+) bits per character\n$", output)[1])

    on_directml, on_cpu = score("directml", "25"), score("cpu", "25")
    assert on_directml == pytest.approx(on_cpu, abs=0.05) and on_directml < 4.5  # Guessing scores 7.


@pytest.mark.cpu_build
@pytest.mark.in_child("xpu_environment")
def test_two_xpus_get_ddp_over_their_own_backend(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: True, raising=False)
    trainer = lightning.Trainer(**trainer_kwargs("xpu", 2, "16-mixed"), logger=False)
    for strategy in (trainer.strategy, lightning.Fabric(**fabric_kwargs("xpu")).strategy):
        assert strategy.parallel_devices == [torch.device("xpu", 0), torch.device("xpu", 1)]
        assert strategy.process_group_backend == "xccl"
    assert trainer.precision_plugin.device == "xpu"
    assert type(trainer.precision_plugin.scaler).__name__ == "PortableGradScaler"  # xpu:1 has no float64.


@pytest.mark.cpu_build
@pytest.mark.in_child("mps_environment")
def test_mps_is_handed_to_lightning_by_name():
    arguments = trainer_kwargs("mps")
    assert (arguments["accelerator"], arguments["devices"], arguments["strategy"]) == ("mps", [0], "auto")
    with pytest.raises(ValueError, match="mps:0 has no float64"):
        fabric_kwargs("mps", precision="64-true")
