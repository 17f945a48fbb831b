"""Diagonal, triangular and banded matrices, which need no dense factorization."""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of, to_host
from tcsolve.device.cpu.fortran import lapack
from tcsolve.factors.determinant import Determinant, signs_of_swaps
from tcsolve.factors.method import Defect, Factors, Method, PhaseTimer, StoredFactors, first_defect
from tcsolve.factors.scaling import Scaled
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.precision import FP64, double


def diagonals(a: Array, below: int, above: int) -> Array:
    """Return the band of `a`, or of each matrix of a stack, in LAPACK's storage: [above + i − j, j]."""
    n = a.shape[-1]
    band = device_of(a).xp.zeros((below + above + 1, *a.shape[:-1]), a.dtype)
    for d in range(-min(below, n - 1), min(above, n - 1) + 1):
        band[above - d, ..., max(d, 0) : n + min(d, 0)] = a.diagonal(d, -2, -1)
    return band


def band_product(band: Array, above: int, x: Array, transposed: bool) -> Array:
    """Multiply the columns of `x` by a matrix in band storage, or by its transpose."""
    n = len(x)
    y: Array = band[above, :, None] * x
    for d in range(max(above - len(band) + 1, 1 - n), min(above, n - 1) + 1):
        if d:
            columns, rows = slice(max(d, 0), n + min(d, 0)), slice(max(-d, 0), n + min(-d, 0))
            source, target = (rows, columns) if transposed else (columns, rows)
            y[target] += band[above - d, columns, None] * x[source]
    return y


class Band:
    """The pivoted LU of a band on the host. Each step needs the one before, so a GPU would be slower."""

    def __init__(self, band: Array, below: int, above: int) -> None:
        self._widths = below, above
        self._char = band.dtype.char
        room = np.zeros((below + len(band), band.shape[1]), band.dtype, order="F")
        room[below:] = band
        self.lu, self._pivots, self.info = lapack("gbtrf", self._char)(room, below, above, overwrite_ab=True)
        self.nbytes = self.lu.nbytes
        self.pivots = self.lu[below + above]

    def determinant(self) -> Determinant:
        return Determinant.of(self.pivots, signs_of_swaps(self._pivots))

    def solve(self, b: Array, trans: Trans) -> Array:
        """Solve for the columns of `b`."""
        return lapack("gbtrs", self._char)(self.lu, *self._widths, b, self._pivots, "NTC".index(trans))[0]

    def estimate_rcond(self, norm: float) -> float:
        return float(lapack("gbcon", self._char)(*self._widths, self.lu, self._pivots, norm)[0])


class BandedFactors(Factors):
    def __init__(self, a: Scaled) -> None:
        self._device = a.matrix.device
        n, part = a.matrix.shape[0], a.matrix.part
        below, above = part.below or 0, part.above or 0
        band = to_host(diagonals(a.matrix.local, below, above)).astype(double(a.matrix.dtype))
        rows = np.clip(np.arange(-above, below + 1)[:, None] + np.arange(n), 0, n - 1)  # of each entry
        self._band = Band(band * to_host(a.rows.factors)[rows] * to_host(a.columns.factors), below, above)
        self.nbytes = self._band.nbytes

    def solve(self, b: Array, adjoint: bool) -> Array:
        x = self._band.solve(self._device.to_host(b).T, "C" if adjoint else "N")
        return self._device.to_device(np.ascontiguousarray(x.T))

    def find_defect(self) -> Defect | None:
        return first_defect(self._band.pivots)

    def determinant(self) -> Determinant:
        return self._band.determinant()


class DiagonalFactors(Factors):
    def __init__(self, a: Scaled) -> None:
        device = a.matrix.device
        entries = device.to_fp64(device.to_device(a.matrix.local.diagonal().copy()))
        self._entries: Array = entries * a.rows.factors * a.columns.factors
        self.nbytes = self._entries.nbytes

    def solve(self, b: Array, adjoint: bool) -> Array:
        return b / self._entries.conj() if adjoint else b / self._entries

    def find_defect(self) -> Defect | None:
        return first_defect(to_host(self._entries))

    def determinant(self) -> Determinant:
        return Determinant.of(to_host(self._entries))


class TriangularFactors(StoredFactors):
    def __init__(self, a: Scaled) -> None:
        super().__init__(a.rounded(FP64, 1, a.matrix.is_by_rows))
        self._t = self._prepare_triangle(lower=a.matrix.part.below is None)

    def solve(self, b: Array, adjoint: bool) -> Array:
        return self._t.solve(b.copy(), adjoint)

    def determinant(self) -> Determinant:
        return Determinant.of(self._fetch_diagonal())


class Triangular(Method):
    name = "triangular"

    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        return TriangularFactors(a)


class Banded(Method):
    name = "banded"

    def work_bytes(self, a: Matrix) -> int:
        return 0  # little beside A, and on the host

    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        return BandedFactors(a)


class Diagonal(Banded):
    name = "diagonal"

    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        return DiagonalFactors(a)
