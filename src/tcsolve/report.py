"""The report of a solve: which factorizations were tried, and how accurate the solution is."""

import enum
import html
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Status(enum.StrEnum):
    """Why an attempt ended. `advice` says what to try next."""

    CONVERGED = "converged"
    UNREFINED = "unrefined"
    BREAKDOWN = "breakdown"
    TOO_SLOW = "too-slow"
    STAGNATED = "stagnated"
    DIVERGED = "diverged"
    MAXITER = "maxiter"
    PROBE_FAILED = "probe-failed"
    INDEFINITE = "indefinite"
    RANK_DEFICIENT = "rank-deficient"
    NOT_FINITE = "not-finite"

    @property
    def advice(self) -> str:
        """One sentence that gives the cause and what to try next."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The answer meets the stopping rule.",
    Status.UNREFINED: "Refinement was turned off; leave out refine='none' for an accurate answer.",
    Status.BREAKDOWN: "The factorization met a pivot that it cannot use; try a higher precision.",
    Status.TOO_SLOW: "At this rate it is cheaper to factor again; start from a higher precision.",
    Status.STAGNATED: "The error stopped falling; try a higher precision, or a larger tol.",
    Status.DIVERGED: "The error grew; try refine='gmres' or a higher precision.",
    Status.MAXITER: "The iterations ran out; raise maxiter, or try a higher precision.",
    Status.PROBE_FAILED: "These factors cannot show that the matrix is nonsingular; let better ones decide.",
    Status.INDEFINITE: "These factors cannot show that the matrix is positive definite; let fp64 decide.",
    Status.RANK_DEFICIENT: "The matrix may lack full rank, so an SVD has to decide; see cond.",
    Status.NOT_FINITE: "The input holds NaN or infinity, or x is out of range; check or rescale the input.",
}


@dataclass(frozen=True)
class Attempt:
    """One factorization, and the refinement that used it.

    Attributes
    ----------
    precision : str
        The format of the factors.
    method : str
        ``"lu"``, ``"cholesky"``, ``"qr"``, ``"svd"``, ``"diagonal"``, ``"triangular"`` or ``"banded"``.
    device : str
        The device that ran the attempt: ``"cpu"``, ``"cuda:0"``, ...
    status : Status
        Why the attempt ended.
    iterations : int
        The number of preconditioner solves, that is, of solves with the factors.
    history : tuple of float
        The largest backward error over the columns, after each iteration. Within a GMRES cycle the
        value is GMRES's estimate; at the end of a cycle it is computed from the true residual.
    seconds : dict
        Wall time of the phases ``"scale"``, ``"factor"`` and ``"refine"``. A reused solver reports
        the first two only once.
    factor_seconds : dict
        The time of the factorization's ``"panel"``, ``"update"`` and ``"communication"`` on this rank.
        On a GPU these times overlap.
    estimated : tuple of int
        The iterations, counted from 1, at which `history` holds GMRES's estimate.
    """

    precision: str
    method: str
    device: str
    status: Status
    iterations: int = 0
    history: tuple[float, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    factor_seconds: dict[str, float] = field(default_factory=dict)
    estimated: tuple[int, ...] = ()

    def __str__(self) -> str:
        count = "1 iteration" if self.iterations == 1 else f"{self.iterations} iterations"
        outcome = f"{self.status} after {count}, {sum(self.seconds.values()):.3g} s"
        return f"{self.precision} {self.method} on {self.device}: {outcome}"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How a solution was computed and how accurate it is. A report prints as a table.

    Attributes
    ----------
    converged : bool
        Whether x meets the stopping rule.
    backward_errors : ndarray
        For each column, the componentwise backward error ω of the accuracy contract.
    forward_errors : ndarray
        For each column, an estimated bound on ``max|x - exact| / max|x|``.
    rcond : float
        An estimate of the reciprocal condition number of A as given: in the 1-norm for a square
        system, and in the 2-norm for least squares.
    transport : str or None
        How ranks exchanged blocks: ``"mpi"``, ``"nccl"``, ``"cuda-mpi"`` or ``"staged"``.
        None unless A is distributed.
    emulated : bool
        Whether the format of the final factors was emulated by rounding operands, without Tensor Cores.
    attempts : tuple of Attempt
        Every attempt, in order. The last attempt produced x.
    """

    converged: bool
    backward_errors: NDArray[np.float64]
    forward_errors: NDArray[np.float64]
    rcond: float
    attempts: tuple[Attempt, ...]
    transport: str | None = None
    emulated: bool = False

    def __post_init__(self) -> None:
        self.backward_errors.flags.writeable = self.forward_errors.flags.writeable = False

    @property
    def backward_error(self) -> float:
        """The largest backward error over the columns."""
        return float(self.backward_errors.max(initial=0.0))

    @property
    def forward_error(self) -> float:
        """The largest estimated forward error bound over the columns."""
        return float(self.forward_errors.max(initial=0.0))

    @property
    def precision(self) -> str:
        """The format of the factors that produced x."""
        return self.attempts[-1].precision

    @property
    def method(self) -> str:
        """The factorization that produced x."""
        return self.attempts[-1].method

    @property
    def device(self) -> str:
        """The device that produced x."""
        return self.attempts[-1].device

    @property
    def iterations(self) -> int:
        """The number of preconditioner solves, summed over all attempts."""
        return sum(attempt.iterations for attempt in self.attempts)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as strict JSON data, in which NaN and infinity become None."""
        names = (*_SUMMARY, "backward_errors", "forward_errors", "attempts")
        return {name: _to_json(getattr(self, name)) for name in names}

    def _rows(self) -> list[tuple[str, str]]:
        values = ((name.replace("_", " "), getattr(self, name)) for name in _SUMMARY)
        rows = [(name, f"{v:.2e}" if isinstance(v, float) else str(v)) for name, v in values if v is not None]
        for number, attempt in enumerate(self.attempts, 1):
            rows.append((f"attempt {number}", str(attempt)))
            if attempt.status is not Status.CONVERGED:
                rows.append(("", attempt.status.advice))
        return rows

    def __repr__(self) -> str:
        return "\n".join(f"{name:<16}{value}" for name, value in self._rows())

    def _repr_html_(self) -> str:
        left = 'style="text-align:left"'
        row = f"<tr><th {left}>{{}}</th><td {left}>{{}}</td></tr>"
        rows = "".join(row.format(name, html.escape(value)) for name, value in self._rows())
        return f"<table>{rows}</table>"


_SUMMARY = (
    "converged", "backward_error", "forward_error", "rcond", "precision", "emulated", "method", "device",
    "transport", "iterations",
)  # fmt: skip


def _to_json(value: Any) -> Any:
    match value:
        case Attempt():
            return _to_json({**asdict(value), "advice": value.status.advice})
        case dict():
            return {key: _to_json(item) for key, item in value.items()}
        case tuple() | np.ndarray():
            return [_to_json(item) for item in value]
        case Status():
            return value.value
        case float():
            return float(value) if math.isfinite(value) else None
    return value
