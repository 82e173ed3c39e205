import copy
import pickle
import re

import pytest
import torch
from redirect_targets import on_every_target
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.every_torch, pytest.mark.filterwarnings("ignore::FutureWarning")]


def product_dtype():
    x = torch.ones(2, 2, device="cuda")
    return (x @ x).dtype


def low(device):
    return torch.float32 if device.type == "cpu" else torch.float16


@on_every_target
def test_autocast_casts_to_cudas_default(device):
    for context in (
        torch.autocast("cuda"),
        torch.cuda.amp.autocast(),
        torch.amp.autocast(device_type="cuda:0"),
    ):
        with context:
            assert product_dtype() is torch.get_autocast_dtype("cuda") is low(device)
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            with torch.autocast("cuda", enabled=False):
                assert product_dtype() is torch.float32
    assert not torch.is_autocast_enabled()
    assert torch.get_autocast_gpu_dtype() is low(device)
    assert torch.autocast("cuda")(product_dtype)() is low(device)


def test_autocast_by_the_true_device_type(device):
    with torch.autocast(device.type, torch.float16):
        assert product_dtype() is low(device)


@pytest.mark.parametrize("target", ["xpu"])
def test_bfloat16(device):
    with torch.autocast("cuda", torch.bfloat16):
        assert product_dtype() is torch.get_autocast_gpu_dtype() is torch.bfloat16


@pytest.mark.parametrize("target", ["xpu"])
def test_an_inner_autocast_inherits_the_dtype(device):
    with torch.autocast("cuda", torch.bfloat16), torch.autocast("cuda"):
        assert product_dtype() is torch.bfloat16


@pytest.mark.filterwarnings("error::UserWarning")
def test_autocast_to_float32_widens_half_precision(device):
    x = torch.full((2, 2), 300.0, device="cuda", dtype=torch.float16, requires_grad=True)
    with torch.autocast("cuda"), torch.autocast("cuda", torch.float32):
        product = checkpoint(torch.mm, x, x, use_reentrant=False)
        with torch.autocast("cuda", torch.float32, enabled=False):
            assert (x @ x).dtype is torch.float16
    product.sum().backward()
    assert product.tolist() == [[180_000] * 2] * 2 and x.grad.tolist() == [[1200] * 2] * 2


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cpus_own_rules_break_nothing(device, dtype):
    layer, x = torch.nn.LSTM(2, 2).cuda(), torch.ones(3, 1, 2, device="cuda")
    expected = layer(x)[0]
    with torch.autocast("cuda", dtype):
        for other in (x.half(), x.bfloat16()):
            assert torch.cat([other, x]).sum().item() == torch.stack([other, other]).sum().item() == 12
        found = layer(x)[0]
        with torch.no_grad():
            torch.testing.assert_close(layer(x)[0], found)
    found.sum().backward()
    torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("target", ["directml"])
def test_missing_bfloat16_runs_in_full_precision(device):
    with pytest.warns(UserWarning, match="full precision.*directml"), torch.autocast("cuda", torch.bfloat16):
        assert product_dtype() is torch.float32


def test_scaler_skips_an_overflow_on_every_device(device):
    for ordinal in range(torch.cuda.device_count()):
        for scaler in (torch.cuda.amp.GradScaler(init_scale=4.0), torch.amp.GradScaler(init_scale=4.0)):
            weight = torch.ones(1, device=ordinal, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=0.25)
            for factor in (float("inf"), 1.0):
                optimizer.zero_grad()
                scaler.scale(weight * factor).sum().backward()
                scaler.step(optimizer)
                scaler.update()
            assert (weight.item(), scaler.get_scale()) == (0.75, 2.0)


def test_scaler_with_an_optimizer_tuned_for_cuda(device):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.5, fused=True, capturable=True)
    scaler = torch.amp.GradScaler()
    scaler.scale(weight).sum().backward()
    scaler.step(optimizer)
    assert weight.item() == pytest.approx(0.5)


def test_scaler_keeps_its_class_and_pickles(device):
    scaler = torch.cuda.amp.GradScaler(init_scale=8.0)
    copied = pickle.loads(pickle.dumps(scaler))
    assert isinstance(scaler, torch.cuda.amp.GradScaler) and type(copied) is type(scaler)
    assert copied.get_scale() == 8
    assert not torch.amp.GradScaler("cuda", enabled=False).is_enabled()


@on_every_target
def test_autocast_can_be_switched_by_hand(device):
    x = torch.ones(2, 2, device="cuda", dtype=torch.float16)
    with torch.autocast("cuda"):
        torch.set_autocast_enabled(False)
        assert not torch.is_autocast_enabled()
        assert (product_dtype(), x.sum().dtype) == (torch.float32, torch.float16)
        torch.set_autocast_enabled("cuda", True)
        assert (product_dtype(), x.sum().dtype) == (low(device), torch.float32)
    assert not torch.is_autocast_enabled()


@on_every_target
def test_autocast_leaves_the_hosts_numbers_alone(device):
    x = torch.full((1, 1), 300.0)
    with torch.autocast("cuda"):
        assert (x @ x).item() == 90000


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_operations_that_have_no_half_kernel_on_the_cpu(device, dtype):
    volume, labels = torch.rand(2, 2, 4, 4, 4, device="cuda").to(dtype), torch.tensor([0, 1]).cuda()
    for compute in (
        lambda x: functional.avg_pool3d(x, 2),
        lambda x: functional.avg_pool3d(input=x, kernel_size=2),
        lambda x: functional.local_response_norm(x[0], 2),
        lambda x: functional.interpolate(x[0], 3, mode="bilinear", antialias=True),
        lambda x: functional.interpolate(x[0], 3, mode="bicubic", antialias=True),
        lambda x: functional.rrelu(x - 0.5),
        lambda x: functional.multi_margin_loss(x[0, 0, 0, :2], labels),
    ):
        result = compute(volume.requires_grad_())
        result.sum().backward()
        torch.testing.assert_close(result, compute(volume.float()).to(dtype), atol=0.02, rtol=0)


class Products(TorchDispatchMode):
    """Notes the dtypes in which matrices are multiplied or convolved."""

    def __enter__(self):
        self.dtypes = set()
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if re.search(r"mm\.|convolution|attention", str(operation)):
            self.dtypes.add(args[0].dtype)
        return operation(*args, **kwargs or {})


def networks():
    convolutional = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Linear(8, 8))
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return [(convolutional, torch.randn(2, 4, 8, 8)), (encoder, torch.randn(2, 8, 8))]


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize("under_autocast", [True, False])
def test_half_weights_are_multiplied_in_float32(device, under_autocast):
    torch.manual_seed(0)
    for whole, x in networks():
        half = copy.deepcopy(whole).cuda().half()
        for given in (x.half(), x)[: 1 + under_autocast]:
            expected = whole(x)
            with Products() as products:
                with torch.autocast("cuda", enabled=under_autocast):
                    result = half(given.cuda())
                result.sum().backward()
            assert products.dtypes == {torch.float32}
            assert under_autocast or result.dtype is torch.float16
            torch.testing.assert_close(result.float(), expected, atol=0.02, rtol=0)
        torch.testing.assert_close(
            half.state_dict(), whole.state_dict(), check_dtype=False, atol=0.01, rtol=0
        )
        with torch.no_grad(), torch.autocast("cuda", enabled=under_autocast):
            torch.testing.assert_close(half.eval()(x.half()).float(), whole.eval()(x), atol=0.02, rtol=0)
