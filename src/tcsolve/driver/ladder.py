"""The algorithm: factor in a low precision, refine in FP64, verify, and climb if that fails."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tcsolve.arrays import Array
from tcsolve.driver.conclusion import (
    conclude,
    conclude_by_svd,
    failure_message,
    require_nonsingular,
    without_x,
)
from tcsolve.driver.placement import Handover, Keep
from tcsolve.driver.planner import Planner
from tcsolve.driver.steps import Factorization, Trial, criterion_for, factor, refine, verify
from tcsolve.driver.strategy import Strategy, next_strategy
from tcsolve.errors import ConvergenceError, LinAlgWarning
from tcsolve.factors.crout import RefutedWindowsError
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import to_vectors
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Solution
from tcsolve.precision import U, native
from tcsolve.progress import Observer
from tcsolve.refinement.loop import RefinementResult, StoppingCriterion
from tcsolve.refinement.rank import SVD
from tcsolve.report import Attempt, Status

log = logging.getLogger("tcsolve")


class Ladder:
    """A matrix, what is left to try with it, and the factorization that has served so far."""

    def __init__(self, a: Matrix, request: Request, keep: Keep, handover: Handover | None = None) -> None:
        self._began: float | None = time.perf_counter()  # the first reading of A counts as scaling
        self.home = a.device  # where the caller has A
        self.planner = Planner(a, request, keep, handover)
        self.strategy = self.planner.first
        self.factorization: Factorization | None = None
        self.svd = SVD() if request.problem.is_least_squares else None
        self._setback = ""  # why the next factors are needed
        self._early_attempts: list[Attempt] = []  # those of `factor_ahead`, which the next solve reports

    @property
    def matrix(self) -> Matrix:
        return self.planner.placement.matrix

    @property
    def nbytes(self) -> int:
        """The memory of the factors, and of our own copy of A."""
        return sum(each.nbytes for each in (self.svd, self.factorization, self.planner.placement) if each)

    def solve_columns(self, b: Array, request: Request, observer: Observer) -> Solution:
        """Solve for the columns of `b`, of any type."""
        vectors = to_vectors(b, request.trans, self.matrix.dtype)
        x0 = None if request.x0 is None else to_vectors(request.x0, request.trans, self.matrix.dtype)
        solution = self.solve(vectors, request._replace(columns=len(vectors), x0=x0), observer)
        return solution.for_columns(b.shape[1], request.trans) if request.dtype.kind == "c" else solution

    def solve(self, b: Array, request: Request, observer: Observer) -> Solution:
        """Solve for the vectors `b`, which are complex only if A is."""
        if not self.planner.analysis.is_finite:
            return self._refuse(b, request)
        if self.svd and native(request.dtype) in self.svd.needed_for:
            return conclude_by_svd(self.matrix, b, request, [], self.svd)
        self.expect(request)
        attempts, self._early_attempts = self._early_attempts, []
        while True:
            # Factor: P Â ≈ L U for the scaled Â = R A C, with the products in the strategy's precision.
            factorization = self.factorization or self._factor(observer)

            # Refine and verify.
            budget = self.planner.choose_iteration_budget(self.strategy, request)
            criterion = criterion_for(factorization, request, budget)
            trial, attempt = self._attempt(factorization, b, request, criterion, observer)
            attempts.append(attempt)

            # Climb, unless this attempt was accepted or was the last.
            following = next_strategy(self.strategy, trial.result.status, trial.grew)
            if following is None:
                return conclude(self.matrix, b, request, factorization, trial, attempts, self.svd)
            self.climb_to(following)
            del factorization, trial  # they are freed before the next are made

    def expect(self, request: Request) -> None:
        """Go straight to a direct solve if that is cheaper for so many columns."""
        self.climb_to(self.planner.adapt_to_columns(self.strategy, request))

    def _attempt(
        self,
        factorization: Factorization,
        b: Array,
        request: Request,
        criterion: StoppingCriterion,
        observer: Observer,
    ) -> tuple[Trial, Attempt]:
        began = time.perf_counter()
        with factorization.method.device.active():
            # Refine: GMRES with the factors as its preconditioner, until ω meets the contract.
            trial = refine(factorization, b, request, criterion, observer)
            # Verify: the probe for singularity, definiteness, and rank.
            trial = verify(factorization, trial, request, criterion, observer)
        seconds = {} if factorization.defect else {"refine": time.perf_counter() - began}
        return trial, self._record(factorization, trial.result, seconds)

    def factor_ahead(self, observer: Observer) -> None:
        """Factor before any b is known: the same loop, with nothing to refine."""
        request = self.planner.request
        while self.planner.analysis.is_finite:
            factorization = self.factorization or self._factor(observer)
            defect = factorization.defect
            status = Status.BREAKDOWN if defect else self._probe_if_positive(factorization)
            following = next_strategy(self.strategy, status, grew=defect is not None and defect.overflowed)
            # The last factors of a ladder still serve as a preconditioner if they are merely coarse.
            if following is None and status in (Status.CONVERGED, Status.PROBE_FAILED):
                return
            attempts = self._early_attempts
            attempts.append(self._record(factorization, RefinementResult(status), {}))
            if following is None:
                require_nonsingular(self.matrix, request, factorization)
                if factorization.is_fp64:  # the matrix lacks full rank, and the first solve takes an SVD
                    return
                report = Solution(np.empty((1, 0)), attempts).report()
                raise ConvergenceError(failure_message(attempts[-1]), None, report)
            self.climb_to(following)
            del factorization

    def _factor(self, observer: Observer) -> Factorization:
        began = self._began or time.perf_counter()
        self._began = None
        self.planner.placement.spare = 0
        self.strategy = self.planner.narrow(self.planner.pass_over_fp32(self.strategy))
        factorization = None
        while factorization is None:
            try:
                with self._explaining_need():
                    self.strategy = self.planner.make_room(self.strategy)
                    factorization = factor(self.planner, self.strategy, observer, began)
            except RefutedWindowsError:
                self.planner.placement.may_compact = False
                self._setback = "The pivots need a search of all rows, which factors in 16 bits lack"
        if factorization.defect is None:
            self.factorization = factorization
        return factorization

    @contextmanager
    def _explaining_need(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            if self._setback:
                error.add_note(f"{self._setback}.")
            raise

    def climb_to(self, strategy: Strategy) -> None:
        if strategy != self.strategy:
            self.start_from(strategy)

    def start_from(self, strategy: Strategy) -> None:
        """Release the factors. The next are made when they are needed."""
        if self.factorization and self.matrix.formula:  # it cannot move, so it keeps them unless the next fit
            with self._explaining_need():
                self.planner.placement.require_room(strategy, released=self.factorization.nbytes)
            self.matrix.comm.allgather(None)
        self.factorization = None
        self.strategy = strategy

    def _probe_if_positive(self, factorization: Factorization) -> Status:
        """People try Cholesky to learn whether A is definite, and its success below FP64 shows nothing."""
        request = self.planner.request
        if not request.problem.is_positive or request.settings.refine == "none":
            return Status.CONVERGED
        with factorization.method.device.active():
            budget = self.planner.choose_iteration_budget(self.strategy, request)
            criterion = StoppingCriterion("gmres", U, request.settings.maxiter, budget)
            return factorization.diagnostics.run_probe(criterion)

    def _record(
        self, factorization: Factorization, result: RefinementResult, seconds: dict[str, float]
    ) -> Attempt:
        """Describe an attempt. Only the first that uses a factorization tells of the time that it took."""
        names, status, history = factorization.method.names, result.status, result.history
        seconds = factorization.seconds | seconds
        attempt = Attempt(
            *names, status, len(history), history, seconds, factorization.phase_seconds, result.estimated
        )
        if self.factorization:
            self.factorization = factorization._replace(seconds={}, phase_seconds={})
        has_failed = status not in (Status.CONVERGED, Status.UNREFINED)
        self._setback = f"{factorization} factors were not good enough ({status})" if has_failed else ""
        log.debug("%s%s", attempt, "" if status is Status.CONVERGED else f". {status.advice}")
        return attempt

    def _refuse(self, b: Array, request: Request) -> Solution:
        method = self.planner.placement.choose_method(self.strategy)
        attempts = [Attempt(*method.names, Status.NOT_FINITE)]
        solution = without_x(self.matrix, b, request, method, attempts)
        return solution._replace(warning=LinAlgWarning("a holds NaN or infinity, so x is NaN."))
