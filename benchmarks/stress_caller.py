"""One of stress.py's callers: `stress_caller.py KIND COUNT SHARE`. It exits 75 if it is refused."""

import ctypes
import os
import random
import sys
import time

KIND, COUNT, SHARE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
JOB = [sys.executable, __file__, "job", "0", SHARE]


def compute(ordinals=None):
    """Start slowly, and then hold so little memory that only a claim can keep others off."""
    with open("computing", "a") as log:
        print(os.getpid(), SHARE, time.monotonic(), file=log)
    time.sleep(random.uniform(0, 0.1))
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value) if ordinals is None else ordinals:
        assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), ordinal)
    time.sleep(random.uniform(0, 0.1))


def start_job_and_leave(environment=None):
    import subprocess

    subprocess.Popen(JOB, env=environment)


def call():
    from anydevice import utilities

    if KIND == "search":
        compute(utilities.find_usable_cuda_devices(COUNT))
    elif KIND == "search for all":
        compute(utilities.find_usable_cuda_devices())
    elif KIND == "search and leave":
        start_job_and_leave(utilities.cuda_environ(utilities.find_usable_cuda_devices(COUNT)))
    elif KIND == "trainer":  # The request of `select_devices`, which itself would import torch.
        from anydevice.accelerators.common.arguments import request_for
        from anydevice.utilities.api import find_ordinals
        from anydevice.utilities.vendors.choice import cuda_vendor

        compute(find_ordinals(cuda_vendor(), request_for(COUNT, {}, for_trainer=True)))
    elif KIND == "reserve":
        compute(utilities.reserve_cuda_devices(COUNT).devices)
    elif KIND == "reserve and leave":
        utilities.reserve_cuda_devices(COUNT).popen(JOB)
    elif KIND == "reserve in two steps":
        first = utilities.reserve_cuda_devices(timeout=None)
        time.sleep(0.2)
        compute(first.devices + utilities.reserve_cuda_devices(timeout=None).devices)
    elif KIND == "executor":
        from anydevice import DevicePoolExecutor

        with DevicePoolExecutor(accelerator="nvidia") as pool:
            pool.submit(compute).result()


if __name__ == "__main__":
    if KIND == "job":
        compute()
    elif KIND == "launcher":
        start_job_and_leave()
    else:
        from anydevice import DevicesUnavailableError

        try:
            call()
        except DevicesUnavailableError:
            sys.exit(75)
