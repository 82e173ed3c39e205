"""Plain torch code on a DirectML device, as tests for the stand-in and for the real package under Wine.

They need two adapters. Sizes are odd and dtypes float32, which Wine's shaders need.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from anydevice import get_accelerator


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


def assign(y):
    y[1, 2:] = y[0, :3] * 3


WRITES = {
    "slice": lambda y: y[2:].mul_(3),
    "row and slice": lambda y: y[1, 2:].mul_(3),
    "column": lambda y: y.t()[2].mul_(3),
    "diagonal": lambda y: y.diagonal(1).mul_(3),
    "narrow": lambda y: y.narrow(0, 2, 1).mul_(3),
    "assignment": assign,
}


def tensor_like(x, values):
    return torch.tensor(values).to(x.device)


def image(x):
    return x[None, None]


def negative_log_loss(x, targets, **options):
    return functional.nll_loss(x, tensor_like(x, targets), **options)


def padded_with(x, *values):
    return torch.cat([functional.pad(x, (1, 1), value=value) for value in values])


# Each takes a tensor of 3 by 5. On nearly all, the bare package crashes or differs from the CPU.
CALLS = {
    "an empty slice": lambda x: torch.cat([x[0, 2:2], x[1], x[2, 5:]]),
    "a mask that selects": lambda x: x.detach()[x > 12],
    "nonzero": lambda x: (x > 12).nonzero(),
    "the sum of nothing": lambda x: x.detach()[x > 99].sum(),
    "sums of no rows": lambda x: x.detach()[:0].sum(0),
    "the mean of nothing": lambda x: x.detach()[:0].mean(),
    "the product of nothing": lambda x: x.detach()[:0].prod(),
    "all of nothing": lambda x: (x > 0)[:0].all(),
    "times a mask": lambda x: x * (x > 7),
    "a mask times": lambda x: (x > 7) * 2.5,
    "times a mask in place": lambda x: x.clone().mul_(x > 7),
    "a mask times a mask": lambda x: (x > 7) * (x > 9),
    "a negative norm": lambda x: torch.linalg.vector_norm(x.detach(), -1),
    "a cubic norm": lambda x: x.detach().norm(3),
    "gather from the last axis": lambda x: x.gather(-1, tensor_like(x, [[4], [0], [2]])),
    "gather twice": lambda x: x.gather(1, tensor_like(x, [[4, 4, 1]] * 3)),
    "sort": lambda x: x.sort(descending=True).values,
    "max": lambda x: x.max(-1).values,
    "median": lambda x: x.median(0, keepdim=True).values,
    "tril": lambda x: image(x).tril(),
    "trace": lambda x: x.trace(),
    "flip": lambda x: x.flip(-1),
    "eye": lambda x: torch.eye(3, 5, device=x.device),
    "var": lambda x: x.detach().var(correction=0, keepdim=True),
    "masked_select": lambda x: x[0].masked_select(x > 7),
    "unreduced squares": lambda x: functional.mse_loss(x, torch.zeros_like(x), reduction="none"),
    "unreduced classes": lambda x: negative_log_loss(x, [0, 4, 2], reduction="none"),
    "an ignored class": lambda x: negative_log_loss(x.repeat(1, 21), [0, -100, 2]),
    "constant padding": lambda x: padded_with(x, 2.0, -100.0),
    "no padding": lambda x: functional.pad(x, (0, 0)),
    "reflection": lambda x: functional.pad(image(x), (0, 2, 0, 0), "reflect"),
    "replication": lambda x: functional.pad(image(x), (-1, 1, 0, 0), "replicate"),
    "bilinear": lambda x: functional.interpolate(image(x), size=(5, 7), mode="bilinear"),
    "nearest": lambda x: functional.interpolate(image(x), scale_factor=1.7),
    "adaptive pooling": lambda x: functional.adaptive_avg_pool2d(image(x), (1, 3)),
    "average pooling": lambda x: functional.avg_pool2d(image(x), (1, 2), ceil_mode=True),
    "plain max pooling": lambda x: functional.max_pool2d(image(x), (1, 3), 1),
    "max pooling in a row": lambda x: functional.max_pool1d(x[None], 3, 1),
    "max pooling": lambda x: functional.max_pool2d(image(x), (1, 2), ceil_mode=True),
    "pooling's indices": lambda x: functional.max_pool2d(x[None, :, None], (1, 5), return_indices=True)[1],
    "output padding": lambda x: functional.conv_transpose2d(image(x), image(x), None, 2, 1, 1),
    "a strided bias": lambda x: functional.conv2d(image(x), x[:, None, None], x[:, 1]),
    "a strided gradient": lambda x: functional.hardsigmoid(x.t() - 7.5),
    "softmax's strided gradient": lambda x: (x / 8).softmax(1).t() + (x / 8).log_softmax(1).t(),
}


class PlainTorch:
    @pytest.fixture
    def device(self):
        return get_accelerator("directml:0").select_device()

    @pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
    def test_a_call_gives_the_cpus_numbers_and_gradients_and_keeps_its_input(self, device, call):
        def outcome(device):
            x = counting(3, 5).to(device).requires_grad_()
            y = call(x)
            assert y.device == x.device
            if y.requires_grad:
                y.backward(counting(*y.shape).to(device))
            return y.detach().cpu(), x.detach().cpu(), None if x.grad is None else x.grad.cpu()

        torch.testing.assert_close(outcome(device), outcome("cpu"), equal_nan=True)

    def test_so_do_the_calls_under_inference_mode(self, device):
        def results(device):
            with torch.inference_mode():
                return {name: call(counting(3, 5).to(device)).cpu() for name, call in CALLS.items()}

        torch.testing.assert_close(results(device), results("cpu"), equal_nan=True)

    def test_a_layer_runs_under_inference_mode_and_records_no_gradients(self, device):
        layer, x = nn.Linear(3, 1).to(device), counting(1, 3).to(device)
        with torch.inference_mode():
            assert not layer(x).requires_grad
            with torch.inference_mode(False):
                assert layer(x).requires_grad
            assert not layer(x).requires_grad
        assert not torch.inference_mode()(layer.forward)(x).requires_grad
        assert layer(x).requires_grad

    @pytest.mark.parametrize("name", ["reflection", "output padding", "pooling's indices"])
    def test_a_corrected_call_takes_float16(self, device, name):
        expected = CALLS[name](counting(3, 5))
        result = CALLS[name](counting(3, 5).half().to(device)).cpu()
        torch.testing.assert_close(result, expected.half() if expected.is_floating_point() else expected)

    def test_a_corrected_call_refuses_an_input_that_was_left_on_the_cpu(self, device):
        with pytest.raises(RuntimeError):
            functional.mse_loss(counting(3), counting(3).to(device), reduction="none")

    def test_a_copy_of_another_shape_is_refused(self, device):
        with pytest.raises(RuntimeError):
            torch.zeros(15).to(device).copy_(counting(3, 5))

    def test_a_copy_into_a_cpu_tensor_writes_to_it(self, device):
        x, part, whole = counting(3).to(device), torch.zeros(5), nn.Parameter(torch.zeros(3, 3))
        part[:3] = x
        whole.data.copy_(x)
        assert (part.tolist(), whole.tolist()) == ([1, 2, 3, 0, 0], [[1, 2, 3]] * 3)

    def test_a_copy_to_the_cpu_casts(self, device):
        x = (counting(3) + 0.5).to(device)
        made = x.to("cpu", torch.int64), x.type(torch.LongTensor), torch.zeros(3, dtype=torch.int64).copy_(x)
        assert [(each.dtype, each.tolist()) for each in made] == [(torch.int64, [1, 2, 3])] * 3
        assert x.to("cpu", torch.bfloat16).dtype is torch.bfloat16

    def test_a_copy_from_the_cpu_broadcasts_and_follows_strides(self, device):
        def filled(device):
            rows, columns, turned = (torch.zeros(3, 5).to(device) for _ in range(3))
            rows.copy_(counting(5))
            columns[:, 1] = counting(3)
            turned.t().copy_(counting(5, 3))
            return [each.cpu().tolist() for each in (rows, columns, turned, turned[1:, 2:], turned.t())]

        assert filled(device) == filled("cpu")

    def test_a_copy_between_adapters_keeps_its_values(self, device):
        other = get_accelerator("directml").device(1)
        assert counting(3).to(device).to(other).cpu().tolist() == [1, 2, 3]
        assert torch.zeros(3).to(other).copy_(counting(3).to(device)).cpu().tolist() == [1, 2, 3]

    @pytest.mark.skipif(hasattr(torch, "accelerator"), reason="torch-directml's torch has no streams to join")
    def test_gradients_cross_between_adapters(self, device):
        x, other = counting(3).to(device).requires_grad_(), get_accelerator("directml").device(1)
        x.to(other).backward(counting(3).to(other))
        assert x.grad.cpu().tolist() == [1, 2, 3]

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
    def test_a_move_in_a_missing_dtype_raises_and_does_not_abort(self, device, dtype):
        with pytest.raises(TypeError, match=f"directml has no {dtype}"):
            torch.ones(3, dtype=dtype).to(device)

    def test_so_does_a_complex_view(self, device):
        with pytest.raises(TypeError, match=r"directml has no torch\.complex64"):
            torch.view_as_complex(counting(3, 2).to(device))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
    def test_so_does_a_factory(self, device, dtype):
        for make in (torch.empty, torch.zeros, torch.ones, torch.randn, torch.eye):
            with pytest.raises(TypeError, match=f"directml has no {dtype}"):
                make(3, dtype=dtype, device=device)
        x = torch.ones(3, 1, 5, device=device)
        likes = partial(torch.zeros_like, x), partial(torch.ones_like, x), partial(x.new_ones, 3)
        for make in (*likes, partial(torch.full, [3], 2), partial(nn.Linear, 3, 3)):
            with pytest.raises(TypeError, match=f"directml has no {dtype}"):
                make(dtype=dtype, device=device)
        filled = torch.full([3], 2.5, device=device), torch.ones_like(x[0, 0])
        assert [each.cpu().tolist() for each in filled] == [[2.5] * 3, [1] * 5]
        assert (x.stride(), torch.zeros_like(x, dtype=dtype, device="cpu").dtype) == ((5, 5, 1), dtype)

    def test_channels_last_is_left_behind(self, device):
        layer = nn.Conv2d(3, 3, 3).to(memory_format=torch.channels_last).to(device)
        images = counting(1, 3, 3, 3).contiguous(memory_format=torch.channels_last).to(device)
        assert layer.weight.is_contiguous() and images.is_contiguous()
        assert images.cpu().equal(counting(1, 3, 3, 3))

    @pytest.mark.parametrize("scripted", [False, True], ids=["plain", "scripted"])
    def test_a_moved_model_keeps_its_ties_and_its_optimizer(self, device, scripted):
        if scripted and not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")

        def trained(device):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
            model[2].weight = model[0].weight
            model = torch.jit.script(model) if scripted else model
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
            model.to(device)(counting(5, 3).to(device)).sum().backward()
            optimizer.step()
            return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

        torch.testing.assert_close(trained(device), trained("cpu"))

    @pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
    def test_a_write_to_a_view_gives_the_cpus_gradients_in_any_thread(self, device, write):
        def gradient(device):
            x = counting(3, 5).to(device).requires_grad_()
            write(y := x * 1)
            y.backward(counting(3, 5).to(device))
            return x.grad.cpu().tolist()

        with ThreadPoolExecutor() as pool:
            assert pool.submit(gradient, device).result() == gradient("cpu")

    def test_an_offset_that_would_count_from_elsewhere_is_refused(self, device):
        row = counting(3, 5).to(device)[1]
        for as_strided in (torch.as_strided, torch.Tensor.as_strided, torch.Tensor.as_strided_):
            with pytest.raises(NotImplementedError, match="Slice the tensor first"):
                as_strided(row, [3], [1], 2)
        assert row[2:].as_strided([3], [1]).cpu().tolist() == [8, 9, 10]
        assert torch.as_strided(counting(5), [3], [1], storage_offset=2).tolist() == [3, 4, 5]

    def test_repeat_and_unfold(self, device):
        row = counting(3, 5).to(device)[1]
        assert row.repeat(3).cpu().tolist() == [6, 7, 8, 9, 10] * 3
        assert row.unfold(0, 3, 1).cpu().tolist() == [[6, 7, 8], [7, 8, 9], [8, 9, 10]]
