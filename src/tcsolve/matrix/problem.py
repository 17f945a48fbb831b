"""What a call asks for, beside its arrays."""

from typing import NamedTuple

from tcsolve.arrays import Array, DType
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.structure import Kind, Structure
from tcsolve.options import Settings


class ScipyCall(NamedTuple):
    """How `scipy.linalg.lstsq` would be called for a problem, and the type in which it would work."""

    cond: float | None = None
    dtype: DType | None = None
    driver: str | None = None


class Problem(NamedTuple):
    structure: Structure | None  # None for least squares
    settings: Settings
    dtype: DType  # of x
    check_finite: bool = True
    assume_a: str | None = None
    columns: int = 1  # of b, for each matrix
    trans: Trans = "N"
    wants_report: bool = False
    scipy: ScipyCall = ScipyCall()
    is_kept: bool = False  # whether the factors outlive the call
    solves: int | None = None  # that the caller expects to make with each matrix
    likely_solves: int = 1  # otherwise: as many as the matrix before served
    wants_estimates: bool = True  # of rcond and the forward errors, in a report
    all_columns: int = 0  # of a distributed b, if `columns` are a group of them
    x0: Array | None = None  # a guess at x, laid out as b is

    @property
    def cond(self) -> float | None:
        """The caller's cutoff for singular values. A negative one means the default."""
        return None if self.scipy.cond is None or self.scipy.cond < 0 else self.scipy.cond

    @property
    def kind(self) -> Kind | None:
        return self.structure.kind if self.structure else None

    @property
    def is_least_squares(self) -> bool:
        return self.structure is None

    @property
    def detects_structure(self) -> bool:
        return self.structure is not None and self.assume_a in (None, "banded")
