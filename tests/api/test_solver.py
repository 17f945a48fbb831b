"""Reusable solvers, reports, and what a solve tells along the way."""

import dataclasses
import json
import logging
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
from support import LADDER, U, assert_contract, geometric, normal, omega, relative_error

import tcsolve
from tcsolve import Status

pytestmark = pytest.mark.usefixtures("either_solver")


def test_a_solver_remembers_the_rung_that_worked(put):
    a = geometric(100, 1e6)  # BF16 would need about 100 iterations, and FP32 needs 5
    solver = tcsolve.factorize(put(a), precision=("bf16", "fp32", "fp64"), maxiter=25)
    first, second = (solver.solve_with_report(normal(100, seed=seed))[1] for seed in (1, 2))
    assert [[t.precision for t in r.attempts] for r in (first, second)] == [["bf16", "fp32"], ["fp32"]]
    assert "factor" in first.attempts[-1].seconds
    assert list(second.attempts[0].seconds) == ["refine"]


def test_a_solver_keeps_its_own_matrix_unless_allowed(put):
    a, b = normal(64, 64), normal(64)
    given = put(a.copy())
    copying, borrowing = (
        tcsolve.factorize(given, overwrite_a=allow, precision="fp16") for allow in (False, True)
    )
    assert copying.nbytes - borrowing.nbytes == a.nbytes
    assert borrowing.nbytes >= a.nbytes // 2
    given[...] = 0
    assert_contract(a, copying.solve(b), b)


def test_closing_releases_the_memory(put):
    with tcsolve.factorize(put(normal(50, 50)), precision="fp16") as solver:
        solver.solve(np.ones(50))
        factors = weakref.ref(solver._factorization.factors)
        assert "fp16 lu" in repr(solver)
    assert (factors(), solver.nbytes) == (None, 0)
    with pytest.raises(ValueError, match="closed"):
        solver.solve(np.ones(50))


def test_auto_goes_direct_for_many_columns(two_cores):
    solver = tcsolve.factorize(normal(1500, 1500), device="cpu")
    assert "fp32" in repr(solver)
    solver.solve(normal(1500, 200))
    assert "fp64" in repr(solver)


def test_a_pinned_breakdown_is_raised_by_factorize(put):
    with pytest.raises(tcsolve.ConvergenceError, match="breakdown"):
        tcsolve.factorize(put(np.ones((20, 20))), precision="fp32")


def test_the_preconditioner_speeds_up_scipy():
    a, b = normal(150, 150, dtype=complex), normal(150, dtype=complex)
    operator = tcsolve.factorize(a, precision="fp16").aspreconditioner()
    nearby = a + 1e-4 * normal(150, 150, seed=1)
    x, info = scipy.sparse.linalg.gmres(nearby, b, M=operator, rtol=1e-10, restart=15, maxiter=4)
    assert info == 0
    assert omega(nearby, x, b) < 1e-9
    assert omega(a.conj().T, operator.H @ b, b) < 1e-2


@pytest.mark.gpu
def test_the_preconditioner_speeds_up_cupy(cupy):
    from cupyx.scipy.sparse import linalg

    a, b = geometric(80, 1e3, hermitian=True), normal(80)
    operator = tcsolve.factorize(cupy.asarray(a), precision="fp16").aspreconditioner()
    x, info = linalg.cg(cupy.asarray(a), cupy.asarray(b), M=operator, atol=1e-10, rtol=0, maxiter=15)
    assert info == 0
    assert omega(a, x, b) < 1e-10


@pytest.mark.parametrize(
    "cond", [1e2, pytest.param(1e7, marks=pytest.mark.slow), pytest.param(1e13, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_report_is_right_about_the_answer(put, precision, cond, transposed):
    a, exact = (geometric(60, cond) * 2.0**46).round() * 2.0 ** (np.arange(60) % 3), np.sign(normal(60, 2))
    b = (a.T if transposed else a) @ exact  # sums of integers below 2⁵³, so without error
    x, report = tcsolve.solve_with_report(put(a), b, transposed=transposed, precision=precision)
    assert 0.5 < report.rcond * np.linalg.cond(a, 1) < 4
    assert relative_error(x, exact) <= report.forward_error < 1e3 * U / report.rcond
    assert abs(report.backward_error - omega(a.T if transposed else a, x, b)) < 4 * U


def test_a_report_prints_and_travels():
    with pytest.raises(tcsolve.ConvergenceError) as caught:
        tcsolve.solve(geometric(50, 1e10), normal(50), precision=("bf16", "fp16"), maxiter=9)
    report = pickle.loads(pickle.dumps(caught.value)).report
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["converged"], data["forward_error"], data["iterations"]) == (False, None, report.iterations)
    assert data["attempts"][1]["advice"] in repr(report)
    assert "<table>" in report._repr_html_()
    assert all(status.advice for status in Status)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.converged = True


def test_logging_and_the_progress_bar(put, caplog, capsys):
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        tcsolve.solve(put(geometric(60, 1e11)), normal(60), precision=LADDER, maxiter=10, progress=True)
    assert "fp16 lu on" in caplog.text
    assert "fp64 lu on" in caplog.text
    assert "fp16 refinement" in capsys.readouterr().err
