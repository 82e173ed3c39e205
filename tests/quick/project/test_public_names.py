"""What a released manual shows still imports from the same path. Names may only be added here."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import anydevice

SEARCH = "find_usable_cuda_devices is_cuda_available num_cuda_devices"
ERRORS = "AcceleratorUnavailableError DevicesUnavailableError"
ACCELERATORS = f"""
    Accelerator AcceleratorRegistry CPUAccelerator CUDAAccelerator DeviceMemory DeviceProperties
    DirectMLAccelerator MPSAccelerator NativeAccelerator Problem XPUAccelerator get_accelerator redirect_cuda
    {SEARCH} {ERRORS}
"""
# `Trainer` and `Fabric` need Lightning, so tests/external/lightning imports those.
SHOWN = {
    "anydevice": f"{ACCELERATORS} DevicePoolExecutor list_devices release_devices reserve_devices",
    "anydevice.accelerators": ACCELERATORS,
    "anydevice.accelerators.cuda": f"CUDAAccelerator {SEARCH}",
    "anydevice.accelerators.device_utils": """
        clean_memory clean_memory_on_device current_accelerator get_preferred_device init_ipex is_available
        synchronize synchronize_device
    """,
    "anydevice.accelerators.lightning": "fabric_kwargs trainer_kwargs",
    "anydevice.accelerators.redirect": "ipex_init redirect_cuda",
    "anydevice.accelerators.testing": "AcceleratorContract InterfaceContract",
    "anydevice.utilities": f"""
        DeviceInfo Reservation cuda_environ fork_safe_cuda_checks list_cuda_devices reserve_cuda_devices
        {SEARCH} {ERRORS}
    """,
}
MEMBERS = {
    "Accelerator": """
        auto_device_count autocast autocast_dtype compile compile_problem current_device current_index device
        distribute distributed_backend empty_cache find_usable_devices generator get_device_stats
        get_parallel_devices get_rng_state grad_scaler in_use inference_mode is_available is_out_of_memory
        local_device make_device manual_seed memory name out_of_memory_phrases owns parse_devices properties
        register_accelerators reset_peak_memory runs_torch_scaler save select_device set_current_index
        set_rng_state setup_device stored_dtype suits_auto synchronize teardown to unavailable_reason
        use_device
    """,
    "AcceleratorRegistry": "available_accelerators get register remove",
}


@pytest.mark.parametrize("module", SHOWN)
def test_names_import_from_the_same_path(module):
    assert [name for name in SHOWN[module].split() if not hasattr(import_module(module), name)] == []


@pytest.mark.parametrize("owner", MEMBERS)
def test_members_stay(owner):
    assert [name for name in MEMBERS[owner].split() if not hasattr(getattr(anydevice, owner), name)] == []


@pytest.mark.parametrize("package", ["anydevice", "anydevice.accelerators", "anydevice.utilities"])
def test_the_api_reference_has_every_export(package):
    page = (Path(__file__).parents[3] / "docs/reference/api.md").read_text()
    listed = re.findall(r"^::: \S+\.(\w+)$", page, re.MULTILINE)
    assert set(import_module(package).__all__) - set(listed) <= {"__version__"}


@pytest.mark.parametrize("package", ["anydevice", "anydevice.accelerators", "anydevice.utilities"])
def test_a_type_checker_sees_every_export(package):
    module = import_module(package)
    source = inspect.getsource(module)
    typed = set(re.findall(r"^    from \S+ import (\w+) as \1$", source, re.MULTILINE))
    if "from ..utilities import *" in source:
        typed.update(anydevice.utilities.__all__)
    assert typed - {"Fabric", "Trainer"} == set(module.__all__)


def test_every_member_of_an_accelerator_has_a_docstring_for_the_api_reference():
    members = vars(anydevice.Accelerator).items()
    public = {name: each for name, each in members if inspect.isroutine(each) or isinstance(each, property)}
    assert [name for name, each in public.items() if not name.startswith("_") and not each.__doc__] == []
