"""What `lu_factor` and `cho_factor` return where SciPy has a tuple."""

from typing import Any, NoReturn

import numpy as np

from tcsolve.api.reuse import unfactored
from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.driver.dispatch import unwrap_operand
from tcsolve.errors import LinAlgWarning, SingularMatrixError
from tcsolve.matrix.comm import SOLO
from tcsolve.matrix.inputs.interop import Restore, restore_like, sample_of
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.options import Options
from tcsolve.solver import LogDeterminant

_SOLVES = 16  # that a pair is expected to make, since a program with one solve calls `solve`


class _NoArrays:
    """Refuses to be unpacked as SciPy's tuples are."""

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            "there are no factors to hand out: tcsolve's are those of a scaled matrix, may be of low "
            "precision, and are right only together with refinement. Pass this object whole to lu_solve or "
            "cho_solve, call its slogdet() for the determinant, or use scipy.linalg for the factors"
        )

    __iter__ = __getitem__ = __array__ = _refuse


class Factored(_NoArrays):
    """A solver, behind the interface of SciPy's pairs."""

    def __init__(
        self,
        a: Any,
        restore: Restore,
        lower: bool,
        check_finite: bool,
        assume_a: str | None,
        options: Options,
    ) -> None:
        self.warning: Warning | None = None
        self._solver = solver = unfactored(a, lower, False, check_finite, assume_a, _SOLVES, **options)
        self.shape, self._comm, solver._restore = solver.shape, solver._comm, restore
        try:
            solver._factor()
        except SingularMatrixError as error:  # SciPy only warns of it, and each solve raises it again
            self.warning = LinAlgWarning(str(error))

    def solve(self, b: Any, trans: Trans, check_finite: bool) -> Any:
        x = self._solver._solve_usual(b, trans)
        return self._solver._solve(b, trans, False, check_finite=check_finite).x if x is None else x

    def slogdet(self, atol: float | None = None) -> LogDeterminant:
        """Return the sign and the logarithm of the determinant, as `Solver.slogdet` does."""
        return self._solver.slogdet(atol)

    def __getstate__(self) -> dict[str, Any]:
        return {"_small": None, "_solver": self._solver, "warning": self.warning}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_small"] is not None:  # in format 1, a small matrix is stored in place of its solver
            Factored.__init__(self, state["_small"], restore_like(state["_restore"]), *state["_arguments"])
        else:
            self._solver, self.warning = state["_solver"], state["warning"]
            self.shape, self._comm = self._solver.shape, SOLO

    def __repr__(self) -> str:
        return f"<tcsolve's factors of a {self.shape[0]} × {self.shape[1]} matrix>"


class FactoredBatch(_NoArrays):
    """The same for each matrix of a batch."""

    _comm = SOLO

    def __init__(self, a: Array, restore: Restore, *arguments: Any) -> None:
        self.shape, self._dtype, self._restore = a.shape, a.dtype, restore
        self._each = [Factored(a[i], device_of(a).to_device, *arguments) for i in np.ndindex(a.shape[:-2])]
        self.warning = next((each.warning for each in self._each if each.warning), None)

    def solve(self, b: Any, trans: Trans, check_finite: bool) -> Any:
        b = unwrap_operand(b, "b", None)
        layout = RhsLayout(self.shape, b.shape, scalar_divides=False)
        dtype = result_dtype(self._dtype, b.dtype)
        pairs = zip(self._each, layout.stack(b), strict=True)
        solutions = [each.solve(columns, trans, check_finite) for each, columns in pairs]
        if not solutions:
            return self._restore(np.empty(layout.x_shape, dtype))
        with (device := device_of(solutions[0])).active():
            return self._restore(layout.unstack(device.xp.stack(solutions), dtype))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_restore": sample_of(self._restore)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _restore=restore_like(state["_restore"]), _comm=SOLO)
