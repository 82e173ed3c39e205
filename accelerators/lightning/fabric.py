"""Lightning's Fabric, taking any accelerator. The package joins this class to Lightning's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .constructor import resolve
from .fabric_run import with_flags
from .packages import FABRIC, find_package

if TYPE_CHECKING:
    from lightning import Fabric as _Base
else:
    from .deriving import Derived as _Base


class Fabric(_Base):
    """Lightning's Fabric on any of anydevice's accelerators. The arguments are as for our `Trainer`."""

    def __init__(
        self,
        *,
        accelerator: Any = "auto",
        strategy: Any = "auto",
        devices: Any = "auto",
        precision: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        given = with_flags(accelerator=accelerator, strategy=strategy, devices=devices, precision=precision)
        super().__init__(**resolve(find_package(FABRIC, [self]), kwargs | given))
