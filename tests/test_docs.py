"""Run the manual's `python` and `sh` blocks, on a simulated machine that has CUDA and DirectML."""

import os
import re
import sys
from pathlib import Path

import hostdevice
import pytest
from machine import ROOT

from anydevice.utilities.system.host import torch_build

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETS_UP = re.compile(r"pip install|^\. \.venv|^pytest|^tox")  # CI runs the README's test command itself.


def snippets():
    for page in PAGES:
        blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, (language, code) in enumerate(blocks):
            if code := "\n".join(line for line in code.splitlines() if not SETS_UP.search(line)):
                yield pytest.param(language, code, id=f"{page.name}-{number}")


@pytest.mark.parametrize(("language", "code"), list(snippets()))
def test_snippet(machine, language, code):
    box = machine("idle-8xh100", cudart=True, ANYDEVICE_ACCELERATOR="cpu")  # Simulated GPUs run no kernels.
    directml = hostdevice.environment()
    directml["LD_LIBRARY_PATH"] += os.pathsep + box.env["LD_LIBRARY_PATH"]
    box.env |= directml | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if "doctor" in code and not (torch_build().cuda or "").startswith("13."):
        pytest.skip("the simulated runtime serves only a CUDA 13 build of torch")
    (box.folder / "tests").symlink_to(ROOT / "tests")
    for name in ("train.py", "torch_npu.py"):
        (box.folder / name).touch()
    result = box.run(*([sys.executable, "-c"] if language == "python" else ["bash", "-ec"]), code)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
