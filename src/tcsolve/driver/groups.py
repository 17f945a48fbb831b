"""A distributed b, solved a group of columns at a time. Only that group is ever whole on a rank."""

from dataclasses import replace

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of, to_host
from tcsolve.driver.conclusion import failure_message
from tcsolve.driver.dispatch import Answer, hand_over, solve_stack
from tcsolve.driver.ladder import Ladder
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.matrix.inputs.rhs import RhsLayout, require_guess_like, stack_guess
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.matrix.strips import columns_at_once, empty_like, fetch_columns, store_columns
from tcsolve.precision import FP64, native
from tcsolve.progress import observing
from tcsolve.refinement.loop import RESTART
from tcsolve.report import Attempt, Status

_COPIES, _FOR_ESTIMATES = 20, 10  # of a column, that a solve and a report hold beside the bases of GMRES


def answer_in_groups(
    a: Ladder | Array, b: Matrix, x0: Matrix | None, shape: tuple[int, int], request: Request
) -> Answer:
    """Solve with the matrix on a solver's ladder, or with an empty one. Its `shape` is after `trans`."""
    k = b.shape[1]
    request = request._replace(columns=k, all_columns=k)
    if x0 is not None:
        require_guess_like(x0, (shape[1], k), request.dtype)
    for name, operand in {"b": b, "x0": x0}.items():
        if operand is not None and request.check_finite:
            require_finite(operand.local, name)
    x = empty_like(b, shape[1], request.dtype, a.home if isinstance(a, Ladder) else device_of(a))

    groups: list[Solution] = []
    with np.errstate(all="ignore"), observing(request.settings.progress) as observer:
        if isinstance(a, Ladder):
            a.expect(request)
        span = slice(0, 0)
        while span.stop < k or not groups:
            span = slice(span.stop, min(k, span.stop + _choose_width(a, b, shape, request)))
            columns = fetch_columns(b, span)
            layout, guess = RhsLayout(shape, columns.shape), None
            if x0 is not None:
                guess = stack_guess(fetch_columns(x0, span), layout, request.dtype, check_finite=False)
            stack, (solution,), _ = solve_stack(
                a, columns[None], layout, request._replace(x0=guess), observer
            )
            store_columns(x, span, stack[0])
            groups.append(_emptied(solution, layout.k))
            del columns, guess, stack, solution
            if groups[-1].attempts[-1].status is Status.BREAKDOWN:  # it would again, for each group
                with x.device.active():
                    x.local[:, x.columns.before(span.stop) :] = np.nan
                groups[-1] = _emptied(groups[-1], k - span.start)
                break
    whole = _merge(groups)
    layout = RhsLayout(shape, b.shape)
    return hand_over(DistributedMatrix(x), [whole], whole.warning, layout, request)


def _choose_width(a: Ladder | Array, b: Matrix, shape: tuple[int, int], request: Request) -> int:
    """GMRES keeps two vectors for each iteration, and is reckoned to take half of those that it may."""
    has_estimates = request.wants_report and request.wants_estimates
    direct = FP64, FP64 if has_estimates else native(request.dtype)
    iterates = isinstance(a, Ladder) and a.strategy.precision not in direct
    copies = _COPIES + has_estimates * _FOR_ESTIMATES + iterates * min(request.settings.maxiter, RESTART)
    # Least squares has m + n unknowns, and a real b becomes complex with A.
    parts = (1 + request.problem.is_least_squares) * (1 if request.dtype.kind == b.dtype.kind else 2)
    return columns_at_once(shape, b, copies * parts)


def _emptied(solution: Solution, columns: int) -> Solution:
    """Drop the entries of x. Its shape still tells a report for how many columns it stands."""
    return solution._replace(x=np.empty((columns, 0)))


def _rate_gravity(group: Solution) -> tuple[bool, ...]:
    status = group.attempts[-1].status
    return bool(group.failure), status is Status.NOT_FINITE, status is not Status.CONVERGED


def _merge(groups: list[Solution]) -> Solution:
    """Return one solution for the columns of all groups, which is as bad as the worst of them."""
    worst = max(groups, key=_rate_gravity)
    attempts = list(groups[0].attempts)
    for first, *later in (group.attempts for group in groups[1:]):
        last = attempts[-1]
        if (first.precision, first.method, first.device) == (last.precision, last.method, last.device):
            first = _join(attempts.pop(), first)
        attempts += [first, *later]
    attempts[-1] = replace(attempts[-1], status=worst.attempts[-1].status)

    rconds, backward, forward = zip(*(group.figures for group in groups), strict=True)
    residues = [to_host(group.residues) for group in groups if group.residues is not None]
    return groups[-1]._replace(
        x=np.concatenate([group.x for group in groups]),
        attempts=attempts,
        accuracy=Accuracy(rconds[-1], np.concatenate(backward), np.concatenate(forward)),
        warning=worst.warning or next((group.warning for group in groups if group.warning), None),
        failure=worst.failure and failure_message(attempts[-1]),
        residues=np.concatenate(residues) if len(residues) == len(groups) else None,
    )


def _join(first: Attempt, second: Attempt) -> Attempt:
    """Describe two uses of the same factors: by the one that took more iterations, and both their times."""
    slower = max(first, second, key=lambda attempt: (attempt.iterations, attempt.history[-1:]))
    return replace(
        slower,
        status=second.status,
        seconds=_add(first.seconds, second.seconds),
        factor_seconds=_add(first.factor_seconds, second.factor_seconds),
    )


def _add(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0.0) + second.get(name, 0.0) for name in first | second}
