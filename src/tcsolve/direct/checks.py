"""The contract, applied to direct solves. Matrices may be stacked, and vectors are columns here."""

from collections.abc import Callable
from functools import lru_cache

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


def measure_columns(xp: ArrayModule, a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """Return each column's backward error, and the bound on the residual from which forward errors follow."""
    b, x, size = b.astype(a.dtype, copy=False), x.astype(a.dtype, copy=False), abs(a)
    r = b - a @ x
    terms = size @ abs(x) + abs(b)
    # The s of the scaled system, with exact scales in place of powers of two.
    rows = size.max(axis=-1, keepdims=True)
    s = rows * ((size / rows).max(axis=-2)[..., None] * abs(x)).max(axis=-2, keepdims=True)
    backward = (abs(r) / (contract.denominators(xp, terms, s, abs(b), a.shape[-1]) + _LEAST)).max(axis=-2)
    return backward, contract.residual_bound(r, terms)


def assess(
    xp: ArrayModule, a: Array, b: Array, x: Array, inverse: Array, transposed: bool, dtype: DType
) -> tuple[Array, Array, Array]:
    """Return rcond, and each column's backward error and forward bound, from the inverse of `a`.

    With `transposed`, `a` is the transpose of the caller's matrix, whose rcond is the one wanted.
    """
    inverse_size, x = abs(inverse), x.astype(a.dtype, copy=False)
    rcond = 1 / (one_norms(abs(a), transposed) * one_norms(inverse_size, transposed))
    backward, bound = measure_columns(xp, a, b, x)
    forward = (inverse_size @ bound).max(axis=-2) / (abs(x).max(axis=-2) + _LEAST)
    return rcond, backward, forward + contract.final_rounding(dtype)
