"""Forward and backward errors, computed independently of the solver. Vectors are columns of host arrays."""

import numpy as np
import scipy.linalg

from tcsolve.arrays import Array
from tcsolve.device.layout import strips

_STRIP_ENTRIES = 2**20


def forward_error(x: Array, exact: Array) -> float:
    """Return the largest ‖x − exact‖∞ / ‖exact‖∞ over the columns."""
    return _max_ratio(abs(x - exact).max(axis=0), abs(exact).max(axis=0))


def componentwise_error(a: Array, b: Array, x: Array) -> float:
    """Return the componentwise backward error of Oettli and Prager, max |b − A x| / (|A| |x| + |b|)."""
    denominator = abs(b)
    for rows, columns in strips(a, _STRIP_ENTRIES):  # so that |A| is never formed whole
        denominator[rows] += abs(a[rows, columns]) @ abs(x[columns])
    return _max_ratio(abs(b - a @ x), denominator)


class LeastSquaresAccuracy:
    """The normwise backward error for a rectangular A whose 2-norm is `norm`, from one QR factorization.

    The error is an estimate of the smallest relative perturbation of A and b that makes x a least-squares
    solution and, if A is wide, the minimum-norm solution. The formulas below take A scaled to norm 1.
    """

    def __init__(self, a: Array, norm: float) -> None:
        self._a, self._norm = a, norm or 1.0
        self._q: Array | None = None
        if a.shape[0] > a.shape[1]:  # A = Q R
            self._r = scipy.linalg.qr(a, mode="raw", check_finite=False)[1]
        else:  # Aᴴ = Q R
            self._q, self._r = scipy.linalg.qr(a.conj().T, mode="economic", check_finite=False)
        self._r /= self._norm

    def backward_error(self, b: Array, x: Array) -> float:
        """Return the largest backward error over the columns."""
        scales = self._norm * _norms(x) + _norms(b)
        residuals = (b - self._a @ x) / np.where(scales == 0, 1, scales)
        if not np.isfinite(residuals).all():
            return np.nan
        error = self._distance_from_least_squares(residuals)
        return error if self._q is None else max(error, self._distance_from_minimum_norm(self._q, x))

    def _distance_from_least_squares(self, residuals: Array) -> float:
        """Return ‖(AᴴA + φ²I)^(-1/2) Aᴴ r‖ with φ = ‖r‖, after Karlson and Waldén (1997)."""
        if self._q is None:
            triangle, gradients = self._r, (residuals.conj().T @ self._a).conj().T / self._norm
        else:  # A = Rᴴ Qᴴ, and the 2-norm is invariant under Q
            triangle, gradients = self._r.conj().T, self._r @ residuals
        # φ is rounded to a power of two, so that many columns share a few factorizations.
        exponents = np.frexp(_norms(residuals) * np.sqrt(0.5))[1]
        largest = 0.0
        for exponent in np.unique(exponents):
            # SᴴS = AᴴA + φ²I
            stacked = np.vstack([triangle, np.ldexp(np.eye(len(triangle)), exponent)])
            s = scipy.linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]
            weighted = scipy.linalg.solve_triangular(s, gradients[:, exponents == exponent], trans="C")
            largest = max(largest, float(_norms(weighted).max()))
        return largest

    def _distance_from_minimum_norm(self, q: Array, x: Array) -> float:
        """Return the relative distance of x from the range of Aᴴ, where the minimum-norm solution lies."""
        if not self._r.diagonal().all():  # A is rank deficient, so y is unbounded
            return 0.0
        # y minimizes ‖x − Aᴴ y‖, so R y = Qᴴ x.
        projection = (x.conj().T @ q).conj().T
        y = scipy.linalg.solve_triangular(self._r, projection, check_finite=False)
        return _max_ratio(_norms(x - q @ projection), _norms(y) + _norms(x))


def _norms(columns: Array) -> Array:
    """Return the 2-norm of each column, without forming squares, which could overflow."""
    norms: Array = np.hypot.reduce(abs(columns), axis=0)
    return norms


def _max_ratio(errors: Array, scales: Array) -> float:
    return float(np.where(errors == 0, 0, errors / scales).max())
