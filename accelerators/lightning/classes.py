"""Lightning's Trainer and Fabric, taking any accelerator. The package joins these classes to Lightning's."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..accelerator import Accelerator
from ..common.arguments import SearchOptions
from ..placement.shares import given_back_on_error
from ..registry import AcceleratorRegistry
from .arguments import DEFAULTS, choose_arguments, with_flags
from .packages import FABRIC, TRAINER, Derived, find_package

if TYPE_CHECKING:
    import os
    from datetime import timedelta

    from lightning import Fabric as _Fabric
    from lightning import Trainer as _Trainer
    from typing_extensions import Unpack
else:
    _Fabric = _Trainer = Derived


class _SharedArguments(SearchOptions, total=False):
    """For type checkers. Lightning's own classes are `Any`, since they may be of either distribution."""

    accelerator: Any
    devices: list[int] | str | int
    precision: str | int | None
    strategy: Any
    plugins: Any
    num_nodes: int
    callbacks: Any


class _FabricArguments(_SharedArguments, total=False):
    loggers: Any


class _TrainerArguments(_SharedArguments, total=False):
    logger: Any
    fast_dev_run: int | bool
    max_epochs: int | None
    min_epochs: int | None
    max_steps: int
    min_steps: int | None
    max_time: str | timedelta | dict[str, int] | None
    limit_train_batches: float | None
    limit_val_batches: float | None
    limit_test_batches: float | None
    limit_predict_batches: float | None
    overfit_batches: float
    val_check_interval: float | str | timedelta | dict[str, int] | None
    check_val_every_n_epoch: int | None
    num_sanity_val_steps: int | None
    log_every_n_steps: int | None
    enable_checkpointing: bool | None
    enable_progress_bar: bool | None
    enable_model_summary: bool | None
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None
    deterministic: bool | str | None
    benchmark: bool | None
    inference_mode: bool
    use_distributed_sampler: bool
    profiler: Any
    detect_anomaly: bool
    barebones: bool
    sync_batchnorm: bool
    reload_dataloaders_every_n_epochs: int
    default_root_dir: str | os.PathLike[str] | None
    enable_autolog_hparams: bool
    model_registry: str | None


class Trainer(_Trainer):
    """Lightning's Trainer on any of anydevice's accelerators, and on devices that are free.

    It takes Lightning's arguments, and the options of `find_usable_cuda_devices`: `min_free`, `allow_busy`,
    `timeout`, `hold` and `model`. A count of `devices` means that many usable ones, which stay claimed until
    the process ends. `accelerator` may also be an `Accelerator`, or anything that `get_accelerator` takes.
    `precision="mixed"` is the fastest that the chosen devices have.
    """

    if TYPE_CHECKING:

        def __init__(self, **arguments: Unpack[_TrainerArguments]) -> None: ...

    else:

        def __init__(
            self,
            *,
            accelerator: str | Accelerator | Any = "auto",
            precision: str | int | None = None,
            min_free: int | str | None = None,
            allow_busy: bool = False,
            timeout: float | None = 0,
            hold: float | None = None,
            model: str | None = None,
            **kwargs: Any,
        ) -> None:
            # LightningCLI reads this signature, and finds the others by following `kwargs` into `super`.
            options = SearchOptions(
                min_free=min_free, allow_busy=allow_busy, timeout=timeout, hold=hold, model=model
            )
            named = {"accelerator": accelerator, "precision": precision}
            with given_back_on_error():
                kwargs.update(_for_trainer(self, options, named, kwargs))
                super().__init__(**kwargs)


class Fabric(_Fabric):
    """Lightning's Fabric on any of anydevice's accelerators. It adds the arguments that `Trainer` does."""

    def __init__(self, **arguments: Unpack[_FabricArguments]) -> None:
        given: dict[str, Any] = DEFAULTS | arguments
        options: Any = {name: given.pop(name) for name in SearchOptions.__annotations__ if name in given}
        given |= with_flags(**{name: given[name] for name in DEFAULTS if name != "plugins"})
        with given_back_on_error():
            super().__init__(**_resolve(find_package(FABRIC, [self]), options, given))

    def to_device(self, obj: Any) -> Any:
        """Do as Lightning's, but first convert the dtypes that the device lacks."""
        convert = getattr(self.accelerator, "in_stored_dtypes", None)
        return super().to_device(convert(obj, self.device) if convert else obj)


def _for_trainer(
    trainer: Any, options: SearchOptions, named: dict[str, Any], others: dict[str, Any]
) -> dict[str, Any]:
    package = find_package(TRAINER, [trainer])
    given = others | {name: value for name, value in named.items() if value != DEFAULTS[name]}
    # Lightning looks for PL_TRAINER_* by the signature, and ours names few of its arguments.
    presets = import_module(f"{package.__name__}.utilities.argparse")._parse_env_variables(package.Trainer)
    return _resolve(package, options, vars(presets) | given)


def _resolve(package: Any, options: SearchOptions, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with the five that concern hardware chosen, unless they are Lightning's affair."""
    hardware = {name: given.get(name, default) for name, default in DEFAULTS.items()}
    if _is_lightnings(package, hardware["accelerator"], hardware["strategy"]):
        return given
    num_nodes = given.get("num_nodes", 1)
    if num_nodes != 1 and hardware["strategy"] == "auto":
        hardware["strategy"] = "ddp"
    top = package.__name__.partition(".")[0]
    return given | choose_arguments({top: package.__name__}, options, num_nodes=num_nodes, **hardware)


def _is_lightnings(package: Any, accelerator: Any, strategy: Any) -> bool:
    """Say whether the hardware is of a kind that only Lightning knows, or a strategy already holds it."""
    theirs = package.accelerators
    holds = ("accelerator", "parallel_devices", "_root_device")
    if isinstance(accelerator, theirs.Accelerator) or any(getattr(strategy, name, None) for name in holds):
        return True
    if not isinstance(accelerator, str):
        return False
    if accelerator == "auto":
        return bool(theirs.XLAAccelerator.is_available())
    registry = getattr(theirs, "AcceleratorRegistry", None) or theirs.ACCELERATOR_REGISTRY
    return accelerator == "tpu" or (accelerator in registry and accelerator not in AcceleratorRegistry)
