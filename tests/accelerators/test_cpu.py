import pytest
import torch

from anydevice.accelerators import DevicesUnavailableError, cpu, get_accelerator, search
from anydevice.utilities.system.host import HostMemory

GIB = 2**30


@pytest.mark.parametrize(
    ("devices", "count"), [(3, 3), (" 3 ", 3), ("auto", 1), (-1, 1), ([0], 1), ("0-3", 4)]
)
def test_devices_are_a_count_of_processes(devices, count):
    assert get_accelerator("cpu").get_parallel_devices(devices) == [torch.device("cpu")] * count


def test_any_number_of_ranks_may_share_it(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "5")
    assert get_accelerator("cpu").local_device() == torch.device("cpu")
    assert get_accelerator("cpu").find_usable_devices(3) == [0, 1, 2]


def test_min_free_fails_at_once_or_waits_for_memory(mocker):
    memory = mocker.patch.object(cpu, "host_memory", return_value=HostMemory(8 * GIB, GIB))
    accelerator = get_accelerator("cpu")
    assert accelerator.find_usable_devices(min_free="50%") == []
    with pytest.raises(DevicesUnavailableError, match="wait with timeout=") as refusal:
        accelerator.find_usable_devices(1, min_free="2G")
    assert refusal.value.reasons == {0: "1.0 GiB free, and 2.0 GiB is needed"}
    mocker.patch.object(search, "_POLL_SECONDS", 0)
    memory.side_effect = [HostMemory(8 * GIB, free * GIB) for free in (1, 1, 3)]
    assert accelerator.find_usable_devices(1, min_free="2G", timeout=None) == [0]
