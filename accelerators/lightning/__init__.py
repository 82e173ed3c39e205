"""Arguments that put Lightning's Trainer or Fabric on any accelerator.

Registering an accelerator is not enough: Lightning would train on the CPU, or in float32, in silence.
"""

from .arguments import fabric_kwargs, trainer_kwargs

__all__ = ["fabric_kwargs", "trainer_kwargs"]
