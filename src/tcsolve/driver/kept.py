"""The ladder of a solver, which serves many solves, and may start from an earlier matrix's factors."""

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from tcsolve.arrays import Array
from tcsolve.driver.account import LEAST_BUDGET, ReuseCost, stale_budget
from tcsolve.driver.conclusion import conclude
from tcsolve.driver.cost import Cost
from tcsolve.driver.ladder import Ladder
from tcsolve.driver.placement import Handover, Keep
from tcsolve.driver.steps import Factorization, adopt, criterion_for
from tcsolve.driver.strategy import Strategy
from tcsolve.factors.method import Method
from tcsolve.factors.rescaled import Anchored
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Solution
from tcsolve.matrix.structure import Forecast
from tcsolve.precision import FP64, U, epsilon, native
from tcsolve.progress import Observer
from tcsolve.refinement.loop import RefinementResult, StoppingCriterion
from tcsolve.report import Status

log = logging.getLogger("tcsolve")
_SOLVES_WITH_ESTIMATE = 5  # that of x, and four for rcond


class EarlierFactors(NamedTuple):
    """Factors that outlive their matrix."""

    method: Method
    factors: Anchored
    is_complex: bool
    account: ReuseCost  # as the next matrix finds it


class KeptLadder(Ladder):
    """Factors of an earlier matrix are *stale*. If they fail, A is factored: they never raise an error."""

    def __init__(self, a: Matrix, request: Request, keep: Keep, handover: Handover | None = None) -> None:
        super().__init__(a, request, keep, handover)
        self.account = ReuseCost()

    @property
    def is_stale(self) -> bool:
        return self.factorization is not None and self.factorization.is_stale

    def solve(self, b: Array, request: Request, observer: Observer) -> Solution:
        self.account.count(len(b))
        has_its_own_fp64 = self.factorization is not None and self.factorization.is_fp64
        cost = None if has_its_own_fp64 else self.planner.agree_on_cost(request.columns)
        if cost is None:
            return super().solve(b, request, observer)
        self._reconsider(cost, request)
        solution = self._try_stale(b, request, cost, observer) or super().solve(b, request, observer)
        if self.factorization and not self.factorization.is_fp64:
            self.account.charge(cost, solution.attempts[-1].iterations)
        return solution

    def _reconsider(self, cost: Cost, request: Request) -> None:
        """Give up the factors if others would have been cheaper for the solves so far."""
        account, own = self.account, native(request.dtype)
        in_fp64 = Strategy.of([FP64], self.strategy.methods)
        is_auto = not request.settings.ladder
        paid = 0.0 if self.is_stale else cost.factorization(self.strategy.precision)
        if is_auto and account.has_paid_for(cost, FP64, own, paid) and self.planner.fits_in_place(in_fp64):
            log.debug("fp64 factors would have been cheaper by now")
            self.start_from(in_fp64)
        elif self.is_stale and account.has_paid_for(cost, self.strategy.precision, own):
            log.debug("refinement has cost as much as new factors do")
            self.start_from(self.strategy)

    def _factor(self, observer: Observer) -> Factorization:
        self.account.earlier_matrices = 0
        return super()._factor(observer)

    # ---- From one matrix to the next

    def expect_of_next(self, request: Request) -> Request:
        """Unless the caller has said otherwise, the next matrix is used as this one was."""
        solves, columns = self.account.solves, self.account.columns
        if not solves:
            return request
        forecast = (request.problem.forecast or Forecast())._replace(likely=solves)
        problem = request.problem._replace(forecast=forecast)
        return request._replace(problem=problem, columns=max(1, columns // solves))

    def factors_for_reuse(self) -> EarlierFactors | None:
        """Return the factors as a preconditioner for the next matrix, or None if refactoring is cheaper."""
        factorization, cost = self.factorization, self.planner.agree_on_cost(1)
        if factorization is None or cost is None or self.account.has_drifted():
            return None
        method, factors = factorization.method, Anchored.of(factorization.factors, factorization.system.a)
        account = self.account.carried_over(cost.factorization(method.precision))
        return EarlierFactors(method, factors, self.matrix.dtype.kind == "c", account)

    def inherit(self, earlier: EarlierFactors) -> None:
        """Take an earlier matrix's factors, unless factoring is plainly cheaper."""
        planner, request = self.planner, self.planner.request
        fits = earlier.method.device is self.matrix.device and earlier.is_complex == (
            self.matrix.dtype.kind == "c"
        )
        if not (all(self.matrix.comm.allgather(fits)) and planner.analysis.is_finite):
            return
        cost = planner.agree_on_cost(request.columns)
        if cost is not None and self._allow_stale(cost, request):
            self.take(earlier.method, earlier.factors, is_stale=True)
            self.account = earlier.account

    def take(self, method: Method, factors: Anchored, is_stale: bool) -> None:
        """Use factors that were made elsewhere."""
        factorization = adopt(self.planner, self.strategy, method, factors, is_stale)
        seconds = {"scale": time.perf_counter() - self._began} if self._began else {}
        self.factorization, self._began = factorization._replace(seconds=seconds), None

    def _allow_stale(self, cost: Cost, request: Request) -> int:
        """Return how many iterations stale factors are allowed, which is 0 if refactoring is cheaper."""
        if request.settings.refine == "none":  # x would be that of the earlier matrix
            return 0
        budget = stale_budget(cost, self.strategy.precision, native(request.dtype))
        return min(int(budget), request.settings.maxiter) if budget >= LEAST_BUDGET else 0

    def _try_stale(self, b: Array, request: Request, cost: Cost, observer: Observer) -> Solution | None:
        """Return the solution from stale factors, or else release them."""
        if (factorization := self.factorization) is None or not factorization.is_stale:
            return None
        if budget := self._allow_stale(cost, request):
            criterion = criterion_for(factorization, request, budget)._replace(maxiter=budget)
            trial, attempt = self._attempt(factorization, b, request, criterion, observer)
            # A doubtful matrix needs an estimate of rcond, whose solves each repeat the extra iterations.
            fresh = cost.expected_iterations(self.strategy.precision, native(request.dtype))
            is_expensive = _SOLVES_WITH_ESTIMATE * (attempt.iterations - fresh) > budget - fresh
            has_converged = attempt.status is Status.CONVERGED
            if (
                has_converged
                and is_expensive
                and factorization.diagnostics.needs_refined_solves(epsilon(request.dtype))
            ):
                attempt = replace(attempt, status=Status.TOO_SLOW)
            if attempt.status is Status.CONVERGED:
                attempts, self._early_attempts = [*self._early_attempts, attempt], []
                return conclude(self.matrix, b, request, factorization, trial, attempts, self.svd)
            self._early_attempts.append(attempt)
        self.start_from(self.strategy)
        return None

    def factor_ahead(self, observer: Observer) -> None:
        """Stale factors stay, unless they fail to show that a matrix is as positive as was declared."""
        request = self.planner.request
        if (factorization := self.factorization) and factorization.is_stale:
            if not request.problem.is_positive:
                return
            cost = self.planner.agree_on_cost(request.columns)
            budget = max(1, self._allow_stale(cost, request)) if cost else 1
            with factorization.method.device.active():
                status = factorization.diagnostics.run_probe(StoppingCriterion("gmres", U, budget, budget))
            if status is Status.CONVERGED:
                return
            self._early_attempts.append(self._record(factorization, RefinementResult(status), {}))
            self.start_from(self.strategy)
        del factorization
        super().factor_ahead(observer)
