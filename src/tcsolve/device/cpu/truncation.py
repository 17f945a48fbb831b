"""A model of summation on the A100's Tensor Cores, after Khattak and Mikaitis (arXiv 2512.07004).

One step adds a few exact products to an FP32 accumulator. All terms are aligned to their largest exponent e,
where the exponent of a product is the sum of its factors' exponents. Each term is truncated below 2ᵉ⁻²⁴,
which keeps one bit more than FP32. The terms are then added exactly, and the sum is truncated to 24 bits.
Both truncations round toward zero.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import spans
from tcsolve.precision import Precision

_PRODUCTS, _TF32_PRODUCTS = 8, 4  # the products that one step adds
_PLACES = 24  # the bits that a term keeps below the largest exponent
_LEAST_EXPONENT = -100  # keeps 2²⁴⁻ᵉ finite in FP32; smaller sums keep fewer bits
_LEADING_24_BITS = np.int64(-(2**29))  # a mask that truncates an FP64 number to 24 significant bits
_TILE = 2**14  # entries of the result in one tile, few enough that their terms fit in cache
_EXPONENT_OF_ZERO = -1000  # the exponent given to zero, which is never the largest


def truncated_product(a: Array, b: Array, precision: Precision, in_parallel: Callable[..., object]) -> Array:
    """Return a b in float32, for operands already rounded to `precision`. `in_parallel` runs the tiles."""
    (m, k), n = a.shape, b.shape[1]
    if not k * float(abs(a).max()) * float(abs(b).max()) < float(np.finfo(np.float32).max):
        return a @ b  # the integer arithmetic below would hide NaN and overflow
    if m > n:  # NumPy is faster along long rows
        return truncated_product(b.T, a.T, precision, in_parallel).T.copy()
    a, b = np.ascontiguousarray(a.T)[:, :, None], np.ascontiguousarray(b)[:, None, :]
    a_exponents, b_exponents = _exponents(a), _exponents(b)
    sums = np.zeros((m, n), np.float32)

    def work(tiles: Sequence[slice]) -> None:
        for rows in tiles:
            for step in spans(0, k, _TF32_PRODUCTS if precision.name == "tf32" else _PRODUCTS):
                largest = (a_exponents[step, rows] + b_exponents[step]).max(axis=0)
                sums[rows] = _add(sums[rows], a[step, rows] * b[step], largest)

    in_parallel(work, spans(0, m, max(1, _TILE // n)))
    return sums


def _add(sums: Array, products: Array, largest: Array) -> Array:
    """Take one step in integer arithmetic. It overwrites `products`, whose largest exponent is `largest`."""
    exponents = np.maximum(np.maximum(largest, _exponents(sums)), _LEAST_EXPONENT)
    scale = _power_of_two(_PLACES - exponents)
    products *= scale
    # The cast to an integer truncates toward zero.
    total = (sums * scale).astype(np.int32) + products.astype(np.int32).sum(axis=0, dtype=np.int32)
    cut: Array = (total.astype(float).view(np.int64) & _LEADING_24_BITS).view(float)
    return cut.astype(np.float32) / scale


def _exponents(a: Array) -> Array:
    """Return ⌊log₂|a|⌋ of float32, from its bits."""
    exponents: Array = ((a.view(np.int32) >> 23).astype(np.int16) & 0xFF) - 127
    exponents[a == 0] = _EXPONENT_OF_ZERO
    return exponents


def _power_of_two(exponents: Array) -> Array:
    return ((exponents.astype(np.int32) + 127) << 23).view(np.float32)
