"""A determinant, in parts that neither overflow nor cancel."""

import math
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.precision import double


class Determinant(NamedTuple):
    """sign · exp(log_mantissa) · 2^exponent"""

    sign: complex
    log_mantissa: float
    exponent: int

    @staticmethod
    def of(*terms: Array) -> "Determinant":
        """Return the product of all entries of some host vectors, none of which is zero."""
        entries = np.concatenate(terms)
        entries = entries.astype(double(entries.dtype))
        sizes = abs(entries)
        # Mantissas between 1/√2 and √2 have small logarithms, and that of a power of two is 0.
        exponents = np.rint(np.log2(sizes)).astype(int)
        sign = np.sign(entries).prod()
        return Determinant(
            sign / abs(sign), math.fsum(np.log(np.ldexp(sizes, -exponents))), int(exponents.sum())
        )

    def shifted(self, exponent: int) -> "Determinant":
        """Return this times 2^exponent."""
        return self._replace(exponent=self.exponent + exponent)

    @property
    def log(self) -> float:
        """The natural logarithm of its modulus."""
        return self.log_mantissa + self.exponent * math.log(2)

    def split(self, dtype: DType) -> tuple[np.float64 | np.complex128, np.float64]:
        """Return the sign and the logarithm in the types that NumPy has for a matrix of this type."""
        sign = np.complex128(self.sign) if dtype.kind == "c" else np.float64(self.sign.real)
        return sign, np.float64(self.log)


def signs_of_swaps(pivots: Array) -> Array:
    """Return −1 for each row that LAPACK has swapped, and otherwise 1. SciPy counts the rows from 0."""
    return np.where(pivots == np.arange(len(pivots)), 1, -1)


def sign_of_permutation(order: Array) -> int:
    """Sort it by swaps, each of which changes the sign."""
    places, sign = order.tolist(), 1
    for i in range(len(places)):
        while (j := places[i]) != i:
            places[i], places[j], sign = places[j], j, -sign
    return sign
