"""DirectML on the stand-ins. Each test starts in a process that has not imported torch_directml."""

import dataclasses
import json
import os
import sys
import threading
import types
from unittest import mock

import hostdevice
import pytest
import torch
from backend_fixtures import import_the_compiler
from hostdevice import GIB, Adapter
from plain_directml import PlainTorch
from torch.nn import functional

from anydevice.accelerators import (
    AcceleratorUnavailableError,
    DevicesUnavailableError,
    DirectMLAccelerator,
    device_utils,
    get_accelerator,
)
from anydevice.accelerators.directml import dxcore, package

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.in_child("directml_environment", prepare=import_the_compiler),
]


def directml(*adapters, **variables):
    if adapters:
        variables["HOSTDEVICE_ADAPTERS"] = json.dumps(list(map(dataclasses.asdict, adapters)))
    os.environ.update(variables)
    return get_accelerator("dml")


def test_adapters_are_described_by_clean_names_and_real_sizes():
    accelerator = directml()
    discrete, integrated = accelerator.properties(0), accelerator.properties(1)
    assert (discrete.name, discrete.total_memory) == ("Simulated Discrete GPU", 8 * GIB)
    assert (discrete.integrated, discrete.supports_float64) == (False, True)
    assert (integrated.name, integrated.total_memory) == ("Simulated Integrated GPU", 4 * GIB + 128 * 2**20)
    assert (integrated.integrated, integrated.supports_float64) == (True, False)


def test_the_discrete_adapter_wins_when_a_mask_puts_it_second():
    accelerator = directml(DML_VISIBLE_DEVICES="1,0,")
    assert accelerator.properties(0).integrated
    assert accelerator.device().index == 1 and accelerator.find_usable_devices(1) == [1]
    assert accelerator.properties().total_memory == 8 * GIB
    assert device_utils.get_preferred_device() == accelerator.device()


def test_choosing_a_device_starts_no_adapter():
    accelerator = directml()
    with mock.patch("torch_directml.device_name", autospec=True) as starts_adapter:
        assert accelerator.device().index == 0 and accelerator.find_usable_devices(1) == [0]
        device_utils.clean_memory()
    starts_adapter.assert_not_called()


def test_twins_are_told_apart_by_order():
    accelerator = directml(Adapter("Twin", GIB), Adapter("Twin", 2 * GIB))
    assert [accelerator.memory(index).total for index in (0, 1)] == [GIB, 2 * GIB]


def test_a_masked_twin_has_no_total_rather_than_the_wrong_one():
    memory = directml(Adapter("Twin", GIB), Adapter("Twin", 2 * GIB), DML_VISIBLE_DEVICES="1,").memory()
    assert (memory.total, memory.free, memory.allocated, memory.estimated) == (None, None, 0, False)


def test_without_dxcore_sizes_are_unknown():
    import torch_directml  # noqa: F401

    with mock.patch.object(dxcore, "library", return_value=None):
        accelerator = directml()
        assert accelerator.device().index == 0
        assert accelerator.memory().total is accelerator.properties().integrated is None
        with pytest.raises(DevicesUnavailableError, match="unknown"):
            accelerator.find_usable_devices(1, min_free="1G")


def test_memory_is_that_of_the_device_asked_for():
    accelerator = directml()
    tensor = torch.empty(2_500_000, dtype=torch.uint8, device=accelerator.device(1))
    memory = accelerator.memory(1)
    assert (memory.allocated, memory.reserved) == (tensor.nbytes, 3_000_000)
    assert (memory.free, memory.estimated) == (4 * GIB - tensor.nbytes, True)
    assert accelerator.memory(0).allocated == 0
    assert accelerator.find_usable_devices(min_free="6G") == [0]


def test_the_peak_includes_a_tensor_that_no_reading_saw():
    accelerator = directml()
    torch.empty(50 * 10**6, dtype=torch.uint8, device=accelerator.device())
    assert (accelerator.memory().allocated, accelerator.memory().peak) == (0, 50 * 10**6)


def test_without_tiles_use_is_unknown_not_zero():
    import torch_directml

    torch_directml.disable_tiled_resources(True)
    memory = directml().memory()
    assert (memory.allocated, memory.peak, memory.total) == (None, None, 8 * GIB)


def test_the_current_device_belongs_to_the_thread():
    accelerator, seen = directml(), []
    with accelerator.use_device(1):
        thread = threading.Thread(target=lambda: seen.append(accelerator.device().index))
        thread.start()
        thread.join()
        assert (seen, get_accelerator("directml").device().index) == ([0], 1)


def test_inference_mode_is_no_grad_here_and_real_on_the_cpu():
    with directml().inference_mode():
        assert not torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    with get_accelerator("cpu").inference_mode():
        assert torch.is_inference_mode_enabled()


def test_an_inference_mode_that_began_before_the_first_device_refuses_tensors():
    with torch.inference_mode():
        device = directml().select_device()
        with pytest.raises(RuntimeError, match="Call select_device first"):
            torch.ones(3).to(device)
    assert torch.is_grad_enabled() and torch.ones(3).to(device).cpu().tolist() == [1, 1, 1]


def test_a_generator_gives_the_cpus_numbers():
    accelerator = directml()
    drawn = torch.randn(4, device=accelerator.device(), generator=accelerator.generator(3))
    assert torch.equal(drawn.cpu(), torch.randn(4, generator=torch.Generator().manual_seed(3)))


def test_autocast_gives_each_kind_of_op_its_precision():
    accelerator = directml()
    x = torch.rand(2, 4, 4).to(accelerator.device())
    half, labels = x.half(), torch.zeros(4, dtype=torch.long).to(x.device)
    with accelerator.autocast():
        low = [x @ x, functional.linear(x, x[0]), functional.conv1d(x, x), torch.einsum("abc,abc", x, x)]
        low += [functional.scaled_dot_product_attention(x, half, x), half.relu(), half.addcmul(half, half)]
        low += [half.sum(dtype=torch.float16), half.softmax(-1, torch.float16), half.clone().exp_()]
        full = [half.softmax(-1), half.sum(), half**2, half.norm(), functional.layer_norm(half, [4], x[0, 0])]
        full += [functional.cross_entropy(half[0], labels), x[0, 0].dot(half[0, 0]), x.cpu() @ x.cpu()]
        untouched = [(x.double() @ x.double()).dtype, labels.sum().dtype]
    assert {each.dtype for each in low} == {torch.float16}
    assert {each.dtype for each in full} == {torch.float32}
    assert untouched == [torch.float64, torch.int64]


def test_bfloat16_is_refused_not_ignored():
    with pytest.raises(ValueError, match=r"directml cannot autocast to torch\.bfloat16.*float16"):
        directml().autocast(torch.bfloat16)


def test_auto_picks_directml_before_the_cpu():
    with mock.patch("anydevice.accelerators.cuda.CUDAAccelerator.suits_auto", return_value=False):
        assert get_accelerator().name() == get_accelerator("privateuseone:1").name() == "directml"


def test_no_adapter_names_the_mask():
    with pytest.raises(AcceleratorUnavailableError, match=r"no DirectX 12 adapter.*DML_VISIBLE_DEVICES"):
        directml(DML_VISIBLE_DEVICES="-1,")


def test_another_plugins_device_is_not_directml():
    hostdevice.install()
    assert not DirectMLAccelerator().owns("privateuseone:0")
    with pytest.raises(AcceleratorUnavailableError, match="Another torch plug-in"):
        get_accelerator("directml")
    assert "torch_directml" not in sys.modules


def test_an_import_that_raises_oserror_is_explained_and_passed_over_only_without_an_adapter():
    with open("torch_directml.py", "w") as file:
        file.write("raise OSError('libd3d12.so: cannot open shared object file')")
    sys.path.insert(0, os.getcwd())
    with pytest.raises(AcceleratorUnavailableError, match=r"libd3d12\.so.*graphics driver"):
        directml().select_device()  # With two adapters, the import waits until here.
    with pytest.raises(AcceleratorUnavailableError, match=r"libd3d12\.so.*graphics driver"):
        directml()
    with pytest.raises(AcceleratorUnavailableError, match=r"libd3d12\.so.*ANYDEVICE_ACCELERATOR=cpu"):
        get_accelerator()
    package.load.cache_clear()
    with mock.patch.object(dxcore, "hardware_adapters", return_value=()):
        assert get_accelerator().name() == "cpu"


def test_a_count_that_raises_is_explained():
    failing = mock.Mock(side_effect=RuntimeError("no factory"))
    sys.modules["torch_directml"] = types.SimpleNamespace(device_count=failing)
    assert "no factory" in DirectMLAccelerator.unavailable_reason()
    assert DirectMLAccelerator.auto_device_count() == 0


def test_a_backward_before_the_import_is_explained_and_survived():
    torch.ones(1, requires_grad=True).sum().backward()
    accelerator = directml()
    with pytest.warns(UserWarning, match=r"backward\(\) ran before torch-directml"):
        model = accelerator.to(torch.nn.Linear(3, 1))
    model(accelerator.to(torch.ones(3))).sum().backward()
    assert model.weight.grad.cpu().tolist() == [[1, 1, 1]]


def test_compile_returns_the_model_with_one_warning():
    accelerator, model = directml(), torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="uncompiled on directml") as seen:
        assert accelerator.compile(model) is accelerator.compile(model, backend="eager") is model
    assert len(seen) == 1


def test_several_ranks_are_refused_and_a_model_left_behind_too():
    accelerator, model = directml(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2"), torch.nn.Linear(1, 1)
    assert accelerator.select_device().index == 1
    with pytest.raises(ValueError, match="Move it first"):
        accelerator.distribute(model)
    with pytest.raises(RuntimeError, match=r"gloo cannot exchange directml tensors.*Start one process"):
        accelerator.distribute(accelerator.to(model))


class TestPlainTorch(PlainTorch):
    pass


def test_channels_last_trains():
    device = directml().select_device()
    layer = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last).to(device)
    layer(torch.ones(1, 2, 3, 3, device=device)).sum().backward()
    assert layer.weight.grad.cpu().unique().tolist() == [4]
