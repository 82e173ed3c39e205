"""A move between the host and the device copies, and any other does not."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from redirect_targets import on_every_target
from torch import nn

from anydevice.accelerators import redirect_cuda

pytestmark = pytest.mark.every_torch
cpu_only = pytest.mark.parametrize("target", ["cpu"])


@on_every_target
def test_the_best_weights_are_kept(device):
    for place in (nn.Module.cuda, lambda model: model.to("cuda").half(), lambda m: copy.deepcopy(m.to(0))):
        model = place(nn.Linear(2, 1))
        best = {name: value.cpu() for name, value in model.state_dict().items()}
        expected = model.weight.tolist()
        model.weight.detach().add_(1)
        model.load_state_dict(best)
        assert model.weight.tolist() == expected


@on_every_target
def test_scaling_a_batch_leaves_the_data_set(device):
    weight, array = nn.Linear(1, 1).cuda().weight, np.full(4, 255, np.float32)
    for data in (torch.full((4,), 255.0), torch.ones(4) * 255, torch.from_numpy(array)):
        for batch in (data[:2].cuda(), data[:2].to(weight.device), data.type_as(weight), data.pin_memory()):
            batch.div_(255)
        assert data.tolist() == [255] * 4
    torch.as_tensor(array, device="cuda").div_(255)
    assert array.tolist() == [255] * 4


@on_every_target
def test_a_hook_keeps_an_activation_from_before_an_in_place_relu(device):
    """As pytorch-grad-cam does."""
    model, kept = nn.Sequential(nn.Linear(1, 8), nn.ReLU(inplace=True)).cuda(), []
    nn.init.constant_(model[0].bias, -5)
    model[0].register_forward_hook(lambda layer, inputs, output: kept.append(output.cpu().detach()))
    assert model(torch.ones(1).cuda()).max().item() == 0 and kept[0].max() < 0


@on_every_target
def test_a_write_reaches_a_copy_of_a_model_through_a_needless_move(device):
    average = copy.deepcopy(nn.Linear(1, 1).cuda()).half()
    average.weight.detach().cuda().fill_(7)
    assert average.weight.item() == 7


@on_every_target
def test_a_move_to_a_tensor_by_keyword_copies_too(device):
    data = torch.ones(2)
    data.to(tensor=torch.ones(1, device="cuda")).add_(1)
    assert data.tolist() == [1, 1]


@cpu_only
def test_a_result_that_is_being_trained_stays_itself(device):
    noise = (torch.ones(2).cuda() * 2).requires_grad_()
    assert noise.to("cuda") is noise and (doubled := noise * 2).cuda() is doubled


@cpu_only
def test_weights_that_another_process_shared_stay_shared(device):
    model = pickle.loads(pickle.dumps(nn.Linear(1, 1))).share_memory()  # Like those, it has no side.
    assert model.cuda().weight.is_shared()


@cpu_only
def test_a_device_keeps_its_side_through_the_constructor(device):
    model = nn.Linear(1, 1).to(torch.device(torch.ones(1).cuda().device))
    assert model.weight.cpu().data_ptr() != model.weight.data_ptr()


@cpu_only
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_records_which_moves_copy(device):
    def scale(data, totals):
        totals["sum"].cuda().add_(1)
        return data.cuda().div_(255)

    data, totals = torch.full((2,), 255.0), {"sum": torch.zeros(2).cuda()}
    traced = torch.jit.trace(scale, (data, totals))
    totals["sum"].zero_()
    assert traced(data, totals).tolist() == [1, 1]
    assert data.tolist() == [255, 255] and totals["sum"].tolist() == [1, 1]


@cpu_only
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_module_that_moves_its_own_table_passes_the_check_of_its_trace(device):
    class Shift(nn.Module):
        def forward(self, x):
            self.table = self.table.to(x.device)
            return x + self.table

    model, x = Shift(), torch.ones(2).cuda()
    model.table = x * 2
    assert torch.jit.trace(model, x)(x).tolist() == [3, 3]


@pytest.mark.parametrize("target", ["mps"])
def test_every_copy_blocks(target, monkeypatch):
    flags = []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "copy" in str(operation):
                flags.append(kwargs.get("non_blocking", False) or any(each is True for each in args))
            return operation(*args, **kwargs)

    with redirect_cuda(target), Watching():
        x = torch.ones(2).cuda(non_blocking=True)
        x.to("cpu", non_blocking=True), x.to("cpu", torch.int64, True), x.type(torch.FloatTensor, True)
        x.copy_(torch.ones(2), True), torch.ones(2).copy_(x, non_blocking=True)
        nn.Linear(1, 1, bias=False).to("cuda", non_blocking=True)
    assert len(flags) >= 7 and not any(flags)


TO_DEVICE = [
    lambda x: x.cuda(),
    lambda x: x.to("cuda", non_blocking=True),
    lambda x: x.to(device=torch.device("cuda:0")),
    lambda x: x.type(torch.cuda.FloatTensor),
    lambda x: torch.as_tensor(data=x, device="cuda"),
]
TO_HOST = [
    lambda x: x.cpu(),
    lambda x: x.to("cpu"),
    lambda x: x.to(torch.device("cpu")),
    lambda x: x.type(torch.FloatTensor),
    lambda x: torch.as_tensor(x, device="cpu"),
]
TO_ANOTHER = [lambda x, y: x.to(y), lambda x, y: x.to(y.device), lambda x, y: x.type_as(y)]
COPIERS = [
    copy.deepcopy,
    lambda x: x.clone(),
    lambda x: x.half().float(),
    lambda x: x.to(torch.int32).to(dtype=torch.float32),
    lambda x: x.type(torch.int32).float(),
    lambda x: x[::2].contiguous(),
]
MAKERS = [
    lambda where: torch.arange(4.0, device=where),
    lambda where: torch.zeros(4).to(where),
    lambda where: torch.ones(4, device=where).new_full((4,), 2),
    lambda where: torch.as_tensor(np.ones(4, np.float32), device=where),
]


class Program:
    """Random steps. Each value is a tensor and the side that it is on."""

    def __init__(self, seed):
        self.choose = random.Random(seed).choice
        self.values = [(torch.ones(4), "cpu"), (torch.ones(4).cuda(), "cuda")]
        self.model = nn.ParameterList([torch.ones(4)])
        self.host_draws, self.device_draws = [], []
        torch.manual_seed(seed)

    def run(self):
        steps = [getattr(self, name) for name in vars(Program) if name.startswith("step_")]
        for _ in range(30):
            with torch.no_grad():
                self.choose(steps)(*self.choose(self.values))
        # Each kind of device has numbers of its own, so what counts is which of its draws repeat.
        repeats = list(map(self.device_draws.index, self.device_draws))
        return [(x.tolist(), x.is_cuda) for x, _ in self.values], self.host_draws, repeats

    def step_make(self, x, side):
        self.values.append((self.choose(MAKERS)(side), side))

    def step_view(self, x, side):
        self.values.append((self.choose([x[1:] if len(x) > 1 else x, x.detach(), x.data, x.view(-1)]), side))

    def step_copy(self, x, side):
        self.values.append((self.choose(COPIERS)(x), side))

    def step_write(self, x, side):
        x.add_(self.choose(range(1, 100)))

    def step_move(self, x, side):
        where = self.choose(["cpu", "cuda"])
        self.values.append((self.choose(TO_HOST if where == "cpu" else TO_DEVICE)(x), where))

    def step_follow(self, x, side):
        other, where = self.choose(self.values)
        self.values.append((self.choose(TO_ANOTHER)(x, other), where))

    def step_compute_and_cross(self, x, side):
        result = x * 2
        moved = self.choose(TO_DEVICE if side == "cpu" else TO_HOST)(result)
        result.add_(1)
        self.values.append((moved, "cuda" if side == "cpu" else "cpu"))

    def step_move_the_model(self, x, side):
        self.choose([lambda: self.model.to(side), getattr(self.model, side), lambda: self.model.to(x)])()

    def step_snapshot(self, x, side):
        self.values.append((self.model.state_dict()["0"].to(side), side))

    def step_train(self, x, side):
        self.model[0].mul_(2)

    def step_seed(self, x, side):
        self.choose([torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all])(
            self.choose([1, 2])
        )

    def step_draw(self, x, side):
        template = x.new_empty(4)
        drawn = self.choose([lambda: torch.rand(4, device=side), template.uniform_])()
        (self.host_draws if side == "cpu" else self.device_draws).append(drawn.tolist())


@pytest.mark.parametrize("target", ["directml", "xpu"])
def test_random_programs_agree_with_a_device_that_has_its_own_memory(target):
    results = []
    for name in (target, "cpu"):
        with redirect_cuda(name):
            results.append([Program(seed).run() for seed in range(200)])
    for seed, (expected, found) in enumerate(zip(*results, strict=True)):
        assert found == expected, f"seed {seed}"
