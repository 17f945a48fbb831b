"""Refinement with double-double residuals, until x is correct to its last place."""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cpu.compensated import are_orthogonal
from tcsolve.precision import U
from tcsolve.progress import Observer
from tcsolve.refinement.loop import RefinementResult, StoppingCriterion, refine
from tcsolve.refinement.systems import SMALL, Augmented, System
from tcsolve.report import Status

_HARMLESS_GAIN = 64  # by which undoing the scaling may magnify the noise, whatever κ is


def refine_extended(
    system: System,
    b: Array,
    start: RefinementResult,
    criterion: StoppingCriterion,
    kappa: float,
    observer: Observer,
) -> RefinementResult:
    """Improve a converged solution until a correction is at most 2u of it, scaled and as given.

    Each correction is itself refined to `criterion`. One taken straight from low-precision factors can
    be small while the error is not, and would end the loop too soon. `kappa` is about the condition
    number of the scaled system.
    """
    if not (isinstance(system, Augmented) and system.is_overdetermined):
        return _correct(system, b, start, criterion, kappa, observer)
    # Where Âᴴ f = 0, the solution is s = f / α and y = 0, which corrections approach and never reach.
    is_zero = system.device.to_device(_find_orthogonal(system, b))[:, None]
    result = _correct(system, b * ~is_zero, start._replace(x=start.x * ~is_zero), criterion, kappa, observer)
    return result._replace(x=system.xp.where(is_zero, b / system.alpha, result.x))


def _find_orthogonal(system: Augmented, b: Array) -> Array:
    """Return which nonzero vectors of `b` are exactly orthogonal to A. Most fail at its first column."""
    sides, rows = system.to_host(b[:, : system.m]), np.arange(system.m)
    is_orthogonal = np.array(sides.any(axis=1))
    for j in range(system.n):
        if not is_orthogonal.any():
            break
        column = system.a.matrix.entries(rows, np.full(system.m, j)).astype(system.dtype)
        is_orthogonal[is_orthogonal] = [are_orthogonal(column, side) for side in sides[is_orthogonal]]
    return is_orthogonal


def _correct(
    system: System,
    b: Array,
    start: RefinementResult,
    criterion: StoppingCriterion,
    kappa: float,
    observer: Observer,
) -> RefinementResult:
    xp, x, history = system.xp, start.x, start.history
    span, scales = system.solution_block
    as_given = xp.ldexp(1.0, scales.exponents - scales.most)
    previous = np.inf
    while len(history) < criterion.maxiter:
        # r = b − Â x in double-double, and Â dx = r
        r = system.exact_residual(b, x)
        size = abs(r).max(axis=1, keepdims=True) + SMALL
        what_is_left = criterion._replace(maxiter=criterion.maxiter - len(history))
        step = refine(system, r / size, what_is_left, observer=observer)
        history += history[-1:] * len(step.history)
        if step.status is not Status.CONVERGED:
            return RefinementResult(step.status, x, history=history)
        dx = step.x * size

        # change = ‖dx‖∞ / ‖x + dx‖∞, in either scaling. The term u² lets a solution near zero settle.
        moved, whole = abs(dx[:, span]), abs((x + dx)[:, span])
        ratios = [
            (moved * w).max(axis=1) / ((whole * w).max(axis=1) + U * U * w.min())
            for w in (as_given, as_given[:1] ** 0)
        ]
        change = float(system.to_host(xp.stack(ratios)).max())
        if not change <= previous / 2:
            return RefinementResult(Status.STAGNATED, x, history=history)
        x = x + dx
        previous = change
        if change <= 2 * U:
            # Noise of u²κ‖x‖ remains. It matters if the largest unknowns as given are tiny when scaled.
            largest = (whole * as_given).max(axis=1)
            gain = xp.where(largest > 0, abs(x).max(axis=1) / largest, 0)
            is_certain = float(system.to_host(gain).max()) <= max(_HARMLESS_GAIN, 1 / (U * kappa))
            return RefinementResult(Status.CONVERGED if is_certain else Status.STAGNATED, x, history=history)
    return RefinementResult(Status.MAXITER, x, history=history)
