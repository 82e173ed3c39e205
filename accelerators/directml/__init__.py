"""Any DirectX 12 GPU on Windows or WSL, through torch-directml."""

from .backend import DirectMLAccelerator

__all__ = ["DirectMLAccelerator"]
