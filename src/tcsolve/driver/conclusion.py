"""The end of the ladder: x with any warning that is due, or the SVD's x, or an error."""

from dataclasses import replace

import numpy as np

from tcsolve import errors
from tcsolve.arrays import Array
from tcsolve.driver.planner import name_pivot
from tcsolve.driver.steps import Factorization, Trial
from tcsolve.errors import LinAlgWarning
from tcsolve.factors.method import Method
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.precision import U, double, epsilon
from tcsolve.refinement import rank
from tcsolve.refinement.backward_error import final_rounding, is_out_of_range, residual
from tcsolve.refinement.condition import forward_errors
from tcsolve.refinement.loop import RefinementResult
from tcsolve.refinement.systems import Augmented, ScaledRhs, System
from tcsolve.report import Attempt, Status

_ACCEPTED = Status.CONVERGED, Status.UNREFINED


def conclude(
    a: Matrix,
    b: Array,
    request: Request,
    factorization: Factorization,
    trial: Trial,
    attempts: list[Attempt],
    svd: rank.SVD | None,
) -> Solution:
    """Turn the last attempt into a solution for the vectors `b`."""
    require_nonsingular(a, request, factorization)
    if trial.rhs is not None:
        with a.device.active():
            return _refined_solution(a, request, factorization, trial.result, trial.rhs, attempts, svd)
    if trial.result.status is Status.BREAKDOWN and not factorization.is_fp64:
        solution = without_x(a, b, request, factorization.method, attempts)
        return solution._replace(failure=failure_message(attempts[-1]))
    return conclude_by_svd(a, b, request, attempts, svd or rank.SVD())


def conclude_by_svd(
    a: Matrix, b: Array, request: Request, attempts: list[Attempt], svd: rank.SVD
) -> Solution:
    """Solve a least-squares problem whose matrix may lack full rank."""
    if request.check_finite:
        require_finite(b, "b")
    solution = rank.solve_by_svd(a, b, request, attempts, svd)
    if request.settings.residual == "extended" and solution.warning is None:
        warning = LinAlgWarning("The matrix may lack full rank, so x comes from an unrefined SVD.")
        return solution._replace(warning=warning)
    return solution


def require_nonsingular(a: Matrix, request: Request, factorization: Factorization) -> None:
    """Only FP64 may call a square matrix singular, or not positive definite."""
    if factorization.defect and factorization.is_fp64 and not request.problem.is_least_squares:
        pivot = name_pivot(a, factorization.defect.column)
        raise errors.not_positive_definite(pivot) if request.problem.is_positive else errors.singular(pivot)


def without_x(a: Matrix, b: Array, request: Request, method: Method, attempts: list[Attempt]) -> Solution:
    unknowns = a.shape[1] if request.trans == "N" else a.shape[0]
    x = np.full((len(b), unknowns), np.nan, double(a.dtype))
    return Solution(x, attempts, transport=a.comm.transport, emulated=method.is_emulated)


def failure_message(last: Attempt) -> str:
    return (
        f"no answer meets the accuracy contract: the ladder ends at {last.precision}, whose attempt ended as "
        f"'{last.status}' after {last.iterations} iterations. {last.status.advice} "
        "precision='auto' climbs to FP64 by itself."
    )


def _refined_solution(
    a: Matrix,
    request: Request,
    factorization: Factorization,
    result: RefinementResult,
    rhs: ScaledRhs,
    attempts: list[Attempt],
    svd: rank.SVD | None,
) -> Solution:
    system = factorization.system_for(request.trans)
    x = system.scale_out(result.x, rhs.shifts)
    system.comm.bcast_arrays([x], 0, "all")  # the same bits, even on ranks that round differently

    log2_norms = rhs.log2_norms[:, 0]
    lost = ~(log2_norms < np.inf)
    if lost.any():
        x[system.device.to_device(np.flatnonzero(lost))] = np.nan
    lost |= _find_out_of_range(system, result.x, x, log2_norms, request)
    last = replace(attempts[-1], status=Status.NOT_FINITE) if lost.any() else attempts[-1]

    solution = Solution(
        x, [*attempts[:-1], last], transport=system.comm.transport, emulated=factorization.method.is_emulated
    )
    if factorization.is_fp64 or result.status is Status.CONVERGED:
        warning = _warn_of_condition(a, request, factorization, svd)
        if last.status not in _ACCEPTED:
            cause = _describe_miss(last.status, result, request)
            warning = LinAlgWarning(f"{warning} {cause}" if warning else cause)
        solution = solution._replace(warning=warning)
    elif result.status not in _ACCEPTED:
        solution = solution._replace(failure=failure_message(last))
    if isinstance(system, Augmented) and system.is_overdetermined:
        solution = solution._replace(residues=system.squared_residuals(result.x, rhs.shifts))
    if request.wants_report or solution.failure:
        accuracy = _assess(factorization, request, rhs.b, result, has_failed=bool(solution.failure))
        solution = solution._replace(accuracy=accuracy.without(lost))
    return solution


def _find_out_of_range(system: System, y: Array, x: Array, log2_norms: Array, request: Request) -> Array:
    """Find the columns of x = C y that its type cannot hold. Mostly the scales alone rule that out."""
    xp = system.xp
    span, scales = system.solution_block
    is_nonzero: Array = np.isfinite(log2_norms)
    reach = abs(log2_norms[is_nonzero]).max(initial=0) + max(scales.most, -scales.least)
    if reach <= np.finfo(request.dtype).maxexp / 2:
        return np.zeros(len(x), bool)
    sizes = system.to_host(xp.maximum(abs(x.real), abs(x.imag)).max(axis=1))
    if request.dtype.kind == "c" and x.dtype.kind != "c":  # real parts, and then imaginary parts
        sizes = np.maximum(sizes, np.roll(sizes, len(sizes) // 2))
    is_zero = system.to_host(abs(y[:, span]).max(axis=1)) <= 16 * U  # as a least-squares solution can be
    return is_nonzero & is_out_of_range(sizes, request.dtype, may_vanish=is_zero)


def _warn_of_condition(
    a: Matrix, request: Request, factorization: Factorization, svd: rank.SVD | None
) -> Warning | None:
    """Return the warning that SciPy would give, or for least squares one that its rank would differ."""
    estimate_rcond = factorization.diagnostics.estimate_rcond
    limit = rank.doubt_as_given(request) if request.problem.is_least_squares else epsilon(request.dtype)
    if (rcond := estimate_rcond(enough=limit)) >= limit:
        return None
    if svd:
        return rank.full_rank_warning(a, request, rcond, svd)
    if estimate_rcond(as_given=False, enough=limit) >= limit:
        return errors.badly_scaled(rcond, estimate_rcond(as_given=False))
    return errors.ill_conditioned(rcond)


def _describe_miss(status: Status, result: RefinementResult, request: Request) -> str:
    if status is Status.NOT_FINITE:
        return str(errors.lost_columns(request.dtype))
    if request.settings.residual == "extended" or result.errors is None:
        return f"No precision can refine x to its last digit ({status})."
    return f"x is inaccurate even from FP64 factors ({status}, error {result.errors.max():.1e})."


def _assess(
    factorization: Factorization, request: Request, b: Array, result: RefinementResult, has_failed: bool
) -> Accuracy:
    """Work out the figures that only a report shows."""
    system, diagnostics = factorization.system_for(request.trans), factorization.diagnostics
    is_trusted = request.wants_estimates and not has_failed and diagnostics.run_probe() is Status.CONVERGED
    if not is_trusted and result.errors is not None:
        return Accuracy.unestimated(result.errors)
    state = residual(system, b, result.x)
    backward = system.to_host(state.errors()) if result.errors is None else result.errors
    if not is_trusted:
        return Accuracy.unestimated(backward)
    forward = forward_errors(system, diagnostics.solve_roughly, result.x, state)
    is_extended = request.settings.residual == "extended" and result.status is Status.CONVERGED
    if is_extended and diagnostics.estimate_rcond(as_given=False, enough=2 * U) >= 2 * U:
        forward = np.minimum(forward, 2 * U)
    return Accuracy(diagnostics.estimate_rcond(), backward, forward + final_rounding(request.dtype))
