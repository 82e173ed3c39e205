"""Each private name of torch that the accelerators use is there on this torch."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from anydevice.accelerators import accelerator

pytestmark = pytest.mark.every_torch

SOURCES = Path(accelerator.__file__).resolve().parent.rglob("*.py")
EXEMPT = r"/redirect/\w+\.py$|/directml/(guards|operators)\.py$"  # These patch torch, and have own tests.
# Private members that are reached through an instance, or that the portable scaler overrides.
MEMBERS = """
    Tensor._backward_hooks Tensor._is_view Tensor._post_accumulate_grad_hooks Tensor._values Tensor._version
    amp.GradScaler._lazy_init_scale_growth_tracker amp.GradScaler._unscale_grads_ nn.Module._apply
    ops.aten.mm.default._op_dk ops.aten.mm.default._schema
"""
CUDA_BUILDS_ONLY = "torch._C._cuda_"


def private_names(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    chains = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    return {chain for chain in chains if re.fullmatch(r"torch(\.\w+)*\._[a-zA-Z][\w.]*", chain)}


USED = {name for path in SOURCES if not re.search(EXEMPT, path.as_posix()) for name in private_names(path)}
NAMES = sorted(USED | {f"torch.{member}" for member in MEMBERS.split()})


@pytest.mark.parametrize("name", NAMES)
def test_the_name_exists(name):
    if name.startswith(CUDA_BUILDS_ONLY) and not torch.version.cuda:
        pytest.skip("only a CUDA build has it")
    assert pkgutil.resolve_name(name) is not None


def test_the_names_that_are_given_as_text_still_mean_something():
    weight = torch.nn.Parameter(torch.ones(1))
    assert torch.optim.SGD([weight], fused=True)._step_supports_amp_scaling
    marked = vars(torch.compiler.assume_constant_result(lambda: 0))
    assert vars(accelerator.Accelerator._prepared_dtype).items() >= marked.items()
