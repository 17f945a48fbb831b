"""LAPACK's routines for a small host matrix of each structure.

LAPACK is column-major, so a row-major array is passed as its transpose, which needs no copy.
"""

from abc import ABC, abstractmethod

import scipy.linalg

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.device.cpu.fortran import PREFIX, blas, lapack
from tcsolve.device.layout import is_row_major
from tcsolve.factors.determinant import Determinant, signs_of_swaps
from tcsolve.factors.structured import Band, band_product, diagonals
from tcsolve.matrix.structure import StoredPart, Structure
from tcsolve.precision import double

_SERIAL_ENTRIES = 4096  # up to here NumPy's BLAS starts no threads, which would compete with SciPy's


def _product(a: Array, x: Array) -> Array:
    if a.size <= _SERIAL_ENTRIES:
        return a @ x
    flip = is_row_major(a)
    if x.shape[1] == 1:
        return blas("gemv", a.dtype.char)(1, a.T if flip else a, x[:, 0], trans=flip)[:, None]
    return blas("gemm", a.dtype.char)(1, a.T if flip else a, x, trans_a=flip)


class LapackSystem(ABC):
    """A matrix, whose factors serve for A and, with `transposed`, for Aᵀ."""

    method: str
    largest_factor = 0.0  # the largest entry of an LU

    def __init__(self, a: Array) -> None:
        self.a = a
        self.in_fp64 = a.astype(double(a.dtype), copy=False)
        self.size = abs(self.in_fp64)
        self.norm = self.size.sum(axis=0).max()  # ‖A‖₁
        self._flip = is_row_major(a)
        self._stored = a.T if self._flip else a
        self._which_norm = "I" if self._flip else "1"

    def multiply(self, x: Array, transposed: bool) -> Array:
        return _product(self.in_fp64.T if transposed else self.in_fp64, x)

    def magnitude(self, x: Array, transposed: bool) -> Array:
        return _product(self.size.T if transposed else self.size, x)

    def expand(self) -> tuple[Array, Array]:
        """Return A and |A| as full matrices in FP64."""
        return self.in_fp64, self.size

    def is_evenly_scaled(self) -> bool:
        """Whether equilibration would change little."""
        return all(most.max() <= 16 * most.min() for most in (self.size.max(axis=0), self.size.max(axis=1)))

    @abstractmethod
    def factor(self) -> float:
        """Factor the matrix and return LAPACK's estimate of rcond, or 0 after a breakdown."""

    @abstractmethod
    def solve(self, b: Array, transposed: bool) -> Array: ...

    @abstractmethod
    def determinant(self) -> Determinant: ...


class DenseSystem(LapackSystem):
    def __init__(self, a: Array, kind: str) -> None:
        super().__init__(a)
        self._kind = kind

    def factor(self) -> float:
        a, char = self._stored, self.a.dtype.char
        may_be_positive = self._kind == "positive" or (
            self._kind == "unknown"
            and a[0, -1] == a[-1, 0].conjugate()
            and a.diagonal().real.min() > 0
            and scipy.linalg.ishermitian(a)
        )
        if may_be_positive:
            self.method = "cholesky"
            self._factors, info = lapack("potrf", char)(a, lower=True, clean=False)
            if not info:
                return float(lapack("pocon", char)(self._factors, self.norm, uplo="L")[0])
            if self._kind == "positive":
                return 0.0
        self.method = "lu"
        self._factors, self._pivots, info = lapack("getrf", char)(a)
        entries = self._factors.ravel("K")
        self.largest_factor = abs(entries[getattr(scipy.linalg.blas, f"i{PREFIX[char]}amax")(entries)])
        if info:
            return 0.0
        return float(lapack("gecon", char)(self._factors, self.norm, norm=self._which_norm)[0])

    def solve(self, b: Array, transposed: bool) -> Array:
        char, flip = self.a.dtype.char, self._flip != transposed
        if self.method == "lu":
            return lapack("getrs", char)(self._factors, self._pivots, b, trans=flip)[0]
        if flip and char in "FD":  # the transpose of a Hermitian matrix is its conjugate
            return lapack("potrs", char)(self._factors, b.conj(), lower=True)[0].conj()
        return lapack("potrs", char)(self._factors, b, lower=True)[0]

    def determinant(self) -> Determinant:
        diagonal = self._factors.diagonal()
        return Determinant.of(diagonal, signs_of_swaps(self._pivots) if self.method == "lu" else diagonal)


class TriangularSystem(LapackSystem):
    method = "triangular"

    def __init__(self, a: Array, lower: bool) -> None:
        super().__init__(a)
        self._lower = lower != self._flip

    def factor(self) -> float:
        uplo = "L" if self._lower else "U"
        return float(lapack("trcon", self.a.dtype.char)(self._stored, norm=self._which_norm, uplo=uplo)[0])

    def solve(self, b: Array, transposed: bool) -> Array:
        trtrs = lapack("trtrs", self.a.dtype.char)
        return trtrs(self._stored, b, lower=self._lower, trans=self._flip != transposed)[0]

    def determinant(self) -> Determinant:
        return Determinant.of(self.a.diagonal())


class BandedSystem(LapackSystem):
    """Its arrays are in band storage."""

    def __init__(self, a: Array, part: StoredPart) -> None:
        self._below, self._above = part.below or 0, part.above or 0
        self._given, self._part = a, part
        super().__init__(diagonals(a, self._below, self._above))
        self.method = "banded" if len(self.a) > 1 else "diagonal"

    def multiply(self, x: Array, transposed: bool) -> Array:
        return band_product(self.in_fp64, self._above, x, transposed)

    def magnitude(self, x: Array, transposed: bool) -> Array:
        return band_product(self.size, self._above, x, transposed)

    def expand(self) -> tuple[Array, Array]:
        whole = self._part.complete(CPU.xp, self._given).astype(self.in_fp64.dtype, copy=False)
        return whole, abs(whole)

    def is_evenly_scaled(self) -> bool:
        return False

    def factor(self) -> float:
        if self.method == "diagonal":
            return float(self.size.min() / self.norm)
        self._band = Band(self.a, self._below, self._above)
        self._factors = self._band.lu
        return 0.0 if self._band.info else self._band.estimate_rcond(self.norm)

    def solve(self, b: Array, transposed: bool) -> Array:
        if self.method == "diagonal":
            return b / self.a.T
        return self._band.solve(b, "T" if transposed else "N")

    def determinant(self) -> Determinant:
        return Determinant.of(self.a[0]) if self.method == "diagonal" else self._band.determinant()


def lapack_system(a: Array, structure: Structure, holds_more: bool) -> LapackSystem:
    """The array `holds_more` unless it is zero outside the structure's part."""
    part = structure.part
    if structure.kind in ("diagonal", "banded"):
        return BandedSystem(a, part)
    a = part.complete(CPU.xp, a) if holds_more else a
    return (
        TriangularSystem(a, part.below is None)
        if structure.kind == "triangular"
        else DenseSystem(a, structure.kind)
    )
