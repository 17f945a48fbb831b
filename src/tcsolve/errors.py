"""Exceptions and warnings."""

import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING, Any

from numpy.linalg import LinAlgError

from tcsolve.report import Report

if TYPE_CHECKING:
    LinAlgWarning = RuntimeWarning  # the base class stands in for it, because SciPy has no type stubs
else:
    from scipy.linalg import LinAlgWarning

# A warning skips these packages' frames. Cached properties and graph breaks put the last two among ours.
_SKIPPED_PACKAGES = "tcsolve", "functools", "torch"


class SingularMatrixError(LinAlgError):
    """An FP64 factorization met a zero pivot, or a distributed least-squares matrix lacks full rank."""


class NotPositiveDefiniteError(LinAlgError):
    """The matrix was declared positive definite, and FP64 arithmetic shows that it is not."""


class ConvergenceError(LinAlgError):
    """The ladder of precisions ended below FP64 without an answer that meets the contract.

    Attributes
    ----------
    x : array
        The best iterate of the last attempt. It is NaN if that attempt's factorization broke down,
        and None if `factorize` raised the error.
    report : Report
        What each attempt did, and why it ended. A batch of right-hand sides has an array of reports.
    """

    def __init__(self, message: str, x: Any, report: Report) -> None:
        super().__init__(message)
        self.x, self.report = x, report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.x, self.report)


class DeviceUnavailableError(RuntimeError):
    """The requested device is missing, or lacks the requested format or transport."""


class ScalingWarning(LinAlgWarning):
    """The matrix is ill-conditioned as given, but not once its rows and columns are scaled."""


def ill_conditioned(rcond: float, result: str = "x") -> Warning:
    return LinAlgWarning(
        f"An ill-conditioned matrix detected (rcond = {rcond:.3g}): {result} may have no correct digit."
    )


def badly_scaled(rcond: float, scaled_rcond: float) -> Warning:
    return ScalingWarning(
        f"An ill-conditioned matrix detected (rcond = {rcond:.3g}), but only through the scaling of "
        f"its rows or columns: equilibrated, as it was solved, it has rcond = {scaled_rcond:.3g}."
    )


def lost_columns(dtype: object) -> Warning:
    return LinAlgWarning(
        f"Some columns of x are lost: b holds NaN or infinity, or x is out of {dtype}'s range."
    )


def singular(pivot: str) -> LinAlgError:
    return SingularMatrixError(
        f"A singular matrix detected: {pivot} is zero in FP64; lstsq gives a minimum-norm solution"
    )


def not_positive_definite(pivot: str) -> LinAlgError:
    return NotPositiveDefiniteError(
        f"the matrix is singular or not positive definite: {pivot} of its FP64 Cholesky factor "
        "is not positive; leave out assume_a to solve an indefinite system"
    )


def not_finite(name: str) -> ValueError:
    return ValueError(f"array must not contain infs or NaNs, but {name} does")


def warn_caller(warning: Warning | None) -> None:
    """Issue `warning`, unless it is None, and attribute it to the nearest caller outside this package."""
    if warning is None:
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
