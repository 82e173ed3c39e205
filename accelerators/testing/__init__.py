"""What every backend promises, as pytest classes. To test a plug-in:

from anydevice.accelerators import testing

class TestNPU(testing.AcceleratorContract):
    name = "npu"
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.computing", f"{__name__}.interface")

from .computing import AcceleratorContract  # noqa: E402
from .interface import InterfaceContract  # noqa: E402

__all__ = ["AcceleratorContract", "InterfaceContract"]
