"""Factors that were made under one scaling, and serve under another."""

from typing import NamedTuple, cast

import numpy as np

from tcsolve.arrays import Array
from tcsolve.factors.determinant import Determinant
from tcsolve.factors.method import Defect, Factors
from tcsolve.factors.qr import QRFactors
from tcsolve.factors.scaling import Scaled


class Anchored(NamedTuple):
    """Factors of R A C with the exponents of R and C, on the host. They hold no reference to A."""

    factors: Factors
    rows: Array
    columns: Array

    @staticmethod
    def of(factors: Factors, a: Scaled) -> "Anchored":
        if isinstance(factors, Rescaled):
            return factors.original
        return Anchored(factors, a.rows.on_host, a.columns.on_host)

    def under(self, a: Scaled) -> Factors:
        """Return the factors as they apply under the scaling of `a`."""
        rows, columns = a.rows.on_host - self.rows, a.columns.on_host - self.columns
        return Rescaled(self, a, rows, columns) if rows.any() or columns.any() else self.factors


class Rescaled(Factors):
    """D M E for factors M, with D = 2^rows and E = 2^columns."""

    def __init__(self, original: Anchored, a: Scaled, rows: Array, columns: Array) -> None:
        self.original, self._m = original, original.factors
        self.nbytes = self._m.nbytes
        self._device = device = a.matrix.device
        self._exponent = int(rows.sum(dtype=int) + columns.sum(dtype=int))
        # Only D times E matters. With D[0] = 1, D = I in least squares, whose rows are scaled alike.
        self._d_inverse = device.to_device(np.ldexp(1.0, rows[0] - rows))
        self._e_inverse = device.to_device(np.ldexp(1.0, -rows[0] - columns))

    def solve(self, b: Array, adjoint: bool) -> Array:
        # x = E⁻¹ M⁻¹ D⁻¹ b, or D⁻¹ M⁻ᴴ E⁻¹ b
        first, last = (self._e_inverse, self._d_inverse) if adjoint else (self._d_inverse, self._e_inverse)
        x: Array = self._m.solve(b * first, adjoint) * last
        return x

    def find_defect(self) -> Defect | None:
        return self._m.find_defect()

    def measure_growth(self) -> float:
        return self._m.measure_growth()

    def determinant(self) -> Determinant:
        return self._m.determinant().shifted(self._exponent)

    # ---- For least squares, where M = Q R, and so M E = Q (R E)

    def solve_r(self, b: Array, adjoint: bool) -> Array:
        qr = cast(QRFactors, self._m)
        x: Array = (
            qr.solve_r(b * self._e_inverse, True) if adjoint else qr.solve_r(b, False) * self._e_inverse
        )
        return x

    def solve_augmented(self, b: Array, alpha: float) -> Array:
        # [αI ME; EMᴴ 0] = S [αI M; Mᴴ 0] S for S = diag(I, E)
        s_inverse = self._device.xp.concatenate([self._d_inverse, self._e_inverse])
        x: Array = cast(QRFactors, self._m).solve_augmented(b * s_inverse, alpha) * s_inverse
        return x
