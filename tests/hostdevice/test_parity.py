"""Run parity.py: on the stand-in, or under tests/labs/with-wine on the real torch-directml."""

import os
import subprocess
import sys
from pathlib import Path

import hostdevice
import pytest

pytestmark = pytest.mark.every_torch


@pytest.fixture
def directml_variables(request):
    if sys.platform == "win32":
        return {}
    request.getfixturevalue("compiler")
    return hostdevice.environment()


def test_directml_behaves_as_the_real_package_does(directml_variables):
    command = [sys.executable, Path(__file__).with_name("parity.py")]
    result = subprocess.run(command, env=os.environ | directml_variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
