"""Many solves with one matrix: the move to FP64, the short route, and the options of one call."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import U, assert_contract, geometric, host, normal, omega, relative_error, wilkinson

import tcsolve
from tcsolve.device.profile import TABLE
from tcsolve.driver.account import ReuseCost
from tcsolve.driver.cost import Cost
from tcsolve.precision import FP64

OPERATORS = {"N": lambda a: a, "T": lambda a: a.T, "C": lambda a: a.conj().T}


@pytest.fixture
def slow_fp64(tune, kept_ladder):
    """A model in which one solve is cheapest in a low precision, and ten are in FP64."""
    tune(fp64=4e-4, fp32=1.0, fp16=1.0, latency=0.0, column=0.0, own_column=0.0, bandwidth=1e6)


def test_auto_moves_to_fp64_once_refinement_has_cost_as_much(put, device, slow_fp64):
    a, sides = normal(200, 200) + 30 * np.eye(200), normal(12, 200)
    solver, reports = tcsolve.factorize(put(a), device=device), []
    for b in sides:
        x, report = solver.solve_with_report(b)
        assert_contract(a, x, b)
        reports.append(report)
    moved = [report.precision for report in reports].index("fp64")
    assert moved > 0 and {report.precision for report in reports[moved:]} == {"fp64"}
    # The factorization's 2n³/3 flops are those of n/18 applications, which run at half the rate.
    extra = np.cumsum([0] + [report.iterations - 1 for report in reports[:moved]])
    assert extra[-2] < 200 / 18 <= extra[-1]


def test_a_pinned_format_stays(put, slow_fp64):
    solver = tcsolve.factorize(put(normal(60, 60)), precision=("fp32", "fp64"))
    assert {solver.solve_with_report(b)[1].precision for b in normal(6, 60)} == {"fp32"}


def test_solves_chooses_the_first_factors(put, device, slow_fp64):
    a = put(normal(200, 200) + 30 * np.eye(200))
    assert "fp64" not in repr(tcsolve.factorize(a, device=device, solves=1))
    assert "fp64" in repr(tcsolve.factorize(a, device=device, solves=100))


@pytest.mark.parametrize("solves", [0, -1, 2.5, True, "many"])
def test_solves_is_a_count(solves):
    with pytest.raises(ValueError, match="solves must be a positive integer"):
        tcsolve.factorize(np.eye(2), solves=solves)


def test_without_room_for_fp64_the_low_precision_goes_on(monkeypatch, two_cores):
    a, b = normal(1500, 1500), normal(1500)
    solver = tcsolve.factorize(a, device="cpu")
    solver._ladder.account = ReuseCost(refining=1e3)
    monkeypatch.setattr(solver._ladder.planner.placement, "find_room", lambda strategy: None)
    x, report = solver.solve_with_report(b)
    assert report.precision == "fp32"
    assert_contract(a, x, b)


def test_waiting_costs_at_most_twice_the_better_choice():
    cost = Cost(TABLE["a100"], (20000, 20000))
    each, price = cost.iteration(), cost.factorization(FP64)
    for solves in (1, 3, 10, 30, 100, 1000):
        account, spent, has_moved = ReuseCost(), 0.0, False
        for _ in range(solves):
            if not has_moved and account.has_paid_for(cost, FP64, FP64):
                spent, has_moved = spent + price, True
            spent += each if has_moved else 6 * each
            account.charge(cost, 6)
        assert spent <= 2 * min(solves * 6 * each, price + solves * each) + 6 * each


# ---- The short route

KINDS = {
    "general": lambda a: (a, None),
    "column-major": lambda a: (np.asfortranarray(a), None),
    "scaled": lambda a: (a * 2.0 ** (np.arange(len(a)) % 5)[:, None], None),
    "definite": lambda a: (a + a.conj().T + 4 * np.eye(len(a), dtype=a.dtype), "pos"),
    "triangular": lambda a: (np.triu(a) + 9 * np.eye(len(a), dtype=a.dtype), None),
    "banded": lambda a: (np.triu(np.tril(a, 1), -1) + 9 * np.eye(len(a), dtype=a.dtype), None),
}


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(KINDS)),
    st.integers(2, 70),
    st.sampled_from("fdFD"),
    st.sampled_from("fdFD"),
    st.sampled_from([(), (1,), (2,), (5,)]),
    st.sampled_from("NTC"),
)
def test_later_solves_give_the_bits_of_the_first(either_solver, kind, n, a_type, b_type, columns, trans):
    a, assume_a = KINDS[kind](normal(n, n, dtype=a_type) + n**0.5 * np.eye(n, dtype=a_type) * 3)
    b = normal(n, *columns, dtype=b_type) * np.float32(1e3)
    solver = tcsolve.factorize(a, assume_a=assume_a, precision="fp64")
    first = solver.solve(b, trans)
    again = solver.solve(b, trans)
    assert_contract(OPERATORS[trans](a), again, b)
    for x in (again, solver.solve_with_report(b, trans)[0]):
        assert (x.dtype, x.shape, x.tobytes()) == (first.dtype, b.shape, first.tobytes())


def test_the_short_route_corrects_large_systems():
    a, sides = normal(2100, 2100), normal(2, 2100)
    solver = tcsolve.factorize(a, precision="fp64", device="cpu")
    before = solver.nbytes
    for b in sides:
        assert omega(a, solver.solve(b, tol=4 * U), b) <= 6 * U
        assert_contract(a.T, solver.solve(b, "T"), b)
    assert solver.nbytes - before == a.nbytes / 2  # |A| in FP32


def test_an_ill_conditioned_system_is_corrected_in_fp64(either_solver):
    a, b = normal(600, 600), normal(600)
    a[-1] = a[0] + 1e-9 * normal(600, seed=1)
    solver = tcsolve.factorize(a, precision="fp64", device="cpu")
    x, report = solver.solve_with_report(b, tol=4 * U)
    assert report.iterations == 2 and omega(a, x, b) <= 6 * U


@pytest.mark.parametrize("refine", ["auto", "none"])
def test_extreme_right_hand_sides_are_solved_or_refused(either_solver, refine):
    a, b = normal(30, 30), normal(30)
    solver = tcsolve.factorize(a, refine=refine)
    x = solver.solve(b)
    for scale in (2.0**-900, 2.0**900, 0.0):
        assert abs(solver.solve(b * scale) - x * scale).max() <= 1e-11 * scale * abs(x).max()
    for bad in (np.nan, np.inf):
        with pytest.raises(ValueError, match="but b does"):
            solver.solve(np.r_[b[1:], bad])
    with pytest.raises(ValueError, match="needs 30 rows"):
        solver.solve(b[1:])
    single = tcsolve.factorize((a * 1e-30).astype("f"), precision="fp64", refine=refine)
    single.solve(b.astype("f"))
    with pytest.warns(scipy.linalg.LinAlgWarning, match="out of float32's range"):
        single.solve((b * 1e11).astype("f"))


def test_every_solve_with_an_ill_conditioned_matrix_warns(either_solver):
    solver = tcsolve.factorize(scipy.linalg.hilbert(14))
    for b in normal(3, 14):
        with pytest.warns(scipy.linalg.LinAlgWarning, match="ill-conditioned"):
            solver.solve(b)


def test_factors_that_have_gone_bad_are_caught(either_solver):
    a, b = normal(50, 50), normal(50)
    solver = tcsolve.factorize(a)
    solver.solve(b)
    factors = solver._small._system._factors if solver._small else solver._factorization.factors.work.local
    factors[7] *= 1.01
    assert_contract(a, solver.solve(b), b)


# ---- The options of one call


def test_options_hold_for_one_call(put):
    a, b = geometric(80, 100), normal(80)
    solver = tcsolve.factorize(put(a), precision="fp16")
    usual = solver.solve_with_report(b)[1].iterations
    x, loose = solver.solve_with_report(b, tol=1e-7)
    assert loose.iterations < usual and 100 * U < omega(a, x, b) <= 1e-7
    x, unrefined = solver.solve_with_report(b, refine="none")
    assert (unrefined.iterations, unrefined.converged) == (1, False) and omega(a, x, b) > 1e-7
    with pytest.raises(tcsolve.ConvergenceError, match="after 2 iterations"):
        solver.solve(b, maxiter=2)
    assert_contract(a, solver.solve(b), b)


@pytest.mark.parametrize("options", [{"tol": 2}, {"refine": "more"}, {"maxiter": 0}])
def test_the_options_of_a_call_are_checked(options):
    solver = tcsolve.factorize(np.eye(3))
    solver.solve(np.ones(3))
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        solver.solve(np.ones(3), **options)


def test_refining_for_one_call_brings_every_check_with_it():
    a, b = wilkinson(70), normal(70)
    solver = tcsolve.factorize(np.asfortranarray(a), refine="none")
    solver.solve(b)
    x, report = solver.solve_with_report(b, refine="auto")
    assert_contract(a, x, b)
    assert report.method == "qr"


@pytest.mark.parametrize(
    ("dtype", "b_type", "trans"), [(float, float, "N"), (float, complex, "T"), (complex, complex, "T")]
)
def test_a_good_guess_saves_iterations(put, dtype, b_type, trans):
    a, b = geometric(60, 100, dtype=dtype) * 2.0 ** (np.arange(60) % 4), normal(2, 60, 1, dtype=b_type) * 1e9
    solver = tcsolve.factorize(put(a), precision="fp16")
    x, reports = solver.solve_with_report(b, trans)
    again, warm = solver.solve_with_report(b, trans, x0=x * (1 + 1e-11))
    assert warm[0].iterations <= reports[0].iterations - 2
    for i in range(2):
        assert_contract(OPERATORS[trans](a), again[i], b[i])


def test_a_bad_guess_does_no_harm(put):
    a, b = geometric(60, 100), normal(60, 3) * [1, 0, 1]
    solver = tcsolve.factorize(put(a), precision="fp16", check_finite=False)
    x = solver.solve(b, x0=np.full(b.shape, [1e200, 1.0, np.nan]))
    assert_contract(a, x, b)
    assert not host(x)[:, 1].any()


@pytest.mark.parametrize("shape", [(70, 30), (30, 70)])
def test_a_guess_in_least_squares(shape):
    a, b = normal(*shape), normal(shape[0])
    exact = scipy.linalg.lstsq(a, b)[0]
    x = tcsolve.factorize(a, precision="fp16").solve(b, x0=exact + 1e-3 * normal(shape[1]))
    assert relative_error(x, exact) < 1e-13


@pytest.mark.parametrize(
    ("x0", "message"),
    [
        (np.ones(4), r"shape of x, which is \(3,\)"),
        (np.ones(3) * 1j, "x0 is complex"),
        ([1, np.nan, 1], "but x0 does"),
    ],
)
def test_a_wrong_guess_is_refused(x0, message):
    with pytest.raises(ValueError, match=message):
        tcsolve.factorize(np.eye(3)).solve(np.ones(3), x0=x0)
