"""What one call asks for, beside its arrays."""

from typing import NamedTuple

from tcsolve.arrays import Array, DType
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.structure import Problem, Structure
from tcsolve.options import Settings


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
        return self._replace(problem=self.problem._replace(structure=structure))
