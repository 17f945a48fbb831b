"""Blocked substitution for one vector, with a smaller rounding error than BLAS's trsv.

Because trsv sums recursively, its error in a large triangle is as large as that of the factorization.
Blocked summation reduces the error enough that a solve with kept factors seldom needs a refinement step.
"""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cpu.host import bind
from tcsolve.device.layout import describe, diag, spans, trans, uplo

_BLOCK = 256


class Substitution:
    """Solves with one triangular matrix T. An instance must be used by one thread at a time.

    The BLAS calls are prepared once, because preparing them takes half as long as running them.
    """

    def __init__(self, t: Array, lower: bool, unit: bool) -> None:
        n, (by_rows, ld) = len(t), describe(t)
        self._x, self._sums = x, sums = np.empty(n, t.dtype), np.empty(n, t.dtype)
        self._t = t  # keeps alive the memory that the prepared calls point to
        flags = uplo(lower, by_rows), trans(by_rows), diag(unit)
        self._calls = []
        for i in spans(0, n, _BLOCK)[:: 1 if lower else -1]:
            # xᵢ ← Tᵢᵢ⁻¹ xᵢ
            self._calls.append(bind("trsv", t.dtype, *flags, len(x[i]), t[i, i], ld, x[i], 1))
            rest = slice(i.stop, n) if lower else slice(0, i.start)
            if (strip := t[rest, i]).size:
                # s = Tⱼᵢ xᵢ, and xⱼ ← xⱼ − s
                matrix = trans(by_rows), *(strip.T if by_rows else strip).shape, 1.0, strip, ld
                self._calls.append(bind("gemv", t.dtype, *matrix, x[i], 1, 0.0, sums, 1))
                self._calls.append(bind("axpy", t.dtype, len(strip), -1.0, sums, 1, x[rest], 1))

    def solve(self, b: Array) -> Array:
        """Return T⁻¹ b."""
        self._x[...] = b
        for call in self._calls:
            call()
        return self._x.copy()
