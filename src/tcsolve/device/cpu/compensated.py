"""Sums and products to about twice the precision of FP64."""

import math
from collections.abc import Callable

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import spans

# A product of two slices, summed over 2¹¹ terms, has to fit the 53 bits of FP64.
_DEPTH = 2**11
_MATRIX_BITS, _MATRIX_SLICES = 26, 2
_VECTOR_BITS, _VECTOR_SLICES = 53 - _MATRIX_BITS - 11, 4
_STRIP_ENTRIES = 2**16  # of the matrix, whose slices should stay in cache


def add(total: tuple[Array, Array | float], high: Array, low: Array | float = 0.0) -> tuple[Array, Array]:
    """Add high + low to an unevaluated sum, keeping the rounding error by Knuth's two-sum."""
    a, error = total
    s = a + high
    moved = s - a
    return s, error + (((a - (s - moved)) + (high - moved)) + low)


def _slices(a: Array, bits: int, count: int) -> list[Array]:
    """Split each row exactly into `count` slices of `bits` bits below its largest entry, and a rest."""
    exponent = np.frexp(abs(a).max(axis=1, keepdims=True))[1]
    parts = []
    for i in range(1, count + 1):
        shift = np.ldexp(1.5, exponent + (52 - i * bits))  # adding this rounds away the lower bits
        parts.append((a + shift) - shift)
        a = a - parts[-1]
    return [*parts, a]


def sliced_product(a: Array, x: Array, scales: Array, gemm: Callable[..., None]) -> tuple[Array, Array]:
    """Return a diag(scales) x as hi + lo, from products of slices so short that `gemm` makes no error.

    After Ozaki, Ogita, Oishi and Rump (2012). Only products with a rest are rounded, which leaves an
    error near 2⁻¹⁰⁵ of (largest entry of the scaled row) × (largest entry of x) per term.
    """
    (m, n), k = a.shape, len(x)
    high, low = np.zeros((k, m)), np.zeros((k, m))
    for columns in spans(0, n, _DEPTH):
        vectors = np.concatenate(_slices(x[:, columns], _VECTOR_BITS, _VECTOR_SLICES))
        products = np.empty((_MATRIX_SLICES + 1, len(vectors), m))
        for rows in spans(0, m, _STRIP_ENTRIES // vectors.shape[1]):
            parts = _slices(a[rows, columns] * scales[columns], _MATRIX_BITS, _MATRIX_SLICES)
            for out, part in zip(products, parts, strict=True):
                gemm(out[:, rows], vectors, part.T)
        for term in products.reshape(-1, k, m):
            high, low = add((high, low), term)
            high, low = add((high, 0.0), low)
    return high, low


def are_orthogonal(v: Array, w: Array) -> bool:
    """Return whether vᴴ w = 0 in exact arithmetic, for two FP64 vectors of one type."""
    if v.dtype.kind == "c":  # Re vᴴ w and Im vᴴ w are real inner products
        v, w = np.ascontiguousarray(v), np.ascontiguousarray(w)
        return all(are_orthogonal(v.view(float), each.view(float)) for each in (w, 1j * w))
    # Products of halves are exact, and fsum rounds only their whole sum.
    return math.fsum((_halves(v)[:, None] * _halves(w)).ravel().tolist()) == 0


def _halves(v: Array) -> Array:
    """Scale `v` to order 1, and split each entry into two of 26 bits, after Veltkamp."""
    v = np.ldexp(v, -np.frexp(abs(v).max())[1])
    spread = (2**27 + 1) * v
    high = spread - (spread - v)
    return np.stack([high, v - high])
