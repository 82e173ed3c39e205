"""Check the fixture against the running torch: python selfcheck.py [SCENARIO...]

Installing the device is permanent, so each scenario runs in a fork of its own. What the DirectML
stand-in has in common with the real package is checked by parity.py.
"""

from __future__ import annotations

import copy
import ctypes
import io
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hostdevice
import torch
from hostdevice import GIB, Adapter
from torch import nn

HERE = Path(__file__).resolve().parent
FIRST = torch.device("privateuseone", 0)
SECOND = torch.device("privateuseone", 1)
CUSTOM_ADAPTERS = [
    Adapter("Built-in", 1 * GIB, integrated=True),
    Adapter('Card "A"', 12 * GIB, float64=False),
    Adapter("Card B", 6 * GIB),
]


@contextmanager
def raises(kind: type[Exception], text: str = "") -> Iterator[None]:
    """Expect exactly this class, not a subclass, with ``text`` in its message."""
    try:
        yield
    except Exception as error:
        if type(error) is not kind or text not in str(error):
            raise
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


# Checks shared by the plain device and the DirectML stand-in


def train(device: torch.device) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    inputs = torch.randn(32, 16).to(device)
    labels = torch.randint(4, (32,)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert loss.device == device
    return losses


def check_training() -> None:
    expected = train(torch.device("cpu"))
    assert expected[-1] < expected[0] / 2
    for device in (FIRST, SECOND):
        torch.testing.assert_close(train(device), expected, rtol=1e-5, atol=0)


def check_layers() -> None:
    convolution = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2))
    transformer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    for on_cpu, inputs in [
        (convolution, torch.randn(2, 1, 8, 8)),
        (transformer, torch.randn(2, 3, 8)),
        (nn.Embedding(5, 2), torch.tensor([1, 2])),
    ]:
        on_device = copy.deepcopy(on_cpu).to(FIRST)
        on_cpu(inputs).sin().sum().backward()
        on_device(inputs.to(FIRST)).sin().sum().backward()
        for expected, found in zip(on_cpu.parameters(), on_device.parameters(), strict=True):
            assert found.grad is not None and found.grad.device == FIRST
            torch.testing.assert_close(found.grad.cpu(), expected.grad, rtol=1e-3, atol=1e-4)
        for expected, found in zip(on_cpu.buffers(), on_device.buffers(), strict=True):
            torch.testing.assert_close(found.cpu(), expected)


def check_device_rules() -> None:
    ones = torch.ones(2, device=FIRST)
    for other in (torch.ones(2), torch.ones(2, device=SECOND)):
        with raises(RuntimeError, "same device"):
            torch.add(ones, other)
        with raises(RuntimeError, "same device"):
            torch.cat([ones, other])
    with raises(TypeError):
        ones.numpy()
    assert (torch.tensor(1.0) + ones).device == FIRST
    assert torch.where(torch.tensor(True), ones, 0.0).device == FIRST
    assert ones[torch.tensor([1])].tolist() == [1]
    ones[0].add_(1)
    assert ones.tolist() == [2, 1], "a view must alias its base"


def check_float64(message: str) -> None:
    assert torch.ones(2, device=FIRST).double().sum().item() == 2
    with raises(RuntimeError, message):
        torch.ones(2, dtype=torch.float64, device=SECOND)
    hostdevice.set_float64(False, FIRST)
    with raises(RuntimeError, message):
        torch.ones(2, dtype=torch.float64).to(FIRST)
    with raises(RuntimeError, message):
        torch.ones(2, device=FIRST).double()
    hostdevice.set_float64(True, FIRST)
    assert torch.ones(2, dtype=torch.float64).to(FIRST).dtype == torch.float64


def allocate(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def check_memory(error: type[Exception], message: str) -> None:
    """Needs devices that nothing has used yet."""
    kept = allocate(1000, FIRST)
    allocate(500, FIRST)
    assert hostdevice.memory_allocated(FIRST) == 1000
    assert hostdevice.max_memory_allocated(FIRST) == 1500
    assert hostdevice.max_memory_allocated(SECOND) == 0
    hostdevice.reset_peak_memory_stats(FIRST)
    assert hostdevice.max_memory_allocated(FIRST) == 1000

    with raises(error, message):
        allocate(4 * GIB + 1, SECOND)
    hostdevice.set_memory_limit(1200, FIRST)
    allocate(200, FIRST)
    with raises(error, message):
        allocate(201, FIRST)
    with raises(error, message):
        kept.clone()
    allocate(5000, SECOND)
    del kept
    assert hostdevice.memory_allocated(FIRST) == 0
    hostdevice.set_memory_limit(8 * GIB, FIRST)


def check_generator(expected_type: str) -> None:
    generator = torch.Generator(FIRST).manual_seed(1)
    assert generator.device.type == expected_type
    reference = torch.Generator().manual_seed(1)
    for _ in range(2):
        drawn = torch.randn(3, device=FIRST, generator=generator)
        assert drawn.tolist() == torch.randn(3, generator=reference).tolist()


# Reading DXCore through ctypes

IID_FACTORY = uuid.UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
IID_LIST = uuid.UUID("526c7776-40e9-459b-b711-f32ad76dfc28").bytes_le
IID_ADAPTER = uuid.UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
CORE_COMPUTE = uuid.UUID("248e2800-a793-4724-abaa-23a6de1be090").bytes_le
LUID, DRIVER_VERSION, DESCRIPTION, HARDWARE_ID = 0, 1, 2, 3
DEDICATED, DEDICATED_SYSTEM, SHARED, IS_HARDWARE, IS_INTEGRATED = 7, 8, 9, 11, 12


def call(instance: ctypes.c_void_p, slot: int, *arguments: Any) -> int:
    methods = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(methods[slot])(instance, *arguments))


def list_adapters(*, sort: bool) -> list[ctypes.c_void_p]:
    create_factory = ctypes.CDLL("libdxcore.so").DXCoreCreateAdapterFactory
    factory, listing = ctypes.c_void_p(), ctypes.c_void_p()
    assert create_factory(IID_LIST, ctypes.byref(factory)) < 0
    assert create_factory(IID_FACTORY, ctypes.byref(factory)) == 0
    assert call(factory, 3, 1, CORE_COMPUTE, IID_LIST, ctypes.byref(listing)) == 0
    if sort:
        high_performance = ctypes.c_uint32(2)
        assert call(listing, 7, 1, ctypes.byref(high_performance)) == 0
    adapters = [ctypes.c_void_p() for _ in range(call(listing, 4))]
    for index, adapter in enumerate(adapters):
        assert call(listing, 3, index, IID_ADAPTER, ctypes.byref(adapter)) == 0
    assert call(listing, 2) == call(factory, 2) == 0
    return adapters


def read_bytes(adapter: ctypes.c_void_p, property_id: int) -> bytes:
    size = ctypes.c_size_t()
    assert call(adapter, 7, property_id, ctypes.byref(size)) == 0
    buffer = ctypes.create_string_buffer(size.value)
    assert call(adapter, 6, property_id, ctypes.c_size_t(size.value - 1), buffer) < 0
    assert call(adapter, 6, property_id, size, buffer) == 0
    return buffer.raw


def read_number(adapter: ctypes.c_void_p, property_id: int) -> int:
    return int.from_bytes(read_bytes(adapter, property_id), "little")


def read_budget_and_usage(adapter: ctypes.c_void_p) -> list[int]:
    query, answer = (ctypes.c_uint32 * 2)(), (ctypes.c_uint64 * 4)()
    assert call(adapter, 9, 1, ctypes.c_size_t(8), query, ctypes.c_size_t(32), answer) == 0
    return answer[:2]


# Scenarios


def plain_device() -> None:
    hostdevice.install()
    hostdevice.install()
    check_memory(torch.cuda.OutOfMemoryError, "out of memory")
    check_training()
    check_layers()
    check_device_rules()
    check_float64("does not support float64")
    check_generator("privateuseone")

    with raises(RuntimeError, "invalid device ordinal"):
        torch.ones(2, device="privateuseone:2")
    assert torch.ones(2, device=FIRST).to(SECOND).tolist() == [1, 1]
    grown = torch.ones(2, device=FIRST).resize_(5)
    with raises(torch.cuda.OutOfMemoryError):
        grown.resize_(8 * GIB)
    assert (grown.shape, grown[:2].tolist()) == ((5,), [1, 1])
    with torch.get_device_module("privateuseone").device(1):
        assert torch.ones(1, device="privateuseone").device == SECOND
    assert torch.ones(1, device="privateuseone").device == FIRST
    saved = io.BytesIO()
    torch.save(torch.ones(2, device=SECOND), saved)
    saved.seek(0)
    loaded = torch.load(saved, weights_only=True)
    assert (loaded.device, loaded.tolist()) == (SECOND, [1, 1])
    with raises(RuntimeError, "already taken"):
        import torch_directml  # noqa: F401


def directml() -> None:
    import torch_directml as dml

    assert Path(dml.__file__).parent == HERE / "standins", "the real package was imported"
    assert (dml.is_available(), dml.device_count(), dml.device(1)) == (True, 2, SECOND)
    assert dml.device_name(0) == "Simulated Discrete GPU\0"
    assert (dml.has_float64_support(), dml.has_float64_support(1)) == (True, False)

    assert dml.gpu_memory() == []
    check_memory(RuntimeError, "Could not allocate tensor with")
    held = allocate(2_500_000, FIRST)
    assert dml.gpu_memory() == [1, 1, 0.5]
    assert dml.gpu_memory(0, mb_per_tile=2) == [1, 0.25]
    assert read_budget_and_usage(list_adapters(sort=True)[0]) == [8 * GIB, 2_500_000]
    del held
    assert dml.gpu_memory() == [0, 0, 0]
    dml.disable_tiled_resources(True)
    assert dml.gpu_memory() == []

    check_training()
    check_layers()
    check_device_rules()
    check_float64("does not support Double (Float64)")
    check_generator("cpu")


def custom_adapters() -> None:
    os.environ.update(hostdevice.environment(CUSTOM_ADAPTERS))
    # Only a new process reads LD_LIBRARY_PATH.
    subprocess.run([sys.executable, "-c", "import ctypes; ctypes.CDLL('libdxcore.so')"], check=True)
    ctypes.CDLL(str(hostdevice.build_dxcore()))
    assert read_bytes(list_adapters(sort=False)[0], DESCRIPTION) == b"Built-in\0"
    adapters = list_adapters(sort=True)
    card_a, _, built_in, _ = adapters
    assert [read_number(adapter, IS_HARDWARE) for adapter in adapters] == [1, 1, 1, 0]
    assert [read_number(adapter, IS_INTEGRATED) for adapter in adapters] == [0, 0, 1, 0]
    assert len({read_number(adapter, LUID) for adapter in adapters}) == 4
    sizes = [len(read_bytes(card_a, p)) for p in (DRIVER_VERSION, HARDWARE_ID, DEDICATED_SYSTEM)]
    assert sizes == [8, 16, 8]
    assert read_number(card_a, DEDICATED) == 12 * GIB
    assert read_number(built_in, DEDICATED) < read_number(built_in, SHARED) == GIB
    assert read_budget_and_usage(built_in) == [GIB, 0]

    import torch_directml as dml

    names = [dml.device_name(index) for index in range(dml.device_count())]
    assert names == ['Card "A"\0', "Card B\0", "Built-in\0"]
    assert names == [read_bytes(adapter, DESCRIPTION).decode() for adapter in adapters[:3]]
    assert [dml.has_float64_support(index) for index in range(3)] == [False, True, True]
    held = allocate(100, dml.device(2))
    assert read_budget_and_usage(built_in) == [GIB, held.numel()]
    assert read_budget_and_usage(card_a) == [12 * GIB, 0]


def no_adapter() -> None:
    os.environ.update(hostdevice.environment([]))
    import torch_directml as dml

    assert (dml.is_available(), dml.device_count(), dml.default_device()) == (False, 0, 0)
    assert [read_number(adapter, IS_HARDWARE) for adapter in list_adapters(sort=True)] == [0]
    train(torch.device("cpu"))


def bad_configuration() -> None:
    create_factory = ctypes.CDLL(str(hostdevice.build_dxcore())).DXCoreCreateAdapterFactory
    for text in ("{}", '[{"name": "A', json.dumps([{"name": "A", "memory": "8 GiB"}])):
        os.environ[hostdevice.ADAPTERS_VARIABLE] = text
        with raises(ValueError, hostdevice.ADAPTERS_VARIABLE):
            hostdevice.install()
        assert create_factory(IID_FACTORY, ctypes.byref(ctypes.c_void_p())) < 0


def concurrent_first_build() -> None:
    source = "import ctypes, hostdevice; ctypes.CDLL(str(hostdevice.build_dxcore()))"
    command = [sys.executable, "-c", source]
    with tempfile.TemporaryDirectory() as directory:
        variables = {**os.environ, "TMPDIR": directory}
        children = [subprocess.Popen(command, cwd=HERE, env=variables) for _ in range(4)]
        assert [child.wait() for child in children] == [0, 0, 0, 0]
        built = sorted(path.name for path in Path(directory).glob("*/*/*"))
        assert built == ["libdxcore.so", "lock"]


def launcher() -> None:
    source = (
        "import sys, torch\n"
        "print(__name__, sys.argv[1:], torch.ones(1, device='privateuseone:0').device,\n"
        "      'torch_directml' in sys.modules)\n"
        "sys.exit(7)\n"
    )
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "script.py")
        script.write_text(source)
        for options in ([], ["--directml"]):
            command = [sys.executable, hostdevice.__file__, *options, str(script), "--flag"]
            result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
            assert result.stdout == f"__main__ ['--flag'] {FIRST} {bool(options)}\n"
            assert result.returncode == 7


SCENARIOS = [
    plain_device,
    directml,
    custom_adapters,
    no_adapter,
    bad_configuration,
    concurrent_first_build,
    launcher,
]


def main(names: list[str]) -> None:
    if not __debug__:
        sys.exit("the checks are assertions; run without -O")
    for variable in (hostdevice.ADAPTERS_VARIABLE, "DML_VISIBLE_DEVICES"):
        os.environ.pop(variable, None)
    sys.path.insert(0, str(HERE / "standins"))
    failed = []
    for scenario in [globals()[name] for name in names] or SCENARIOS:
        child = multiprocessing.get_context("fork").Process(target=scenario)
        child.start()
        child.join()
        print("FAILED" if child.exitcode else "ok", scenario.__name__, flush=True)
        if child.exitcode:
            failed.append(scenario.__name__)
    if failed:
        sys.exit(f"failed on torch {torch.__version__}: {', '.join(failed)}")
    print(f"all passed on torch {torch.__version__}")


if __name__ == "__main__":
    main(sys.argv[1:])
