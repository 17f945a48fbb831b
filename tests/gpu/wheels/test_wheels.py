"""The extras cuda12 and cuda13 as they are installed, on a machine without a driver. .ci/extras runs this."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

PRESENT = any(d.name.replace("_", "-").startswith("nvidia-cusolver") for d in distributions())
pytestmark = pytest.mark.skipif(
    os.environ.get("TCSOLVE_TEST_WHEELS") != "required"
    and (not PRESENT or "GPUSIM" in os.environ or bool(ctypes.util.find_library("cuda"))),
    reason="needs NVIDIA's wheels, and neither a driver nor the simulator",
)


def python(*arguments, **environment):
    environment = os.environ | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def hollow_driver(tmp_path_factory):
    """CuPy 14.3 asks the driver for its version before it calls a library. This one knows nothing else."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    import cupy

    folder, version = tmp_path_factory.mktemp("driver"), cupy.cuda.runtime.runtimeGetVersion()
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder)


@pytest.mark.parametrize(
    "step", ["handles", "versions", "nccl", "modules", "expert_interface", "library_calls", "kernels"]
)
def test_each_path_gets_as_far_as_the_device(hollow_driver, step):
    result = python(Path(__file__).with_name("without_a_driver.py"), step, LD_LIBRARY_PATH=hollow_driver)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["check", "tune"])
def test_the_commands_name_the_driver(command):
    result = python("-m", "tcsolve", command, "--device", "cuda")
    assert result.returncode == 1
    assert "there is no NVIDIA driver" in result.stderr


def test_the_cpu_takes_over():
    code = """import numpy as np, tcsolve
a, b = tcsolve.gallery.gaussian(99), np.ones(99)
x, report = tcsolve.solve_with_report(a, b, precision="fp16")
print(report.device, np.allclose(a @ x, b))"""
    result = python("-W", "error", "-c", code)
    assert (result.stdout, result.stderr) == ("cpu True\n", "")
