"""One linear system of a study, and the measurement of each solve with it."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from tcsolve import errors
from tcsolve.api.solving import lstsq_with_report, solve_with_report
from tcsolve.arrays import Array
from tcsolve.device import CPU, to_host
from tcsolve.driver.strategy import NARROWEST_LEAF
from tcsolve.matrix.inputs.validation import as_stored, require_finite, unwrap
from tcsolve.precision import PRECISIONS, double
from tcsolve.report import Report
from tcsolve.studies.accuracy import LeastSquaresAccuracy, componentwise_error, forward_error
from tcsolve.studies.spectrum import LARGEST_SVD, norm_and_cond

RUNG_SEPARATOR = ">"  # as in "fp16>fp32", the name of a ladder in the table
_FP64_METHODS = "diagonal", "triangular", "banded"  # these ignore the requested format
_SEED_OF_B = 982451653  # unusual, since b would equal the first row of a matrix drawn with the same seed
_STATUS_OF_ERROR = {
    errors.SingularMatrixError: "singular",
    errors.NotPositiveDefiniteError: "not-positive-definite",
    errors.DeviceUnavailableError: "unavailable",
    MemoryError: "out-of-memory",
}


class _Run(NamedTuple):
    """The outcome of one solve: its solution and report, if any, and its exception and warnings."""

    x: Array | None
    report: Report | None
    exceptions: list[Exception]
    elapsed: float

    @staticmethod
    def of(solve: Callable[[], tuple[Array, Report | None]]) -> "_Run":
        x, report = None, None
        raised: list[Exception] = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            began = time.perf_counter()
            try:
                x, report = solve()
            except errors.ConvergenceError as error:
                x, report, raised = error.x, error.report, [error.with_traceback(None)]
            except (np.linalg.LinAlgError, errors.DeviceUnavailableError, MemoryError) as error:
                raised = [error.with_traceback(None)]  # a traceback would keep the factors alive
            elapsed = time.perf_counter() - began
        warned: list[Exception] = [w.message for w in caught if isinstance(w.message, Warning)]
        return _Run(None if x is None else to_host(x), report, raised + warned, elapsed)

    @property
    def seconds(self) -> float:
        """The time of all attempts. It excludes the error estimates, which only a report needs."""
        if self.report is None:
            return self.elapsed
        return sum(sum(attempt.seconds.values()) for attempt in self.report.attempts)

    @property
    def status(self) -> str:
        if self.report is not None:
            return self.report.attempts[-1].status.value
        error = self.exceptions[0]
        return next((status for kind, status in _STATUS_OF_ERROR.items() if isinstance(error, kind)), "error")


class Experiment:
    """A linear system, with its reference solution, if one can be computed, and the errors of SciPy."""

    def __init__(self, name: str, a: Any, b: Any, assume_a: str | None, options: Mapping[str, Any]) -> None:
        self._a = _matrix(name, a, assume_a)
        self._is_square = self._a.shape[0] == self._a.shape[1]
        self._assume_a, self._options = assume_a, options
        host = to_host(self._a)
        self._b = _right_hand_side(name, host, b)
        self._in_fp64 = host.astype(double(host.dtype), copy=False)
        self._reference = self._reference_solution()
        norm, self._cond = norm_and_cond(self._in_fp64, options.get("device"))
        self._least_squares = None if self._is_square else LeastSquaresAccuracy(self._in_fp64, norm)
        by_scipy = _Run.of(lambda: (self._solve_by_scipy(host), None))
        self._scipy_errors = {f"scipy_{kind}": value for kind, value in self._errors(by_scipy.x).items()}

    def measure(self, precision: str, refine: str) -> dict[str, Any]:
        """Solve the system, and return the row of the table that describes this run."""
        rungs = precision.split(RUNG_SEPARATOR)
        options = {**self._options, "precision": rungs if len(rungs) > 1 else precision, "refine": refine}
        if any(rung in PRECISIONS and PRECISIONS[rung].capability is None for rung in rungs):
            options["device"] = CPU.name
        run = self._solve(self._b, self._assume_a, **options)
        if run.report and run.report.method in _FP64_METHODS and precision != "auto" and not self._assume_a:
            run = self._solve(self._b, "general", **options)  # so that the requested format is used
        report = run.report
        return {
            "n": self._a.shape[1],
            "cond": self._cond,
            "precision": precision,
            "refine": refine,
            "converged": report is not None and report.converged,
            "status": run.status,
            "iterations": report.iterations if report else None,
            **self._errors(run.x),
            **self._scipy_errors,
            "emulated": report is not None and report.emulated,
            "last_precision": report.precision if report else None,
            "method": report.method if report else None,
            "device": report.device if report else None,
            "message": " ".join([*map(str, run.exceptions), *self._remarks(report)]),
            "history": tuple(e for attempt in report.attempts for e in attempt.history) if report else (),
            "seconds": run.seconds,
            "estimated": tuple(_number_estimates(report)) if report else (),
        }

    def _remarks(self, report: Report | None) -> Iterator[str]:
        """Yield a remark if the requested format did not affect x."""
        if report is None:
            return
        if report.method in _FP64_METHODS:
            yield f"A {report.method} system is solved in FP64, whatever the format."
        elif report.method == "svd":
            yield "The matrix may be rank deficient, so x comes from an SVD in FP64."
        elif PRECISIONS[report.precision].tensor_core and min(self._a.shape) <= (
            self._options.get("leaf") or NARROWEST_LEAF
        ):
            yield "The matrix is one leaf, which is factored in FP32: no operand was rounded."

    def _solve(self, b: Array, assume_a: str | None, **options: Any) -> _Run:
        if self._is_square:
            return _Run.of(lambda: solve_with_report(self._a, b, assume_a=assume_a, **options))
        return _Run.of(lambda: lstsq_with_report(self._a, b, **options))

    def _solve_by_scipy(self, a: Array) -> Any:
        if self._is_square:
            return scipy.linalg.solve(a, self._b, assume_a=self._assume_a)
        driver = "gelsd" if min(a.shape) <= LARGEST_SVD else "gelsy"  # an SVD, or a pivoted QR
        return scipy.linalg.lstsq(a, self._b, lapack_driver=driver)[0]

    def _reference_solution(self) -> Array | None:
        b, device = self._b.astype(double(self._b.dtype)), self._options.get("device")
        run = self._solve(b, self._assume_a, precision="fp64", residual="extended", device=device)
        # Refinement reaches full accuracy despite bad scaling, so only that warning is tolerated.
        trusted = all(isinstance(warning, errors.ScalingWarning) for warning in run.exceptions)
        return run.x if trusted and run.status == "converged" else None

    def _errors(self, x: Array | None) -> dict[str, float]:
        backward = forward = np.nan
        if x is not None:
            b, x = _columns(self._b), _columns(x)
            with np.errstate(all="ignore"):
                if self._least_squares is None:
                    backward = componentwise_error(self._in_fp64, b, x)
                else:
                    backward = self._least_squares.backward_error(b, x)
                if self._reference is not None:
                    forward = forward_error(x, _columns(self._reference))
        return {"backward_error": backward, "forward_error": forward}


def _number_estimates(report: Report) -> Iterator[int]:
    start = 0
    for attempt in report.attempts:
        yield from (start + iteration for iteration in attempt.estimated)
        start += len(attempt.history)


def _columns(vectors: Array) -> Array:
    return vectors.reshape(len(vectors), -1).astype(double(vectors.dtype))


def _matrix(name: str, value: Any, assume_a: str | None) -> Array:
    a = unwrap(value, name)[0]
    if a.ndim != 2 or not a.size:
        raise ValueError(f"{name} must have two dimensions and not be empty, but it has shape {a.shape}")
    if a.shape[0] != a.shape[1] and assume_a not in (None, "general", "gen"):
        raise ValueError(f"assume_a={assume_a!r} needs a square matrix, but {name} has shape {a.shape}")
    require_finite(a, name)
    return as_stored(a)


def _right_hand_side(name: str, a: Array, value: Any) -> Array:
    if value is None:
        return np.random.default_rng(_SEED_OF_B).standard_normal(len(a)).astype(a.dtype)
    b = to_host(unwrap(value, "b")[0])
    if b.ndim not in (1, 2) or len(b) != len(a) or not b.size:
        raise ValueError(f"b must have {len(a)} rows, as {name} has, and a column or more; it is {b.shape}")
    require_finite(b, "b")
    return b
