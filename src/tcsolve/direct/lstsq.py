"""A small or skinny least-squares problem on the host, checked, in about the time of LAPACK's SVD.

Let T be A or Aᴴ, whichever is tall. Both the fit and the solution of least norm solve

    s + T y = f,    Tᴴ s = g,

the first with f = b, g = 0 and x = y, and the second with f = 0, g = b and x = s. The corrections need
only the R of T = Q R, as in Björck's corrected seminormal equations (1987). The answer is accepted on the
backward error of this system, as on the ladder, so how R was found does not matter.
"""

import logging
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU
from tcsolve.device.cpu.fortran import blas, lapack
from tcsolve.device.layout import spans
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.precision import TINY, double, is_single
from tcsolve.refinement import rank
from tcsolve.refinement.backward_error import denominators, final_rounding, residual_bound, target_for
from tcsolve.refinement.classical import refine_classical
from tcsolve.report import Attempt, Status

log = logging.getLogger("tcsolve")
_CACHED_ENTRIES = 2**16  # of b at a time: with a skinny A, passes over the vectors are most of the work
_STEPS = 4  # checked solves with R, after which the ladder takes over
# From Tᴴ T, a step shrinks the error by about κ² u. Beyond this 1 / κ, Householder's R is worth its cost.
_GRAM_RCOND = 1e-4
_SAFE_RANGE = 1e-80, 1e80  # of the columns of T and of x: Tᴴ T x and its rounding errors stay in range
_SINGLE_RANGE = 1e-30, 1e30  # of an x that is rounded to FP32


class Errors(NamedTuple):
    """The residuals of the two block rows, and the denominators of their backward error."""

    first: Array
    first_terms: Array
    second: Array
    second_terms: Array

    def of_columns(self) -> Array:
        return np.maximum(_largest_ratio(*self[:2]), _largest_ratio(*self[2:]))


def _largest_ratio(r: Array, d: Array) -> Array:
    """Return max |r| / d for each column, with 0 for 0 / 0."""
    ratios = abs(r)
    ratios /= np.maximum(d, TINY)
    return np.asarray(ratios.max(axis=0))


class AugmentedSolution(NamedTuple):
    """The results for some columns of b."""

    s: Array
    y: Array
    errors: Errors
    history: tuple[float, ...]  # the backward error after each step


@dataclass
class TriangularFactor:
    """R, the norms of T's columns, and lower bounds of σmin / σmax with unit columns and as given."""

    r: Array
    norms: Array
    method: str  # that found R: "cholesky" of Tᴴ T, or Householder's "qr"
    scaled_bound: float = 0.0
    bound: float = 0.0

    @cached_property
    def values(self) -> Array:
        """The singular values of T."""
        return _singular_values(self.r)

    @cached_property
    def scaled_values(self) -> Array:
        return _singular_values(self.r / self.norms)

    def estimate_ratio(self, as_given: bool = True, enough: float = np.inf) -> float:
        """Return σmin / σmax, or a lower bound that is `enough`, so that most matrices need no SVD."""
        bound = self.bound if as_given else self.scaled_bound
        if bound < enough:
            bound = _ratio(self.scaled_values)
            if as_given:
                bound = bound * self.norms.min() / self.norms.max()
        return _ratio(self.values) if as_given and bound < enough else bound


def fit_small(a: Array, b: Array, request: Request) -> Solution | None:
    """Solve for the columns of `b`, or return None if the ladder has to look at the problem."""
    began = time.perf_counter()
    is_wide = a.shape[0] < a.shape[1]
    t = np.asfortranarray(a.conj().T if is_wide else a, double(request.dtype))
    if (triangle := _factor(t)) is None:
        return None
    matrix = Matrix.single(a, CPU)
    if rank.judge_doubtful(matrix, request, triangle.estimate_ratio):
        attempt = Attempt("fp64", triangle.method, CPU.name, Status.RANK_DEFICIENT)
        return rank.solve_by_svd(matrix, b.T, request, [attempt], rank.SVD())
    factored = time.perf_counter()

    (m, n), k = t.shape, b.shape[1]
    size = abs(t)
    limit = target_for(m + n, request.dtype, from_fp64=True)
    x = np.empty((k, a.shape[1]), t.dtype)
    residues, backward_errors, forward_errors = np.full((3, k), np.inf)
    histories = []
    for span in spans(0, k, max(1, _CACHED_ENTRIES // m, n // 2)):
        columns = np.asfortranarray(b[:, span], t.dtype)
        zeros = np.zeros((a.shape[1], columns.shape[1]), t.dtype, "F")
        f, g = (zeros, columns) if is_wide else (columns, zeros)
        fit = _refine(t, size, triangle.r, f, g, limit)
        if fit is None or not _is_in_range(found := fit.s if is_wide else fit.y, columns, request.dtype):
            return None
        x[span] = found.T
        residues[span] = np.vecdot(fit.s.T, fit.s.T).real
        histories.append(fit.history)
        if request.wants_report:
            backward_errors[span] = fit.errors.of_columns()
            if request.wants_estimates:
                forward_errors[span] = _forward_errors(t, triangle.r, found, fit.errors, is_wide)
    history = max(histories, key=lambda history: (len(history), history[-1]))
    log.debug("fitted directly on the CPU: ω = %.1e", history[-1])

    doubt = rank.doubt_as_given(request)
    ratio = triangle.estimate_ratio(enough=doubt)
    warning = rank.full_rank_warning(matrix, request, ratio, rank.SVD()) if ratio < doubt else None
    solution = Solution(x, warning=warning, residues=None if is_wide else residues)
    if not request.wants_report:
        return solution
    seconds = {"factor": factored - began, "refine": time.perf_counter() - factored}
    attempt = Attempt("fp64", triangle.method, CPU.name, Status.CONVERGED, len(history), history, seconds)
    forward_errors += final_rounding(request.dtype)
    accuracy = Accuracy(_ratio(triangle.values), backward_errors, forward_errors)
    return solution._replace(attempts=[attempt], accuracy=accuracy)


def _is_in_range(x: Array, b: Array, dtype: DType) -> bool:
    """Whether no sum can have underflowed, and x keeps its digits in `dtype`. A zero x needs a zero b."""
    smallest, largest = _SINGLE_RANGE if is_single(dtype) else _SAFE_RANGE
    sizes = abs(x).max(axis=0).tolist()
    return all(smallest < size < largest or not b[:, j].any() for j, size in enumerate(sizes))


def _factor(t: Array) -> TriangularFactor | None:
    """Return None for entries that are not finite, or whose squares are out of range."""
    char, n = t.dtype.char, t.shape[1]
    gram = blas("herk" if char == "D" else "syrk", char)(1.0, t, trans=2 if char == "D" else 1)
    norms = np.sqrt(gram.diagonal().real)
    smallest, largest = _SAFE_RANGE
    least, most = norms.min(), norms.max()
    if not most < largest or (least < smallest and t[:, norms < smallest].any()):
        return None
    # Tᴴ T = Rᴴ R
    r, info = lapack("potrf", char)(gram, overwrite_a=True)
    rcond = 0.0 if info else lapack("trcon", char)(r / norms)[0]
    if rcond > _GRAM_RCOND:
        bound = rcond / (4 * n)  # the 1-norm is within n of the 2-norm, and its estimate within 4
        return TriangularFactor(r, norms, "cholesky", bound, bound * least / most)
    r = np.triu(lapack("geqrt", char)(min(n, 32), t)[0][:n])
    return TriangularFactor(r, np.where(norms == 0, 1, norms), "qr")


def _singular_values(r: Array) -> Array:
    return lapack("gesdd", r.dtype.char)(r, compute_uv=False)[1]


def _ratio(singular_values: Array) -> float:
    return float(singular_values[-1] / (singular_values[0] or 1))


def _times(t: Array, v: Array, adjoint: bool = False, taken_from: Array | None = None) -> Array:
    """Return T v or Tᴴ v; or subtract it in place from a column-major block, and return that."""
    alpha, beta = (1, 0) if taken_from is None else (-1, 1)
    trans = 2 if adjoint else 0
    if v.shape[1] > 1:
        return blas("gemm", t.dtype.char)(alpha, t, v, beta, taken_from, trans_a=trans, overwrite_c=True)
    y = None if taken_from is None else taken_from[:, 0]
    return blas("gemv", t.dtype.char)(alpha, t, v[:, 0], beta, y, trans=trans, overwrite_y=True)[:, None]


def _refine(t: Array, size: Array, r: Array, f: Array, g: Array, limit: float) -> AugmentedSolution | None:
    """Return None if the backward error stays above `limit`."""

    def step(s: Array, y: Array) -> tuple[Array, Array]:
        # Rᴴ R dy = Tᴴ s − g, after which Tᴴ (s − T dy) = g
        dy = lapack("potrs", t.dtype.char)(r, _times(t, s, adjoint=True) - g)[0]
        return _times(t, dy, taken_from=s), y + dy

    def residual(solution: tuple[Array, Array]) -> tuple[Errors, float]:
        s, y = solution
        if t.shape[0] == t.shape[1]:  # a square T leaves no residual but rounding
            s.fill(0)
        errors = _errors(t, size, f, g, s, y)
        if not (error := errors.of_columns().max()) <= limit:
            errors = _allowing_for_negligible_rows(errors, size, s)
            error = errors.of_columns().max()
        return errors, float(error)

    def correct(solution: tuple[Array, Array], errors: Errors) -> tuple[Array, Array]:
        s, y = solution
        s += errors.first  # now s + T y = f holds again
        return step(s, y)

    # The seminormal equations alone are never accurate enough, so their solution is not measured.
    corrected = step(*step(f.copy("F"), np.zeros_like(g)))
    (s, y), errors, history = refine_classical(corrected, residual, correct, limit, _STEPS)
    return AugmentedSolution(s, y, errors, (np.nan, *history)) if history[-1] <= limit else None


def _errors(t: Array, size: Array, f: Array, g: Array, s: Array, y: Array) -> Errors:
    """Return the true residuals. `size` is |T|."""
    s_size = abs(s)
    # f − s − T y, beside |f| + |s| + |T||y|
    first_terms = abs(f)
    first_terms += s_size
    first_terms = _times(size, -abs(y), taken_from=first_terms)
    # g − Tᴴ s, beside |g| + |T|ᴴ|s|
    second_terms = abs(g) + _times(size, s_size, adjoint=True)
    return Errors(_times(t, y, taken_from=f - s), first_terms, g - _times(t, s, adjoint=True), second_terms)


def _allowing_for_negligible_rows(errors: Errors, size: Array, s: Array) -> Errors:
    """Apply the contract's rule for rows that are all rounding error, with a lower bound of its allowance."""
    largest, order = abs(s).max(axis=0), sum(size.shape)
    first = denominators(CPU.xp, errors.first_terms, largest, 0.0, order)
    second = denominators(CPU.xp, errors.second_terms, size.max(axis=0)[:, None] * largest, 0.0, order)
    return errors._replace(first_terms=first, second_terms=second)


def _forward_errors(t: Array, r: Array, x: Array, errors: Errors, is_wide: bool) -> Array:
    """Return ‖ |K⁻¹| (|residual| + 4u terms) ‖∞ / ‖x‖∞ in the rows of x, K being the whole system."""
    first = residual_bound(errors.first, errors.first_terms)
    second = residual_bound(errors.second, errors.second_terms)
    inverse = lapack("trtri", r.dtype.char)(r)[0]
    pseudoinverse = abs((t @ inverse) @ inverse.conj().T)  # |T⁺|ᴴ
    if is_wide:  # s = (I − T T⁺) f + T⁺ᴴ g, and a projection lengthens nothing
        bounds = np.linalg.norm(first, axis=0) + pseudoinverse @ second
    else:  # y = T⁺ f − (Tᴴ T)⁻¹ g
        bounds = pseudoinverse.T @ first + abs(inverse @ inverse.conj().T) @ second
    return _largest_ratio(bounds, abs(x).max(axis=0))
