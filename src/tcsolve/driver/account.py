"""What a solver has spent on refinement, in modelled seconds, and when new factors would have cost less.

Nobody knows how many solves are to come. Paying for new factors once they would have been cheaper from the
start is about twice as dear, at worst, as the best choice in hindsight.
"""

from dataclasses import dataclass

from tcsolve.driver.cost import Cost
from tcsolve.precision import Precision

_OF_A_FACTORIZATION = 0.5  # the share of its cost that may be staked on an earlier matrix's factors
LEAST_BUDGET = 4  # applications. Even a matrix that has hardly moved needs about so many.


@dataclass
class ReuseCost:
    # With the present matrix:
    solves: int = 0
    columns: int = 0  # of all those solves
    refining: float = 0.0  # what they cost, on any factors but its own in FP64
    applying_once: float = 0.0  # what they would have cost with one application each
    # With the present factors, before the present matrix:
    earlier_matrices: int = 0
    earlier_seconds: float = 0.0  # their factorization included

    def count(self, columns: int) -> None:
        self.solves += 1
        self.columns += columns

    def charge(self, cost: Cost, applications: int) -> None:
        self.refining += applications * cost.application()
        self.applying_once += cost.application()

    def has_paid_for(self, cost: Cost, precision: Precision, native: Precision, paid: float = 0.0) -> bool:
        """Whether factoring the present matrix in `precision` at the start would have been cheaper.

        `paid` is what its own factors have cost.
        """
        saving = self.refining - cost.expected_applications(precision, native) * self.applying_once
        return saving > 0 and paid + saving >= cost.factorization(precision)

    def has_drifted(self) -> bool:
        """Whether the present matrix cost more than the mean since the factorization, which then rises."""
        return self.earlier_matrices > 0 and self.refining > self.earlier_seconds / self.earlier_matrices

    def carried_over(self, factorization: float) -> "ReuseCost":
        """Return the account of the next matrix, if it keeps the factors, which cost so much."""
        seconds = (self.earlier_seconds if self.earlier_matrices else factorization) + self.refining
        return ReuseCost(earlier_matrices=self.earlier_matrices + 1, earlier_seconds=seconds)


def stale_budget(cost: Cost, precision: Precision, native: Precision) -> float:
    """Return how many applications an earlier matrix's factors get in a solve, before new ones are made."""
    stake = _OF_A_FACTORIZATION * cost.factorization(precision) / (cost.solves * cost.application())
    return cost.expected_applications(precision, native) + stake
