"""The modules that run in children, by name."""

NVML_WORKER = f"{__package__}.nvml_worker"
CUDA_WORKER = f"{__package__}.cuda_worker"
