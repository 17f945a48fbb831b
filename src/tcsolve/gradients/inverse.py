"""The linear map b ↦ A⁻¹ b of a matrix that a solver keeps. Its derivative is itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import device_of
from tcsolve.matrix.inputs.interop import Restore
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans


def solve_finite_columns(solve: Callable[[Array], Array], b: Array) -> Array:
    """A column that is not finite gives NaN, and no error: scaled losses overflow by design."""
    with (device := device_of(b)).active():
        is_finite = device.xp.isfinite(b).all(axis=-2, keepdims=True)
        return device.xp.where(is_finite, device.to_device(solve(device.xp.where(is_finite, b, 0))), np.nan)


@dataclass(frozen=True, eq=False)
class Inverse:
    """`solve` works on NumPy's or CuPy's arrays. The other fields describe A, which may be a batch."""

    solve: Callable[[Array, Trans], Array]
    shape: tuple[int, ...]
    dtype: DType
    restore: Restore

    def lay_out(self, b_shape: tuple[int, ...], transposed: bool) -> RhsLayout:
        *batch, m, n = self.shape
        return RhsLayout((*batch, n, m) if transposed else self.shape, b_shape, scalar_divides=False)

    def apply(self, b: Array, transposed: bool, is_derivative: bool) -> Array:
        trans: Trans = "T" if transposed else "N"
        return (
            solve_finite_columns(lambda v: self.solve(v, trans), b) if is_derivative else self.solve(b, trans)
        )

    def express(self, xp: Any, bind: Callable[..., Any], b: Any, trans: Trans) -> Any:
        """Return x in a framework's operations. `bind` is that framework's `apply`, on stacks of columns."""
        layout = self.lay_out(tuple(b.shape), trans != "N")
        columns = layout.rows, layout.k
        b = xp.broadcast_to(b.reshape(*b.shape[:-2], *columns), (*layout.batch, *columns))
        inverse = replace(self, solve=self._solve_with_conjugate) if trans == "C" else self
        return bind(b, inverse, trans != "N", False).reshape(layout.x_shape)

    def _solve_with_conjugate(self, b: Array, trans: Trans) -> Array:
        # Ā x = b is A x̄ = b̄.
        with device_of(b).active():
            x = self.solve(b.conj(), trans)
        with device_of(x).active():
            return x.conj()

    def __repr__(self) -> str:
        return f"Inverse({self.shape})"
