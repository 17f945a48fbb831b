"""`Solver.slogdet`, against NumPy and against exact values."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LADDER, geometric, normal, wilkinson

import tcsolve

pytestmark = pytest.mark.usefixtures("either_solver")


def assert_agrees(found, a, tolerance=1e-11):
    sign, log = np.linalg.slogdet(a.astype(np.result_type(a, float)))
    assert (type(found.sign), type(found.logabsdet)) == (type(sign), type(log))
    assert abs(found.sign - sign) <= tolerance
    assert abs(found.logabsdet - log) <= tolerance


FORMS = {
    "general": lambda a: a,
    "column-major": np.asfortranarray,
    "scaled": lambda a: a * 2.0 ** (np.arange(len(a)) % 7 * 4)[:, None],
    "definite": lambda a: a @ a.conj().T + np.eye(len(a)),
    "diagonal": lambda a: np.diag(a.diagonal()),
    "triangular": lambda a: np.tril(a) + 5 * np.diag(np.sign(a.diagonal())),
    "tridiagonal": lambda a: np.triu(np.tril(a, 1), -1),
}


@settings(max_examples=60)
@given(
    st.sampled_from(list(FORMS)),
    st.integers(1, 50),
    st.sampled_from("fdD"),
    st.sampled_from(["auto", LADDER]),
)
def test_it_agrees_with_numpy(form, n, dtype, precision):
    a = FORMS[form](normal(n, n, dtype=dtype))
    assert_agrees(tcsolve.factorize(a, precision=precision).slogdet(), a, 1e-10)


@pytest.mark.parametrize("form", ["general", "definite", "tridiagonal"])
def test_it_climbs_to_fp64(put, form):
    a = FORMS[form](normal(40, 40, dtype=complex))
    solver = tcsolve.factorize(put(a), precision=LADDER)
    assert_agrees(solver.slogdet(), a)
    assert "fp64" in repr(solver)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("n", [70, 71])
def test_growth_leads_to_a_qr(put, dtype, n):
    a = wilkinson(n, dtype) * (np.exp(0.8j) if dtype is complex else 1)
    solver = tcsolve.factorize(put(np.asfortranarray(a)))
    assert_agrees(solver.slogdet(), a)
    assert "qr" in repr(solver)


def test_a_named_triangle_stands_for_the_matrix():
    a = geometric(30, 100, dtype=complex, hermitian=True)
    assert_agrees(tcsolve.factorize(np.tril(a) + np.tri(30, k=-1).T, assume_a="pos", lower=True).slogdet(), a)


@pytest.mark.parametrize("precision", ["auto", LADDER])
def test_a_nearly_symmetric_matrix_is_not_taken_for_a_symmetric_one(put, precision):
    a, e = np.eye(5), 2.0**-48
    a[0, 4] = a[4, 0] = 0.1
    a[1:3, 1:3] = [[1, 1 + 3 * e], [1 - e, 1]]  # its lower triangle is that of a positive definite matrix
    assert_agrees(tcsolve.factorize(put(a), precision=precision).slogdet(), a)
    symmetric = tcsolve.factorize(put(geometric(20, 10, hermitian=True)), precision=precision)
    symmetric.slogdet()
    assert "fp64 cholesky" in repr(symmetric)


def test_exact_cases():
    order = np.random.default_rng(0).permutation(50)
    assert tcsolve.factorize(np.eye(50)[order]).slogdet() == (np.linalg.det(np.eye(50)[order]), 0)
    assert tcsolve.factorize(np.empty((0, 0))).slogdet() == (1, 0)
    huge = tcsolve.factorize((np.eye(100) + 1) * 2.0**1000).slogdet()  # det (I + 11ᵀ) = n + 1
    assert huge.logabsdet == pytest.approx(np.log(101) + 100_000 * np.log(2), rel=1e-15)


@pytest.mark.parametrize("assume_a", [None, "gen"])
@pytest.mark.parametrize("below", [59, 1], ids=["full", "bidiagonal"])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_ill_conditioned_triangle_has_an_exact_determinant(put, assume_a, below, transposed):
    a = (1 + 1j) * (np.eye(60) - 3 * np.triu(np.tri(60, k=-1), -below))  # (1 + i)⁶⁰ = −2³⁰
    a = put(a.T if transposed else a)
    for factors in tcsolve.factorize(a, assume_a=assume_a), tcsolve.lu_factor(a):
        assert factors.slogdet() == pytest.approx((-1, 30 * np.log(2)), abs=1e-13)


def test_a_singular_matrix(put):
    with pytest.warns(scipy.linalg.LinAlgWarning, match="singular"):
        factors = tcsolve.lu_factor(put(normal(20, 20) * [1, 0, *[1] * 18]), precision=LADDER)
    assert factors.slogdet() == factors.slogdet(atol=1) == (0, -np.inf)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="the determinant may have no correct digit"):
        tcsolve.factorize(put(scipy.linalg.hilbert(14))).slogdet()


@pytest.mark.parametrize("dtype", [float, complex])
def test_atol_stops_at_the_first_factors_that_meet_it(put, dtype):
    a = geometric(64, 4, dtype=dtype)
    solver = tcsolve.factorize(put(a), precision=LADDER)
    for atol, rung in ((0.5, "fp16"), (1e-3, "fp32"), (1e-10, "fp64")):
        assert_agrees(solver.slogdet(atol), a, atol)
        assert rung in repr(solver)


@settings(max_examples=40)
@given(
    st.integers(8, 60),
    st.integers(0, 9),
    st.integers(-7, 1),
    st.booleans(),
    st.sampled_from(["bf16", "fp16"]),
)
def test_the_error_is_within_atol(n, digits, exponent, hermitian, first):
    a = geometric(n, 10.0**digits, hermitian=hermitian)
    found = tcsolve.factorize(a, precision=(first, "fp32", "fp64")).slogdet(atol=10.0**exponent)
    sign, log = np.linalg.slogdet(a)
    assert found.sign == sign
    assert abs(found.logabsdet - log) <= 10.0**exponent + 10.0 ** (digits - 14)


def test_stale_factors_do_not_pass_for_new_ones(put, dear_factors):
    a = geometric(40, 10)
    for atol, new in ((None, a * 1.0001), (1e-3, a * 1.0001), (np.inf, a * [-1, *[1] * 39])):
        solver = tcsolve.factorize(put(a), precision="fp64")
        solver.update(put(new))
        assert_agrees(solver.slogdet(atol), new)


def test_a_pinned_format_that_is_too_coarse_keeps_its_factors():
    solver = tcsolve.factorize(geometric(40, 10, hermitian=True), precision="fp16")
    for atol, message in ((None, "no atol was given"), (1e-9, "estimated error is")):
        with pytest.raises(tcsolve.ConvergenceError, match=message):
            solver.slogdet(atol)
    assert "fp16 cholesky" in repr(solver)


def test_what_has_no_determinant():
    with pytest.raises(ValueError, match="only a square matrix"):
        tcsolve.factorize(normal(5, 3)).slogdet()
    for atol in (-1, np.nan, "1e-3"):
        with pytest.raises(ValueError, match="atol must be"):
            tcsolve.factorize(np.eye(2)).slogdet(atol)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="NaN"):
        assert np.isnan(tcsolve.factorize(np.full((3, 3), np.nan), check_finite=False).slogdet()).all()
