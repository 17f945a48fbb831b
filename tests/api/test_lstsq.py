"""Least squares."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.linalg
from support import LADDER, geometric, host, normal, relative_error

import tcsolve


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "fp16x3", "fp32", "fp64"])
@pytest.mark.parametrize("shape", [(130, 50), (50, 130)])
def test_every_format_matches_scipy(put, name, dtype, shape):
    a, b = normal(*shape, dtype=dtype), normal(shape[0], 2, dtype=dtype)
    x, report = tcsolve.lstsq_with_report(put(a), put(b), precision=name)
    assert relative_error(x, scipy.linalg.lstsq(a, b)[0]) < 1e-14
    assert (report.converged, report.method, report.precision) == (True, "qr", name)
    assert 0.9 < report.rcond * np.linalg.cond(a) < 2


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (5, 5), (7, 1), (1, 7), (1, 1), (0, 3), (3, 0)])
@pytest.mark.parametrize("columns", [(), pytest.param((2,), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("of_a", "of_b"), [("d", "d"), ("f", "f"), ("d", "D")])
def test_results_have_scipys_shapes_and_types(put, shape, columns, of_a, of_b):
    a, b = normal(*shape, dtype=of_a), normal(shape[0], *columns, dtype=of_b)
    x, residues, rank, s = tcsolve.lstsq(put(a), b)
    expected = scipy.linalg.lstsq(a, b)
    assert (rank, s, x.dtype, x.shape) == (expected[2], None, np.result_type(a, b), expected[0].shape)
    assert residues.shape == np.shape(expected[1])
    for ours, theirs in zip((x, residues), expected, strict=False):
        np.testing.assert_allclose(host(ours), theirs, rtol=1e4 * np.finfo(x.dtype).eps)


def test_many_panels(put, tune):
    tune(block=32, lookahead=True)
    a, b = np.asfortranarray(normal(150, 101, dtype=complex)), normal(150)
    assert (
        relative_error(tcsolve.lstsq(put(a), b, precision="fp16", leaf=8)[0], scipy.linalg.lstsq(a, b)[0])
        < 1e-14
    )


@pytest.mark.parametrize(
    "cond", [1e2, pytest.param(1e6, marks=pytest.mark.slow), pytest.param(1e11, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("residual", [0, 1e-9, 1e4])
def test_any_size_of_residual_converges(put, precision, cond, residual):
    a, exact = geometric(30, cond, m=90), normal(30)
    b = a @ exact + residual * scipy.linalg.null_space(a.T)[:, 0]
    x, report = tcsolve.lstsq_with_report(put(a), b, precision=precision)
    assert report.converged
    assert relative_error(x, exact) < 1e-14 * cond * (1 + cond * residual)
    reference = (
        tcsolve.lstsq(a, b, residual="extended", device="cpu")[0]
        if cond * cond * residual < 1e15
        else host(x)
    )
    assert relative_error(x, reference) <= report.forward_error


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_units_do_not_change_the_rank(put, precision, scale):
    a, b, units = normal(40, 5), normal(40), np.array([1, 1e-3, 1, scale, 1])
    with pytest.warns(tcsolve.ScalingWarning, match="full rank 5 only once its columns are scaled"):
        x, _, rank, _ = tcsolve.lstsq(put(a * units), b, precision=precision)
    assert rank == 5
    np.testing.assert_allclose(host(x) * units, scipy.linalg.lstsq(a, b)[0], rtol=1e-12)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("third", ["dependent", "zero"])
def test_rank_deficiency_gets_scipys_answer(put, precision, wide, third):
    t = np.linspace(0, 1, 30)
    a = np.c_[t**0, t, (0.1 + 0.3 * t) * (third == "dependent")]
    a, b = (a.T, np.ones(3)) if wide else (a, np.sin(t))
    x, residues, rank, s = tcsolve.lstsq(put(a), b, cond=1e-12, precision=precision)
    expected = scipy.linalg.lstsq(a, b, cond=1e-12)
    assert (rank, residues.size) == (2, 0)
    assert max(relative_error(x, expected[0]), relative_error(s, expected[3])) < 1e-14


def test_cond_truncates_a_matrix_that_low_precision_solves(put):
    a, b = geometric(20, 100, m=50), normal(50)
    x, report = tcsolve.lstsq_with_report(put(a), b, cond=0.05, precision=LADDER)
    assert report.method == "svd"
    assert relative_error(x, scipy.linalg.lstsq(a, b, cond=0.05)[0]) < 1e-13


@pytest.mark.parametrize("trans", "NTC")
def test_a_rectangular_solver(put, trans):
    a = normal(70, 30, dtype=complex)
    matrix = {"N": a, "T": a.T, "C": a.conj().T}[trans]
    b = normal(len(matrix), 2, dtype=complex)
    x = tcsolve.factorize(put(a), precision="fp16").solve(b, trans)
    assert relative_error(x, scipy.linalg.lstsq(matrix, b)[0]) < 1e-14


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (np.ones((3, 2)), np.ones(2), {}, "b needs 3 rows"),
        (np.ones(3), np.ones(3), {}, "must be a matrix"),
        (np.ones((2, 3, 2)), np.ones((3, 3, 1)), {}, "do not broadcast"),
        (np.eye(3, 2), np.ones(3), {"lapack_driver": "gels"}, "lapack_driver must be"),
        (np.eye(3, 2), [1, np.nan, 1], {}, "NaN"),
        (np.eye(3, 2), np.ones(3), {"cond": "small"}, "cond must be"),
    ],
)
def test_bad_input(a, b, options, words):
    with pytest.raises(ValueError, match=words):
        tcsolve.lstsq(a, b, **options)


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments, **options), caught


def test_float32_rank_deficiency(put):
    a, b = np.ones((100, 2), "f"), np.arange(100, dtype="f")
    (x, _, rank, _), caught = warnings_of(tcsolve.lstsq, put(a), b)
    assert (rank, host(x).tolist()) == (1, [24.75, 24.75])
    assert len(caught) == scipy.linalg.lstsq(a, b)[2] - 1  # SciPy may keep noise


@pytest.mark.parametrize("dtype", "df")
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("size", [1e-3, 0.3, 3, 1e3])
def test_a_rank_other_than_scipys_is_warned_of(put, precision, dtype, wide, size):
    a = (np.array([[1, 1], [2, -1], [3, 2]]) * [1, size * np.finfo(dtype).eps]).astype(dtype)
    a, b = a.T if wide else a, np.array([1.1, 1.9, 3.2], dtype)[: 3 - wide]
    (_, _, rank, _), caught = warnings_of(tcsolve.lstsq, put(a), b, precision=precision)
    assert (rank, len(caught)) == (2, 2 - scipy.linalg.lstsq(a, b)[2])
    assert all(w.category is tcsolve.ScalingWarning and w.filename == __file__ for w in caught)


@pytest.mark.parametrize("driver", ["gelsd", "gelsy", "gelss"])
@pytest.mark.parametrize("last", [0, 1])
def test_lapack_driver(put, driver, last):
    a, b = normal(9, 3) * [1, 1, last], normal(9)
    x, residues, rank, _ = tcsolve.lstsq(put(a), b, None, False, False, True, driver)
    expected = scipy.linalg.lstsq(a, b, lapack_driver=driver)
    assert relative_error(x, expected[0]) < 1e-14
    assert (rank, residues.size) == (expected[2], last and driver != "gelsy")


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((2, 5, 3), (5,)),
        ((2, 1, 5, 3), (3, 5, 2)),
        ((5, 3), (2, 5, 4)),
        ((2, 3, 5), (3, 2)),
        ((1, 4, 4), (4, 1)),
    ],
)
def test_batches_broadcast_as_in_scipy(put, a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape)
    expected = scipy.linalg.lstsq(a, b)
    for ours, theirs in zip(tcsolve.lstsq(put(a), b)[:3], expected, strict=False):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(host(ours), theirs, rtol=1e-9)
    assert tcsolve.lstsq_with_report(put(a), b)[1].shape == expected[2].shape


def test_a_batch_names_its_odd_members(put):
    a, b = normal(3, 6, 2) * np.array([[1, 1], [1, 0], [1, 1e-30]])[:, None], normal(6)
    with pytest.warns(tcsolve.ScalingWarning, match="index 2 of the batch"):
        _, residues, rank, _ = tcsolve.lstsq(put(a), b)
    assert (rank.tolist(), np.isnan(host(residues)).tolist()) == ([2, 1, 2], [False, True, False])
    a[1, 0, 0] = np.inf
    with pytest.raises(ValueError, match=r"NaNs.*index 1 "):
        tcsolve.lstsq(put(a), b)


def with_dummies(m, n):
    """An intercept, and a column for each of n − 1 groups, which add up to it."""
    return np.c_[np.ones(m), np.eye(n - 1)[np.argsort(normal(m)) % (n - 1)]]


@pytest.mark.parametrize("driver", ["gelsd", "gelsy"])
@pytest.mark.parametrize(
    ("a", "rank"),
    [(with_dummies(2000, 6), 5), (np.full((300, 20), 0.7), 1), (normal(40, 20) @ normal(20, 60), 20)],
)
def test_noise_never_passes_for_a_singular_value(put, a, rank, driver):
    b = normal(len(a), dtype=complex)
    (x, _, found, _), caught = warnings_of(tcsolve.lstsq, put(a), b, lapack_driver=driver)
    assert (found, len(caught)) == (rank, scipy.linalg.lstsq(a, b, lapack_driver=driver)[2] != rank)
    for each in x, warnings_of(tcsolve.factorize(put(a)).solve, b)[0]:
        assert relative_error(each, scipy.linalg.pinv(a, rtol=1e-10) @ b) < 1e-11


@pytest.mark.parametrize("dtype", "dDf")
@pytest.mark.parametrize("power", [0.5, 0.85, 0.95, 1.02, 2])
def test_a_heavy_row_does_not_spoil_a_fit_silently(put, dtype, power):
    weight = 2.0 ** round(power * np.finfo(dtype).nmant)
    a = np.array([[weight, weight], [1, 0], [0, 1]], dtype)
    b = a @ np.array([1, 2], dtype)
    for solve in (
        lambda: tcsolve.factorize(put(a)).solve(b),
        lambda: tcsolve.factorize(put(a.T)).solve(b, "T"),
        lambda: tcsolve.lstsq(put(a), b)[0],
        lambda: tcsolve.lstsq(put(np.stack([a, a])), b)[0][1],
    ):
        x, caught = warnings_of(solve)
        assert caught or relative_error(x, np.array([1, 2])) < 100 * np.finfo(dtype).eps
        assert power < 2 or "rank 1, but the matrix has rank 2 once its rows" in str(caught[0].message)


@pytest.mark.parametrize(
    "a",
    [
        [[1e16, 1e16, 0], [1, 0, 1e3], [0, 1, 1e3], [0, 0, 1e3]],
        [[1e200, 1e200], [1e-100, 0], [0, 1e-100]],
        np.c_[np.ones(10_000), 1 + 1e-13 * np.linspace(-1, 1, 10_000)],
    ],
    ids=["a column in other units", "a vast range", "a true singular value at the level of noise"],
)
def test_a_solver_never_drops_a_direction_silently(a):
    a = np.array(a)
    exact = np.arange(1.0, a.shape[1] + 1)
    x, caught = warnings_of(tcsolve.factorize(a).solve, a @ exact)
    assert caught or relative_error(x, exact) < 1e-2


@pytest.fixture
def svds(monkeypatch):
    """A list that grows with each SVD that decides a rank."""
    made = []
    for name in "svd", "svdvals", "lstsq":
        function = getattr(scipy.linalg, name)
        counted = lambda *given, f=function, **options: made.append(f) or f(*given, **options)  # noqa: E731
        monkeypatch.setattr(f"tcsolve.refinement.rank.{name}", counted)
    return made


@pytest.mark.parametrize("dtype", "dDf")
@pytest.mark.parametrize("last", [1, 0], ids=["dependent", "zero"])
def test_a_rank_deficient_solver_takes_one_svd(svds, put, precision, dtype, last):
    a = (np.outer([1, 2, 3], [1, last]) * (1 + 2j if dtype == "D" else 1)).astype(dtype)
    solver = tcsolve.factorize(put(a), precision=precision)
    for turn, (trans, matrix) in enumerate([("N", a), ("T", a.T), ("C", a.conj().T)] * 2):
        b = normal(len(matrix), 2, dtype=np.result_type(dtype, "F") if turn % 2 else dtype)
        x, report = solver.solve_with_report(b, trans)
        assert relative_error(x, scipy.linalg.pinv(matrix, rtol=1e-5) @ b) < 100 * np.finfo(dtype).eps
        assert any("factor" in attempt.seconds for attempt in report.attempts) == (turn == 0)
        assert report.backward_error < 1e-14
    assert len(svds) == 1
    assert np.array_equal(host(pickle.loads(pickle.dumps(solver)).solve(b, trans)), host(x))
    solver.update(put(a[::-1].copy()))
    assert relative_error(solver.solve(a[::-1, 0]), np.array([1, last]) / (1 + last)) < 1e-6


def test_a_solver_asks_once_whether_scipy_would_find_full_rank(svds, put):
    solver = tcsolve.factorize(put(np.array([[1, 0], [0, 2.0**-51], [0, 0]])))
    for _ in range(3):
        assert host(solver.solve([1, 2.0**-51, 5])) == pytest.approx([1, 1])
    assert len(svds) == 1


def test_a_redundant_column_does_not_spoil_a_fit_silently():
    t = np.linspace(0, 1, 50)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="bring the columns"):
        tcsolve.lstsq(np.c_[1e25 * t, t**0, 0 * t], np.cos(t))


def test_extreme_sizes(put):
    with pytest.warns(scipy.linalg.LinAlgWarning, match="range"):
        tcsolve.lstsq(put(np.full((2, 1), 1e200)), np.full(2, 1e-200))
    report = tcsolve.lstsq_with_report(put(np.ones((3, 2))), np.array([1, 2, 4]) * 1e200, cond=1e-9)[1]
    assert report.backward_error < 1e-14
    assert 0 < report.forward_error < 1e-14


def test_a_matrix_with_nan_has_no_residues(put):
    a = np.array([[np.nan, 1], [1, 2], [1, 3]])
    with pytest.warns(scipy.linalg.LinAlgWarning, match="NaN"):
        x, residues, *_ = tcsolve.lstsq(put(a), np.ones(3), check_finite=False)
    assert np.isnan(host(x)).all()
    assert residues.shape == (0,)
