"""Batches of small systems in FP64, through LAPACK or a GPU's libraries.

On a GPU, one small system is a batch of one.
"""

import logging
import time
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.device.layout import ceil_div, spans
from tcsolve.direct import checks
from tcsolve.direct.gpu_batch import ENTRIES, GpuBatch
from tcsolve.direct.host_batch import Batch, Checked, choose_host_batch
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.precision import FP64, U, double, epsilon, is_single, native
from tcsolve.refinement import backward_error as contract
from tcsolve.report import Attempt, Status

log = logging.getLogger("tcsolve")
# Two probes are both this nearly orthogonal to a given direction about once in 10,000, and three are less
# than once in a million.
_PROBES_MIN_COMPONENT = 1e-2
_LARGEST_CHECKED_DIAGONAL = 512  # the order up to which a GPU checks x faster than it inspects the sizes


class BatchSolution(NamedTuple):
    x: Array
    solutions: dict[int, Solution]  # if reports are wanted
    doubtful: list[int]  # the systems that are left to be solved one at a time


class Solved(NamedTuple):
    """The solutions of one part of a batch and, in host arrays, which of them are accepted."""

    x: Array
    steps: Array  # solves with the factors
    accepted: Array
    history: Array | None = None  # the backward error after each step


class BatchSolver:
    """Solves a[i] x[i] = b[i]."""

    def __init__(self, device: Device, request: Request) -> None:
        self._device, self._structure = device, request.problem.structure
        self._dtype, self._wants_report = request.dtype, request.wants_report
        self._transposed = request.trans != "N"

    def solve(self, a: Array, b: Array) -> BatchSolution:
        device = self._device
        count, n, k = b.shape
        log.debug("solving %d systems of order %d as a batch on %s", count, n, device.name)
        kind, entries = (GpuBatch, ENTRIES) if device.is_gpu else choose_host_batch(self._structure, n)
        solutions: dict[int, Solution] = {}
        is_doubtful = np.zeros(count, bool)
        pending = spans(0, count, max(1, entries // (n * (n + k))))
        with device.active():
            x = device.xp.empty(b.shape, self._dtype)
            while pending:
                span = pending.pop()
                try:
                    part, is_doubtful[span], described = self._solve_part(kind, a[span], b[span])
                    x[span] = device.to_dtype(part, self._dtype) if is_single(self._dtype) else part
                    solutions.update(enumerate(described, span.start))
                except np.linalg.LinAlgError:  # which does not say which matrix it is about, so we bisect
                    is_doubtful[span] = True
                    if (length := span.stop - span.start) > 1:
                        pending += spans(span.start, span.stop, ceil_div(length, 2))
        return BatchSolution(x, solutions, np.flatnonzero(is_doubtful).tolist())

    def solve_alone(self, a: Array, b: Array) -> Solution | None:
        """Solve one system for the columns of `b`, or return None if the ladder has to look at it."""
        x, solutions, doubtful = self.solve(a[None], b[None])
        if doubtful:
            return None
        return solutions[0]._replace(x=x[0].T) if self._wants_report else Solution(x[0].T)

    def _to_fp64(self, array: Array) -> Array:
        if self._device.is_gpu and isinstance(array, np.ndarray):  # CuPy lacks some of NumPy's types
            array = array.astype(result_dtype(array.dtype), copy=False)
        return self._device.to_fp64(self._device.to_device(array)).astype(double(self._dtype), copy=False)

    def _solve_part(self, kind: type[Batch], a: Array, b: Array) -> tuple[Array, Array, list[Solution]]:
        """Return x, which systems are in doubt, and their solutions if reports are wanted."""
        began = time.perf_counter()
        batch = kind(self._device, self._to_fp64(a), self._structure, self._transposed)
        b = self._to_fp64(b)
        solved = self._divide(batch, b) or self._solve(batch, b)
        if not (self._wants_report and solved.accepted.any()):
            return solved.x, ~solved.accepted, []
        # On a GPU no synchronization separates the factorization from the solve, so one time covers both.
        seconds = {"factor": time.perf_counter() - began} if self._device.is_gpu and len(b) == 1 else {}
        solutions, is_believed = self._describe(batch, b, solved, seconds)
        return solved.x, ~(solved.accepted & is_believed), solutions

    def _divide(self, batch: Batch, b: Array) -> Solved | None:
        """Solve diagonal systems without a residual, if their entries rule out overflow and singularity."""
        if self._structure.kind != "diagonal":
            return None
        if self._device.is_gpu and b.shape[1] <= _LARGEST_CHECKED_DIAGONAL:
            return None
        smallest, largest = checks.SAFE_RANGE[native(self._dtype).name]
        diagonal = batch.given.diagonal(0, 1, 2).copy()
        pivots, sides = abs(diagonal), abs(b)
        least, most = float(pivots.min()), float(pivots.max())
        in_range = sides.max() < largest and not ((sides < smallest) & (sides > 0)).any()
        if not (in_range and max(smallest, most * epsilon(self._dtype)) < least <= most < largest):
            return None
        batch.method = "diagonal"
        return Solved(b / diagonal[..., None], np.ones(len(b), int), np.ones(len(b), bool))

    def _solve(self, batch: Batch, b: Array) -> Solved:
        n, k = b.shape[1:]
        limit = checks.limit_for(n, k, self._dtype, FP64)
        checked = batch.solve_checked(b, limit, wants_sizes=is_single(self._dtype))
        accepted = checked.accepted & self._judge_condition(batch, checked)
        if (sizes := checked.sizes) is not None:
            accepted &= ~contract.is_out_of_range(sizes, self._dtype, may_vanish=sizes == 0).any(axis=1)
        return Solved(checked.x, checked.steps, accepted, checked.history)

    def _judge_condition(self, batch: Batch, checked: Checked) -> Array:
        """Return which matrices are well conditioned. Only those that the probes leave open are inverted."""
        norms, eps = checked.norms, epsilon(self._dtype)
        # ‖A⁻¹‖₁ ≤ √n ‖A⁻¹‖₂, which the solved probes bound
        inverse_norms = np.sqrt(checked.x.shape[1] * checked.squares) / _PROBES_MIN_COMPONENT
        if len(unclear := np.flatnonzero(checked.accepted & ~(norms * inverse_norms * eps < 1))):
            sizes = abs(batch.invert(unclear))
            inverse_norms[unclear] = self._device.to_host(checks.one_norms(sizes, batch.transposed))
        smallest, largest = checks.SAFE_RANGE[FP64.name]
        return np.asarray((smallest < norms) & (norms < largest) & (norms * inverse_norms * eps <= 1))

    def _describe(
        self, batch: Batch, b: Array, solved: Solved, seconds: dict[str, float]
    ) -> tuple[list[Solution], Array]:
        """Return solutions with the figures of a report, and for which of them those can be believed."""
        device, a = self._device, batch.dense()
        inverses = batch.invert()
        analysis = checks.ErrorAnalysis(device.xp, a, abs(a), self._transposed, lambda: inverses)
        figures = analysis.rcond, *analysis.measure(b, solved.x, self._dtype)
        solutions = []
        for i, (rcond, backward, forward) in enumerate(zip(*map(device.to_host, figures), strict=True)):
            steps = int(solved.steps[i])
            earlier = (
                [np.nan] * (steps - 1) if solved.history is None else solved.history[i, : steps - 1].tolist()
            )
            history = *earlier, float(backward.max())
            attempt = Attempt(
                "fp64", batch.method, device.name, Status.CONVERGED, steps, history, seconds.copy()
            )
            solutions.append(Solution(solved.x[i].T, [attempt], Accuracy(float(rcond), backward, forward)))
        return solutions, solved.accepted if batch.is_thorough else self._confirm(a, inverses, figures[1])

    def _confirm(self, a: Array, inverses: Array, backward_errors: Array) -> Array:
        """Return for which systems a report shows nothing that the check of x could have missed."""
        n, k = a.shape[1], backward_errors.shape[1]
        # Growth in an LU can spare x and still ruin the inverse, and with it rcond. So is A A⁻¹ 1 = 1?
        drift = abs(a @ inverses.sum(axis=2, keepdims=True) - 1)
        terms = abs(a) @ abs(inverses).sum(axis=2, keepdims=True)
        is_inverse = drift.max(axis=(1, 2)) <= contract.HARMFUL_GROWTH * U * terms.max(axis=(1, 2))
        # A combination can hide a column that fails.
        limit = max(checks.limit_for(n, k, self._dtype, FP64), contract.unrefined_limit(n, FP64))
        return self._device.to_host(is_inverse & (backward_errors.max(axis=-1) <= limit))
