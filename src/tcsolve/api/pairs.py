"""SciPy's pairs of a factorization and a solve, over a solver."""

from functools import partial
from typing import Any, NoReturn, Unpack

import numpy as np

from tcsolve.api.reuse import unfactored
from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.driver.dispatch import guard_of, resolve, unwrap_matrix, unwrap_operand
from tcsolve.errors import LinAlgWarning, SingularMatrixError, warn_caller
from tcsolve.gradients import Inverse, find_framework
from tcsolve.matrix.comm import SOLO
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix, distributed_operand
from tcsolve.matrix.inputs.interop import Restore, restore_like, sample_of
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.options import Options, parse
from tcsolve.solver import LogDeterminant, Solver

_TRANS: tuple[Trans, ...] = "N", "T", "C"
_SOLVES = 16  # that a pair is expected to make, since a program with one solve calls `solve`


def lu_factor(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, **options: Unpack[Options]
) -> Any:
    """Factor `a` for `lu_solve`, as `scipy.linalg.lu_factor` does.

    Parameters
    ----------
    a : (..., N, N) array_like or DistributedMatrix
        The matrix, or a batch of them. It is copied and never changed, whatever `overwrite_a` is.
    **options
        Those of `solve`.

    Returns
    -------
    object
        It stands for SciPy's ``(lu, piv)``, but cannot be unpacked. Unless `a` is a batch, it has the
        `slogdet` of a `Solver`.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        If an FP64 pivot is zero. `lu_solve` then raises, where SciPy's returns infinities.

    Examples
    --------
    >>> from tcsolve import lu_factor, lu_solve
    >>> lu_solve(lu_factor([[3, 1], [1, 2]]), [9, 8])
    array([2., 3.])
    """
    return _factor(a, False, check_finite, None, options)


def cho_factor(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Any:
    """Factor a positive definite `a` for `cho_solve`, as `scipy.linalg.cho_factor` does.

    Only the upper triangle is used, or the `lower` one. The rest is as in `lu_factor`.

    Raises
    ------
    NotPositiveDefiniteError
        If it is not positive definite.
    """
    return _factor(a, lower, check_finite, "pos", options)


def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Solve with what `lu_factor` returned, or any `Solver`, under the contract of `solve`.

    PyTorch and JAX can differentiate it, and `cho_solve`, in `b`.

    Parameters
    ----------
    b : (N,) or (..., N, K) array_like
        The right-hand sides, which are never changed.
    trans : {0, 1, 2}
        Solve with the matrix, its transpose or its conjugate transpose.
    """
    return _solve(lu_and_piv, b, trans, check_finite, "lu_factor")


def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    """Solve with what `cho_factor` returned, under the contract of `solve`. `b` is never changed."""
    return _solve(c_and_lower, b, 0, check_finite, "cho_factor")


def _factor(a: Any, lower: bool, check_finite: bool, assume_a: str | None, options: Options) -> Any:
    result: Factored | FactoredBatch
    with guard_of(a):
        matrix, restore = unwrap_matrix(a, parse(options))
        if not isinstance(matrix, Matrix) and matrix.ndim < 2:
            matrix = matrix.reshape(1, -1)
        if matrix.shape[-2] != matrix.shape[-1]:
            raise ValueError(
                f"Expected square matrix, got a of shape {matrix.shape}; factorize takes any shape"
            )
        arguments = lower, check_finite, assume_a, options
        if isinstance(matrix, Matrix) or matrix.ndim == 2:
            result = Factored(a if isinstance(matrix, Matrix) else matrix, restore, *arguments)
        else:
            result = FactoredBatch(matrix, restore, *arguments)
    warn_caller(result.warning)
    return result


def _solve(factored: Any, b: Any, trans: int, check_finite: bool, maker: str) -> Any:
    if not isinstance(factored, Factored | FactoredBatch | Solver):
        raise TypeError(
            f"expected what tcsolve.{maker} returns, not a {type(factored).__name__}: x is checked against "
            f"the matrix, which factors from elsewhere lack. Pass tcsolve.{maker}(a) as it is; or, if you "
            f"have only the factors, use scipy.linalg.{maker.replace('factor', 'solve')}"
        )
    with factored._comm.guard():
        if not (isinstance(trans, int | np.integer) and 0 <= trans <= 2):
            raise ValueError(f"trans must be 0, 1 or 2, not {trans!r}")
        if isinstance(factored, Solver):
            return factored._solve_any(b, _TRANS[trans], check_finite=check_finite)
        return factored.solve(b, _TRANS[trans], check_finite)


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
        if (x := self._solver._solve_usual(b, trans)) is not None:
            return x
        if self._comm is SOLO and isinstance(b, DistributedMatrix):  # even on one rank, as `solve` does
            distributed_operand(b, "b", None)
        return self._solver._solve_any(b, trans, check_finite=check_finite)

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
        if framework := find_framework(None, b):
            solve = partial(self._solve, check_finite=check_finite, restore=lambda x: x)
            return framework.apply(Inverse(solve, self.shape, self._dtype, self._restore), b, trans)
        return self._solve(b, trans, check_finite, resolve(self._restore, b))

    def _solve(self, b: Any, trans: Trans, check_finite: bool, restore: Restore) -> Any:
        b = unwrap_operand(b, "b", None)
        layout = RhsLayout(self.shape, b.shape, scalar_divides=False)
        dtype = result_dtype(self._dtype, b.dtype)
        pairs = zip(self._each, layout.stack(b), strict=True)
        solutions = [each.solve(columns, trans, check_finite) for each, columns in pairs]
        if not solutions:
            return restore(np.empty(layout.x_shape, dtype))
        with (device := device_of(solutions[0])).active():
            return restore(layout.unstack(device.xp.stack(solutions), dtype))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_restore": sample_of(self._restore)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _restore=restore_like(state["_restore"]), _comm=SOLO)
