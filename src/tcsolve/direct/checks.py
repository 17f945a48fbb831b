"""The contract, applied to direct solves. Matrices may be stacked, and vectors are columns here."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import cast

import numpy as np

from tcsolve.arrays import Array, ArrayModule, DType
from tcsolve.precision import FP32, FP64, Precision
from tcsolve.refinement import backward_error as contract

Product = Callable[[Array], Array]
# The sizes of A, and of b, between which a solve without scaling neither overflows nor underflows.
SAFE_RANGE = {FP32.name: (1e-12, 1e12), FP64.name: (1e-120, 1e120)}
_LEAST = 5e-324  # the smallest positive number


@lru_cache(maxsize=16)
def gaussian(m: int, n: int) -> Array:
    return np.random.default_rng(0x7C5).standard_normal((m, n))


def one_norms(size: Array, transposed: bool) -> Array:
    """Return ‖A‖₁, given |A| or its transpose."""
    norms: Array = size.sum(axis=-1 if transposed else -2).max(axis=-1)
    return norms


def is_in_safe_range(x: Array, precision: Precision) -> bool:
    """Whether the columns' norms show that an unchecked solve has neither overflowed nor underflowed."""
    smallest, largest = SAFE_RANGE[precision.name]
    return all(smallest**2 < square.real < largest**2 for square in np.vecdot(x.T, x.T).tolist())


def limit_for(n: int, k: int, dtype: DType, factors: Precision) -> float:
    """The backward error that passes."""
    if contract.has_many_columns(n, k):
        return contract.unrefined_limit(n, factors)
    return contract.target_for(n, dtype, from_fp64=factors is FP64)


def sample(xp: ArrayModule, x: Array, b: Array) -> tuple[Array, Array]:
    """Return x and b, or one random combination of their columns if there are many."""
    n, k = b.shape[-2:]
    if not contract.has_many_columns(n, k):
        return x, b
    sizes = abs(x).max(axis=-2)
    if not sizes.all():  # a column of x that has underflowed would not show in the combination
        sizes = xp.where(sizes != 0, sizes, xp.where(b.any(axis=-2), np.nan, 1))
    weights = xp.asarray(gaussian(1, k)[0]) / sizes
    x_sum, b_sum = (xp.einsum("...ij,...j->...i", v, weights)[..., None] for v in (x, b))
    return x_sum, b_sum


def backward_error(multiply: Product, magnitude: Product, b: Array, x: Array) -> tuple[Array, Array]:
    """Return the residual, and each system's largest |r|ᵢ / (|A||x| + |b|)ᵢ, which is at least its ω.

    It is large if a sum underflows, and NaN, through the term 0 d, if one overflows.
    """
    r = b - multiply(x)
    d = magnitude(abs(x)) + abs(b)
    return r, ((abs(r) + (d > 0) * _LEAST) / (d + _LEAST) + 0 * d).max(axis=(-2, -1))


class ErrorAnalysis:
    """The figures of a report on solutions with `a`, whose moduli are `size`.

    With `transposed`, `a` is the transpose of the caller's matrix, whose rcond is the one wanted.
    """

    def __init__(
        self, xp: ArrayModule, a: Array, size: Array, transposed: bool, invert: Callable[[], Array]
    ) -> None:
        self._xp, self._a, self._size, self.transposed, self._invert = xp, a, size, transposed, invert
        # The scales that equilibrate A, exact where the ladder's are powers of two.
        self._rows = self._size.max(axis=-1, keepdims=True)
        self._columns = (self._size / self._rows).max(axis=-2)[..., None]

    @cached_property
    def _inverse_size(self) -> Array:
        return abs(self._invert())

    @cached_property
    def rcond(self) -> Array:
        norm, inverse_norm = (one_norms(size, self.transposed) for size in (self._size, self._inverse_size))
        return cast(Array, 1 / (norm * inverse_norm))

    def measure(self, b: Array, x: Array, dtype: DType, wants_bounds: bool = True) -> tuple[Array, Array]:
        """Return each column's backward error, and a bound on its forward error if that is wanted."""
        a = self._a
        b, x = b.astype(a.dtype, copy=False), x.astype(a.dtype, copy=False)
        r, terms = b - a @ x, self._size @ abs(x) + abs(b)
        s = self._rows * (self._columns * abs(x)).max(axis=-2, keepdims=True)
        backward = (abs(r) / (contract.denominators(self._xp, terms, s, abs(b), a.shape[-1]) + _LEAST)).max(
            axis=-2
        )
        if not wants_bounds:
            return backward, backward + np.inf
        # ‖ |A⁻¹| (|r| + 4u (|A||x| + |b|)) ‖∞ / ‖x‖∞
        bound = (self._inverse_size @ contract.residual_bound(r, terms)).max(axis=-2)
        return backward, bound / (abs(x).max(axis=-2) + _LEAST) + contract.final_rounding(dtype)
