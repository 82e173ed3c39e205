"""What works on CUDA and not on torch-directml. The stand-in is as strict as the real package in these."""

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.every_torch, pytest.mark.parametrize("target", ["directml"])]


def test_channels_last_is_dropped(device):
    layer = nn.Conv2d(2, 1, 1).to("cuda", memory_format=torch.channels_last)
    assert layer(torch.ones(1, 2, 3, 3).cuda(memory_format=torch.channels_last)).shape == (1, 1, 3, 3)


def test_a_copy_to_the_cpu_casts(device):
    x = torch.tensor([1.5]).cuda()
    assert x.to("cpu", torch.bfloat16).dtype is torch.bfloat16
    assert x.to(torch.zeros(1, dtype=torch.int64)).tolist() == [1]


def test_a_copy_into_a_tensor_elsewhere_writes_to_it(device):
    x = torch.tensor([1.0, 2, 3]).cuda()
    for where in ("cpu", "cuda:1"):
        whole, part = nn.Parameter(torch.zeros(3, device=where)), torch.zeros(5, device=where)
        whole.data.copy_(x)
        part[1:4] = x
        assert (
            whole.tolist()
            == part.tolist()[1:4]
            == x.to(where).tolist()
            == x.type_as(part).tolist()
            == [1, 2, 3]
        )


def test_gradients_cross_from_one_adapter_to_another(device):
    x = torch.ones(3, device="cuda:0", requires_grad=True)
    (x.to("cuda:1") * 2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_every_tensor_has_an_index(device):
    x = torch.ones(3).cuda()
    assert (x + torch.ones(3, device=x.device.type) + x.new([1, 2, 3]) + x.new(3).zero_()).tolist() == [
        3,
        4,
        5,
    ]


def test_a_weight_moves_through_its_data(device):
    layer = nn.Linear(3, 1, bias=False)
    weight = layer.weight
    weight.data = weight.data.cuda()
    layer(torch.ones(3).cuda()).sum().backward()
    weight.data = weight.data.cpu()
    assert (weight.device.type, weight.grad.tolist(), type(weight)) == ("cpu", [[1, 1, 1]], nn.Parameter)


def test_only_those_who_compare_addresses_get_one(device):
    x, y = torch.ones(1).cuda(), torch.ones(1).cuda()
    compare = "x.data_ptr() == x.untyped_storage().data_ptr() != y.data_ptr()"
    assert eval(compare, {"__name__": "peft.tuners", "x": x, "y": y})
    with pytest.raises(RuntimeError, match="storage"):
        x.data_ptr()


def test_inference_mode_is_no_grad(device):
    layer = nn.Linear(3, 1).cuda()
    with torch.inference_mode():
        assert not layer(torch.ones(1, 3).cuda()).requires_grad
        with torch.inference_mode(False):
            assert torch.is_grad_enabled()
    assert not torch.inference_mode()(layer.forward)(torch.ones(1, 3).cuda()).requires_grad
    assert torch.is_grad_enabled()


def test_memory_is_counted_without_tiles_or_storages(device):
    import torch_directml

    torch_directml.disable_tiled_resources(True)
    start = torch.cuda.memory_allocated()
    block = torch.ones(1001, device="cuda")
    views = [block[1:], block[2:]]
    assert torch.cuda.memory_allocated() - start == views[0]._base.nbytes == 4004
