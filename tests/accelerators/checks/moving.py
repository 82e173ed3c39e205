"""Moving and saving, on the DirectML stand-in. Adapter 0 has float64, and adapter 1 has not."""

import torch
from torch import nn

from anydevice.accelerators import get_accelerator
from anydevice.accelerators.moving import move_module

CPU = torch.device("cpu")


def prepare():
    return (get_accelerator("directml"),)


def tied_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def check_a_module_keeps_its_parameters_there_and_back(accelerator):
    model, device = tied_model(), accelerator.device()
    model(torch.randn(5, 3)).square().sum().backward()
    before, weight = list(map(id, model.parameters())), model[0].weight
    expected, optimizer = weight - weight.grad, torch.optim.SGD(model.parameters(), lr=1)
    move_module(model, device)
    assert {weight.device, weight.grad.device, model[1].running_mean.device} == {device}
    optimizer.step()
    move_module(model, CPU)
    assert list(map(id, model.parameters())) == before and model[2].weight is weight
    assert torch.equal(weight, expected)


def check_lazy_scripted_and_self_aware_modules_move(accelerator):
    class Aware(nn.Sequential):
        def to(self, device):
            self.device = device
            return super().to(device)

    scripted = torch.jit.script(nn.Linear(3, 1)) if hasattr(torch.jit, "script") else nn.Identity()
    model, device = Aware(nn.LazyLinear(3), scripted), accelerator.device()
    move_module(model, device)
    assert model(torch.ones(1, 5).to(device)).device == model.device == device
