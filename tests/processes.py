"""What tests need in order to start MPI jobs."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tcsolve.device import gpu_count

_SEARCH = Path(sys.executable).parent, None  # this environment's own MPI comes before that of the PATH


@functools.cache
def _mpi_loads():
    """mpi4py can be installed with no MPI library under it. Loading one here would start MPI."""
    code = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def require_mpi():
    if not _mpi_loads():
        pytest.skip("needs mpi4py and an MPI library")


def first_gpus(count):
    """Return the environment in which a job sees so many of our GPUs. The simulator makes as many."""
    if "GPUSIM" in os.environ:
        return {"GPUSIM_DEVICES": str(count), "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    if gpu_count() < count:
        pytest.skip(f"needs {count} GPUs")
    ours = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": ",".join(ours.split(",")[:count])}


def launcher():
    require_mpi()
    found = (shutil.which(name, path=path) for path in _SEARCH for name in ("mpiexec.gforker", "mpiexec"))
    return next(filter(None, found), None) or pytest.skip("needs mpiexec")


def mpiexec(ranks, seconds=900):
    """Return the words that start a command on so many ranks, and end it if it hangs."""
    return ["timeout", "-k", "5", str(seconds), launcher(), "-n", str(ranks)]
