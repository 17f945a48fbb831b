"""What is known of a matrix, and what one call asks for."""

from typing import NamedTuple

from tcsolve.arrays import Array, DType
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.structure import GENERAL, Structure
from tcsolve.options import Settings


class Forecast(NamedTuple):
    """How many solves each matrix of a solver will serve."""

    declared: int | None = None  # by the caller
    likely: int = 1  # otherwise: as many as the previous matrix served


class Problem(NamedTuple):
    """The facts about a matrix, which hold for every right-hand side."""

    structure: Structure = GENERAL  # as declared or, once A has been read, as detected
    assume_a: str | None = None
    is_least_squares: bool = False
    forecast: Forecast | None = None  # if the factors outlive the call

    @property
    def is_kept(self) -> bool:
        return self.forecast is not None

    @property
    def is_positive(self) -> bool:
        """Whether the caller declared A to be positive definite."""
        return self.structure.kind == "positive"

    @property
    def detects_structure(self) -> bool:
        return not self.is_least_squares and self.assume_a in (None, "banded")


class ScipyCall(NamedTuple):
    """How `scipy.linalg.lstsq` would be called for a request, and the type in which it would work."""

    cond: float | None = None
    dtype: DType | None = None
    driver: str | None = None


class Request(NamedTuple):
    """One call to solve a problem: everything but A and b."""

    problem: Problem
    settings: Settings
    dtype: DType  # of x
    check_finite: bool = True
    columns: int = 1  # of b, for each matrix
    trans: Trans = "N"
    wants_report: bool = False
    wants_estimates: bool = True  # of rcond and the forward errors, in a report
    scipy: ScipyCall = ScipyCall()
    all_columns: int = 0  # of a distributed b, if `columns` are a group of them
    x0: Array | None = None  # a guess at x, laid out as b is

    @property
    def cond(self) -> float | None:
        """The caller's cutoff for singular values. A negative one means the default."""
        return None if self.scipy.cond is None or self.scipy.cond < 0 else self.scipy.cond

    def with_structure(self, structure: Structure) -> "Request":
        if structure is self.problem.structure:
            return self
        return self._replace(problem=self.problem._replace(structure=structure))
