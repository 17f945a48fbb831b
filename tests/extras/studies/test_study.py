"""`tcsolve.study` reports the true errors, and records failures as rows."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.linalg
from support import nudged, spectrum

import tcsolve
from tcsolve import gallery
from tcsolve.device import gpu_count
from tcsolve.studies.accuracy import LeastSquaresAccuracy

pytest.importorskip("pandas")


def study(*arguments, **options):
    return tcsolve.study(*arguments, **{"progress": False, "device": "cpu"} | options)


def test_a_row_for_each_run_that_agrees_with_the_report():
    matrices, b = (
        {"easy": gallery.dominant(60), ("any", 2): spectrum(60, "geometric", 2)},
        np.ones(60),
    )
    table = study(matrices, ["fp8", "fp32"], ["gmres", "classical"], b=b)
    assert len(table.drop_duplicates(["matrix", "precision", "refine"])) == len(table) == 8
    assert table.cond.iloc[-1] == pytest.approx(2)
    for row in table.itertuples():
        options = {"precision": row.precision, "refine": row.refine, "device": "cpu"}
        report = tcsolve.solve_with_report(matrices[row.matrix], b, **options)[1]
        assert (row.iterations, row.history) == (report.iterations, report.attempts[0].history)
        assert (row.status, row.emulated, row.message) == ("converged", row.precision == "fp8", "")
        assert row.backward_error < 2e-15


def test_each_matrix_may_have_its_own_b():
    matrices = {n: gallery.gaussian(n) for n in (20, 30, 40)}
    sides = {20: np.ones(20), 30: lambda: np.eye(30, 2), 40: None}
    table = study(matrices, "fp16", b=sides)
    alone = [study(matrices[n], "fp16", b=b) for n, b in {**sides, 30: np.eye(30, 2)}.items()]
    assert table.history.tolist() == [each.history.item() for each in alone]
    with pytest.raises(ValueError, match="b has no entry for matrix 30"):
        study(matrices, b={20: np.ones(20)})


def test_forward_errors_are_the_true_ones():
    mpmath = pytest.importorskip("mpmath")
    a, b = nudged(scipy.linalg.hilbert(9)), np.arange(9.0)
    with mpmath.workdps(50):
        exact = np.array(list(mpmath.lu_solve(a.tolist(), b.tolist())), float)
    row = study(a, "fp64", b=b).iloc[0]
    answers = tcsolve.solve(a, b, precision="fp64", refine="gmres", device="cpu"), scipy.linalg.solve(a, b)
    expected = [abs(x - exact).max() / abs(exact).max() for x in answers]
    assert [row.forward_error, row.scipy_forward_error] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("dtype", "least", "most"), [("f", 1e-9, 1e-6), ("F", 1e-9, 1e-6), ("D", 0, 1e-14)])
def test_other_types_and_several_columns(dtype, least, most):
    b = np.eye(40, 3, dtype=dtype) * np.array([1, 0, 2], dtype)
    for table in (study(gallery.dominant(40, dtype=dtype), "fp16", b=rhs) for rhs in (None, b)):
        assert least <= table.forward_error.item() < most


def test_failures_and_warnings_are_rows():
    matrices = {
        "hard": spectrum(60, "geometric", 1e9),
        "zero": np.zeros((3, 3)),
        "singular": gallery.singular(60),
        "scaled": gallery.badly_scaled(60),
    }
    table = study(matrices, "fp16", maxiter=20).set_index("matrix")
    assert table.converged.tolist() == [False, False, False, True]
    assert table.forward_error.isna().tolist() == [False, True, True, False]
    assert table.forward_error["hard"] > 1e-3 and "ladder ends at fp16" in table.message["hard"]
    assert table.status["zero"] == "singular" and table.iterations.isna()["zero"]
    assert table.forward_error["scaled"] < 1e-12 and "scaling" in table.message["scaled"]
    assert study([[1, 2], [2, 1]], "auto", assume_a="pos").status.item() == "not-positive-definite"


def test_gmres_reaches_further_than_classical_refinement():
    table = study(spectrum(200, "geometric", 1e5), "fp16", ["gmres", "classical"])
    assert table.converged.tolist() == [True, False]


def test_positive_definite_matrices_take_fewer_iterations():
    matrices = {positive: spectrum(400, "arithmetic", 100, positive=positive) for positive in (1, 0)}
    positive, general = study(matrices, "fp16", assume_a="gen").iterations
    assert positive < min(8, general)  # 5 and 8 are typical


def test_a_ladder_is_one_run():
    a, b, ladder = spectrum(60, "geometric", 1e6), np.ones(60), ("bf16", "fp32")
    table = study(a, ["bf16", ladder, list(ladder), "bf16>fp32", ("fp32",)], b=b, maxiter=20)
    assert table.precision.tolist() == ["bf16", "bf16>fp32", "fp32"]
    assert table.converged.tolist() == [False, True, True]
    report = tcsolve.solve_with_report(a, b, precision=ladder, refine="gmres", maxiter=20, device="cpu")[1]
    assert table.history[1] == report.attempts[0].history + report.attempts[1].history
    assert table.last_precision[1] == "fp32"
    assert study(a, ladder).precision.tolist() == list(ladder)


def test_seconds_add_up_the_attempts(monkeypatch):
    attempts = [
        tcsolve.Attempt(name, "lu", "cpu", tcsolve.Status.CONVERGED, seconds={"factor": 2.0, "refine": 0.5})
        for name in ("fp16", "fp32")
    ]
    report = tcsolve.Report(True, np.zeros(1), np.zeros(1), 1.0, tuple(attempts))
    assert study({"one": np.eye(3), "zero": np.zeros((3, 3))}, "fp16").seconds.notna().all()
    monkeypatch.setattr("tcsolve.studies.experiment.solve_with_report", lambda a, b, **options: (b, report))
    assert study(np.eye(3), "fp16").seconds.item() == 5


def rectangular(shape, cond, dtype=float):
    """A matrix whose singular values fall geometrically from 3."""
    rng, k = np.random.default_rng(5), min(shape)
    sides = [rng.standard_normal((size, 2 * k)).view(dtype)[:, :k] for size in shape]
    u, v = (np.linalg.qr(side)[0] for side in sides)
    return nudged(3 * u * np.geomspace(1, 1 / cond, k) @ v.conj().T)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
def test_rectangular_matrices(shape, dtype):
    mpmath = pytest.importorskip("mpmath")
    a, b = rectangular(shape, 1e4, dtype), np.cos(np.arange(shape[0]))
    with mpmath.workdps(60):
        m, rhs = mpmath.matrix(a.tolist()), mpmath.matrix(b.tolist())
        exact = (m.H * m) ** -1 * m.H * rhs if shape[0] > shape[1] else m.H * (m * m.H) ** -1 * rhs
        exact = np.array(list(exact), dtype)
    table = study(a, "fp32", ["gmres", "none"], b=b)
    assert table.n[0] == shape[1] and table.method[0] == "qr" and table.cond[0] == pytest.approx(1e4)
    assert table.backward_error[0] < 2e-15 and table.scipy_backward_error[0] < 1e-14
    assert 1e-10 < table.backward_error[1] < 1e-5  # that of FP32
    answers = tcsolve.lstsq(a, b, precision="fp32", refine="none", device="cpu"), scipy.linalg.lstsq(a, b)
    expected = [abs(x - exact).max() / abs(exact).max() for x, *_ in answers]
    assert [table.forward_error[1], table.scipy_forward_error[1]] == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_the_least_squares_error_is_near_the_optimal_one(scale):
    a, b = rectangular((30, 8), 1e3), np.cos(np.arange(30))
    x = scipy.linalg.lstsq(a, b)[0] * (1 + 1e-6 * np.sin(np.arange(8)))
    r = b - a @ x
    phi = np.linalg.norm(r) / np.linalg.norm(x)
    # The smallest perturbation of A, after Waldén, Karlson and Sun (1995)
    least = min(phi, scipy.linalg.svdvals(np.hstack([a, phi * (np.eye(30) - np.outer(r, r) / (r @ r))]))[-1])
    estimate = LeastSquaresAccuracy(scale * a, scale * 3).backward_error(scale * b[:, None], x[:, None])
    assert 0.5 < estimate / (least / 3) < 2


def test_a_solution_that_is_not_of_minimum_norm_has_an_error():
    a, b = rectangular((8, 30), 2), np.ones((8, 1))
    x = scipy.linalg.lstsq(a, b)[0] + 1e-4 * scipy.linalg.null_space(a)[:, :1]
    assert 1e-6 < LeastSquaresAccuracy(a, 3).backward_error(b, x) < 1e-3


@pytest.mark.parametrize("shape", [(6, 3), (3, 6)])
def test_a_rank_deficient_matrix_has_no_forward_error(shape):
    matrices = {"zero": np.zeros(shape), "rank 2": np.eye(*shape) * (np.arange(shape[1]) > 0)}
    table = study(matrices, "auto", b=np.arange(2 * shape[0]).reshape(-1, 2))
    assert (table.cond > 1e15).all() and table.forward_error.isna().all()
    assert (table.backward_error < 1e-15).all()


@pytest.fixture
def no_large_svd(monkeypatch):
    """Makes a matrix large from 41 rows and columns on."""
    for module in "spectrum", "experiment":
        monkeypatch.setattr(f"tcsolve.studies.{module}.LARGEST_SVD", 40)
    svdvals, lstsq = scipy.linalg.svdvals, scipy.linalg.lstsq

    def small_svdvals(a, **options):
        assert min(a.shape) <= 40
        return svdvals(a, **options)

    def lstsq_without_svd(a, b, lapack_driver):
        assert lapack_driver == "gelsy"
        return lstsq(a, b, lapack_driver=lapack_driver)

    monkeypatch.setattr(scipy.linalg, "svdvals", small_svdvals)
    monkeypatch.setattr(scipy.linalg, "lstsq", lstsq_without_svd)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(120, 120), (150, 100), (100, 150)])
def test_the_condition_of_a_large_matrix_is_estimated(shape, dtype, no_large_svd):
    matrices = {cond: rectangular(shape, cond, dtype) for cond in (1, 10, 1e10)}
    matrices[100] = 1e-200 * rectangular(shape, 100, dtype)
    table = study(matrices, "fp64")
    assert table.cond.tolist() == pytest.approx(list(matrices), rel=0.01)
    assert (table[["forward_error", "scipy_forward_error"]] < 1e-3).all(axis=None)


def test_large_matrices_without_full_rank(no_large_svd):
    matrices = {"zero": np.zeros((50, 50)), "singular": gallery.singular(50), "tall": np.ones((60, 50))}
    assert (study(matrices, "fp64").cond > 1e15).all()


def test_matrices_from_functions_are_held_one_at_a_time():
    made = []

    def make():
        assert all(reference() is None for reference in made)
        a = gallery.dominant(20)
        made.append(weakref.ref(a))
        return a

    assert len(study({"one": make, "two": make}, "fp16")) == len(made) == 2


def test_progress_is_shown_by_default(capsys):
    tcsolve.study(gallery.dominant(5), "fp32")
    assert "study" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"matrices": {}}, ValueError, "matrices is empty"),
        ({"matrices": [np.eye(2), np.eye(3)]}, ValueError, "need names"),
        ({"matrices": {"flat": np.ones(3)}}, ValueError, "matrix 'flat' must have two dimensions"),
        ({"matrices": np.ones((3, 2)), "assume_a": "pos"}, ValueError, "needs a square matrix"),
        ({"matrices": np.ones((3, 2)), "b": np.ones(2)}, ValueError, "b must have 3 rows"),
        ({"matrices": {"bad": [[np.nan]]}}, ValueError, "matrix 'bad' does"),
        ({"b": np.ones(3)}, ValueError, "b must have 2 rows"),
        ({"precisions": []}, ValueError, "precisions must be"),
        ({"precisions": [16]}, ValueError, "precisions must be"),
        ({"precisions": [()]}, ValueError, "empty ladder"),
        ({"precisions": [("fp16", "auto")]}, ValueError, "each rung"),
        ({"precisions": [("fp64", "fp16")]}, ValueError, "last rung"),
        ({"refinements": [("gmres", "none")]}, ValueError, "refine must be one of"),
        ({"precisions": "fp4"}, ValueError, "precision must be one of"),
        ({"precision": "fp16"}, TypeError, "study takes precisions"),
        ({"maxiters": 5}, TypeError, "did you mean 'maxiter'"),
        ({"assume_a": "nice"}, ValueError, "nice"),
        ({"device": f"cuda:{gpu_count()}"}, tcsolve.DeviceUnavailableError, None),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        study(**{"matrices": np.eye(2)} | arguments)


def test_a_missing_extra_is_named(monkeypatch):
    report = tcsolve.solve_with_report(np.eye(2), np.ones(2))[1]
    for module in "pandas", "matplotlib.pyplot":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"need pandas.*extra 'plots'"):
        study(np.eye(2))
    with pytest.raises(ImportError, match=r"need matplotlib.*extra 'plots'"):
        tcsolve.plots.convergence(report)


def test_importing_the_package_loads_no_extra():
    code = (
        "import sys, tcsolve as t; t.study, t.gallery.gaussian, t.plots.errors, t.mpi.load; "
        "print(*{'matplotlib', 'pandas', 'cupy', 'mpi4py'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_a_named_format_factors_even_a_band_and_a_row_says_when_it_could_not():
    band = 2 * np.eye(60) - np.eye(60, k=1) - np.eye(60, k=-1)
    named, auto = tcsolve.study(band, ["bf16", "auto"], progress=False).itertuples()
    assert (named.last_precision, named.method, named.message) == ("bf16", "lu", "") and named.iterations > 1
    assert auto.method == "banded" and "FP64, whatever the format" in auto.message
    for a, options in [(band[:, :8], {}), (band + 0.01, {"leaf": 64})]:
        assert "no operand was rounded" in tcsolve.study(a, "fp16", progress=False, **options).message[0]
