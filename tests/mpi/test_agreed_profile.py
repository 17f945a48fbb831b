"""Ranks whose nodes have different profiles."""

import subprocess
import sys

import pytest
from processes import mpiexec

CODE = """import json, os, sys
from mpi4py import MPI
from support import assert_contract, normal
import tcsolve
from tcsolve.device import CPU

comm = MPI.COMM_WORLD
settings = [{"fp64": 1e-6, "leaf": 8}, {"fp64": 1e3, "leaf": 24}][comm.rank]
os.environ["TCSOLVE_PROFILE"] = path = f"{sys.argv[1]}/{comm.rank}.json"
with open(path, "w") as file:
    json.dump({"format_version": 1, "devices": {CPU.kind(): {"settings": settings}}}, file)
a, b = normal(200, 200), normal(200)
solver = tcsolve.factorize(tcsolve.mpi.distribute(a, comm, block=32))
assert_contract(a, solver.solve(b), b)
method = solver._factorization.method
assert (CPU.profile.leaf, method.blocking.leaf, method.precision.name) == (settings["leaf"], 8, "fp32")"""


@pytest.mark.ranks
def test_ranks_follow_the_profile_of_rank_0(tmp_path):
    command = [*mpiexec(2), sys.executable, "-m", "mpi4py", "-c", CODE, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
