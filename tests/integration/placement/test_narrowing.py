"""`select_devices` hides the other devices, on each vendor's simulated driver."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import fleetsim
import pytest
from forked import in_fork
from machine import needs_cuda_torch, until

import anydevice
from anydevice import get_accelerator

BUSY = {"processes": [{"memory_mib": 8000}]}
# AMD has no torch here, so this drives the selection without one. The job takes every visible GPU.
WITHOUT_TORCH = """
import runpy, types
from anydevice.accelerators.placement.selection import Selection, select_devices
from anydevice.utilities.search.scanning import count_devices
from anydevice.utilities.vendors.choice import hardware
from anydevice.utilities.vendors.narrowing import ids_from_before, without_narrowing
vendor = hardware({vendor!r})
backend = types.SimpleNamespace(
    device_type=vendor.accelerator, masks=vendor.masks, name=lambda: vendor.accelerator,
    auto_device_count=lambda: count_devices(vendor), vendor_for=lambda request: vendor,
    device=lambda index: types.SimpleNamespace(index=index), setup_device=lambda device: None,
)
def masks(environment):
    return [environment.get(name) for name in vendor.masks]
before = masks(os.environ)
indices = [device.index for device in select_devices(backend, Selection(), 2, {{}})]
is_remembered = masks(without_narrowing(os.environ)) == before
say([indices, count_devices(vendor), len(ids_from_before(vendor)), is_remembered])
job = subprocess.Popen([*JOB, "--vendor", {vendor!r}, "--seconds", "0"], **QUIET)
say([job.wait(), job.pid])
"""


@pytest.mark.parametrize("vendor", ["nvidia", "amd", "intel"])
def test_each_vendors_mask_is_narrowed(machine, vendor):
    box = machine({"vendor": vendor, "gpus": [BUSY, {}, BUSY, {}]})
    selected, (status, job) = box.python(WITHOUT_TORCH.format(vendor=vendor)).said
    assert (selected, status) == ([[0, 1], 2, 4, True], 0)
    assert {event["gpu"] for event in box.events("ctxCreate") if event["pid"] == job} == {1, 3}


@pytest.fixture(scope="session")
def four_gpus(compiler, tmp_path_factory):
    return fleetsim.environment({"gpus": [BUSY, {}, {}, {}]}, tmp_path_factory.mktemp("gpus"), cudart=True)


def import_torch():
    import torch  # noqa: F401


def gpu_of(device):
    import torch

    uuids = [fleetsim.gpu_uuid(index) for index in range(4)]
    return uuids.index(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def in_threads(count, function):
    together = threading.Barrier(count)

    def run(_):
        try:
            return function()
        finally:
            together.wait()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@needs_cuda_torch
@pytest.mark.in_child("four_gpus", prepare=import_torch)
class TestOnCuda:
    @pytest.mark.filterwarnings("error")
    def test_a_rerun_gets_the_same_gpu_and_nothing_else_is_visible(self):
        import torch

        for options in ({}, {}, {"min_free": "1G"}):
            accelerator = get_accelerator()
            device = accelerator.select_device(**options)
            _kept = torch.empty(8, device=device)
            assert (device.index, gpu_of(device), torch.cuda.device_count()) == (0, 1, 1)
            assert pickle.loads(pickle.dumps(accelerator)).device() == accelerator.local_device() == device
        with pytest.raises(ValueError, match=r"Make that call select_devices\(2\)"):
            accelerator.select_devices(2)
        with pytest.raises(RuntimeError, match="Select only in the threads"):
            in_threads(1, accelerator.select_device)

    def test_a_rivals_gpu_is_avoided(self):
        def rival():
            anydevice.find_usable_cuda_devices(1)
            os.mkdir("claimed")
            until(lambda: os.path.exists("selected"))

        has_ended = in_fork(rival)
        until(lambda: os.path.exists("claimed"))
        devices = get_accelerator().select_devices(-1)
        os.mkdir("selected")
        assert has_ended() and list(map(gpu_of, devices)) == [2, 3]

    def test_once_cuda_has_started_the_ordinal_is_right_and_the_mask_stays(self):
        import torch

        assert torch.cuda.is_available()
        with pytest.warns(UserWarning, match="takes cuda:0 or every device"):
            device = get_accelerator().select_device()
        assert device.index == gpu_of(device) == torch.cuda.current_device() == 1
        assert "CUDA_VISIBLE_DEVICES" not in os.environ

    def test_a_named_index_narrows_nothing(self):
        named = get_accelerator("cuda:3")
        assert named.select_device().index == 3 and "CUDA_VISIBLE_DEVICES" not in os.environ
        with pytest.raises(ValueError, match="Leave out the index"):
            named.select_devices(2)
        with pytest.raises(ValueError, match="at least one"):
            named.select_devices(0)

    def test_threads_get_a_gpu_each_and_narrow_nothing(self):
        accelerator = get_accelerator()
        with pytest.warns(UserWarning, match="Select in the main thread"):
            found = in_threads(2, lambda: (accelerator.select_device().index, accelerator.current_index()))
        assert len(set(found)) == 2 and all(chosen == current != 0 for chosen, current in found)
        assert "CUDA_VISIBLE_DEVICES" not in os.environ

    @pytest.mark.parametrize(
        ("count", "expected"), [(1, [("1,2", [1]), ("1,2", [2])]), (2, [("0,1", [0, 1]), ("2,3", [2, 3])])]
    )
    def test_ranks_get_gpus_of_their_own(self, count, expected):
        def rank(number):
            os.environ.update(LOCAL_RANK=str(number), RANK=str(number), LOCAL_WORLD_SIZE="2", WORLD_SIZE="2")
            os.environ.update(TORCHELASTIC_RUN_ID="run", MASTER_PORT="1")
            try:
                devices = get_accelerator().select_devices(count, allow_busy=True)
                assert get_accelerator().select_device() == get_accelerator().local_device() == devices[0]
                assert (os.environ["CUDA_VISIBLE_DEVICES"], list(map(gpu_of, devices))) == expected[number]
            finally:
                os.mkdir(str(number))
                until(lambda: os.path.exists(str(1 - number)))

        ranks = [in_fork(rank, number) for number in (0, 1)]
        assert [has_passed() for has_passed in ranks] == [True, True]


@pytest.mark.cpu_build
@pytest.mark.in_child("xpu_environment")
def test_torch_sees_only_the_selected_xpu():
    import torch

    device = get_accelerator("xpu").select_device(model="A770")
    assert (str(device), torch.xpu.device_count(), os.environ["ZE_AFFINITY_MASK"]) == ("xpu:0", 1, "1")
    assert "A770" in torch.xpu.get_device_name(torch.ones(1, device="xpu").device)


@pytest.mark.in_child("directml_environment", prepare=import_torch)
class TestOnDirectML:
    def test_the_mask_is_narrowed(self):
        device = get_accelerator("directml").select_device(model="integrated gpu")
        import torch_directml

        assert (device.index, torch_directml.device_count()) == (0, 1)
        assert "Integrated" in torch_directml.device_name(0)

    @pytest.mark.filterwarnings("error")
    def test_once_the_package_is_imported_the_ordinal_is_right_and_the_mask_stays(self):
        import torch_directml  # noqa: F401

        assert get_accelerator("directml").select_device(model="integrated gpu").index == 1
        assert "DML_VISIBLE_DEVICES" not in os.environ
        with pytest.raises(ValueError, match=r"'A100'.*Simulated Discrete GPU"):
            get_accelerator("directml").select_device(model="A100")

    def test_threads_that_share_an_instance_keep_the_device_that_each_selected(self):
        import torch
        import torch_directml  # noqa: F401

        accelerator = get_accelerator("directml")
        assert accelerator.select_device().index == 0
        seen = in_threads(1, lambda: (accelerator.select_device().index, accelerator.device().index))
        assert (seen, accelerator.to(torch.ones(1)).device.index) == ([(1, 1)], 0)
