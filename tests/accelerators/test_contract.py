"""One suite, checks/contract.py, against every backend and a plug-in."""

import runpy
from pathlib import Path

import child_checks
import hostdevice
import pytest
from machine import needs_cuda_torch

CONTRACT = Path(__file__).with_name("checks") / "contract.py"
WITHOUT_KERNELS = child_checks.names(CONTRACT)
ALL = WITHOUT_KERNELS + child_checks.names(CONTRACT, "compute_")


@pytest.fixture(scope="module")
def contract():
    return runpy.run_path(str(CONTRACT))


def calls(checks, backend):
    return pytest.mark.parametrize("call", [(check, backend) for check in checks], ids=checks)


@pytest.mark.every_torch
@pytest.mark.parametrize("check", ALL)
def test_cpu(contract, check):
    contract[check](*contract["prepare"]("cpu"))


@pytest.mark.every_torch
@pytest.mark.parametrize("check", WITHOUT_KERNELS)
@pytest.mark.parametrize("backend", ["xpu", "mps"])
def test_against_mocks(contract, mocks, mocker, backend, check):
    getattr(mocks, f"mock_{backend}")(mocker)
    contract[check](*contract["prepare"](backend))


@pytest.mark.every_torch
@calls(ALL, "directml")
def test_directml_stand_in(compiler, request, call):
    child_checks.verify(request, CONTRACT, hostdevice.environment)


@calls(ALL, "toy")
def test_plugin(with_toy_plugin, request, call):
    child_checks.verify(request, CONTRACT, with_toy_plugin)


@needs_cuda_torch
@calls(WITHOUT_KERNELS, "cuda")
def test_simulated_cuda(machine, request, call):
    child_checks.verify(request, CONTRACT, lambda: machine({"gpus": [{}, {}]}, cudart=True).env)


@pytest.mark.gpu
@calls(ALL, "cuda")
def test_real_cuda(request, call):
    child_checks.verify(request, CONTRACT)
