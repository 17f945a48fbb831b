"""Matrices that are never stored."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LADDER, Tabulated, assert_contract, geometric, host, normal, relative_error

import tcsolve

N = 300  # more than one tile


@pytest.fixture
def formula(xp):
    return lambda a, dtype=None: tcsolve.from_function(Tabulated(a, xp), a.shape, dtype)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(float, "auto"), (float, "fp16"), (complex, "fp16"), (complex, "fp32"), (np.float32, "auto")],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_formula_meets_the_contract(formula, dtype, precision, transposed):
    a, b = normal(N, N, dtype=dtype), normal(N, 2, dtype=dtype)
    x = tcsolve.solve(formula(a), b, transposed=transposed, precision=precision)
    assert type(x) is np.ndarray and x.dtype == dtype
    assert_contract(a.T if transposed else a, x, b)


def test_x_is_of_the_kind_of_b(formula, put):
    a, b = normal(5, 5), normal(5)
    solver, pair = tcsolve.factorize(formula(a)), tcsolve.lu_factor(formula(a))
    for side in b, put(b):
        for x in tcsolve.solve(formula(a), side), solver.solve(side), tcsolve.lu_solve(pair, side):
            assert type(x) is type(side)
            assert_contract(a, x, b)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("assume_a", ["sym", "her", "pos", "upper triangular", "tridiagonal", "diagonal"])
def test_only_the_declared_part_counts(formula, assume_a, lower):
    a, b = geometric(N, 10, dtype=complex, hermitian=True) + np.eye(N), normal(N, dtype=complex)
    i, j = np.indices(a.shape)
    held = {"upper triangular": i <= j, "tridiagonal": abs(i - j) <= 1, "diagonal": i == j}
    if assume_a == "sym":
        a = np.triu(a) + np.triu(a, 1).T
    meant = np.where(held[assume_a], a, 0) if assume_a in held else a
    written = np.where(held.get(assume_a, i >= j if lower else i <= j), a, np.nan)
    solver = tcsolve.factorize(formula(written), assume_a=assume_a, lower=lower, precision=LADDER)
    assert_contract(meant, solver.solve(b), b)
    assert_contract(meant.conj().T, solver.solve(b, "C"), b)


def test_a_report_agrees_with_that_of_the_array(formula, device):
    a, b = geometric(N, 1e4), normal(N)
    ours, theirs = (
        tcsolve.solve_with_report(m, b, precision=LADDER, device=device)[1] for m in (formula(a), a)
    )
    assert ours.rcond == pytest.approx(theirs.rcond, rel=0.3) and ours.device == theirs.device


def test_a_definite_formula_is_recognized(formula):
    a, b = geometric(N, 10, hermitian=True), normal(N)
    assert tcsolve.solve_with_report(formula(a), b, precision="fp16")[1].method == "cholesky"


def test_extended_residuals(formula):
    a, x = np.rint(8 * normal(N, N)), np.rint(100 * normal(N)) + 0.5
    assert relative_error(tcsolve.solve(formula(a), a @ x, residual="extended"), x) <= 2**-52


def test_singular_and_indefinite_formulas(formula):
    a, b = normal(40, 40), normal(40)
    with pytest.raises(tcsolve.NotPositiveDefiniteError):
        tcsolve.solve(formula(a + a.T + np.diag(abs(2 * a.diagonal()) + 0.1)), b, assume_a="pos")
    a[7] = 0
    with pytest.raises(tcsolve.SingularMatrixError):
        tcsolve.solve(formula(a), b, precision=LADDER)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="ll-conditioned"):
        tcsolve.solve(formula(geometric(40, 1e18)), b, precision=LADDER)


@pytest.mark.parametrize("shape", [(N, 20), (20, N)])
@pytest.mark.parametrize("rank", [20, 10])
def test_least_squares(formula, shape, rank):
    a, b = normal(shape[0], rank) @ normal(rank, shape[1], seed=1), normal(shape[0])
    x = tcsolve.lstsq(formula(a), b, cond=1e-10)[0]
    assert relative_error(x, scipy.linalg.lstsq(a, b, cond=1e-10)[0]) < 1e-10


def test_determinants(formula):
    for a in normal(N, N), geometric(N, 10, hermitian=True):
        assert tcsolve.factorize(formula(a)).slogdet() == pytest.approx(np.linalg.slogdet(a), rel=1e-10)


def test_an_update_keeps_the_factors_for_formulas_and_arrays_alike(formula, device, dear_factors):
    a, b = geometric(N, 10), normal(N)
    solver = tcsolve.factorize(formula(a), precision=LADDER, device=device)
    for step, make in enumerate([formula, np.asarray, formula], 1):
        near = a * (1 + 1e-6 * step * normal(N, N))
        solver.update(make(near))
        x, report = solver.solve_with_report(b)
        assert_contract(near, x, b)
        assert "factor" not in report.attempts[0].seconds
    with pytest.raises(ValueError, match="f returned NaN"):
        solver.update(formula(a * np.nan))
    assert_contract(near, solver.solve(b), b)


def test_an_empty_formula(formula):
    assert tcsolve.solve(formula(np.empty((0, 0))), np.empty(0)).shape == (0,)
    assert tcsolve.factorize(formula(np.eye(3))).solve(np.empty((3, 0))).shape == (3, 0)


@given(st.integers(1, 40), st.integers(0, 99), st.sampled_from("fdFD"), st.sampled_from(["auto", LADDER]))
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
def test_any_small_formula(n, seed, dtype, precision):
    a, b = normal(n, n, dtype=dtype, seed=seed) + 3 * np.eye(n, dtype=dtype), normal(n, dtype=dtype)
    x = tcsolve.solve(tcsolve.from_function(Tabulated(a), a.shape), b, precision=precision)
    assert_contract(a, x, b)


# ---- What it costs


@pytest.mark.parametrize(("assume_a", "most"), [(None, 8), ("pos", 5.5)])
def test_an_easy_matrix_is_computed_few_times(xp, assume_a, most):
    n = 1024
    a, b = normal(n, n), normal(n)
    a = (a + a.T if assume_a else a) + 2 * n * np.eye(n)
    f = Tabulated(a, xp)
    precision = "fp32" if xp is np else "fp16"
    x = tcsolve.solve(tcsolve.from_function(f, a.shape), b, assume_a=assume_a, precision=precision)
    assert_contract(a, x, b)
    assert f.entries <= most * n * n


def test_the_cpu_holds_little_but_the_factors():
    n = 3000
    a = tcsolve.from_function(
        lambda i, j: 1 / (1 + (i[:, None] - 0.9 * j) ** 2) + 9 * (i[:, None] == j), (n, n)
    )
    tracemalloc.start()
    try:
        solver = tcsolve.factorize(a, precision="fp32")
        x = solver.solve(np.ones(n))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert solver.nbytes <= 4.1 * n * n and peak <= 4.5 * n * n
    assert abs(a._f(np.arange(n), np.arange(n)) @ x - 1).max() < 1e-14


def test_progress_shows_the_passes(formula, capsys):
    tcsolve.solve(formula(normal(9, 9)), normal(9), progress=True)
    assert "pass 1 over f" in (shown := capsys.readouterr().err) and "pass 3 over f" in shown


# ---- What is refused


def solve_with(f, device, **options):
    return tcsolve.solve(tcsolve.from_function(f, (N, N), **options), np.ones(N), device=device)


def easy(i, j):
    return 1 / (1 + abs(i[:, None] - j)) ** 2


def eye(i, j):
    return np.ones_like(i).cumsum()[:, None] == np.ones_like(j).cumsum()


def test_an_f_that_raises(device):
    def f(i, j):
        return easy(i, j) if int(i[0]) == 0 else {}["late"]

    library = "NumPy" if device == "cpu" else "CuPy.* pass device='cpu'"
    with pytest.raises(KeyError, match=f"f raised this for .* {library}"):
        solve_with(f, device)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda i, j: i * 1.0, r"f returned shape \(1,\) for 1 rows and 1 columns"),
        (lambda i, j: easy(i, j).T, "f returned shape"),
        (lambda i, j: None, "the tile that f returns must hold numbers"),
        (lambda i, j: easy(i, j) * (1j if len(i) > 1 else 1), "pass dtype=complex"),
        (lambda i, j: 1 / (i[:, None] - j), "f returned NaN or infinity in row 0, column 0"),
        (lambda i, j: easy(i, j) / ((i[:, None] != 280) | (j != 17)), "in row 280, column 17"),
        (lambda i, j: easy(i, j) + (i[:, None] - i[0] == j - j[0]), "the same entries in another tile"),
        (lambda i, j: easy(i, j) + 1e-13 * eye(i, j), "another tile"),
        (lambda i, j: easy(i, j) ** (1 / (1 + j.max())), "another tile"),
    ],
)
def test_an_f_that_returns_something_else(device, f, cause):
    with pytest.raises(ValueError, match=cause):
        solve_with(f, device)


def test_rounding_errors_that_depend_on_the_tile_are_allowed():
    a, b = normal(N, N), normal(N)

    def f(i, j):
        return a[np.ix_(i, j)] * (1 + 1e-6 * normal(len(i), len(j)))

    assert relative_error(tcsolve.solve(tcsolve.from_function(f, a.shape), b), np.linalg.solve(a, b)) < 1e-2


def test_a_random_f(xp, device):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="different values the second time"):
        solve_with(lambda i, j: easy(i, j) + 1e-11 * xp.asarray(rng.random((len(i), len(j)))), device)


@pytest.mark.parametrize("change", [lambda a: -a, lambda a: a[:, ::-1], lambda a: a + 1e-9 * np.eye(N)[::-1]])
def test_an_f_that_changes_under_a_solver(xp, change):
    a, b = normal(N, N), normal(N)
    f = Tabulated(a, xp)
    solver = tcsolve.factorize(matrix := tcsolve.from_function(f, a.shape))
    f.a = xp.asarray(change(a))
    with pytest.raises(ValueError, match=r"different values the second time.*update"):
        solver.solve(b)
    solver.update(matrix)
    assert_contract(change(a), solver.solve(b), b)


def test_f_may_reuse_its_memory_and_change_its_indices():
    a, b, buffer = geometric(N, 10, hermitian=True), normal(N), np.empty(N * N)

    def f(i, j):
        tile = buffer[: len(i) * len(j)].reshape(len(i), len(j))
        tile[:], i[:], j[:] = a[np.ix_(i, j)], 0, 0
        return tile

    assert_contract(a, tcsolve.solve(tcsolve.from_function(f, a.shape), b, assume_a="pos"), b)


def test_a_formula_is_not_saved(formula, tmp_path):
    solver, path = tcsolve.factorize(formula(np.eye(3))), tmp_path / "solver.tcs"
    path.write_text("earlier")
    for save in lambda: solver.save(path), lambda: pickle.dumps(solver):
        with pytest.raises(TypeError, match="never stored, so its solver cannot be saved"):
            save()
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
    assert host(solver.solve([1, 2, 3])).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: tcsolve.from_function(np.eye(2), (2, 2)), TypeError, "f must be a function"),
        (lambda: tcsolve.from_function(easy, 2), ValueError, "shape must be two integers"),
        (lambda: tcsolve.from_function(easy, (2, 2), str), ValueError, "dtype must be a type of number"),
        (lambda: tcsolve.solve(np.eye(2), tcsolve.from_function(easy, (2, 2))), TypeError, "never stored"),
        (lambda: tcsolve.solve(tcsolve.from_function(easy, (2, 3)), [1, 2]), ValueError, "Expected square"),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
