import pickle

import pytest
import torch

pytestmark = [pytest.mark.every_torch, pytest.mark.filterwarnings("ignore::FutureWarning")]


def product_dtype():
    x = torch.ones(2, 2, device="cuda")
    return (x @ x).dtype


def test_autocast_casts_to_cudas_default(device):
    for context in (
        torch.autocast("cuda"),
        torch.cuda.amp.autocast(),
        torch.amp.autocast(device_type="cuda:0"),
    ):
        with context:
            assert product_dtype() is torch.get_autocast_dtype("cuda") is torch.float16
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
            with torch.autocast("cuda", enabled=False):
                assert product_dtype() is torch.float32
    assert not torch.is_autocast_enabled()
    assert torch.get_autocast_gpu_dtype() is torch.float16
    assert torch.autocast("cuda")(product_dtype)() is torch.float16


def test_autocast_by_the_true_device_type(device):
    with torch.autocast(device.type, torch.float16):
        assert product_dtype() is torch.float16


@pytest.mark.parametrize("target", ["cpu"])
def test_bfloat16(device):
    with torch.autocast("cuda", torch.bfloat16):
        assert product_dtype() is torch.get_autocast_gpu_dtype() is torch.bfloat16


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
    optimizer, scaler = (
        torch.optim.Adam([weight], lr=0.5, fused=True, capturable=True),
        torch.amp.GradScaler(),
    )
    scaler.scale(weight).sum().backward()
    scaler.step(optimizer)
    assert weight.item() == pytest.approx(0.5)


def test_scaler_keeps_its_class_and_pickles(device):
    scaler = torch.cuda.amp.GradScaler(init_scale=8.0)
    copied = pickle.loads(pickle.dumps(scaler))
    assert isinstance(scaler, torch.cuda.amp.GradScaler) and type(copied) is type(scaler)
    assert copied.get_scale() == 8
    assert not torch.amp.GradScaler("cuda", enabled=False).is_enabled()
