"""The steps of an attempt: factor the scaled matrix, refine x, and verify that A is nonsingular."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device
from tcsolve.driver.placement import UNCHECKED
from tcsolve.driver.planner import Planner
from tcsolve.driver.strategy import Strategy
from tcsolve.errors import not_finite
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.method import Defect, Factors, Method, PhaseTimer
from tcsolve.factors.qr import QRFactors
from tcsolve.factors.rescaled import Anchored, Rescaled
from tcsolve.factors.scaling import Scaled
from tcsolve.factors.structured import Triangular
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Forecast
from tcsolve.precision import FP64, Precision, double, native
from tcsolve.progress import Observer
from tcsolve.refinement import backward_error, loop, rank
from tcsolve.refinement.backward_error import residual
from tcsolve.refinement.diagnostics import Diagnostics
from tcsolve.refinement.extended import refine_extended
from tcsolve.refinement.loop import RESTART, RefinementResult, StoppingCriterion
from tcsolve.refinement.short import ShortRoute
from tcsolve.refinement.systems import SMALL, Augmented, ScaledRhs, Seed, System
from tcsolve.report import Status

log = logging.getLogger("tcsolve")
# Slow convergence with FP64 factors means that A is numerically singular, and GMRES's residual estimate is
# then unreliable. So GMRES restarts early.
_FP64_RESTART = 5
_CORRECTION_ACCURACY = 1e-6  # of each step with extended residuals


class Factorization(NamedTuple):
    method: Method
    factors: Factors
    defect: Defect | None  # with one, the factors cannot be used
    system: System  # that of the matrix which was factored
    is_wide: bool  # whether A is, so that Aᴴ was factored
    diagnostics: Diagnostics
    is_stale: bool  # whether the factors are those of an earlier matrix
    short: ShortRoute | None
    seconds: dict[str, float]  # that scaling and factoring took
    phase_seconds: dict[str, float]

    def __str__(self) -> str:
        return f"{self.method.precision.name} {self.method.name}{' of an earlier matrix' * self.is_stale}"

    @property
    def is_fp64(self) -> bool:
        """Whether the factors are this matrix's own in FP64, so that no climb can improve on them."""
        return self.method.precision is FP64 and not self.is_stale

    @property
    def nbytes(self) -> int:
        return self.factors.nbytes + (self.short.nbytes if self.short else 0)

    def system_for(self, trans: Trans) -> System:
        """Return the system of A for "N", and otherwise that of Aᴴ."""
        wants_adjoint = trans != "N"
        return self.system if wants_adjoint == self.is_wide else self.system.adjoint()


def factor(planner: Planner, strategy: Strategy, observer: Observer, began: float) -> Factorization:
    """The time since `began` counts as scaling."""
    placement, request = planner.placement, planner.request
    a = placement.matrix
    placement.require_room(strategy)
    # An LU of Âᴴ leaves ω half as large again, which would often cost the short route a correction.
    forbid_transpose = _has_short_route(request, a.device, strategy.precision)
    method = replace(placement.choose_method(strategy), forbid_transpose=forbid_transpose)
    log.debug("factoring on %s: %s %s, %s", a.device.name, *method.names[:2], method.blocking)
    with a.device.active():
        # Â = R A C
        scaled = placement.scale(method, planner.analysis)
        # After the factorization BLAS's threads spin for a while, and this pass would take thrice as long.
        is_reused = forbid_transpose and (request.problem.forecast or Forecast()).declared not in (None, 1)
        moduli = scaled.moduli() if is_reused and _may_keep_moduli(scaled, method, 1.5) else None
        has_scaled = time.perf_counter()

        # P Â ≈ L U, or L Lᴴ, or Q R
        if isinstance(method, BlockedMethod):
            observer.begin(f"{method.precision.name} {method.name}", scaled.matrix.shape[1])
        timer = PhaseTimer(a.device, observer)
        factors = method.factor(placement.offer_draft(scaled, method), timer)
        system = System(scaled, factors)
        defect = a.comm.bcast(factors.find_defect())
        seconds = {"scale": has_scaled - began, "factor": time.perf_counter() - has_scaled}
        factorization = _equip(planner, strategy, method, factors, system, defect)
        if moduli and factorization.short:
            factorization.short.take_moduli(moduli)
        return factorization._replace(seconds=seconds, phase_seconds=timer.seconds())


def adopt(
    planner: Planner, strategy: Strategy, method: Method, anchored: Anchored, is_stale: bool
) -> Factorization:
    """Take factors that `method` has made before: of this matrix or, if they are stale, of another."""
    placement = planner.placement
    with placement.device.active():
        # Â = R A C, as `strategy` would scale it
        scaled = placement.scale(placement.choose_method(strategy), planner.analysis)
        factors = anchored.under(scaled)
        return _equip(planner, strategy, method, factors, System(scaled, factors), None, is_stale)


def _equip(
    planner: Planner,
    strategy: Strategy,
    method: Method,
    factors: Factors,
    system: System,
    defect: Defect | None,
    is_stale: bool = False,
) -> Factorization:
    """Set up the system to refine on, and the diagnostics, for these factors."""
    request, (m, n) = planner.request, planner.placement.matrix.shape
    if request.problem.is_least_squares and isinstance(factors, QRFactors | Rescaled) and defect is None:
        system = Augmented(system.a, factors)
    system.is_nearly_hermitian = planner.analysis.may_be_positive
    is_fp64 = method.precision is FP64 and not is_stale
    # Cholesky reads one triangle. If symmetry was only guessed, A may be singular although it succeeds.
    may_refine = request.problem.is_kept or request.settings.refine != "none"
    trusted = is_fp64 and not (strategy.is_guess and may_refine)
    diagnostics = Diagnostics(system, factors, trusted, request.problem.is_positive)
    short = None
    if not is_stale and _has_short_route(request, method.device, method.precision):
        short = ShortRoute(system, _may_keep_moduli(system.a, method))
    return Factorization(method, factors, defect, system, m < n, diagnostics, is_stale, short, {}, {})


def _has_short_route(request: Request, device: Device, precision: Precision) -> bool:
    return (
        request.problem.is_kept
        and device is CPU
        and precision is FP64
        and not request.problem.is_least_squares
    )


def _may_keep_moduli(a: Scaled, method: Method, room: float = 1) -> bool:
    """The short route's |Â| takes half as much memory as dense FP64 factors, and far more than a band."""
    comm, size = a.matrix.comm, room * method.work_bytes(a.matrix)
    has_room = size < UNCHECKED or size * comm.ranks_per_device <= CPU.free_bytes()
    is_dense = isinstance(method, BlockedMethod | Triangular) and not a.matrix.formula
    return is_dense and all(comm.allgather(has_room))


class Trial(NamedTuple):
    """What came of one factorization. Without `rhs`, it was rejected before there was an x."""

    result: RefinementResult
    rhs: ScaledRhs | None = None  # with its `log2_norms` on the host
    grew: bool = False  # whether the entries of the factors grew too large


def criterion_for(factorization: Factorization, request: Request, budget: float | None) -> StoppingCriterion:
    settings, is_fp64 = request.settings, factorization.is_fp64
    dtype = double(request.dtype) if settings.residual == "extended" else request.dtype
    return StoppingCriterion(
        method="gmres" if settings.refine == "auto" else settings.refine,
        target=settings.tol or backward_error.target_for(factorization.system.size, dtype, is_fp64),
        maxiter=settings.maxiter,
        iteration_budget=budget,
        restart=_FP64_RESTART if is_fp64 else RESTART,
        starts_classically=settings.refine == "auto" and bool(factorization.system.a.matrix.formula),
    )


def refine(
    factorization: Factorization, b: Array, request: Request, criterion: StoppingCriterion, observer: Observer
) -> Trial:
    """Refine every vector of `b`, and the probe beside them, unless the factorization has failed."""
    if factorization.defect:
        return Trial(RefinementResult(Status.BREAKDOWN), grew=factorization.defect.overflowed)
    system, diagnostics = factorization.system_for(request.trans), factorization.diagnostics
    rhs = system.scale_in(system.device.to_device(b))
    # The next synchronization completes this copy too.
    rhs = rhs._replace(log2_norms=system.device.to_host(rhs.log2_norms, wait=False))

    # FP64 factors show rank and growth by themselves, before any x.
    if factorization.is_fp64 and _judge_rank_doubtful(factorization, request):
        return Trial(RefinementResult(Status.RANK_DEFICIENT))
    is_refined = criterion.method != "none"
    if factorization.is_fp64 and is_refined and diagnostics.judge_growth_harmful():
        return Trial(RefinementResult(Status.PROBE_FAILED), grew=True)  # their estimates would be meaningless

    observer.begin(f"{factorization.method.precision.name} refinement", None)
    probe = diagnostics.draw_probe() if is_refined else None
    result = _solve_unrefined(factorization, system, rhs.b, request)
    result = result or _take_short_route(factorization, rhs.b, request, criterion)
    if result is None:
        x0 = _scale_guess(factorization, system, rhs, request)
        result = loop.refine(system, rhs.b, criterion, probe, observer, x0)
        if factorization.is_fp64:
            diagnostics.note_unrefined_error(result.history[0])
    elif probe is not None:
        alone = loop.refine(system, rhs.b[:0], criterion, probe, observer)
        result = result._replace(status=alone.status, probe=alone.probe)
    return Trial(result, rhs)


def verify(
    factorization: Factorization,
    trial: Trial,
    request: Request,
    criterion: StoppingCriterion,
    observer: Observer,
) -> Trial:
    """A small ω is not enough: A has to be nonsingular, definite if it was declared so, and of full rank.

    Only an x that has passed all that is worth refining to its last digit, if that was asked for.
    """
    result, rhs, _ = trial
    if rhs is None:
        return trial
    system, diagnostics = factorization.system_for(request.trans), factorization.diagnostics
    if result.status is Status.CONVERGED and result.probe:
        result = result._replace(status=diagnostics.learn_from(result.probe, system, criterion))
    if result.status is Status.CONVERGED and _judge_rank_doubtful(factorization, request):
        return Trial(
            RefinementResult(Status.RANK_DEFICIENT, history=result.history, estimated=result.estimated)
        )
    if result.status is Status.CONVERGED and request.settings.residual == "extended":
        criterion = criterion._replace(target=diagnostics.estimate_target(_CORRECTION_ACCURACY))
        extended = refine_extended(system, rhs.b, result, criterion, diagnostics.estimate_kappa(), observer)
        result = extended._replace(estimated=result.estimated)
    if request.check_finite and not (rhs.log2_norms < np.inf).all():
        raise not_finite("b")
    return Trial(result._replace(probe=None), rhs)


def _judge_rank_doubtful(factorization: Factorization, request: Request) -> bool:
    """Estimate σmin / σmax, which may take solves, and return whether it leaves the rank in doubt."""
    if not request.problem.is_least_squares:
        return False
    a = factorization.system.a.matrix
    return rank.judge_doubtful(a, request, factorization.diagnostics.estimate_rcond)


def _scale_guess(
    factorization: Factorization, system: System, rhs: ScaledRhs, request: Request
) -> Array | None:
    """FP64 factors need no guess."""
    if request.x0 is None or factorization.is_fp64:
        return None
    return system.scale_guess(system.device.to_device(request.x0), rhs.shifts)


def _take_short_route(
    factorization: Factorization, b: Array, request: Request, criterion: StoppingCriterion
) -> RefinementResult | None:
    if not (factorization.short and request.settings.may_be_brief):
        return None
    if criterion.method == "none":  # only a report needs the residual
        system = factorization.system_for(request.trans)
        return None if request.wants_report else RefinementResult(Status.UNREFINED, system.precondition(b))
    result = factorization.short.refine(b, request.trans != "N", criterion.target, criterion.maxiter)
    if result is not None:
        factorization.diagnostics.note_unrefined_error(result.history[0])
    return result


def _solve_unrefined(
    factorization: Factorization, system: System, b: Array, request: Request
) -> RefinementResult | None:
    """Return a direct solve for many columns, if that applies and a random combination of them passes."""
    precision = factorization.method.precision
    is_direct = factorization.is_fp64 or precision is native(request.dtype)
    has_many = backward_error.has_many_columns(system.size, max(len(b), request.all_columns))
    if not (is_direct and has_many and request.settings.refines_by_default):
        return None
    limit = backward_error.unrefined_limit(system.size, precision)
    x = system.precondition(b)
    weights = system.random(Seed.COMBINATION, len(b)) / (abs(x).max(axis=1) + SMALL)
    x_sum, b_sum = ((v * weights.T).sum(axis=0, keepdims=True) for v in (x, b))
    error = system.to_host(residual(system, b_sum, x_sum).errors()).item()
    if not error <= limit:
        return None
    if not request.wants_report:
        return RefinementResult(Status.CONVERGED, x, history=(error,))
    errors = system.to_host(residual(system, b, x).errors())  # a report shows each column's
    return RefinementResult(Status.CONVERGED, x, errors, (error,)) if errors.max() <= limit else None
