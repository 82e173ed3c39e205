import pytest
import torch
from torch import distributed, nn

from anydevice.accelerators.redirect.parallel import _translate_backend

pytestmark = pytest.mark.every_torch


class Adder(nn.Linear):
    def forward(self, pair, *, extra):
        return super().forward(pair[0] + pair[1] + extra["x"])


def test_data_parallel_keeps_module_and_moves_inputs(device):
    module, x = Adder(2, 1), torch.ones(3, 2)
    wrapper = nn.DataParallel(module, device_ids=[0, 1, 2, 3])
    assert wrapper.module is module and wrapper.device_ids == [0]
    result = wrapper([x, x], extra={"x": x})
    assert result.device == module.weight.device == device
    again = nn.parallel.data_parallel(module, ([x, x],), [0, 1], module_kwargs={"extra": {"x": x}})
    assert again.tolist() == result.tolist()


def test_data_parallel_subclass_scatters_its_own_way(device):
    class Unpacking(nn.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return super().scatter((inputs[0]["data"],), kwargs, device_ids)

    assert Unpacking(nn.Identity())({"data": torch.ones(2)}).device == device
    halves = nn.parallel.scatter(torch.arange(4), [0, 1])
    assert [each.tolist() for each in halves] == [[0, 1], [2, 3]] and halves[0].device == device


@pytest.mark.parametrize("backend", ["nccl", "NCCL", "cpu:gloo,cuda:nccl", None])
def test_nccl_becomes_the_targets_backend(device, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert distributed.is_nccl_available()
    place = {"init_method": f"file://{tmp_path}/store", "rank": 0, "world_size": 1}
    distributed.init_process_group(backend, **place, device_id=torch.device("cuda:0"))
    try:
        assert (
            distributed.get_backend()
            == distributed.get_backend(distributed.new_group(backend="nccl"))
            == "gloo"
        )
        total = torch.ones(1)
        distributed.all_reduce(total)
        assert total.item() == 1
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("target", ["directml"])
def test_device_that_gloo_cannot_carry_says_so(device):
    with pytest.raises(NotImplementedError, match=r"cannot run on directml.*gloo.*redirect to the CPU"):
        nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[0])


def test_backend_for_each_kind_of_device():
    assert _translate_backend("nccl", "xpu", "xccl") == "xccl"
    assert _translate_backend("cpu:gloo,cuda:nccl", "xpu", "xccl") == "cpu:gloo,xpu:xccl"
