"""The same systems down every route: each has to give the same verdict, under the one contract."""

import warnings

import numpy as np
import pytest
import scipy.linalg
from support import LADDER, assert_contract, geometric, host, normal, omega

import tcsolve
from tcsolve.api.reuse import unfactored
from tcsolve.gradients import Arguments
from tcsolve.gradients.factors import solve_and_keep

N = 24


def in_a_batch(a, b, xp, **arguments):
    x, reports = tcsolve.solve_with_report(xp.stack([a, a]), b, **arguments)
    return x[1], reports[1]


def on_a_warm_solver(a, b, xp, **arguments):
    solver = tcsolve.factorize(a, **arguments)
    solver.solve(b)
    return solver.solve(b), solver.solve_with_report(b)[1]


ROUTES = {
    "direct": lambda a, b, xp, **arguments: tcsolve.solve_with_report(a, b, **arguments),
    "batch": in_a_batch,
    "ladder": lambda a, b, xp, **arguments: tcsolve.solve_with_report(a, b, precision=LADDER, **arguments),
    "solver": lambda a, b, xp, **arguments: tcsolve.factorize(a, **arguments).solve_with_report(b),
    "warm solver": on_a_warm_solver,
    "kept ladder": lambda a, b, xp, **arguments: on_a_warm_solver(a, b, xp, leaf=32, **arguments),
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def dominant(dtype):
    return (normal(N, N, dtype=dtype) / N + np.eye(N)).astype(dtype)


def solvable():
    yield "general", geometric(N, 100), {}
    yield "complex", geometric(N, 100, dtype=complex), {}
    yield "float32", dominant("f"), {}
    yield "positive", geometric(N, 1e6, hermitian=True), {"assume_a": "pos"}
    yield "graded", dominant("d") * np.geomspace(1, 1e-9, N)[:, None], {}
    yield "triangular", np.tril(dominant("d")), {}


@every_route
@pytest.mark.parametrize(("a", "arguments"), [pytest.param(*case, id=name) for name, *case in solvable()])
def test_every_route_meets_the_contract_and_reports_it_truly(xp, route, a, arguments):
    b = normal(N, 2, dtype=a.dtype)
    x, report = route(xp.asarray(a), b, xp, **arguments)
    assert x.dtype == a.dtype
    assert_contract(a, x, b)
    assert report.converged
    assert report.backward_error == pytest.approx(omega(a, x, b), abs=4 * float(np.finfo(a.dtype).eps))
    assert 0.9 < report.rcond * np.linalg.cond(a.astype(complex), 1) < 5
    exact = tcsolve.solve(a.astype(complex), b, residual="extended", device="cpu")
    assert (abs(host(x) - exact).max(axis=0) <= report.forward_errors * abs(exact).max(axis=0)).all()


@every_route
@pytest.mark.parametrize("assume_a", ["lower triangular", "tridiagonal", "diagonal"])
def test_structured_singles_are_solved_in_fp64(xp, route, assume_a):
    a, b = np.triu(np.tril(dominant("f")), 0 if assume_a == "diagonal" else -1), normal(N, 1, dtype="f")
    x, report = route(xp.asarray(a), b, xp, assume_a=assume_a)
    assert (x.dtype, report.precision) == (np.float32, "fp64")
    assert_contract(a, x, b)


def doubtful():
    ones = np.ones((N, 1))
    yield "zero column", dominant("d") * np.arange(N), ones, {}, tcsolve.SingularMatrixError
    yield "indefinite", np.eye(N) - 2 / N, ones, {"assume_a": "pos"}, tcsolve.NotPositiveDefiniteError
    yield "NaN", np.where(np.eye(N, k=3), np.nan, dominant("d")), ones, {}, ValueError
    yield "ill-conditioned", np.eye(N) - 5 * np.tri(N, k=-1), ones, {}, scipy.linalg.LinAlgWarning
    yield "badly scaled", dominant("d") * np.geomspace(1, 1e-30, N), ones, {}, tcsolve.ScalingWarning
    yield "x overflows", dominant("f") / 1e9, np.full((N, 1), 1e35, "f"), {}, scipy.linalg.LinAlgWarning


@every_route
@pytest.mark.parametrize(
    ("a", "b", "arguments", "verdict"), [pytest.param(*case, id=name) for name, *case in doubtful()]
)
def test_every_route_complains_alike(xp, route, a, b, arguments, verdict):
    with warnings.catch_warnings(), pytest.raises(verdict) as raised:
        warnings.simplefilter("error")
        route(xp.asarray(a), b, xp, **arguments)
    assert raised.type is verdict


@pytest.mark.parametrize("trans", ["N", "T"])
@pytest.mark.parametrize(("a", "arguments"), [pytest.param(*case, id=name) for name, *case in solvable()])
def test_one_small_system_has_one_answer_whichever_function_solves_it(a, arguments, trans):
    b, transposed = normal(N, 2, dtype=a.dtype), trans == "T"
    x = tcsolve.solve(a, b, transposed=transposed, **arguments)
    pair = tcsolve.cho_factor(a) if arguments else tcsolve.lu_factor(a)
    asked = Arguments(tcsolve.solve, unfactored, False, True, arguments.get("assume_a"), {})
    assert_contract(a.T if transposed else a, x, b)
    assert np.array_equal(x, tcsolve.factorize(a, **arguments).solve(b, trans))
    assert np.array_equal(x, tcsolve.lu_solve(pair, b, int(transposed)))
    assert np.array_equal(x, solve_and_keep(a, b, asked, transposed)[0])


@pytest.mark.parametrize(
    ("kappa", "options", "method"),
    [(10, {}, "cholesky"), (1e8, {}, "qr"), (10, {"precision": "fp64"}, "qr")],
)
def test_a_report_on_least_squares_names_the_factorization_that_ran(kappa, options, method):
    a = np.linalg.qr(normal(3 * N, N))[0] @ geometric(N, kappa)
    b = a @ normal(N)
    x, report = tcsolve.lstsq_with_report(a, b, **options)
    assert report.method == method and abs(a @ x - b).max() < 1e-14 * abs(b).max()


@pytest.mark.parametrize("order", "CF")
def test_a_solver_refuses_a_repeated_row_in_either_memory_order(order):
    a = np.array([[5.0, 5, 7], [9, 1, 2], [5, 5, 7]], order=order)
    with pytest.raises(tcsolve.SingularMatrixError):
        tcsolve.factorize(a)


def test_unrefined_solves_do_not_rest_on_pivots_that_the_scales_chose():
    a, exact = np.array([[1, 1], [1e14, 1]]), np.array([3e-15, 0.7])
    solver, b = tcsolve.factorize(a), a @ exact
    for x in (solver.solve(b, refine="none"), solver.aspreconditioner() @ b):
        assert omega(a, x, b) < 1e-15


@pytest.mark.parametrize(("dtype", "copies"), [("d", 4), ("f", 7)])
def test_reports_add_one_inverse_to_a_small_solver(dtype, copies):
    a, b = normal(200, 200, dtype=dtype), normal(200, dtype=dtype)
    solver = tcsolve.factorize(a)
    for trans in "NTN":
        assert_contract(a.T if trans == "T" else a, solver.solve_with_report(b, trans)[0], b)
    assert solver.nbytes / a.nbytes == pytest.approx(copies, abs=0.1)


def test_a_batch_of_large_diagonal_matrices_is_divided(xp):
    diagonals, b = 2 + np.cos(np.arange(1200.0)).reshape(2, 600), normal(600)
    x = tcsolve.solve(xp.asarray(diagonals[:, None] * np.eye(600)), b, assume_a="diagonal")
    assert host(x) == pytest.approx(b / diagonals, rel=1e-15)


def test_one_triangle_of_a_large_indefinite_matrix_is_enough(xp):
    a, b = normal(520, 520) / 50 - 3 * np.eye(520), normal(520)
    x = tcsolve.solve(xp.asarray(a), b, assume_a="sym", precision="fp16")
    assert_contract(np.triu(a) + np.triu(a, 1).T, x, b)
