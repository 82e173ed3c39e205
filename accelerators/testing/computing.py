"""The promises that need a device whose kernels run."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

from .interface import InterfaceContract, last_device


def _tied_model() -> nn.Sequential:
    first, last = nn.Linear(3, 3), nn.Linear(3, 3)
    last.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), last)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(inputs).square().sum().backward()
    optimizer.step()


class AcceleratorContract(InterfaceContract):
    """The whole contract. `name` is the backend's registered name."""

    def test_the_same_seed_gives_the_same_numbers(self, accelerator: Any) -> None:
        device = accelerator.device()

        def draw(seed: int, **options: Any) -> list[float]:
            accelerator.manual_seed(seed)
            return torch.randn(8, device=device, **options).tolist()

        assert draw(1) == draw(1) != draw(2)
        assert draw(1, generator=accelerator.generator(5)) == draw(2, generator=accelerator.generator(5))
        assert accelerator.generator(5).initial_seed() == 5

    def test_low_precision_holds_only_in_the_context_and_thread(self, accelerator: Any) -> None:
        x, elsewhere = torch.ones(2, 2, device=accelerator.device()), []
        with accelerator.autocast():
            assert (x @ x).dtype is torch.get_autocast_dtype(accelerator.device_type)
            thread = threading.Thread(target=lambda: elsewhere.append((x @ x).dtype))
            thread.start()
            thread.join()
        assert elsewhere == [torch.float32] == [(x @ x).dtype]

    def test_memory_follows_a_tensor(self, accelerator: Any) -> None:
        device, size = accelerator.device(), 64 * 10**6
        before = accelerator.memory(device)
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
        if before.allocated is None:
            assert accelerator.memory(device).peak is None
            return
        assert accelerator.memory(device).allocated - before.allocated == pytest.approx(size, rel=0.05)
        del tensor
        assert accelerator.memory(device).peak >= size > accelerator.memory(device).allocated
        accelerator.reset_peak_memory(device)
        assert accelerator.memory(device).peak < size

    def test_the_loss_falls_with_autocast_and_the_scaler(self, accelerator: Any) -> None:
        device = last_device(accelerator)
        accelerator.setup_device(device)
        for dtype in (None, "fastest", torch.float16):
            accelerator.manual_seed(0)
            model, x = torch.nn.Linear(4, 1).to(device), torch.randn(32, 4).to(device)
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), accelerator.grad_scaler(dtype)
            for _ in range(40):
                with accelerator.autocast(dtype):
                    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            accelerator.synchronize()
            with accelerator.inference_mode():
                assert model(torch.ones(4, device=device)).item() == pytest.approx(4, abs=0.1)

    def test_a_run_goes_on_after_a_move_as_it_would_have(self, accelerator: Any) -> None:
        def train(place: Any) -> torch.Tensor:
            torch.default_generator.manual_seed(0)
            model, inputs = _tied_model(), torch.randn(5, 3)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            _step(model, optimizer, inputs)
            _step(*place((model, optimizer, inputs)))
            assert model[0].weight is model[2].weight
            return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])

        assert torch.allclose(train(accelerator.to), train(lambda everything: everything), atol=1e-3)

    def test_to_reaches_every_tensor(self, accelerator: Any) -> None:
        device = last_device(accelerator)
        labels, (numbers,) = accelerator.to({"pair": (torch.arange(3), [torch.ones(3)])}, device)["pair"]
        assert (labels.device, numbers.device, labels.cpu().tolist()) == (device, device, [0, 1, 2])

    @pytest.mark.filterwarnings("ignore:.* has no torch.float64")
    def test_float64_is_kept_or_narrowed_as_the_properties_say(self, accelerator: Any) -> None:
        device = last_device(accelerator)
        if (is_supported := accelerator.properties(device).supports_float64) is not None:
            moved = accelerator.to(torch.ones(3, dtype=torch.float64), device)
            assert moved.dtype is (torch.float64 if is_supported else torch.float32)

    def test_a_saved_model_loads_on_the_cpu_still_tied(self, accelerator: Any, tmp_path: Path) -> None:
        model = _tied_model()
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        accelerator.save(accelerator.to(model).state_dict(), tmp_path / "model.pt")
        loaded = torch.load(tmp_path / "model.pt", weights_only=True)
        torch.testing.assert_close(dict(loaded), expected, rtol=0, atol=0)
        assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()

    def test_a_lone_process_gets_its_model_back_from_distribute(self, accelerator: Any) -> None:
        model = accelerator.to(_tied_model())
        assert accelerator.distribute(model, find_unused_parameters=True) is model
        with pytest.raises(TypeError, match="find_unused'"):
            accelerator.distribute(model, find_unused=True)

    def test_an_impossible_allocation_is_out_of_memory(self, accelerator: Any) -> None:
        with pytest.raises((RuntimeError, MemoryError)) as failure:
            torch.empty(2**50, dtype=torch.uint8, device=accelerator.device())
        assert accelerator.is_out_of_memory(failure.value)

    def test_a_fused_optimizer_works_where_it_is_promised(self, accelerator: Any) -> None:
        model, fused = accelerator.to(_tied_model()), bool(accelerator.properties().supports_fused_optimizer)
        before = model[0].bias.detach().cpu().clone()
        _step(
            model,
            torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused),
            accelerator.to(torch.ones(5, 3)),
        )
        assert not torch.equal(model[0].bias.cpu(), before)
