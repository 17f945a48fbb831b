"""A solver's determinant: climb until the factors are good enough, and multiply their pivots."""

import numpy as np

from tcsolve import errors
from tcsolve.driver.analysis import prove_hermitian, prove_triangular
from tcsolve.driver.ladder import Ladder
from tcsolve.driver.steps import Factorization
from tcsolve.driver.strategy import Strategy, next_strategy
from tcsolve.errors import ConvergenceError, LinAlgWarning, SingularMatrixError
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.determinant import Determinant
from tcsolve.matrix.solution import Solution
from tcsolve.precision import FP64, U
from tcsolve.progress import Observer
from tcsolve.refinement.determinant import estimate_log_error
from tcsolve.report import Attempt, Status

_ZERO = Determinant(0, -np.inf, 0)


def find_determinant(
    ladder: Ladder, atol: float | None, observer: Observer
) -> tuple[Determinant, Warning | None]:
    """Return det A, and any warning that is due."""
    if not ladder.planner.analysis.is_finite:
        warning = LinAlgWarning("a holds NaN or infinity, so its determinant is NaN.")
        return Determinant(np.nan, np.nan, 0), warning
    before = ladder.strategy
    try:
        factorization = _climb(ladder, atol, observer)
    except SingularMatrixError:
        return _ZERO, None
    except MemoryError:  # solves may well have done with less
        ladder.climb_to(before)
        raise
    a = factorization.system.a
    with a.matrix.device.active():
        # det A = det Â / (det R · det C)
        scales = sum(int(side.on_host.sum(dtype=int)) for side in (a.rows, a.columns))
        determinant = a.matrix.comm.bcast(factorization.factors.determinant().shifted(-scales))
        rcond = factorization.diagnostics.estimate_rcond(False, enough=2 * U) if factorization.is_fp64 else 1
    if not rcond < 2 * U:
        return determinant, None
    if not prove_triangular(a.matrix):
        return determinant, errors.ill_conditioned(rcond, "the determinant")
    # The determinant of a triangle is the product of its diagonal, however ill-conditioned it is.
    steps = np.arange(a.matrix.shape[0])
    with a.matrix.device.active():
        diagonal = a.matrix.entries(steps, steps)
    return Determinant.of(diagonal) if diagonal.all() else _ZERO, None


def _climb(ladder: Ladder, atol: float | None, observer: Observer) -> Factorization:
    """Return FP64 factors, or the first whose determinant is likely to be right to `atol`."""
    if atol is None and not (ladder.factorization and ladder.factorization.is_fp64):
        if FP64 not in ladder.strategy.precisions:
            raise _too_coarse(ladder, "no atol was given")
        ladder.start_from(Strategy.of([FP64], ladder.strategy.methods))
    while True:
        ladder.factor_ahead(observer)
        factorization, strategy = ladder.factorization, ladder.strategy
        assert factorization is not None
        # Cholesky reads one triangle, and no residual shows what the other would add to the determinant.
        is_guessed = factorization.is_fp64 and strategy.method is Cholesky and strategy.is_guess
        if is_guessed and not prove_hermitian(ladder.matrix):
            del factorization
            ladder.start_from(Strategy.of([FP64], strategy.methods[1:]))
            continue
        with factorization.method.device.active():
            if factorization.is_fp64:
                if not factorization.diagnostics.judge_growth_harmful():
                    return factorization
            elif (error := estimate_log_error(factorization.system)) <= (atol or 0) and error < np.inf:
                return factorization
        if factorization.is_stale:
            following: Strategy | None = strategy
        elif factorization.is_fp64 or len(strategy.precisions) > 1:
            following = next_strategy(strategy, Status.STAGNATED, grew=factorization.is_fp64)
        else:
            raise _too_coarse(ladder, f"the logarithm's estimated error is {error:.1e}")
        if following is None:
            return factorization
        del factorization  # it is freed before the next is made
        ladder.start_from(following)


def _too_coarse(ladder: Ladder, finding: str) -> ConvergenceError:
    method = ladder.planner.placement.choose_method(ladder.strategy)
    report = Solution(np.empty((1, 0)), [Attempt(*method.names, Status.STAGNATED)]).report()
    return ConvergenceError(
        f"the determinant needs better factors: the ladder ends at {ladder.strategy.precisions[-1].name}, "
        f"and {finding}. Pass an atol that these can meet, or let precision end in 'fp64'.",
        None,
        report,
    )
