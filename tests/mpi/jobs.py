"""Start the scripts of this folder as MPI jobs."""

import os
import subprocess
import sys
from pathlib import Path

from processes import mpiexec


def run(ranks, script, *words, runner=("-m", "mpi4py"), seconds=900, **environment):
    command = [*mpiexec(ranks, seconds), sys.executable, *runner, Path(__file__).with_name(script), *words]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def launch(ranks, device, *scenarios, script="scenarios.py", **environment):
    result = run(ranks, script, device, *scenarios, **environment)
    assert result.returncode == 0, result.stdout + result.stderr[-6000:]
    assert result.stdout.split() == list(scenarios)
