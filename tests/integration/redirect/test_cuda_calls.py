import copy
import importlib
import os
import pickle

import pytest
import torch
from redirect_targets import on_every_target
from torch.utils.checkpoint import checkpoint

from anydevice.accelerators import get_accelerator, redirect_cuda

pytestmark = pytest.mark.every_torch
MIB = 2**20


@on_every_target
def test_figures_are_the_devices_own(device, accelerator):
    truth = accelerator.properties(0)
    assert torch.cuda.is_available() and torch.cuda.is_initialized()
    assert torch.cuda.device_count() == accelerator.auto_device_count()
    for spelling in (None, 0, "cuda", torch.device("cuda:0"), device):
        properties = torch.cuda.get_device_properties(spelling)
        assert (properties.name, properties.total_memory) == (truth.name, truth.total_memory)
        assert torch.cuda.get_device_name(spelling) == truth.name
        assert torch.cuda.get_device_capability(spelling) == (0, 0)
        torch.cuda.synchronize(spelling)
    assert properties.multi_processor_count * 2 > 0 and properties.pci_bus_id is None
    assert copy.deepcopy(properties) == properties
    assert torch.cuda.is_bf16_supported() == truth.supports_bfloat16
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == truth.total_memory


@pytest.mark.parametrize("target", ["directml"])
def test_discrete_gpu_is_cuda_0(device):
    assert [torch.cuda.get_device_name(index) for index in (0, 2)] == ["Large GPU", "Integrated GPU"]


@on_every_target
def test_memory_follows_tensors(device):
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    block = torch.ones(100 * MIB, dtype=torch.uint8, device="cuda")
    views = [block[1:], block[2:]]
    assert torch.cuda.memory.memory_allocated() - start == pytest.approx(100 * MIB, abs=10 * MIB)
    del block, views
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.current"] < start + 10 * MIB
    assert torch.cuda.max_memory_reserved() >= torch.cuda.max_memory_allocated() >= start + 90 * MIB
    assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] >= start + 90 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() < start + 10 * MIB
    with pytest.warns(UserWarning, match="has no effect"):
        torch.cuda.set_per_process_memory_fraction(0.5)


@pytest.mark.parametrize("target", ["directml"])
def test_tensors_are_counted_where_the_device_keeps_no_account(target):
    import torch_directml

    torch_directml.disable_tiled_resources(True)
    with redirect_cuda(target):
        block = torch.ones(MIB, device="cuda")
        view = block[1:]
        assert get_accelerator(target).memory().allocated is None
        assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 4 * MIB
        del block, view
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 4 * MIB)


@pytest.mark.parametrize("target", ["cpu", "xpu"])
def test_the_peak_includes_a_temporary(device):
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    torch.ones(100 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() - start == pytest.approx(100 * MIB, abs=10 * MIB)


@on_every_target
def test_versions_can_be_parsed(target):
    truth = torch.version.cuda
    with redirect_cuda(target):
        assert int(torch.version.cuda.split(".")[0]) >= 11 and torch.backends.cudnn.version() >= 7000
        assert eval("torch.version.cuda", {"torch": torch, "__name__": "torch.utils"}) == truth
    assert torch.version.cuda == truth


@pytest.mark.parametrize("target", ["directml", "xpu"])
@pytest.mark.parametrize(("mask", "indices"), [("1", [1]), ("1, 0", [1, 0]), ("1,-1,0", [1]), ("0,7", None)])
def test_the_mask_chooses_among_the_targets_devices(target, accelerator, monkeypatch, mask, indices):
    indices = indices or list(range(accelerator.auto_device_count()))
    with redirect_cuda(target):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)  # Scripts set it after they import torch.
        assert torch.cuda.device_count() == len(indices)
        assert torch.ones(1).cuda().device.index == indices[0] and torch.cuda.current_device() == 0
        made = [torch.ones(1, device=ordinal) for ordinal in range(len(indices))]
        assert [(each.get_device(), each.device.index) for each in made] == list(enumerate(indices))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")  # Too late, as on CUDA.
        assert torch.cuda.device_count() == len(indices)


@on_every_target
def test_the_mask_can_hide_every_device(target, monkeypatch):
    with redirect_cuda(target):
        for mask in ("-1", "", " -1,0"):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
            assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)
            torch.cuda.manual_seed_all(1), torch.cuda.manual_seed(1), torch.cuda.empty_cache()
            assert torch.nn.DataParallel(torch.nn.Identity())(torch.ones(1)).device.type == "cpu"
            with pytest.raises(RuntimeError, match=r"No CUDA GPUs.*CUDA_VISIBLE_DEVICES"):
                torch.ones(1).cuda()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
        assert torch.cuda.is_available() and torch.ones(1).cuda().is_cuda


def test_harmless_queries_are_answered(device):
    stats = torch.cuda.memory_stats()
    assert (stats["num_alloc_retries"], stats["num_ooms"], stats["segment.all.peak"]) == (0, 0, None)
    with pytest.raises(KeyError):
        stats["misspelt"]
    assert torch.cuda.get_allocator_backend() == "native"
    assert torch.cuda.utilization() is torch.cuda.temperature(0) is None
    torch.cuda.set_sync_debug_mode("default")
    with pytest.warns(UserWarning, match="has no effect"):
        torch.cuda.set_sync_debug_mode("error")
    assert torch.cuda.get_sync_debug_mode() == 0
    called = []
    torch.cuda._lazy_init()
    torch.cuda._lazy_call(lambda: called.append(True))
    assert called


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_legacy_storages(device):
    storage = torch.cuda.FloatStorage([1, 2])
    assert storage.tolist() == [1, 2] and storage.is_cuda
    assert isinstance(storage, torch.cuda.FloatStorage) and not isinstance(storage, torch.cuda.IntStorage)


def test_running_out_of_memory_is_cudas_error(target, device):
    class Growing(torch.nn.Module):
        def forward(self, x):
            return x.expand(2**58).clone()

    def backward():
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(Growing().forward)
        x.sum().backward()

    for attempt in (
        lambda: torch.empty(2**58, device="cuda"),
        lambda: torch.ones(1).expand(2**58).to("cuda", copy=True),
        lambda: torch.nn.Sequential(Growing())(torch.ones(1).cuda()),
        backward,
    ):
        with pytest.raises(
            torch.cuda.OutOfMemoryError, match=rf"^CUDA out of memory\. .*{target}: .*allocat"
        ):
            attempt()
    assert torch.cuda.memory_stats()["num_ooms"] == 4
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        torch.nn.Linear(2, 2).cuda()(torch.ones(1, 3).cuda())
    assert type(caught.value) is RuntimeError


@on_every_target
def test_seeds_and_states(device):
    def draw():
        return torch.rand(3, device="cuda").tolist()

    torch.cuda.manual_seed(5)
    state, first = torch.cuda.get_rng_state(), draw()
    assert torch.cuda.initial_seed() == 5
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng():
        assert draw() == first
    assert draw() == first
    torch.cuda.default_generators[0].set_state(state)
    assert draw() == first
    torch.cuda.seed_all()
    assert draw() != first
    with pytest.warns(UserWarning, match="another kind of device"):
        torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))


@on_every_target
def test_the_host_and_the_device_draw_apart(device):
    def draws(host_seed):
        torch.manual_seed(host_seed)
        torch.cuda.manual_seed_all(7)
        dropped = torch.nn.functional.dropout(torch.ones(64).cuda() * 2)
        order = torch.utils.data.RandomSampler(range(64))
        return dropped.tolist(), list(order), torch.nn.Linear(2, 2).weight.tolist()

    first, second = draws(7), draws(8)
    assert first == draws(7) and first[0] == second[0] and first[1] != second[1] and first[2] != second[2]
    torch.manual_seed(3)
    for no_devices in ([], ()):
        with torch.random.fork_rng(devices=no_devices):
            noise = torch.rand(4, device="cuda").tolist()
        assert torch.rand(4, device="cuda").tolist() != noise
    assert torch.rand(4).tolist() == torch.rand(4, generator=torch.Generator().manual_seed(3)).tolist()


@on_every_target
def test_ranks_split_a_data_set_as_they_would_on_cuda(target):
    def split(rank=None):
        torch.manual_seed(0)
        if rank is not None:
            torch.cuda.manual_seed_all(rank)
        return torch.utils.data.random_split(range(64), [32, 32])[0].indices

    expected = split()
    with redirect_cuda(target):
        assert [split(), split(rank=0), split(rank=1)] == [expected] * 3
    assert split() == expected


def test_one_seed_gives_the_two_sides_different_numbers(device, accelerator):
    for seed in (torch.manual_seed, accelerator.manual_seed):
        seed(3)
        noise = torch.rand(4, device="cuda").tolist()
        assert torch.rand(4).tolist() != noise
        seed(3)
        assert torch.rand(4, device="cuda").tolist() == noise


def test_each_redirect_gives_the_device_new_numbers(target):
    found = set()
    for _ in range(2):
        with redirect_cuda(target):
            found.add(torch.rand(1, device="cuda").item())
    assert len(found) == 2


@on_every_target
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpoints_replay_both_sides(device, reentrant):
    def block(x):
        return torch.nn.functional.dropout(x) * torch.rand(64).cuda()

    x = torch.ones(64, device="cuda", requires_grad=True)
    result = checkpoint(block, x, use_reentrant=reentrant)
    later = torch.rand(1, device="cuda").item()
    result.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), result.cpu())
    assert torch.rand(1, device="cuda").item() != later


def test_generator_is_still_a_class(device):
    class Own(torch.Generator):
        pass

    made = [torch.Generator("cuda"), torch.Generator(device=torch.device("cuda", 0))]
    first, second = (torch.rand(2, device="cuda", generator=each.manual_seed(1)).tolist() for each in made)
    assert first == second
    assert isinstance(made[0], torch.Generator | None) and isinstance(
        torch.default_generator, torch.Generator
    )
    assert type(Own()) is Own and not isinstance(made[0], Own)
    assert pickle.loads(pickle.dumps(made[0])).initial_seed() == 1


def test_streams_and_events(device):
    default, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    assert default is torch.cuda.default_stream() and side.device == device
    assert torch.cuda.Stream.priority_range() == (0, 0)
    with torch.cuda.stream(side), torch.cuda.stream(None):
        assert torch.cuda.current_stream() is side
        event = side.record_event()
    assert torch.cuda.current_stream() is default
    default.wait_event(event)
    assert event.query() and side.query() and isinstance(event, torch.cuda.Event)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(), end.record()
    assert start.elapsed_time(end) >= 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        event.elapsed_time(end)
    with torch.cuda.nvtx.range("step"):
        assert not torch.cuda.is_current_stream_capturing()


def test_every_public_name_still_resolves(target):
    modules = (torch.cuda, torch.cuda.amp, torch.cuda.memory, torch.cuda.random)
    before = {(module, name): value for module in modules for name, value in vars(module).items()}
    with redirect_cuda(target):
        for (module, name), value in before.items():
            now = getattr(module, name)
            assert (callable(now), isinstance(now, type)) == (callable(value), isinstance(value, type)), name


def test_what_cannot_work_says_so(target, device):
    message = f"needs real CUDA, and CUDA is redirected to {target}"
    for name in ("CUDAGraph", "graph", "make_graphed_callables", "cudart", "ExternalStream"):
        with pytest.raises(NotImplementedError, match=f"torch.cuda.{name} {message}"):
            getattr(torch.cuda, name)()
    with pytest.raises(NotImplementedError, match=message):
        torch.cuda.graphs.CUDAGraph()
    with pytest.raises(NotImplementedError, match=message):
        _ = torch.cuda.current_stream().cuda_stream
    assert issubclass(torch.cuda.OutOfMemoryError, RuntimeError)


def test_cuda_extensions_say_so(device, tmp_path, monkeypatch):
    pytest.importorskip("setuptools")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    extensions = importlib.import_module("torch.utils.cpp_extension")
    for attempt in (
        lambda: extensions.CUDAExtension("kernel", ["kernel.cu"]),
        lambda: extensions.load("kernel", ["binding.cpp", "kernel.cu"]),
        lambda: extensions.load_inline("kernel", "", cuda_sources="__global__ void f() {}"),
    ):
        with pytest.raises(NotImplementedError, match="A CUDA extension needs real CUDA"):
            attempt()
    assert not os.path.exists(tmp_path / "built")
