"""``tcsolve check``. On one GPU it is run by the rehearsal of benchmarks/card.py."""

import re
import sys

import pytest
from processes import first_gpus


def sabotaged(code):
    """Return a program that is the command after `code` has run."""
    return sys.executable, "-c", f"{code}\nfrom tcsolve.cli import main\nmain()"


def test_the_cpu_passes_in_every_format_and_method(shell):
    out, err = shell.run("check")
    assert re.search(r"All \d+ checks passed on cpu\.\n$", out)
    for method in ("lu", "cholesky", "qr"):
        for name in ("fp16-sparse", "fp8", "int8", "bf16", "fp16", "tf32", "fp16x3", "fp32", "fp64"):
            assert re.search(rf"^ {method} +\| {name} +\| ok .*\| ok ", out, re.MULTILINE)
    assert re.search(r"^GPU +none: .*(CuPy|driver|CUDA_VISIBLE_DEVICES)", out, re.MULTILINE)
    assert out.isascii()
    assert err == ""


WRONG_ANSWER = """from tcsolve.refinement.systems import System
right = System.scale_out
System.scale_out = lambda *arguments: right(*arguments) * (1 + 1e-12)"""
SLIGHTLY_OFF = """from tcsolve.device.cpu import emulation
right = emulation.decode
emulation.decode = lambda *arguments: right(*arguments) * 1.01"""
NO_LOW_PARTS = """from tcsolve.device import CPU
right = CPU._reduced_update
def update(c, left, operand, precision):
    if precision.parts == 3:
        left[:, : left.shape[1] // 3] = 0
    right(c, left, operand, precision)
CPU._reduced_update = update"""


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        (WRONG_ANSWER, "lu, fp16, real: the backward error is"),
        (NO_LOW_PARTS, "lu, fp16x3, real: x is right, but"),
        (SLIGHTLY_OFF, "product, bf16, real: it is"),
    ],
    ids=["wrong answer", "coarse factors", "wrong product"],
)
def test_a_fault_that_the_solver_does_not_see_is_found(shell, code, fault):
    out, _ = shell.run("check", "--device", "cpu", program=sabotaged(code), status=1)
    assert f"FAILED {fault}" in out
    assert re.search(r"\d+ of \d+ checks FAILED on cpu", out)


@pytest.mark.parametrize("command", ["check", "tune"])
def test_a_missing_device_is_explained(shell, command):
    without_cupy = sabotaged("import sys; sys.modules['cupy'] = None")
    assert "needs CuPy" in shell.error(command, "--device", "cuda", program=without_cupy)
    assert "--device must be" in shell.error(command, "--device", "gpu", status=2)


FEW_CASES = """from tcsolve.cli.check import command as check
every = check.local_cases
check.local_cases = lambda formats: [c for c in every(formats) if c.precision == "fp16"][:1]"""


@pytest.mark.ranks
def test_the_transport_between_cpus(shell):
    out, _ = shell.run("check", "--device", "cpu", program=sabotaged(FEW_CASES), ranks=3)
    assert len(re.findall(r"on (1 x 3|3 x 1) ranks, mpi .*\| ok .*\| ok ", out)) == 6
    assert out.count("checks passed on 3 ranks") == 1


@pytest.mark.ranks
def test_a_fault_on_one_rank_is_told_with_that_rank(shell):
    code = f"{FEW_CASES}\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1: exec({WRONG_ANSWER!r})"
    out, _ = shell.run("check", "--device", "cpu", program=sabotaged(code), ranks=2, status=1)
    assert "FAILED lu, fp16, real, rank 1: the backward error" in out


@pytest.mark.ranks
@pytest.mark.gpu
@pytest.mark.slow
def test_the_transport_between_gpus(shell):
    out, _ = shell.run("check", program=sabotaged(FEW_CASES), ranks=2, env=first_gpus(2))
    assert len(re.findall(r"ranks, (nccl|cuda-mpi|staged) .*\| ok .*\| ok ", out)) == 6
