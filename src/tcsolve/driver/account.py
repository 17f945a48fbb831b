"""What a solver has spent on refinement, in modelled seconds, and when new factors would have cost less.

The number of solves to come is unknown, as in the ski-rental problem. Refactoring once that would have been
cheaper from the start costs at most about twice as much as the best choice in hindsight.
"""

from dataclasses import dataclass

from tcsolve.driver.cost import Cost
from tcsolve.precision import Precision

_OF_A_FACTORIZATION = 0.5  # the share of its cost that iterations with stale factors may take
LEAST_BUDGET = 4  # iterations. Even a matrix that has hardly moved needs about so many.


@dataclass
class ReuseCost:
    # With the present matrix:
    solves: int = 0
    columns: int = 0  # of all those solves
    refining: float = 0.0  # what they cost, on any factors but its own in FP64
    applying_once: float = 0.0  # what they would have cost with one iteration each
    # With the present factors, before the present matrix:
    earlier_matrices: int = 0
    earlier_seconds: float = 0.0  # their factorization included

    def count(self, columns: int) -> None:
        self.solves += 1
        self.columns += columns

    def charge(self, cost: Cost, iterations: int) -> None:
        self.refining += iterations * cost.iteration()
        self.applying_once += cost.iteration()

    def has_paid_for(self, cost: Cost, precision: Precision, native: Precision, paid: float = 0.0) -> bool:
        """Whether factoring the present matrix in `precision` at the start would have been cheaper.

        `paid` is what its own factors have cost.
        """
        saving = self.refining - cost.expected_iterations(precision, native) * self.applying_once
        return saving > 0 and paid + saving >= cost.factorization(precision)

    def has_drifted(self) -> bool:
        """Whether the present matrix cost more than the mean since the factorization, which then rises."""
        return self.earlier_matrices > 0 and self.refining > self.earlier_seconds / self.earlier_matrices

    def carried_over(self, factorization: float) -> "ReuseCost":
        """Return the costs with which the next matrix starts if it keeps the factors."""
        seconds = (self.earlier_seconds if self.earlier_matrices else factorization) + self.refining
        return ReuseCost(earlier_matrices=self.earlier_matrices + 1, earlier_seconds=seconds)


def stale_budget(cost: Cost, precision: Precision, native: Precision) -> float:
    """Return how many iterations an earlier matrix's factors get in a solve, before new ones are made."""
    extra = _OF_A_FACTORIZATION * cost.factorization(precision) / (cost.solves * cost.iteration())
    return cost.expected_iterations(precision, native) + extra
