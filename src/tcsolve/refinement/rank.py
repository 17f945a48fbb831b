"""Least squares with a matrix that may lack full rank, where an SVD decides."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

# Bound now, since a program may go on to replace scipy.linalg.lstsq with ours.
from scipy.linalg import lstsq, svd, svdvals

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, to_host
from tcsolve.errors import LinAlgWarning, ScalingWarning, SingularMatrixError, ill_conditioned, lost_columns
from tcsolve.factors.method import tall
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.precision import Precision, U, double, epsilon, native
from tcsolve.refinement.backward_error import is_out_of_range
from tcsolve.refinement.systems import ldexp
from tcsolve.report import Attempt, Status

_MARGIN = 4  # an estimate of σmin / σmax can be so many times too high
_GAP = 1000  # by which the other singular values have to exceed the noise, for that to be told from them


def _noise(shape: tuple[int, int]) -> float:
    """The ratio of singular values that rounding in FP64 can leave in a rank-deficient matrix."""
    return 4 * U * max(4, math.sqrt(max(shape)))


def judge_doubtful(a: Matrix, request: Request, estimate_ratio: Callable[[bool, float], float]) -> bool:
    """Return whether the rank may be less than full: as given under `cond`, or else once scaled.

    `estimate_ratio(as_given, enough)` returns σmin / σmax, or any lower bound that is `enough`.
    """
    margin = _MARGIN if a.comm.size == 1 else 1  # on a grid, doubt is an error
    if request.cond is None:
        limits = [(False, max(_noise(a.shape), margin * epsilon(request.dtype)))]
    else:
        limits = [(True, margin * request.cond), (False, _noise(a.shape))]
    return not all(estimate_ratio(as_given, limit) >= limit for as_given, limit in limits)


def _scipys_cutoff(request: Request) -> float:
    return max(request.cond or 0, epsilon(request.scipy.dtype or request.dtype))


def doubt_as_given(request: Request) -> float:
    """Return the σmin / σmax below which SciPy, which does not scale the columns, may drop a direction."""
    return _MARGIN * _scipys_cutoff(request)


def _on_the_host(a: Matrix, dtype: DType) -> Array:
    matrix = to_host(a.read()).astype(dtype, copy=False)
    return matrix.conj() if a.conjugated else matrix


def _count_above(s: Array, ratio: float) -> int:
    return int((s > ratio * s[0]).sum())


def _equilibrate(a: Matrix, axes: tuple[int, int]) -> Array:
    """Return A, scaled by powers of two along both `axes` in turn."""
    scaled = _on_the_host(tall(a), double(a.dtype))
    for axis in axes:
        scaled = _normalized(scaled, abs(scaled).max(axis=axis, keepdims=True))
    return scaled


def _bound_gain(a: Matrix) -> float:
    """Return the most that a ratio of singular values can gain by equilibration, in either order."""
    sizes = np.abs(_on_the_host(tall(a), double(a.dtype)).T, order="C")  # NumPy reduces long rows fastest
    gains = []
    for axis in (0, 1):
        first = sizes.max(axis=axis, keepdims=True)
        first[first == 0] = first.max()
        second = (sizes / first).max(axis=1 - axis)
        gains.append(first.max() / first.min() / second[second > 0].min())
    return 4 * float(max(gains))  # each scale is rounded to a power of two


class SVD:
    """The SVDs of one matrix, on the host. Each is computed when it is first needed, and then kept."""

    def __init__(self) -> None:
        self.needed_for: set[Precision] = set()  # the precisions of x in which the rank is in doubt
        self._factors: tuple[Array, ...] = ()
        self._gain = 0.0
        self._scaled_values: list[Array] = []
        self._scipys_ranks: dict[DType, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._factors)

    def factor(self, a: Matrix, dtype: DType, trans: Trans) -> tuple[Matrix, Array, Matrix]:
        """Return U, s and V of A = U diag(s) Vᴴ for "N", and otherwise those of Aᴴ."""
        self._factors = self._factors or svd(_on_the_host(a, dtype), full_matrices=False, check_finite=False)
        u, s, vh = self._factors
        left, right = Matrix.single(u, CPU), Matrix.single(vh, CPU).H
        return (left, s, right) if trans == "N" else (right, s, left)

    def find_scaled_rank(self, a: Matrix, s: Array, rank: int, cutoff: float) -> int:
        """Return the rank of A once its rows and columns are scaled, or `rank` if that cannot be more.

        `s` are the singular values of A as given.
        """
        if rank in (0, len(s)):
            return rank
        self._gain = self._gain or _bound_gain(a)
        if not self._gain * (s[rank] / s[0] + U) > cutoff:
            return rank
        # Scaling the columns first can hide light rows, and scaling the rows first can hide small columns.
        self._scaled_values = self._scaled_values or [
            svdvals(_equilibrate(a, axes), check_finite=False) for axes in ((0, 1), (1, 0))
        ]
        return max(_count_above(values, cutoff) for values in self._scaled_values)

    def find_scipys_rank(self, a: Matrix, request: Request) -> int:
        cond, dtype, driver = request.scipy
        if (dtype := dtype or request.dtype) not in self._scipys_ranks:
            matrix = _on_the_host(a, dtype)
            found = lstsq(matrix, matrix[:, 0], cond, check_finite=False, lapack_driver=driver)
            self._scipys_ranks[dtype] = int(found[2])
        return self._scipys_ranks[dtype]


def full_rank_warning(a: Matrix, request: Request, ratio: float, kept: SVD) -> Warning | None:
    """Return a warning if SciPy would not find full rank, given a `ratio` below `doubt_as_given`."""
    cutoff = _scipys_cutoff(request)
    full = min(a.shape)
    if a.comm.size > 1:  # there is no SVD to ask, so the estimate has to do
        differs = ratio < 2 * cutoff
    else:
        differs = ratio < cutoff / _MARGIN**2 or kept.find_scipys_rank(a, request) < full
    if not differs:
        return None
    scaled = "rows" if a.shape[0] < a.shape[1] else "columns"
    return ScalingWarning(
        f"The matrix has full rank {full} only once its {scaled} are scaled: as given it is ill-conditioned "
        f"(rcond = {ratio:.3g}), and SciPy would find a lower rank and another x, as lstsq does with cond."
    )


def solve_by_svd(a: Matrix, b: Array, request: Request, earlier: Sequence[Attempt], kept: SVD) -> Solution:
    """Return the minimum-norm solution for the vectors `b`, after the `earlier` attempts."""
    if a.comm.size > 1:
        raise SingularMatrixError(
            "the least-squares matrix is rank deficient, and a distributed solve has no SVD: drop the "
            "dependent columns or add regularizing rows, or solve it on one process"
        )
    began, dtype, is_new = time.perf_counter(), request.dtype, not kept.nbytes
    kept.needed_for.add(native(dtype))
    # In FP64 even for float32 data, whose SVD would leave noise above the cutoff.
    work = double(np.result_type(a.dtype, b.dtype))
    b = to_host(b).astype(work, order="C", copy=False)
    factor = partial(kept.factor, a, work, request.trans)
    cutoff = epsilon(dtype) if request.cond is None else request.cond
    if request.problem.is_kept:
        s = factor()[1]
        x, residues, found, values = None, None, _count_above(s, cutoff), None
    else:  # SciPy's drivers form no singular vectors, and so cost less for one solve
        matrix, driver = _on_the_host(a, work), request.scipy.driver
        x, residues, found, values = lstsq(matrix, b.T, cutoff, check_finite=False, lapack_driver=driver)
        s = svdvals(matrix, check_finite=False) if values is None else values  # a pivoted QR has none
    rank, warning = _judge_rank(a, request, s, int(found), work, kept)
    if x is None or rank < found:
        # x = V diag(s)⁺ Uᴴ b
        u, divisors, v = factor()
        y = u.H.multiply(b)[0]
        y[:, :rank] /= divisors[:rank]
        y[:, rank:] = 0
        x = v.multiply(y)[0].T
    seconds = {"factor" if is_new else "refine": time.perf_counter() - began}

    # A tiny x has underflowed only if b over ‖A‖ shows that it can.
    b_sizes = abs(b).max(axis=1)
    is_small = (b_sizes > 0) & (b_sizes / s[0] < np.finfo(dtype).tiny / epsilon(dtype))
    lost = is_out_of_range(abs(x).max(axis=0), dtype, may_vanish=~is_small)
    status = Status.NOT_FINITE if lost.any() else Status.CONVERGED
    attempts = [*earlier, Attempt("fp64", "svd", CPU.name, status, seconds=seconds)]
    accuracy = None
    if request.wants_report:
        matrix = _on_the_host(a if request.trans == "N" else a.H, work)
        accuracy = _assess(matrix, b.T, x, s, rank, lambda: factor()[2], dtype).without(lost)
    warning = lost_columns(dtype) if lost.any() else warning
    values = None if values is None else values.astype(np.finfo(dtype).dtype)
    return Solution(x.T, attempts, accuracy, warning, residues=residues, rank=rank, singular_values=values)


def _judge_rank(
    a: Matrix, request: Request, s: Array, found: int, work: DType, kept: SVD
) -> tuple[int, Warning | None]:
    """Return the rank, and any warning. An SVD in `work` gave the values `s`, and `found` pass the cutoff."""
    rank, noise, rounding = found, _noise(a.shape), max(32, *a.shape) * 2 * U
    if request.cond is None:
        sure = min(found, _count_above(s, noise))
        scaled_rank = kept.find_scaled_rank(a, s, sure, max(rounding, _MARGIN * epsilon(request.dtype)))
        # Noise can pass the cutoff, and would swamp x. A gap above it tells it from small singular values.
        if scaled_rank <= sure == _count_above(s, _GAP * noise):
            rank = sure
        if (ratio := _ratio_used(s, rank)) < rounding:
            return rank, ill_conditioned(ratio)
        if rank < scaled_rank:
            return rank, LinAlgWarning(
                f"The SVD finds rank {rank}, but the matrix has rank {scaled_rank} once its rows and columns "
                "are scaled, so x may be far from the best fit: bring the columns, and the weights of the "
                "rows, to like sizes. Rows of mere rounding errors, as centring leaves, do no harm."
            )
    was_scipys_call = request.problem.is_kept or (
        request.scipy.cond == request.cond and request.scipy.dtype == work
    )
    if (theirs := found if was_scipys_call else kept.find_scipys_rank(a, request)) == rank:
        return rank, None
    return rank, LinAlgWarning(
        f"The matrix is found to have rank {rank}, where SciPy's SVD in {request.scipy.dtype or work} finds "
        f"{theirs}: a singular value is at the level of rounding. Pass lstsq a cond above or below it."
    )


def _ratio_used(s: Array, rank: int) -> float:
    """Return the smallest singular value that is used, over the largest."""
    return float(s[rank - 1] / s[0]) if rank else 1.0


def _normalized(v: Array, sizes: Array) -> Array:
    """Return `v` over the powers of two near `sizes`. A complex division by a tiny size would overflow."""
    return ldexp(CPU.xp, v, -np.frexp(sizes)[1])


def _assess(
    a: Array, b: Array, x: Array, s: Array, rank: int, find_v: Callable[[], Matrix], dtype: DType
) -> Accuracy:
    """The errors are normwise here, and those of the problem whose small singular values are dropped."""
    sizes = abs(b).max(axis=0)
    norm, ratio = s[0] or 1.0, _ratio_used(s, rank)
    r = _normalized(b - a @ x, sizes)
    r_size = np.linalg.norm(r, axis=0)
    x_size = np.linalg.norm(_normalized(x * norm, sizes), axis=0)
    # The backward error is ‖Aᴴ r‖ / (‖A‖ (‖r‖ + ‖A‖ ‖x‖)).
    direction = a.conj().T @ r
    if s[rank:].max(initial=0) > 2 * U * norm:  # r need not be orthogonal to what was dropped
        direction = _on_the_host(find_v().H, a.dtype)[:rank] @ direction
    gradient = np.linalg.norm(abs(direction) / norm, axis=0)
    backward = np.where(gradient == 0, 0, gradient / (r_size + x_size))
    # The forward error is at most about 2u κ (2 + κ ‖r‖ / (‖A‖ ‖x‖)).
    sensitivity = 2 + np.where(x_size == 0, 0, r_size / x_size / ratio)
    forward = np.where(sizes == 0, 0, 2 * U / ratio * sensitivity + epsilon(dtype))
    return Accuracy(float(s[-1] / norm), backward, forward)
