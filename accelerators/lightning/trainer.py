"""Lightning's Trainer, taking any accelerator. The package joins this class to Lightning's."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..accelerator import Accelerator
from .constructor import DEFAULTS, resolve
from .packages import TRAINER, find_package

if TYPE_CHECKING:
    from lightning import Trainer as _Base
else:
    from .deriving import Derived as _Base


class Trainer(_Base):
    """Lightning's Trainer on any of anydevice's accelerators."""

    def __init__(
        self,
        *,
        accelerator: str | Accelerator | Any = "auto",
        precision: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        """Take what Lightning's does. A count of devices means that many usable ones.

        Args:
            accelerator: auto, cuda, xpu, mps, directml, cpu, a plug-in's name, one device such as xpu:1,
                or an instance. Lightning's own names and instances are passed on as they are.
            precision: One of Lightning's names, or mixed for the fastest on the chosen devices.
        """
        # LightningCLI finds the other arguments by following `kwargs` into this call.
        kwargs.update(_chosen(self, {"accelerator": accelerator, "precision": precision}, kwargs))
        super().__init__(**kwargs)


def _chosen(trainer: Trainer, named: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    package = find_package(TRAINER, [trainer])
    given = others | {name: value for name, value in named.items() if value != DEFAULTS[name]}
    # Lightning looks for PL_TRAINER_* by the signature, and ours names only two arguments.
    presets = import_module(f"{package.__name__}.utilities.argparse")._parse_env_variables(package.Trainer)
    return resolve(package, vars(presets) | given)
