"""The order in which factorizations are tried, as tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcsolve import Status
from tcsolve.device.profile import TABLE
from tcsolve.driver.analysis import Analysis
from tcsolve.driver.cost import Cost
from tcsolve.driver.strategy import Strategy, first_strategies, next_strategy
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, UnpivotedLU
from tcsolve.factors.qr import QR, LeastSquaresQR
from tcsolve.factors.structured import Banded, Triangular
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Problem, declared
from tcsolve.options import parse
from tcsolve.precision import FP16, FP16X3, FP32, FP64

HERMITIAN, DOMINANT = Analysis(may_be_positive=True), Analysis(is_dominant=True)
ACCEPTED = Status.CONVERGED, Status.UNREFINED, Status.RANK_DEFICIENT


def problem(assume_a=None, dtype="d", **options):
    facts = (
        Problem(is_least_squares=True) if assume_a == "lstsq" else Problem(declared(assume_a, lower=False))
    )
    return Request(facts, parse(options), np.dtype(dtype))


FIRST = [
    (problem(),                 Analysis(), "cpu",    300, [FP64],               [LU]),
    (problem(),                 Analysis(), "cpu",   4000, [FP32, FP64],         [LU]),
    (problem(dtype="f"),        Analysis(), "cpu",    300, [FP32, FP64],         [LU]),
    (problem(),                 HERMITIAN,  "cpu",   4000, [FP32, FP64],         [Cholesky, LU]),
    (problem("pos"),            HERMITIAN,  "cpu",   4000, [FP32, FP64],         [Cholesky]),
    (problem("lstsq"),          Analysis(), "cpu",   4000, [FP32, FP64],         [LeastSquaresQR]),
    (problem(),                 Analysis(), "h100", 40000, [FP16X3, FP64],       [LU]),
    (problem(),                 DOMINANT,   "h100", 40000, [FP16, FP16X3, FP64], [UnpivotedLU, LU]),
    (problem(precision="fp16"), Analysis(), "cpu",    300, [FP16],               [LU]),
    (problem(precision="fp64"), DOMINANT,   "h100", 40000, [FP64],               [LU]),
]  # fmt: skip


@pytest.mark.parametrize(("asked", "analysis", "device", "n", "precisions", "methods"), FIRST)
def test_the_first_strategy(asked, analysis, device, n, precisions, methods):
    cost = Cost(TABLE[device], (n, n), is_dominant=analysis.is_dominant)
    first, *_ = first_strategies(asked, analysis, cost, tensor_cores=device != "cpu")
    assert first[:2] == (tuple(precisions), tuple(methods))


@pytest.mark.parametrize(("assume_a", "method"), [("upper triangular", Triangular), ("tridiagonal", Banded)])
def test_structure_is_solved_in_fp64_whatever_the_format(assume_a, method):
    asked = problem(assume_a, "f", precision="fp16")
    assert first_strategies(asked, Analysis(), None, tensor_cores=True) == [Strategy((FP64,), (method,))]


NEXT = [
    (([FP16, FP64], [LU]),              Status.TOO_SLOW,     False, ([FP64], [LU])),
    (([FP16, FP32, FP64], [LU]),        Status.BREAKDOWN,    False, ([FP32, FP64], [LU])),
    (([FP16, FP64], [LU]),              Status.PROBE_FAILED, False, ([FP64], [LU])),
    (([FP16], [LU]),                    Status.STAGNATED,    False, None),
    # A wrong guess at the method costs no rung, and slow refinement does not cost the guess.
    (([FP16, FP64], [Cholesky, LU]),    Status.BREAKDOWN,    False, ([FP16, FP64], [LU])),
    (([FP16, FP64], [Cholesky, LU]),    Status.TOO_SLOW,     False, ([FP64], [Cholesky, LU])),
    (([FP16], [Cholesky, LU]),          Status.MAXITER,      False, ([FP16], [LU])),
    (([FP16, FP64], [Cholesky]),        Status.INDEFINITE,   False, ([FP64], [Cholesky])),
    # FP64 has the last word, so it searches for pivots, and escapes growth by QR.
    (([FP16, FP64], [UnpivotedLU, LU]), Status.DIVERGED,     False, ([FP64], [LU])),
    (([FP64], [LU]),                    Status.BREAKDOWN,    False, None),
    (([FP64], [LU]),                    Status.PROBE_FAILED, True,  ([FP64], [QR])),
    (([FP32, FP64], [LU]),              Status.BREAKDOWN,    True,  ([FP64], [LU])),
    (([FP64], [QR]),                    Status.STAGNATED,    True,  None),
]  # fmt: skip


@pytest.mark.parametrize(("now", "status", "grew", "following"), NEXT)
def test_the_next_strategy(now, status, grew, following):
    expected = following and Strategy(*map(tuple, following))
    assert next_strategy(Strategy.of(*now), status, grew) == expected


@pytest.mark.parametrize("status", ACCEPTED)
def test_nothing_follows_an_attempt_that_settles_the_matter(status):
    assert next_strategy(Strategy.of([FP16, FP64], [Cholesky, LU]), status) is None


failures = st.tuples(st.sampled_from([status for status in Status if status not in ACCEPTED]), st.booleans())


@given(st.lists(failures, min_size=7, max_size=7))
def test_any_run_of_failures_ends_in_fp64_and_repeats_nothing(outcomes):
    strategy, tried = Strategy.of([FP16, FP16X3, FP64], [Cholesky, UnpivotedLU, LU]), []
    while strategy is not None:
        tried.append((strategy.precision, strategy.method))
        strategy = next_strategy(strategy, *outcomes.pop())
    assert len(set(tried)) == len(tried)
    assert tried[-1] in ((FP64, LU), (FP64, QR))


def test_only_auto_may_narrow_and_a_failure_then_returns_to_three_products():
    cost = Cost(TABLE["h100"], (40000, 40000), method=Cholesky)
    assert first_strategies(problem(precision="fp16x3"), HERMITIAN, cost, True)[0].narrowing == "closed"
    first = first_strategies(problem(), HERMITIAN, cost, True)[0]
    assert first == ((FP16X3, FP64), (Cholesky, LU), "open")
    assert next_strategy(first, Status.BREAKDOWN) == ((FP16X3, FP64), (LU,), "open")
    for status in Status.BREAKDOWN, Status.TOO_SLOW:
        assert next_strategy(first.narrowed(), status) == ((FP16X3, FP64), (Cholesky, LU), "closed")
