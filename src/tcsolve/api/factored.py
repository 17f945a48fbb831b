"""What `lu_factor` and `cho_factor` return where SciPy has a tuple."""

import threading
from typing import Any, NoReturn

import numpy as np

from tcsolve.api.reuse import unfactored
from tcsolve.arrays import Array
from tcsolve.device import device_of, to_host
from tcsolve.direct.single import SmallFactors, factor_small, find_small_determinant, solve_factored
from tcsolve.driver.dispatch import unwrap_operand
from tcsolve.driver.routes import detect_structure
from tcsolve.errors import LinAlgWarning, SingularMatrixError, warn_caller
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.inputs.interop import Restore, restore_like, sample_of
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans, from_vectors, to_vectors
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.matrix.problem import Problem
from tcsolve.matrix.structure import declared
from tcsolve.options import Options, parse, require_atol
from tcsolve.precision import native
from tcsolve.solver import LogDeterminant, Solver

_SOLVES = 16  # that a pair is expected to make, since a program with one solve calls `solve`
_SMALL_ORDER = 600  # up to which setting up a solver would take a large part of the time


class _NoArrays:
    """Refuses to be taken apart as SciPy's tuples are, but can be pickled."""

    _comm: Comm = SOLO
    _restore: Restore

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_restore": sample_of(self._restore), "_comm": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _restore=restore_like(state["_restore"]), _comm=SOLO)

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            "there are no factors to hand out: tcsolve's are those of a scaled matrix, may be of low "
            "precision, and are right only together with refinement. Pass this object whole to lu_solve or "
            "cho_solve, call its slogdet() for the determinant, or use scipy.linalg for the factors"
        )

    __iter__ = __getitem__ = __array__ = _refuse


class Factored(_NoArrays):
    """A solver. A small host matrix takes the direct route, and gets its solver only if it needs one.

    Threads take turns with small factors too, since SciPy's getrs renumbers the pivots in place as it runs.
    """

    _solver: Solver | None = None

    def __init__(
        self,
        a: Any,
        restore: Restore,
        lower: bool,
        check_finite: bool,
        assume_a: str | None,
        options: Options,
    ) -> None:
        self.shape, self._lock = a.shape, threading.Lock()
        self.warning: Warning | None = None
        self._restore, self._arguments = restore, (lower, check_finite, assume_a, options)
        self._small = self._factor_directly(a)
        if self._small is None:
            self._solver = self._make_solver(a, may_borrow=False)
            self._comm = self._solver._comm

    def _factor_directly(self, a: Any) -> SmallFactors | None:
        lower, check_finite, assume_a, options = self._arguments
        settings = parse(options)
        is_small = isinstance(a, np.ndarray) and 0 < len(a) <= _SMALL_ORDER
        if not (is_small and settings.plain and settings.device in (None, "cpu")):
            return None
        copy = a.astype(result_dtype(a.dtype))
        problem = Problem(declared(assume_a, lower), settings, copy.dtype, check_finite, assume_a)
        self._problem = detect_structure(copy, problem)
        with np.errstate(all="ignore"):
            return factor_small(copy, self._problem)

    def _get_solver(self) -> Solver:
        with self._lock:
            if self._solver is None:
                assert self._small is not None
                self._solver = self._make_solver(self._small.a, may_borrow=True)
            return self._solver

    def _make_solver(self, a: Any, may_borrow: bool) -> Solver:
        lower, check_finite, assume_a, options = self._arguments
        solver = unfactored(a, lower, may_borrow, check_finite, assume_a, _SOLVES, **options)
        solver._restore = self._restore
        try:
            solver._factor()
        except SingularMatrixError as error:  # SciPy only warns of it, and each solve raises it again
            self.warning = LinAlgWarning(str(error))
        return solver

    def solve(self, b: Any, trans: Trans, check_finite: bool) -> Any:
        if self._small:
            b = unwrap_operand(b, "b", None)
            if (x := self._solve_directly(self._small, b, trans)) is not None:
                return self._restore(x)
        return self._get_solver()._solve(b, trans, False, check_finite=check_finite).x

    def _solve_directly(self, small: SmallFactors, b: Any, trans: Trans) -> Array | None:
        """Return x from the small factors, or None if a solver has to look at the problem."""
        problem = self._problem if trans == "N" else self._problem._replace(trans=trans)

        def solve(columns: Array) -> Array | None:
            with self._lock, np.errstate(all="ignore"):
                solution = solve_factored(small, columns, problem)
            if solution is None:
                return None
            warn_caller(solution.warning)
            return solution.x

        is_usual = type(b) is np.ndarray and b.dtype == problem.dtype and b.ndim in (1, 2) and trans != "C"
        if is_usual and b.size and len(b) == self.shape[0]:  # nothing has to be converted
            x = solve(b.reshape(len(b), -1))
            return None if x is None else x.T.astype(b.dtype, order="C", copy=False).reshape(b.shape)
        layout = RhsLayout(self.shape, b.shape, scalar_divides=False)
        dtype = result_dtype(problem.dtype, b.dtype)
        if not b.size or native(dtype) is not native(problem.dtype):
            return None
        # LAPACK solves with Aᵀ, and Aᴴ x = b is Aᵀ x̄ = b̄.
        conjugation: Trans = "T" if trans == "C" else "N"
        x = solve(to_vectors(layout.stack(to_host(b))[0], conjugation, problem.dtype).T)
        return (
            None if x is None else layout.unstack(from_vectors(x, layout.columns, conjugation).T[None], dtype)
        )

    def slogdet(self, atol: float | None = None) -> LogDeterminant:
        """Return the sign and the logarithm of the determinant, as `Solver.slogdet` does."""
        with self._lock:
            found = self._small and find_small_determinant(self._small)
        if found is None:
            return self._get_solver().slogdet(atol)
        require_atol(atol)
        return LogDeterminant(*found.split(self._problem.dtype))

    def __getstate__(self) -> dict[str, Any]:
        """Small factors are made again, with the same bits."""
        with self._lock:
            return super().__getstate__() | {"_small": self._small and self._small.a, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_lock": threading.Lock()})
        if state["_small"] is not None:
            self._small = self._factor_directly(state["_small"])

    def __repr__(self) -> str:
        return f"<tcsolve's factors of a {self.shape[0]} × {self.shape[1]} matrix>"


class FactoredBatch(_NoArrays):
    """The same for each matrix of a batch."""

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
