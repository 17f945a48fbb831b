"""LAPACK's factors of one small host matrix, for one solve or for many."""

import logging
import time
from functools import cached_property, partial

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.direct import checks
from tcsolve.direct.lapack import lapack_system
from tcsolve.errors import ill_conditioned
from tcsolve.factors.determinant import Determinant
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.matrix.structure import WHOLE
from tcsolve.precision import FP64, double, epsilon, is_single, native
from tcsolve.refinement.backward_error import HARMFUL_GROWTH, is_out_of_range, unrefined_limit
from tcsolve.refinement.classical import STEPS, refine_classical
from tcsolve.report import Attempt, Status

log = logging.getLogger("tcsolve")
_HARMLESS_RCOND = 1e-4  # from which uneven scales can cost four digits at most


class SmallFactors:
    """The factors of `a` as it is, without equilibration, in the precision of `request.dtype`.

    They are used only if `is_reliable`. A method returns None where the ladder has to decide instead.
    Threads must take turns, since SciPy's getrs renumbers the pivots in place while it runs.
    """

    def __init__(self, a: Array, request: Request) -> None:
        began = time.perf_counter()
        structure = request.problem.structure
        self._a, self.dtype = a, request.dtype
        self._precision = FP64 if structure.cheap else native(self.dtype)
        self._work = self._precision.work_dtype(self.dtype)
        self._warning: Warning | None = None
        self._analysis: checks.ErrorAnalysis | None = None  # that of the last report
        holds_more = structure.part != WHOLE and not request.problem.detects_structure
        if holds_more and request.check_finite:  # NaN in the part that is not read would not show in x
            require_finite(a, "a")
        self._system = lapack_system(a.astype(self._work, copy=False), structure, holds_more)
        # A solver leaves an ill-conditioned matrix to its ladder, which raises the errors that SciPy would.
        self.is_reliable = self._factor() and not (self._warning and request.problem.is_kept)
        self._seconds = {"factor": time.perf_counter() - began}

    def _factor(self) -> bool:
        """Factor A, and return whether it needs no scaling, has little pivot growth, and is nonsingular."""
        system, eps = self._system, epsilon(self.dtype)
        smallest, largest = checks.SAFE_RANGE[self._precision.name]
        if not smallest < system.norm < largest:
            return False
        self._rcond = rcond = system.factor()
        if not system.largest_factor <= HARMFUL_GROWTH * system.norm / len(self._a):
            return False
        if rcond >= eps:
            # The factors are those of a matrix within u max |uᵢⱼ| of A, which must not be singular either.
            return bool(rcond * system.norm >= eps * system.largest_factor)
        # A is ill conditioned, unless equilibration or FP64 factors would show otherwise.
        self._warning = ill_conditioned(rcond)
        return not is_single(self.dtype) and rcond > 0 and system.is_evenly_scaled()

    def solve(self, b: Array, request: Request) -> Solution | None:
        """Solve with A, or else with Aᵀ, for the columns of `b`, and check the backward error."""
        began = time.perf_counter()
        system, work, settings = self._system, self._work, request.settings
        seconds, self._seconds = self._seconds, {}  # only the first solve reports the factorization
        transposed, is_refined = request.trans != "N", settings.refine != "none"
        # x = U⁻¹ L⁻¹ P b
        x = system.solve(b.astype(work, copy=False), transposed)
        if is_refined:
            limit = settings.tol or checks.limit_for(len(b), b.shape[1], self.dtype, self._precision)
            x, history = self._refine(x, b, transposed, limit, may_sample=settings.tol is None)
            if not history[-1] <= limit:
                return None
        elif not (self._has_good_pivots and checks.is_in_safe_range(x, native(self.dtype))):
            return None
        if work != self.dtype:
            sizes = abs(x).max(axis=0)
            if is_out_of_range(sizes, self.dtype, may_vanish=sizes == 0).any():
                return None
        log.debug("solved directly by %s on the CPU: rcond = %.1e", system.method, self._rcond)
        if not request.wants_report:
            return Solution(x.T, warning=self._warning)

        seconds["refine"] = time.perf_counter() - began
        accuracy = self._assess(x, b, transposed, request.wants_estimates)
        worst = float(accuracy.backward_errors.max())
        if is_refined and not worst <= max(limit, unrefined_limit(len(b), self._precision)):
            return None  # a random combination of the columns has hidden one that fails
        status, history = (Status.CONVERGED, history) if is_refined else (Status.UNREFINED, [worst])
        names = self._precision.name, system.method, CPU.name
        attempt = Attempt(*names, status, len(history), tuple(history), seconds)
        return Solution(x.T, [attempt], accuracy, self._warning)

    def _refine(
        self, x: Array, b: Array, transposed: bool, limit: float, may_sample: bool
    ) -> tuple[Array, list[float]]:
        """Many columns are checked in one random combination, and are not refined."""
        system = self._system
        multiply, magnitude = (partial(f, transposed=transposed) for f in (system.multiply, system.magnitude))
        x_checked, b_checked = checks.sample(CPU.xp, x, b) if may_sample else (x, b)

        def residual(x: Array) -> tuple[Array, float]:
            r, error = checks.backward_error(multiply, magnitude, b_checked, x)
            return r, float(error)

        def correct(x: Array, r: Array) -> Array:
            return x + system.solve(r.astype(self._work, copy=False), transposed)

        x_checked = x_checked.astype(double(self.dtype), copy=False)
        refined, _, history = refine_classical(
            x_checked, residual, correct, limit, STEPS if b_checked is b else 1
        )
        return (refined if len(history) > 1 else x), history

    def _assess(self, x: Array, b: Array, transposed: bool, wants_estimates: bool) -> Accuracy:
        if self._analysis is None or self._analysis.transposed != transposed:
            system, n, work = self._system, len(b), self._work
            a, size = (each.T if transposed else each for each in system.expand())
            self._analysis = checks.ErrorAnalysis(
                CPU.xp, a, size, transposed, lambda: system.solve(np.eye(n, dtype=work), transposed)
            )
        backward, forward = self._analysis.measure(b, x, self.dtype, wants_estimates)
        if not wants_estimates:
            return Accuracy.unestimated(backward)
        return Accuracy(float(self._analysis.rcond), backward, forward)

    @cached_property
    def _has_good_pivots(self) -> bool:
        """Whether uneven scales cannot have misled the pivot search, which only a residual would show."""
        has_pivots = self._system.method in ("lu", "banded")
        return not has_pivots or self._rcond >= _HARMLESS_RCOND or self._system.is_evenly_scaled()

    def find_determinant(self) -> Determinant | None:
        """Return det A, unless the ladder's factors, which are equilibrated and in FP64, may do better."""
        return self._system.determinant() if self._precision is FP64 and self._has_good_pivots else None

    @property
    def nbytes(self) -> int:
        """The memory that they hold beside `a`."""
        fields = (
            field for owner in (self._system, self._analysis) if owner for field in vars(owner).values()
        )
        sizes = {field.ctypes.data: field.nbytes for field in fields if isinstance(field, np.ndarray)}
        return sum(size for address, size in sizes.items() if address != self._a.ctypes.data)

    def __str__(self) -> str:
        return f"{self._precision.name} {self._system.method}"
