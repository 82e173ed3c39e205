#!/usr/bin/env python3
"""Check the simulator through nvidia-ml-py and ctypes: selfcheck.py [CHECK...]

Each check runs in a fresh process on a fresh machine.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import fleetsim
import pynvml as nvml
from fleetsim import HERE, MIB, gpu_uuid, mig_uuid

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, UNAVAILABLE = 1, 2, 3, 46
NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT, ECC, DESTROYED, MISMATCH, UNKNOWN = (
    100,
    101,
    201,
    214,
    709,
    803,
    999,
)
NOT_READY = 802
SKIPPED = 77

Check = Callable[[], None]
CHECKS: dict[str, tuple[fleetsim.Fleet, bool, Check]] = {}
cuda: Any = None


def on(fleet: fleetsim.Fleet, cudart: bool = False) -> Callable[[Check], None]:
    def register(check: Check) -> None:
        CHECKS[check.__name__] = (fleet, cudart, check)

    return register


@contextmanager
def fails(code: int) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        assert error.value == code, error
    else:
        raise AssertionError(f"expected NVML error {code}")


def state() -> str:
    return os.environ["FLEETSIM_STATE"]


def gpu(index: int) -> Any:
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByIndex(index)


def used_mib(handle: Any) -> int:
    return int(nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used // MIB)


def pids(handle: Any) -> list[int]:
    return [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)]


def retain(ordinal: int) -> int:
    context = c_void_p()
    result = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), ordinal)
    return int(result or cuda.cuCtxSetCurrent(context))


def in_fork(function: Callable[[], object]) -> str:
    """Return repr(function()) as computed by a forked child."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(write, repr(function()).encode())
        finally:
            os._exit(0)
    os.close(write)
    with open(read) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return answer


def visible_uuids() -> int | list[str]:
    """Return the UUIDs that CUDA shows, without their prefix, or cuInit's error."""
    if result := cuda.cuInit(0):
        return int(result)
    count, raw = c_int(), ctypes.create_string_buffer(16)
    cuda.cuDeviceGetCount(byref(count))
    return [cuda.cuDeviceGetUuid_v2(raw, i) or str(uuid.UUID(bytes=raw.raw)) for i in range(count.value)]


def expect_visible(mask: str | None, expected: int | list[int] | list[str], **env: str) -> None:
    def look() -> object:
        os.environ.update(env if mask is None else {**env, "CUDA_VISIBLE_DEVICES": mask})
        return visible_uuids()

    if isinstance(expected, list):
        expected = [(gpu_uuid(item) if isinstance(item, int) else item)[4:] for item in expected]
    assert (seen := in_fork(look)) == repr(expected), (mask, seen)


@contextmanager
def job(mask: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, str(HERE / "job.py"), "--seconds", "30", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": mask}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout
    return process.stdout.readline().decode().strip()


@on("idle-8xh100")
def nvml_identity() -> None:
    nvml.nvmlInitWithFlags(0)
    assert nvml.nvmlDeviceGetCount() == 8
    assert nvml.nvmlSystemGetDriverVersion() == "580.95.05"
    assert nvml.nvmlSystemGetCudaDriverVersion() == 13000
    handle = nvml.nvmlDeviceGetHandleByUUID(gpu_uuid(5))
    bus_id = nvml.nvmlDeviceGetPciInfo(handle).busId
    assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByPciBusId(bus_id)) == 5
    assert nvml.nvmlDeviceGetMinorNumber(handle) == 5
    assert nvml.nvmlDeviceGetName(handle) == "NVIDIA H100 80GB HBM3"
    assert nvml.nvmlDeviceGetCudaComputeCapability(handle) == (9, 0)
    assert nvml.nvmlDeviceGetTemperature(handle, 0) == nvml.nvmlDeviceGetTemperatureV(handle, 0) == 32
    assert nvml.nvmlDeviceGetPowerUsage(handle) == 70_000
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, 17) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    with fails(nvml.NVML_ERROR_INVALID_ARGUMENT):
        nvml.nvmlDeviceGetHandleByIndex(8)
    with fails(nvml.NVML_ERROR_NOT_FOUND):
        nvml.nvmlDeviceGetHandleByUUID(gpu_uuid(9))
    nvml.nvmlShutdown()
    with fails(nvml.NVML_ERROR_UNINITIALIZED):
        nvml.nvmlDeviceGetCount()
    assert [event["call"] for event in fleetsim.events(state())] == ["nvmlInit", "nvmlShutdown"]


@on("busy-lab")
def nvml_usage() -> None:
    assert (used_mib(gpu(5)), nvml.nvmlDeviceGetMemoryInfo(gpu(5)).used) == (0, 480 * MIB)
    assert nvml.nvmlDeviceGetUtilizationRates(gpu(0)).gpu == 98
    for listing in nvml.nvmlDeviceGetComputeRunningProcesses_v2, nvml.nvmlDeviceGetComputeRunningProcesses_v3:
        assert [process.usedGpuMemory // MIB for process in listing(gpu(1))] == [22000, 18000]
    assert not pids(gpu(3)) and len(nvml.nvmlDeviceGetGraphicsRunningProcesses(gpu(3))) == 1
    assert not pids(gpu(6)) and used_mib(gpu(6)) == 30000
    count, room = c_uint(1), (nvml.c_nvmlProcessInfo_t * 2)()
    result = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetComputeRunningProcesses_v3(
        gpu(1), byref(count), room
    )
    assert (result, count.value, room[1].pid) == (nvml.NVML_ERROR_INSUFFICIENT_SIZE, 2, 0)


@on("pcie-pairs")
def topology() -> None:
    levels = [nvml.nvmlDeviceGetTopologyCommonAncestor(gpu(0), gpu(i)) for i in (1, 2, 4)]
    assert levels == [nvml.NVML_TOPOLOGY_SINGLE, nvml.NVML_TOPOLOGY_NODE, nvml.NVML_TOPOLOGY_SYSTEM]
    statuses = [nvml.nvmlDeviceGetP2PStatus(gpu(0), gpu(i), nvml.NVML_P2P_CAPS_INDEX_NVLINK) for i in (1, 2)]
    assert statuses == [nvml.NVML_P2P_STATUS_OK, nvml.NVML_P2P_STATUS_NOT_SUPPORTED]
    assert sum(nvml.nvmlDeviceGetNvLinkState(gpu(4), link) for link in range(18)) == 12
    assert nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu(4), 0).busId == nvml.nvmlDeviceGetPciInfo(gpu(5)).busId
    assert list(nvml.nvmlDeviceGetCpuAffinity(gpu(4), 2)) == [0xFFFFFFFF << 32, 0]


@on("idle-8xh100")
def visible_devices() -> None:
    expect_visible(None, list(range(8)))
    for mask in "", "-1", "8", "none", ",0", "GPU-", "gpu" + gpu_uuid(0)[3:]:
        expect_visible(mask, NO_DEVICE)
    for mask in "2,1", "2,1,-1,0", "2,1,9,0", " 2, 1", "2gpu,+01,", f"2,1,{gpu_uuid(0)}":
        expect_visible(mask, [2, 1])
    expect_visible(f"{gpu_uuid(2)},{gpu_uuid(1)[:10]},0", [2, 1])
    for mask in "0,1,0", f"{gpu_uuid(2)},{gpu_uuid(2)[:10]}":
        expect_visible(mask, INVALID_DEVICE)
    before = visible_uuids()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert visible_uuids() == before


@on("mixed")
def device_order() -> None:
    expect_visible(None, [3, 2, 1, 0])
    expect_visible("0", [3])
    expect_visible("0", [0], CUDA_DEVICE_ORDER="PCI_BUS_ID")
    text, value, total = ctypes.create_string_buffer(64), c_int(), c_size_t()
    assert cuda.cuInit(0) == 0
    assert (cuda.cuDeviceGetName(text, 64, 3), text.value) == (0, b"Tesla T4")
    assert (cuda.cuDeviceGetPCIBusId(text, 64, 3), text.value) == (0, b"0000:18:00.0")
    assert (cuda.cuDeviceGetAttribute(byref(value), 75, 3), value.value) == (0, 7)
    assert (cuda.cuDeviceTotalMem_v2(byref(total), 3), total.value) == (0, (15360 - 480) * MIB)
    assert cuda.cuDeviceGet(byref(value), 4) == INVALID_DEVICE


@on("mig")
def mig() -> None:
    assert [nvml.nvmlDeviceGetMigMode(gpu(i))[0] for i in range(4)] == [1, 1, 1, 0]
    instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), 1)
    assert nvml.nvmlDeviceGetUUID(instance) == mig_uuid(1, 1) and nvml.nvmlDeviceIsMigDeviceHandle(instance)
    assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)) == 1
    assert (nvml.nvmlDeviceGetGpuInstanceId(instance), nvml.nvmlDeviceGetComputeInstanceId(instance)) == (
        2,
        0,
    )
    with fails(nvml.NVML_ERROR_NOT_FOUND):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), 2)
    with fails(nvml.NVML_ERROR_NOT_SUPPORTED):
        nvml.nvmlDeviceGetUtilizationRates(gpu(1))
    with job(mig_uuid(1, 1)) as process:
        assert first_line(process) == mig_uuid(1, 1)
        assert pids(instance) == pids(gpu(1)) == [process.pid]
    expect_visible(None, [mig_uuid(0, 0)])
    expect_visible("3,1", [mig_uuid(1, 0)])
    expect_visible("2,3", [3])
    expect_visible(f"MIG-{gpu_uuid(0)}/2/0", [mig_uuid(0, 1)])
    fleetsim.environment(fleetsim.load("mig") | {"mig_enumeration": "all"}, state())
    expect_visible("1", [mig_uuid(1, 0), mig_uuid(1, 1)])


@on("idle-8xh100")
def fork() -> None:
    gpu(0)
    assert in_fork(lambda: retain(0)) == "0"
    assert cuda.cuDeviceGetCount(byref(c_int())) == NOT_INITIALIZED
    assert retain(0) == 0
    assert in_fork(lambda: (cuda.cuInit(0), cuda.cuCtxSynchronize())) == repr((NOT_INITIALIZED,) * 2)
    assert pids(gpu(0)) == [os.getpid()]


@on("idle-8xh100")
def contexts() -> None:
    flags, active, context, current = c_uint(), c_int(), c_void_p(), c_void_p()
    assert retain(1) == retain(1) == cuda.cuDevicePrimaryCtxRelease_v2(1) == 0
    assert (cuda.cuDevicePrimaryCtxGetState(1, byref(flags), byref(active)), active.value) == (0, 1)
    assert cuda.cuCtxCreate_v2(byref(context), 0, 1) == 0
    assert (used_mib(gpu(1)), pids(gpu(1))) == (900, [os.getpid()])
    assert (cuda.cuCtxPopCurrent_v2(byref(current)), current.value) == (0, context.value)
    assert cuda.cuCtxPushCurrent_v2(context) == cuda.cuCtxDestroy_v2(context) == cuda.cuCtxSynchronize() == 0
    with ThreadPoolExecutor() as pool:
        assert pool.submit(cuda.cuCtxSynchronize).result() == INVALID_CONTEXT
    assert (cuda.cuDevicePrimaryCtxReset_v2(1), cuda.cuCtxSynchronize()) == (0, DESTROYED)
    assert (cuda.cuDevicePrimaryCtxRelease_v2(1), cuda.cuDevicePrimaryCtxRelease_v2(1)) == (
        0,
        INVALID_CONTEXT,
    )
    assert (used_mib(gpu(1)), pids(gpu(1))) == (0, [])


@on("busy-lab")
def memory() -> None:
    pointer, free, total = c_uint64(), c_size_t(), c_size_t()
    data = ctypes.create_string_buffer(8)
    assert (retain(4), retain(5)) == (OUT_OF_MEMORY, 0)
    assert cuda.cuMemAlloc_v2(byref(pointer), c_size_t(40 << 30)) == 0
    assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(10 << 30)) == OUT_OF_MEMORY
    assert cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    assert free.value == nvml.nvmlDeviceGetMemoryInfo(gpu(5)).free == total.value - (40 << 30) - 450 * MIB
    assert cuda.cuMemsetD8_v2(pointer, ord("a"), c_size_t(40 << 30)) == 0
    assert cuda.cuMemsetD32_v2(pointer, 0x62626262, c_size_t(1)) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer, b"c", c_size_t(1)) == 0
    assert (cuda.cuMemcpyDtoH_v2(data, pointer, c_size_t(8)), data.raw) == (0, b"cbbbaaaa")
    assert cuda.cuMemsetD8_v2(pointer, 0, c_size_t(41 << 30)) == INVALID_VALUE
    assert (cuda.cuMemFree_v2(pointer), cuda.cuMemFree_v2(pointer)) == (0, INVALID_VALUE)
    assert used_mib(gpu(5)) == 450


@on("idle-8xh100")
def shared_and_killed() -> None:
    with job("6", "--gib", "2") as process:
        assert first_line(process) == gpu_uuid(6)
        assert (used_mib(gpu(6)), pids(gpu(6))) == (450 + 2048, [process.pid])
        assert retain(6) == 0
        assert fleetsim.events(state(), "ctxCreate")[-1]["others"] == [process.pid]
        process.send_signal(signal.SIGKILL)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # dead, and not yet reaped
        assert (used_mib(gpu(6)), pids(gpu(6))) == (450, [os.getpid()])


@on("exclusive")
def compute_modes() -> None:
    assert nvml.nvmlDeviceGetComputeMode(gpu(0)) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    assert nvml.nvmlDeviceGetComputeMode(gpu(3)) == nvml.NVML_COMPUTEMODE_PROHIBITED
    with job("1") as a, job("1") as b, job("1") as c, job("1") as d:
        assert sorted(map(first_line, (a, b, c, d)))[:2] == [
            gpu_uuid(1),
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_DEVICE_UNAVAILABLE",
        ]
    assert [retain(i) for i in range(4)] == [UNAVAILABLE, 0, UNAVAILABLE, UNAVAILABLE]


@on("faulty")
def faults() -> None:
    with fails(nvml.NVML_ERROR_GPU_IS_LOST):
        gpu(1)
    with fails(nvml.NVML_ERROR_NO_PERMISSION):
        gpu(3)
    assert nvml.nvmlDeviceGetCount() == 8
    assert [nvml.nvmlDeviceGetTotalEccErrors(gpu(i), 1, 0) for i in (0, 2)] == [0, 2]
    assert [nvml.nvmlDeviceGetRemappedRows(gpu(i))[2] for i in (0, 2, 6)] == [0, 1, 1]
    expect_visible(None, [0, 2, 4, 5, 6, 7])
    assert [retain(i) for i in range(6)] == [0, ECC, UNAVAILABLE, 0, 0, 0]


@on(
    {
        "gpus": [
            {"faults": ["memory_unsupported"]},
            {"faults": ["hidden_processes"], "processes": [{}]},
            {"faults": ["cuinit_fails"]},
            {"faults": ["remap_pending"], "capability": [7, 0]},
            {"faults": ["mig_unprivileged"], "mig": []},
        ]
    }
)
def rarer_faults() -> None:
    with fails(nvml.NVML_ERROR_NOT_SUPPORTED):
        used_mib(gpu(0))
    with fails(nvml.NVML_ERROR_NO_PERMISSION):
        used_mib(gpu(4))
    assert (pids(gpu(1)), used_mib(gpu(1))) == ([], 450)
    assert nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu(3)) == 1
    expect_visible(None, UNKNOWN)
    expect_visible("0,1", [0, 1])


@on({"gpus": [{"faults": ["nvml_hang"]}, {"faults": ["context_hang"]}]})
def hangs_until_repaired() -> None:
    with ThreadPoolExecutor() as pool:
        stuck = [pool.submit(used_mib, gpu(0)), pool.submit(retain, 1)]
        while len(fleetsim.events(state(), "hang")) < 2:
            time.sleep(0.02)
        time.sleep(0.2)
        finished = [future.done() for future in stuck]
        fleetsim.environment({"gpus": [{}, {}]}, state())
    assert finished == [False, False] and [future.result() for future in stuck] == [0, 0]


@on("driver-not-loaded")
def broken_drivers() -> None:
    with fails(nvml.NVML_ERROR_DRIVER_NOT_LOADED):
        nvml.nvmlInit()
    expect_visible(None, NO_DEVICE)
    fleetsim.environment("driver-mismatch", state())
    with fails(nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH):
        nvml.nvmlInit()
    expect_visible(None, MISMATCH)
    assert list(fleetsim.environment("no-driver", state())) == ["FLEETSIM_STATE"]


@on({"driver": "not_ready", "cuda_version": 12040, "compat_cuda_version": 13000, "gpus": [{}]})
def driver_that_is_starting_under_a_compatibility_package() -> None:
    assert used_mib(gpu(0)) == 0 and nvml.nvmlSystemGetCudaDriverVersion_v2() == 12040
    version = c_int()
    assert (cuda.cuDriverGetVersion(byref(version)), version.value) == (0, 13000)
    expect_visible(None, NOT_READY)


@on(
    {
        "gpus": [
            {"display": True, "processes": [{"type": "both", "pid": 1}, {"type": "mps_client", "pid": 2}]},
            {"recovery_action": 4, "faults": ["unlicensed", "bare_uuid"]},
        ]
    }
)
def desktops_and_virtual_gpus() -> None:
    first, second = gpu(0), gpu(1)
    lists = nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetMPSComputeRunningProcesses
    assert [pids(first), *([process.pid for process in query(first)] for query in lists)] == [[1], [1], [2]]
    assert nvml.nvmlDeviceGetDisplayActive(first) == 1 and used_mib(first) == 900
    with fails(nvml.NVML_ERROR_NOT_SUPPORTED):
        nvml.nvmlDeviceGetDisplayActive(second)
    other, action = nvml.nvmlDeviceGetFieldValues(second, [1, 230])
    assert (other.nvmlReturn, action.nvmlReturn, action.value.uiVal) == (nvml.NVML_ERROR_NOT_SUPPORTED, 0, 4)
    assert f"GPU-{nvml.nvmlDeviceGetUUID(second)}" == gpu_uuid(1) and retain(1) == UNAVAILABLE


@on("realistic")
def latencies() -> None:
    start = time.monotonic()
    gpu(0)
    retain(0)
    times = [start, *(event["time"] for event in fleetsim.events(state()))]
    assert times[1] - times[0] >= 0.04 and times[2] - times[1] >= 0.8 and times[3] - times[2] >= 0.3


@on("idle-8xh100")
def fleet_files() -> None:
    for path in (HERE / "fleets").glob("*.json"):
        fleetsim.environment(path, state())
    mistakes: list[fleetsim.Fleet] = [
        {"gpu": []},
        {"gpus": [{"faults": ["typo"]}]},
        {"gpus": [{"nvlink": [1]}]},
    ]
    for bad in mistakes:
        try:
            fleetsim.environment(bad, state())
        except ValueError:
            continue
        raise AssertionError(bad)


@on("mixed", cudart=True)
def pytorch() -> None:
    if not importlib.util.find_spec("torch") or "cu13" not in " ".join(
        importlib.metadata.requires("torch") or []
    ):
        sys.exit(SKIPPED)
    torch = importlib.import_module("torch")
    assert torch.cuda.is_available() and torch.cuda.device_count() == 4
    assert torch.cuda.get_device_name(3) == "Tesla T4" and torch.cuda.get_device_capability(3) == (7, 5)
    assert torch.tensor(7, device="cuda:2").item() == 7
    assert [event["gpu"] for event in fleetsim.events(state(), "ctxCreate")] == [1]
    torch.cuda.set_device(3)
    assert torch.cuda.mem_get_info()[0] == nvml.nvmlDeviceGetMemoryInfo(gpu(0)).free


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--inside"]:
        global cuda
        cuda = ctypes.CDLL("libcuda.so.1")
        CHECKS[arguments[1]][2]()
        return 0
    outside = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    failures = 0
    for name in arguments or CHECKS:
        fleet, cudart, _ = CHECKS[name]
        with tempfile.TemporaryDirectory() as directory:
            env = outside | fleetsim.environment(fleet, directory, cudart=cudart)
            code = subprocess.run(
                [sys.executable, __file__, "--inside", name], env=env, timeout=120
            ).returncode
        print({0: "ok", SKIPPED: "skip"}.get(code, "FAIL").ljust(5) + name, flush=True)
        failures += code not in (0, SKIPPED)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
