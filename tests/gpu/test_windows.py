"""The path of one GPU below FP64: one pass over A, windowed factors, and one launch to apply them."""

import logging
import pickle

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from support import LADDER, assert_contract, geometric, host, normal

import tcsolve
from tcsolve.device import CPU, gpu
from tcsolve.device.cuda import launch, leaf
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.factors import method as methods
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, UnpivotedLU
from tcsolve.factors.method import Blocking, PhaseTimer
from tcsolve.factors.right_looking import factor_in_windows
from tcsolve.factors.scaling import Scaled, Scales
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import FP16, PRECISIONS
from tcsolve.refinement import backward_error
from tcsolve.refinement.systems import System

pytestmark = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("dtype", [float, complex])
AGAIN = "pivots come from a tournament"


def unscaled(a, device):
    ones = Scales(device, np.zeros(len(a), int), np.ones(len(a)))
    return Scaled(Matrix.single(device.to_device(a), device), ones, ones)


def matrix_for(kind, n, dtype):
    if kind is Cholesky:
        return geometric(n, 30, dtype=dtype, hermitian=True)
    return normal(n, n, dtype=dtype) / 8 if kind is LU else normal(n, n, dtype=dtype) / (2 * n) + np.eye(n)


def multiplied_out(factors, a):
    """Return the error of the factors, and the entries of |L||U|."""
    both = host(factors.work.local).astype("D")
    if hasattr(factors, "order"):
        a = (a.conj().T if factors.of_adjoint else a)[host(factors.order)]
        lower, upper = np.tril(both, -1) + np.eye(len(a)), np.triu(both)
    else:
        lower, upper = np.tril(both), np.tril(both).conj().T
    return abs(a - lower @ upper), abs(lower) @ abs(upper)


# ---- The factors


@both_kinds
@pytest.mark.parametrize(
    ("kind", "order"), [(LU, "C"), (LU, "F"), (UnpivotedLU, "C"), (Cholesky, "C"), (Cholesky, "F")]
)
@pytest.mark.parametrize(
    ("name", "n", "block", "width", "lookahead"),
    [("fp16", 331, 80, 8, True), ("fp16x3", 301, 160, 16, False), ("bf16", 99, 32, 16, True),
     ("tf32", 65, 64, 64, False), ("fp32", 13, 8, 8, True)],
)  # fmt: skip
def test_the_factors_are_as_good_as_the_blocked_algorithms(
    monkeypatch, caplog, dtype, kind, order, name, n, block, width, lookahead
):
    monkeypatch.setattr("tcsolve.factors.windowed._GROUP", 48)
    a, errors = np.asarray(matrix_for(kind, n, dtype), order=order), []
    for device in gpu(), CPU:
        blocking = Blocking(block, width, lookahead, own_leaf=device.is_gpu)
        with caplog.at_level(logging.DEBUG, "tcsolve"):
            factors = kind(device, PRECISIONS[name], blocking).factor(unscaled(a, device), PhaseTimer(device))
        error, terms = multiplied_out(factors, a)
        errors.append(np.linalg.norm(error) / np.linalg.norm(terms))
    assert AGAIN not in caplog.text
    assert errors[0] <= 2 * errors[1] + 2.0**-22


@both_kinds
@pytest.mark.parametrize(("kind", "order"), [(LU, "C"), (Cholesky, "C"), (Cholesky, "F")])
def test_the_fp16_copy_is_the_factors_themselves(dtype, kind, order):
    a, device = np.asarray(matrix_for(kind, 300, dtype), order=order), gpu()
    blocking = Blocking(96, 32, own_leaf=True, keeps_halves=True)
    factors = kind(device, FP16, blocking).factor(unscaled(a, device), PhaseTimer(device))
    words, below, above = factors._halves
    entries = np.ascontiguousarray(host(words)).view(np.float16).astype("f").view(factors.work.dtype)
    rows, columns = np.indices(a.shape) // 32
    for where, scale in [(rows > columns, below), (rows < columns, above)][: 1 + (kind is LU)]:
        np.testing.assert_array_equal(entries[where] / scale, host(factors.work.local)[where])


@both_kinds
@pytest.mark.parametrize("kind", [LU, Cholesky])
@pytest.mark.parametrize(
    ("n", "k", "order"), [(1, 1, "C"), (33, 2, "F"), (70, 3, "C"), (263, 7, "F"), (517, 1, "C")]
)
def test_one_launch_solves_as_the_blocks_do(cupy, monkeypatch, dtype, kind, n, k, order):
    a, device = np.asarray(matrix_for(kind, n, dtype), order=order), gpu()
    b = cupy.asarray(normal(k, n, dtype=dtype))
    blocking = Blocking(128, 32, own_leaf=True, keeps_halves=True)
    factors = kind(device, FP16, blocking).factor(unscaled(a, device), PhaseTimer(device))
    found = [host(factors.solve(b, adjoint)) for adjoint in (False, True)]
    factors._halves = None  # as in a solver that was loaded
    assert all(np.array_equal(x, host(factors.solve(b, adjoint))) for adjoint, x in enumerate(found))
    monkeypatch.setattr(device, "trusted_vectors", 0)
    for adjoint, x in enumerate(found):
        np.testing.assert_allclose(x, host(factors.solve(b, bool(adjoint))), atol=1e-9 * abs(x).max())


def test_a_saved_solver_gives_the_same_bits(cupy):
    a, b = normal(300, 300), normal(300)
    solver = tcsolve.factorize(cupy.asarray(a), precision="fp16")
    assert np.array_equal(host(pickle.loads(pickle.dumps(solver)).solve(b)), host(solver.solve(b)))


def test_without_room_for_the_copy_the_answer_is_the_same(cupy, monkeypatch):
    a, b, solvers = normal(300, 300), normal(300), []
    for has_room in True, False:
        monkeypatch.setattr("tcsolve.driver.strategy._has_ample_room", lambda *_, answer=has_room: answer)
        solvers.append(tcsolve.factorize(cupy.asarray(a), precision="fp16"))
    assert solvers[0].nbytes - solvers[1].nbytes == 2 * a.size
    assert np.array_equal(*(host(solver.solve(b)) for solver in solvers))


@pytest.mark.parametrize(("n", "width"), [(300, 128), (300, 24), (300, 64), (800, 128), (1300, 128)])
def test_no_solve_reads_the_copy_of_a_diagonal_leaf(cupy, n, width):
    a, b = normal(n, n) + 2 * n * np.eye(n), normal(n)
    solver = tcsolve.factorize(cupy.asarray(a), precision="fp16", leaf=width)
    assert_contract(a, solver.solve(b), b)
    assert (solver._factorization.factors._halves is not None) == (n > 300 or width == 64)


@pytest.mark.parametrize("kind", ["CHOLESKY", "PIVOTED"])
def test_no_copy_of_the_peaks_outlives_its_pinned_memory(cupy, kind):
    a = np.eye(420, dtype="f") if kind == "CHOLESKY" else reversed_from(130).astype("f")
    work, lu = (
        Matrix.single(gpu().empty(a.shape, "f"), gpu()),
        LU(gpu(), FP16, Blocking(64, 16, own_leaf=True)),
    )
    work.local[...] = cupy.asarray(a)
    assert (factor_in_windows(lu, work, kind, PhaseTimer()) is None) == (kind == "PIVOTED")
    uploads = [cupy.asarray(np.arange(1.0, 9)) for _ in range(8)]  # through the same pool
    assert all(host(upload).tolist() == list(range(1, 9)) for upload in uploads)


# ---- Guesses that fail


def reversed_from(start, n=420):
    a = normal(n, n) / n + np.eye(n)
    a[start:] = a[start:][::-1]
    return a


def compounding(n=420):
    """No multiplier exceeds 12, but they add up in U."""
    a = np.eye(n)
    a[:32, :32] /= 12
    a[:32, -1], a[400, :32] = 1, -1
    return a


@pytest.mark.parametrize(
    "a", [reversed_from(0), reversed_from(130), compounding()], ids=["first", "later", "growth"]
)
@pytest.mark.parametrize("name", ["fp16", "fp16x3"])
def test_the_tournament_takes_over_in_the_same_format(cupy, caplog, a, name):
    b = normal(len(a))
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        x, report = tcsolve.solve_with_report(cupy.asarray(a), b, precision=name, assume_a="gen")
    assert_contract(a, x, b)
    assert (caplog.text.count(AGAIN), len(report.attempts)) == (1, 1)


def test_a_dominant_matrix_with_large_multipliers_gets_its_search(cupy, caplog):
    a, b = np.eye(80), normal(80)
    a[:2, :2] = [[1, -0.9999], [-0.9999, 1]]
    a[50, 1] = 0.9
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        assert_contract(a, tcsolve.solve(cupy.asarray(a), b, precision="fp16"), b)
    assert AGAIN in caplog.text


@pytest.mark.parametrize("a", [normal(300, 300), geometric(300, 1e2, hermitian=True)], ids=["lu", "cholesky"])
def test_nearly_equal_columns_are_solved_from_fp16(cupy, a):
    a, b = a.copy(), normal(300)
    for side in a, a.T:
        side[:, 5] = side[:, 4] + 1e-3 * side[:, 5]
    assert_contract(a, tcsolve.solve(cupy.asarray(a), b, precision="fp16"), b)


@pytest.mark.parametrize("fault", ["window", "division", "inverse", "substitution", "scan"])
def test_a_wrong_kernel_costs_a_climb_and_not_the_answer(monkeypatch, fault):
    def spoil(owner, name, damage):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: damage(right(*given, **named), *given))

    if fault == "window":
        spoil(leaf, "factor_window", lambda _, a, kind, span, pivots: a[span, span].fill(1))
        spoil(
            Cuda,
            "getrf",
            lambda pivots, device, a, own=False: pivots * 0 + len(pivots) - 1 if own else pivots,
        )
    elif fault == "division":
        monkeypatch.setattr(leaf.Division, "divide", lambda *_, **__: None)
    elif fault == "inverse":
        spoil(Cuda, "invert", lambda stack, *_: abs(stack))
    elif fault == "substitution":
        spoil(methods, "substitute", lambda x, *_: abs(x))
    else:
        monkeypatch.setattr("tcsolve.driver.analysis.is_sampled", lambda a: True)
        monkeypatch.setattr("tcsolve.factors.scaling.is_sampled", lambda a: True)
        spoil(launch, "scan", lambda _, out, *rest: out.__imul__(abs(out)))
    a, b = normal(96, 96), normal(96)
    x, report = tcsolve.solve_with_report(a, b, precision=LADDER, device="cuda", maxiter=20, leaf=8)
    assert_contract(a, x, b)
    assert report.precision == ("fp32" if fault == "scan" else "fp64")


# ---- One pass over A

N = 520


@pytest.fixture
def passes(monkeypatch):
    """Count the passes over all of a matrix of order N, in either order."""
    monkeypatch.setattr("tcsolve.matrix.structure._LARGEST_SCANNED_AT_ONCE", 1)  # for its zeros
    entries = []
    for owner, name, place in (launch, "scan", 1), (launch, "reduce", 1), (Cuda, "convert", 2):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda *_, real=real, place=place, **named: entries.append(_[place].size) or real(*_, **named),
        )
    return lambda: int(sum(entries) / N**2)


def graded(axis):
    scales = np.geomspace(1e-3, 1e3, N)
    return normal(N, N) * (scales[:, None] if axis == 0 else scales)


def with_a_large_last_row():
    a = normal(N, N)
    a[-1] *= 100
    return a


def nearly_definite():
    a = geometric(N, 10, hermitian=True)
    a[400, 300] += 1e-6
    return a


@pytest.mark.parametrize(
    ("build", "order", "home", "method", "count"),
    [
        (lambda: 1e-200 * normal(N, N), "C", "cuda", "lu", 1),
        (lambda: normal(N, N, dtype=complex), "F", "cuda", "lu", 1),
        (lambda: normal(N, N, dtype="f"), "F", "cpu", "lu", 1),
        (lambda: normal(N, N) + 2 * N * np.eye(N), "F", "cuda", "lu", 1),
        (lambda: graded(0), "C", "cpu", "lu", 1),
        (lambda: graded(0), "F", "cuda", "lu", 1),
        (lambda: geometric(N, 10, hermitian=True), "C", "cpu", "cholesky", 1),
        (lambda: geometric(N, 10, dtype=complex, hermitian=True), "F", "cpu", "cholesky", 1),
        # These are rounded again, and the last has its columns scanned too.
        (lambda: graded(0), "F", "cpu", "lu", 2),
        (with_a_large_last_row, "C", "cuda", "lu", 2),
        (nearly_definite, "C", "cuda", "lu", 2),
        (lambda: graded(1), "C", "cuda", "lu", 3),
    ],
)
def test_a_is_read_once_unless_a_guess_is_wrong(cupy, monkeypatch, passes, build, order, home, method, count):
    a, b = np.asarray(build(), order=order), normal(N)
    given = cupy.asarray(a) if home == "cuda" else a
    solver = tcsolve.factorize(given, precision="fp16x3", device="cuda", refine="none")
    assert (passes(), f"fp16x3 {method}" in repr(solver)) == (count, True)
    x = host(solver.solve(b))
    monkeypatch.setattr("tcsolve.driver.planner.plan_survey", lambda *_: None)
    assert np.array_equal(x, host(tcsolve.solve(given, b, precision="fp16x3", device="cuda", refine="none")))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [False, True])
def test_one_pass_serves_either_triangle(cupy, passes, order, lower):
    a, b = geometric(N, 10, dtype=complex, hermitian=True), normal(N)
    junk = 1e30 * np.tri(N, k=-1)
    given = cupy.asarray(a + (junk.T if lower else junk) + 5j * np.eye(N), order=order)
    solver = tcsolve.factorize(given, assume_a="pos", lower=lower, precision="fp16", refine="none")
    assert passes() == 1
    assert abs(a @ host(solver.solve(b)) - b).max() < 1e-2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_one_pass_finds_what_is_not_finite(cupy, value):
    a = normal(N, N)
    a[300, 511] = value
    with pytest.raises(ValueError, match="infs or NaNs"):
        tcsolve.solve(cupy.asarray(a), a[0], precision="fp16")
    with pytest.warns(LinAlgWarning, match="NaN or infinity"):
        assert np.isnan(
            host(tcsolve.solve(cupy.asarray(a), a[0], precision="fp16", check_finite=False))
        ).all()


# ---- The residual


@both_kinds
@pytest.mark.parametrize("has_probe", [False, True])
def test_the_fused_residual_is_that_of_the_contract(cupy, monkeypatch, dtype, has_probe):
    a, (x, b) = normal(300, 300, dtype=dtype), normal(2, 4, 300, dtype=dtype)
    a[7, 1:] = x[:, 0] = b[:, 7] = 0  # a row that holds nothing but rounding error
    x[1] = b[1] = 0
    x[2, 5] = np.nan
    system = System(unscaled(a, gpu()), None)
    fused = backward_error.weigh_residual(system, has_probe, cupy.asarray(b), cupy.asarray(x))
    monkeypatch.setattr(backward_error, "_LONGEST_FUSED", 0)
    plain = backward_error.weigh_residual(system, has_probe, cupy.asarray(b), cupy.asarray(x))
    for ours, reference in zip([*fused[0], fused[1]], [*plain[0], plain[1]], strict=True):
        np.testing.assert_allclose(host(ours), host(reference), rtol=1e-14)
    assert host(fused[0].d)[0, 7] > 1 and np.isnan(host(fused[1])).tolist() == [False, False, True, False]
