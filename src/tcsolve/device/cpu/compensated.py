"""Sums and products in about twice the precision of FP64, by error-free transformations."""

import math
from collections.abc import Callable

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import spans

# A sum of 2¹¹ products of a matrix slice and a vector slice must be exact in the 53 bits of FP64.
_DEPTH = 2**11
_MATRIX_BITS, _MATRIX_SLICES = 26, 2
_VECTOR_BITS, _VECTOR_SLICES = 53 - _MATRIX_BITS - 11, 4
_STRIP_ENTRIES = 2**16  # few enough that the slices of a strip of the matrix stay in cache


def add(total: tuple[Array, Array | float], high: Array, low: Array | float = 0.0) -> tuple[Array, Array]:
    """Add high + low to the unevaluated sum `total`. Knuth's TwoSum captures the rounding error."""
    a, error = total
    s = a + high
    moved = s - a
    return s, error + (((a - (s - moved)) + (high - moved)) + low)


def _slices(a: Array, bits: int, count: int) -> list[Array]:
    """Split each row exactly into `count` slices and a remainder.

    Each slice holds the next `bits` bit positions, counted down from the row's largest entry.
    """
    exponent = np.frexp(abs(a).max(axis=1, keepdims=True))[1]
    parts = []
    for i in range(1, count + 1):
        shift = np.ldexp(1.5, exponent + (52 - i * bits))  # adding this number rounds off the lower bits
        parts.append((a + shift) - shift)
        a = a - parts[-1]
    return [*parts, a]


def sliced_product(a: Array, x: Array, scales: Array, gemm: Callable[..., None]) -> tuple[Array, Array]:
    """Return a diag(scales) x as hi + lo, from slices with so few bits that `gemm` multiplies them exactly.

    The method is that of Ozaki, Ogita, Oishi and Rump (2012). Only products with a remainder are rounded.
    The error per term is about 2⁻¹⁰⁵ × (largest entry of the scaled row) × (largest entry of x).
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
    # The products of the 26-bit halves are exact, and fsum rounds only the final sum.
    return math.fsum((_halves(v)[:, None] * _halves(w)).ravel().tolist()) == 0


def _halves(v: Array) -> Array:
    """Scale `v` to order 1, and split each entry into two halves of 26 bits by Veltkamp's method."""
    v = np.ldexp(v, -np.frexp(abs(v).max())[1])
    spread = (2**27 + 1) * v
    high = spread - (spread - v)
    return np.stack([high, v - high])
