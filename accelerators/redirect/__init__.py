"""Run code that was written for CUDA on another accelerator, unchanged and reversibly."""

from .handle import redirect_cuda
from .ipex import ipex_init

__all__ = ["ipex_init", "redirect_cuda"]
