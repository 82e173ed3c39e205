"""What every backend promises. `compute_*` checks need a device whose kernels really run."""

import pickle
import threading

import numpy
import pytest
import torch

from anydevice.accelerators import Accelerator, DevicesUnavailableError, get_accelerator


def prepare(name):
    return (get_accelerator(name),)


def last_device(accelerator):
    return accelerator.device(accelerator.auto_device_count() - 1)


def check_the_class_describes_the_backend(accelerator):
    backend = type(accelerator)
    assert issubclass(backend, Accelerator)
    assert backend.is_available() and backend.unavailable_reason() is None
    assert type(get_accelerator(f" {backend.name().upper()} ")) is backend
    devices = backend.get_parallel_devices(backend.parse_devices("auto"))
    assert [device.type for device in devices] == [backend.device_type] * backend.auto_device_count()
    assert accelerator.distributed_backend in {"xccl", *torch.distributed.Backend.backend_list}


def check_selections_mean_what_they_do_in_lightning(accelerator):
    assert accelerator.parse_devices("1") == accelerator.parse_devices(1) == accelerator.parse_devices("0,")
    assert accelerator.parse_devices("-1") == accelerator.parse_devices(-1)
    with pytest.raises(ValueError, match=r"\[0\]"):
        accelerator.parse_devices(0)
    with pytest.raises(TypeError):
        accelerator.parse_devices(True)


def check_every_spelling_of_a_device(accelerator):
    device = last_device(accelerator)
    index = device.index or 0
    for _ in range(2):  # Cold, then cached.
        for spelling in (index, device, str(device), f" {accelerator.name().upper()}:{index} "):
            assert accelerator.device(spelling) == device
    assert accelerator.owns(device) and not accelerator.owns("meta")
    assert get_accelerator(device).device() == device
    assert type(accelerator)(index).device() == device


def check_bad_devices_are_refused(accelerator):
    accelerator.device(0)
    for bad in (False, 0.0, [0]):
        with pytest.raises(TypeError):
            accelerator.device(bad)
    for bad in (-1, "meta", f"{accelerator.name()}:x"):
        with pytest.raises(ValueError):
            accelerator.device(bad)
    with pytest.raises(ValueError, match="meta"):
        accelerator.setup_device(torch.device("meta"))
    if accelerator.device_type != "cpu":
        with pytest.raises(ValueError, match=f"no {accelerator.name()}:99"):
            accelerator.device(99)


def check_use_device_nests_and_survives_errors(accelerator):
    first, last = accelerator.device(0), last_device(accelerator)
    with accelerator.use_device(last) as entered:
        assert entered == last == accelerator.current_device() == accelerator.device(accelerator.device_type)
        with pytest.raises(KeyError), accelerator.use_device(first):
            assert accelerator.device() == first == accelerator.device(accelerator.device_type)
            raise KeyError
        assert accelerator.current_device() == last
    assert accelerator.current_device() == first


def check_setup_device_makes_it_current(accelerator):
    accelerator.setup_device(last_device(accelerator))
    assert accelerator.current_device() == accelerator.local_device() == last_device(accelerator)
    accelerator.teardown()


def check_finding_devices(accelerator):
    assert accelerator.find_usable_devices(0) == []
    (index,) = accelerator.find_usable_devices(1, allow_busy=True, hold=0)
    assert accelerator.owns(accelerator.device(index))
    with pytest.raises(DevicesUnavailableError):
        accelerator.find_usable_devices(1, min_free="900T", timeout=None)
    with pytest.raises(TypeError):
        accelerator.find_usable_devices("1")


def check_figures_are_consistent_or_unknown(accelerator):
    device = last_device(accelerator)
    memory, properties = accelerator.memory(device), accelerator.properties(device)
    known = {name: value for name, value in vars(memory).items() if name != "estimated" and value is not None}
    assert all(type(value) is int and value >= 0 for value in known.values())
    assert memory.free is None or memory.free <= memory.total
    assert properties.name is None or (properties.name.isprintable() and properties.name.strip())
    assert {f"memory.{name}" for name in known} <= accelerator.get_device_stats(device).keys()


def check_housekeeping_keeps_the_current_device(accelerator):
    before = accelerator.current_device()
    for _ in range(2):  # Before the device has started, and after.
        for call in (accelerator.synchronize, accelerator.empty_cache, accelerator.reset_peak_memory):
            assert call() is None and call(last_device(accelerator)) is None
        accelerator.memory(last_device(accelerator))
    assert accelerator.current_device() == before


def check_random_state_follows_the_seed(accelerator):
    accelerator.manual_seed(1)
    first = accelerator.get_rng_state()
    accelerator.manual_seed(numpy.int64(2))
    assert not torch.equal(accelerator.get_rng_state(), first)
    accelerator.set_rng_state(first)
    assert torch.equal(accelerator.get_rng_state(), first)


def check_the_scaler_is_active_only_for_float16(accelerator):
    assert not accelerator.grad_scaler(torch.float32).is_enabled()
    if accelerator.name() == "mps" and torch.__version__ < "2.5":
        return  # It has no autocast.
    with accelerator.autocast():
        assert torch.is_autocast_enabled(accelerator.device_type)
        dtype = torch.get_autocast_dtype(accelerator.device_type)
        with accelerator.autocast(torch.float32):
            assert not torch.is_autocast_enabled(accelerator.device_type)
    assert dtype is (torch.bfloat16 if accelerator.properties().supports_bfloat16 else torch.float16)
    assert accelerator.grad_scaler().is_enabled() == (dtype is torch.float16)
    assert accelerator.grad_scaler(torch.float16).is_enabled()


def check_bad_dtypes_are_refused(accelerator):
    with pytest.raises(ValueError, match="float64"):
        accelerator.autocast(torch.float64)
    with pytest.raises(TypeError, match=r"torch\.float16"):
        accelerator.grad_scaler("float16")


def check_inference_mode_records_no_gradients(accelerator):
    with accelerator.inference_mode():
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()


def check_it_can_be_sent_to_a_spawned_process(accelerator):
    fixed = get_accelerator(last_device(accelerator))
    fixed.synchronize()
    assert pickle.loads(pickle.dumps(fixed)).device() == last_device(accelerator)


def compute_the_same_numbers_from_the_same_seed(accelerator):
    device = accelerator.device()

    def draw(seed, **options):
        accelerator.manual_seed(seed)
        return torch.randn(8, device=device, **options).tolist()

    assert draw(1) == draw(1) != draw(2)
    assert draw(1, generator=accelerator.generator(5)) == draw(2, generator=accelerator.generator(5))
    assert accelerator.generator(numpy.int64(5)).initial_seed() == 5


def compute_in_low_precision_only_in_the_context_and_thread(accelerator):
    x, elsewhere = torch.ones(2, 2, device=accelerator.device()), []
    with accelerator.autocast():
        assert (x @ x).dtype is torch.get_autocast_dtype(accelerator.device_type)
        thread = threading.Thread(target=lambda: elsewhere.append((x @ x).dtype))
        thread.start()
        thread.join()
    assert elsewhere == [torch.float32] == [(x @ x).dtype]


def compute_memory_that_follows_a_tensor(accelerator):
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


def compute_a_falling_loss_with_autocast_and_the_scaler(accelerator):
    device = last_device(accelerator)
    accelerator.setup_device(device)
    for dtype in (None, torch.float16):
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
