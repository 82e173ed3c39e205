"""Checks that hold on the real torch-directml, and so must hold on its stand-in: python parity.py

They run on whichever `torch_directml` can be imported. Wine's shaders serve only float32 and odd sizes.
"""

import copy
import io
import json
import multiprocessing
import os
import sys
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional

DEVICE = torch.device("privateuseone", 0)
ADAPTERS = [{"name": f"GPU {index}", "memory": 2**30} for index in range(3)]

# The adapters that each DML_VISIBLE_DEVICES leaves, in order.
MASKS = {"2,0,1": [2, 0], "1": [0, 1, 2], "7,x, 1,01,0,": [1, 0], "-1,": []}

FATAL = [
    "torch.ones(3, dtype=torch.bfloat16).to(DEVICE)",
    "torch.ones(3, dtype=torch.complex64).to(DEVICE)",
    "torch.empty(3, dtype=torch.float8_e5m2, device=DEVICE)",
    "torch.empty(0, device=DEVICE).set_(counting(3))",
    "torch.UntypedStorage(3, device=DEVICE)",
]


def counting(*shape):
    """Return 1, 2, 3 and so on, on the device."""
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape).to(DEVICE)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def check_the_package():
    import torch_directml as dml

    assert (dml.device_count(), dml.default_device(), dml.device()) == (3, 0, DEVICE)
    assert (dml.device_name(0), dml.device_name(3)) == ("GPU 0\0", "")
    with pytest.raises(Exception, match="Invalid device_id") as refusal:
        dml.device(3)
    assert refusal.type is Exception
    assert torch.privateuseone.get_amp_supported_dtype() == [torch.float16]
    for name in ("synchronize", "empty_cache", "current_device", "set_device", "get_rng_state"):
        assert not hasattr(torch.privateuseone, name) and not hasattr(dml, name)
    assert not hasattr(torch.Tensor, "privateuseone")


def check_tensors_have_no_storage():
    tensor = counting(3)
    for each in (tensor, tensor[1:], tensor.detach(), tensor + 1, nn.Parameter(tensor)):
        for needs_storage in (each.untyped_storage, each.is_shared, each.share_memory_):
            with pytest.raises(NotImplementedError, match="Cannot access storage of OpaqueTensorImpl"):
                needs_storage()
        with pytest.raises(RuntimeError, match="doesn't have storage"):
            each.data_ptr()
    with pytest.raises(NotImplementedError, match="Cannot access storage"):
        tensor.view(torch.int32)
    assert not tensor.is_set_to(tensor)
    assert torch.ones(3).untyped_storage().privateuseone(0).device.type == "cpu"


def check_views_alias_their_base():
    tensor = counting(3, 3)
    tensor.t()[1].mul_(2)
    tensor.detach()[2].add_(1)
    tensor.data.view(9)[0].zero_()
    assert tensor.cpu().tolist() == [[0, 4, 3], [4, 10, 6], [8, 17, 10]]
    assert tensor.t_().unsqueeze_(0).cpu().tolist() == [[[0, 4, 8], [4, 10, 17], [3, 6, 10]]]


def check_data_is_replaced_only_on_the_device():
    tensor = counting(3)
    tensor.data = counting(5)
    assert tensor.cpu().tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(3).data = tensor


def check_moving_a_module_unties_its_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.to(DEVICE)
    assert model[1].weight is not model[0].weight


def check_copies_and_checkpoints():
    tensor = counting(3)
    assert copy.deepcopy(tensor).device == DEVICE
    first, second = torch.load(saved([tensor, tensor.detach()]), weights_only=False)
    first.add_(1)
    assert (second.device, second.cpu().tolist()) == (DEVICE, [1, 2, 3]), "saving keeps no aliases"
    assert torch.load(saved(tensor), map_location="cpu", weights_only=False).tolist() == [1, 2, 3]
    with pytest.raises(TypeError, match="not supported between"):
        torch.load(saved(torch.ones(3)), map_location=DEVICE, weights_only=True)
    if torch.__version__ < "2.5":  # The torch of the real package, which saves such tensors through numpy.
        with pytest.raises(Exception, match="Weights only load failed"):
            torch.load(saved(tensor), weights_only=True)


def check_casts_happen_only_on_the_way_to_the_device():
    assert torch.ones(3, dtype=torch.bfloat16).to(DEVICE, torch.float32).cpu().tolist() == [1, 1, 1]
    for dtype in (torch.bfloat16, torch.float64, torch.int64):
        assert counting(3).to("cpu", dtype).dtype == torch.float32
        assert torch.zeros(3, dtype=dtype).copy_(counting(3)).dtype == torch.float32


def check_devices_do_not_mix():
    tensor = counting(3)
    for other in (torch.ones(3), torch.ones(3, device="privateuseone"), tensor.new(3)):
        with pytest.raises(RuntimeError, match="same device"):
            tensor + other
    assert (torch.tensor(1.0) + tensor).device == DEVICE
    assert tensor[torch.tensor([1])].cpu().tolist() == [2]


def check_what_is_refused():
    with pytest.raises(RuntimeError, match="must be Contiguous"):
        counting(1, 3, 3, 3).to(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="must match the size"):
        counting(3).resize_(5)
    with pytest.raises(RuntimeError, match="'pin_memory' argument is incompatible"):
        torch.empty(3, device=DEVICE, pin_memory=True)
    with pytest.raises(RuntimeError, match="doesn't support create a new Stream"):
        torch.Stream(DEVICE)
    with pytest.raises(RuntimeError, match="doesn't support events"):
        torch.Event(DEVICE).record()
    with pytest.raises(NotImplementedError), torch.autocast("privateuseone"):
        counting(3, 3) @ counting(3, 3)


def check_fused_optimizers_are_refused():
    weight = nn.Parameter(counting(3))
    weight.grad = counting(3)
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        with pytest.raises(NotImplementedError):
            optimizer([weight], fused=True).step()


def check_inference_mode_cannot_view_an_ordinary_tensor():
    layer = nn.Linear(3, 3).to(DEVICE)
    with torch.inference_mode():
        assert counting(3)[1:].is_inference()
        with pytest.raises(RuntimeError, match="Cannot set version_counter"):
            layer(counting(3))


def check_no_back_end_compiles():
    with pytest.raises(Exception, match="Cannot access storage"):
        torch.compile(lambda tensor: tensor + 1, backend="eager")(counting(3))


def check_random_numbers_are_the_cpus():
    generator = torch.Generator(DEVICE).manual_seed(1)
    assert generator.device.type == "cpu"
    drawn = torch.randn(3, device=DEVICE, generator=generator)
    assert torch.equal(drawn.cpu(), torch.randn(3, generator=generator.manual_seed(1)))


def check_batch_norm_updates_its_running_statistics():
    def statistics(device):
        mean, variance, weight, bias = (torch.ones(3).to(device) for _ in range(4))
        functional.batch_norm(counting(3, 3, 3, 3).to(device), mean, variance, weight, bias, training=True)
        return mean.cpu(), variance.cpu()

    torch.testing.assert_close(statistics(DEVICE), statistics("cpu"))


def check_training_gives_the_cpus_result():
    def trained(device):
        torch.manual_seed(0)
        layer = nn.Linear(3, 3).to(device)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(counting(3).to(device)).sum().backward()
            optimizer.step()
        return layer.weight.detach().cpu()

    torch.testing.assert_close(trained(DEVICE), trained("cpu"))


def check_a_copy_to_the_cpu_rebinds_its_target():
    base = torch.zeros(5)
    view = base[1:4]
    view.copy_(counting(3))
    assert (view.tolist(), base.tolist()) == ([1, 2, 3], [0, 0, 0, 0, 0])
    assert torch.zeros(3, 3).copy_(counting(3)).shape == (3,)


# Keep this last: under Wine, the first adapter is unusable afterwards.
def check_a_copy_between_adapters_gives_zeros():
    assert counting(3).to("privateuseone:1").cpu().tolist() == [0, 0, 0]


def run_checks():
    import torch_directml  # noqa: F401

    failed = False
    for check in [value for name, value in globals().items() if name.startswith("check_")]:
        try:
            check()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            failed = True
    sys.exit(failed)


def expect_adapters(mask, expected):
    os.environ["DML_VISIBLE_DEVICES"] = mask
    import torch_directml as dml

    found = [dml.device_name(index) for index in range(dml.device_count())]
    assert found == [f"GPU {index}\0" for index in expected], found


def evaluate(expression):
    import torch_directml  # noqa: F401

    eval(expression)


def status_of(function, *arguments):
    """Run it in a process that has not imported torch_directml. A fork spares importing torch again."""
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    child = context.Process(target=function, args=arguments)
    child.start()
    child.join()
    print(function.__name__, *arguments, "ended with", child.exitcode, flush=True)
    return child.exitcode


def main():
    os.environ.pop("DML_VISIBLE_DEVICES", None)
    os.environ["HOSTDEVICE_ADAPTERS"] = json.dumps(ADAPTERS)  # Under Wine too, DXCore is the stand-in.
    failures = ["a check failed"] if status_of(run_checks) else []
    for mask, expected in MASKS.items():
        if status_of(expect_adapters, mask, expected):
            failures.append(f"the mask {mask!r} did not leave {expected}")
    for expression in FATAL:
        if status_of(evaluate, expression) in (0, 1):  # 1 is an exception.
            failures.append(f"{expression} did not end the process")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
