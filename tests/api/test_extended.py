"""Double-double residuals, against solutions in 60-digit arithmetic."""

import functools
import warnings

import numpy as np
import pytest
import scipy.linalg
from scipy.linalg import LinAlgWarning
from support import geometric, normal, relative_error

import tcsolve


@functools.cache
def problem(kind, size, dtype=float):
    mpmath = pytest.importorskip("mpmath")
    a = {
        "hilbert": lambda: scipy.linalg.hilbert(size),
        "square": lambda: geometric(40, size, dtype=dtype),
        "tall": lambda: geometric(12, size, m=30, dtype=dtype),
        "wide": lambda: geometric(12, size, m=30, dtype=dtype).T,
    }[kind]()
    b = normal(len(a), dtype=dtype)
    with mpmath.workdps(60):
        m, v = mpmath.matrix(a.tolist()), mpmath.matrix(b.tolist())
        x = m.H * mpmath.lu_solve(m * m.H, v) if kind == "wide" else mpmath.lu_solve(m.H * m, m.H * v)
        return a, b, np.array([dtype(entry) for entry in x])


@pytest.mark.parametrize("order", [2, 5, 8, 10])
@pytest.mark.parametrize("assume_a", [None, "gen", "pos"])
def test_hilbert_matrices(put, precision, order, assume_a):
    a, b, exact = problem("hilbert", order)
    x = tcsolve.solve(put(a), b, assume_a=assume_a, residual="extended", precision=precision)
    assert relative_error(x, exact) < 4e-16


@pytest.mark.parametrize(
    "cond", [1e2, 1e6, pytest.param(1e10, marks=pytest.mark.slow), pytest.param(1e14, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_prescribed_spectra(put, precision, cond, dtype):
    a, b, exact = problem("square", cond, dtype)
    x, report = tcsolve.solve_with_report(put(a), b, residual="extended", precision=precision)
    assert relative_error(x, exact) <= report.forward_error < 4e-16
    assert report.precision == "fp16" or precision == "auto" or cond > 1e2


@pytest.mark.parametrize("kind", ["tall", "wide"])
@pytest.mark.parametrize(
    ("cond", "dtype"), [(1e2, complex), (1e7, float), pytest.param(1e12, float, marks=pytest.mark.slow)]
)
def test_least_squares(put, precision, kind, cond, dtype):
    a, b, exact = problem(kind, cond, dtype)
    assert (
        relative_error(tcsolve.lstsq(put(a), b, residual="extended", precision=precision)[0], exact) < 4e-16
    )


def test_zero_solutions_settle(put):
    a = np.array([[1.0, 2], [1, -2], [0, 0], [0, 0]])  # b lies in the zero rows, so no rounding reaches x
    x, report = tcsolve.lstsq_with_report(
        put(a), np.array([[0.0, 0], [0, 0], [1, 0], [-1, 0]]), residual="extended"
    )
    assert report.converged
    assert not x.any()


@pytest.mark.parametrize("dtype", "dDf")
def test_a_solution_that_cancels_is_zero(put, precision, dtype):
    half, side = normal(6, 3, dtype=dtype), normal(6, dtype=dtype)
    a, b = np.r_[half, half], np.c_[np.r_[side, -side], np.r_[side, side]]
    x, report = tcsolve.lstsq_with_report(put(a), b, residual="extended", precision=precision)
    assert report.converged and not x[:, 0].any()
    assert relative_error(x[:, 1], scipy.linalg.lstsq(half, side)[0]) < 1e3 * np.finfo(dtype).eps


@pytest.mark.parametrize(
    ("a", "b"),
    [([[1], [1]], [1, -1]), ([[1], [1j]], [1j, 1]), ([[1, 0], [1, 1], [1, 2]], [0.1j, -0.2j, 0.1j])],
)
def test_a_b_that_is_orthogonal_to_a_is_all_residual(put, a, b):
    x, residues, *_ = tcsolve.lstsq(put(a), b, residual="extended")
    assert not x.any() and float(residues) == pytest.approx(np.linalg.norm(b) ** 2)
    wide = tcsolve.factorize(put(np.array(a).conj().T), residual="extended")
    assert not wide.solve(b, "C").any()


@pytest.mark.parametrize("tiny", [1e-20, 1e-40])
def test_a_tiny_solution_is_not_taken_for_zero(put, tiny):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = tcsolve.lstsq(put(np.ones((4, 1))), [1, tiny, -1, 0], residual="extended")[0]
    assert caught or relative_error(x, np.array([tiny / 4])) < 4e-16


def test_it_says_so_when_nothing_can(put):
    with pytest.warns(LinAlgWarning, match="last digit"):
        report = tcsolve.solve_with_report(put(geometric(60, 1e25)), normal(60), residual="extended")[1]
    assert not report.converged
    assert report.forward_error > 1e-3


def test_the_last_digit_is_not_claimed_beyond_double_double(put):
    a = np.array([[3, 1, 1e-70], [1, 3, 0], [1e-70, 0, 3e-80]])  # x₂ is the largest, but not once scaled
    with pytest.warns(LinAlgWarning, match="last digit"):
        report = tcsolve.solve_with_report(put(a), [0.1, 0.7, 1e-69], assume_a="pos", residual="extended")[1]
    assert not report.converged
