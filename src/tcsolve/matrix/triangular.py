"""Substitution with a triangle of a matrix, one block of rows at a time."""

from dataclasses import replace
from functools import partial

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.device.cpu.substitution import Substitution
from tcsolve.device.cuda.leaf import WIDEST_LEAF
from tcsolve.device.cuda.substitution import Sweep
from tcsolve.device.layout import is_row_major, spans
from tcsolve.device.operands import Halves
from tcsolve.matrix.dense import SMALL_ORDER, Matrix
from tcsolve.matrix.ring import substitute_in_ring
from tcsolve.precision import is_single

_LEAST_BLOCK, _MOST_BLOCK = 64, 1024  # for few launches, and little room for inverses


def solve_block(n: int) -> int:
    """The order of the diagonal blocks on one process. From n = 512 they hold whole leaves of a GPU."""
    quarter = n // 4 // WIDEST_LEAF * WIDEST_LEAF
    return min(max(_LEAST_BLOCK, quarter), _MOST_BLOCK)


class Triangle:
    """The lower or upper triangle of the leading square of `matrix`.

    With `invert`, the diagonal blocks are inverted once, so that a solve is made of products alone.
    That is less stable than substitution, which suits factors that are refined anyway.
    """

    def __init__(self, matrix: Matrix, lower: bool, unit: bool = False, invert: bool = False) -> None:
        n = matrix.shape[1]
        # Strips are cut along the rows, so a host's column-major square is taken as its transpose.
        is_alone_on_host = matrix.comm.size == 1 and not (matrix.device.is_gpu or invert)
        self._is_flipped = is_alone_on_host and len(matrix.local) == n and not is_row_major(matrix.local)
        if self._is_flipped:
            matrix, lower = replace(matrix, local=matrix.local.T), not lower
        block = matrix.columns.block if matrix.comm.size > 1 else solve_block(n)
        rows, columns = replace(matrix.rows, size=n, block=block), replace(matrix.columns, block=block)
        self._matrix = replace(matrix, local=matrix.local[: rows.count], rows=rows, columns=columns)
        self._lower, self._unit, self._inverted = lower, unit, invert
        self._spans = spans(0, n, block)
        self._is_one_call = is_alone_on_host and n <= SMALL_ORDER
        self._has_short_sums = is_alone_on_host and n > SMALL_ORDER and not is_single(matrix.dtype)
        self._substitutions: dict[bool, Substitution] = {}
        self._diagonal: dict[int, Array] = {}
        if invert and matrix.comm.size == 1:  # all in one call
            self._stack = stack = matrix.device.invert(matrix.local[:n], min(block, n), lower, unit)
            self._diagonal = {span.start: stack[span, : span.stop - span.start] for span in self._spans}
            return
        for span in self._spans:
            if rows.owns(span.start) and columns.owns(span.start):
                t = matrix.local[rows.span(span.start, span.stop), columns.span(span.start, span.stop)]
                self._diagonal[span.start] = matrix.device.invert(t, len(t), lower, unit) if invert else t

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self._diagonal.values()) if self._inverted else 0

    def sweep(self, adjoint: bool, halves: Halves | None) -> Sweep:
        """Describe an inverted triangle on one GPU to the kernel that substitutes."""
        t, scale = self._matrix.local, 1.0
        if halves:
            t, scale = halves.words, halves.below if self._lower else halves.above
        return Sweep(t, scale, self._stack, self._lower, adjoint)

    def solve(self, b: Array, adjoint: bool = False) -> Array:
        """Return T⁻¹ b or T⁻ᴴ b. `b` is overwritten."""
        if adjoint and b.dtype.kind == "c":
            return self._substitute(b.conj(), not self._is_flipped).conj()
        return self._substitute(b, adjoint != self._is_flipped)

    def _substitute(self, b: Array, transpose: bool) -> Array:
        a, device = self._matrix, self._matrix.device
        if self._has_short_sums and len(b) == 1:
            if transpose not in self._substitutions:
                t = a.local.T if transpose else a.local
                self._substitutions[transpose] = Substitution(t, self._lower != transpose, self._unit)
            return self._substitutions[transpose].solve(b[0])[None]
        if self._is_one_call:
            t, lower = a.local.T if transpose else a.local, self._lower != transpose
            if len(b) == 1 and a.is_small_and_whole:
                return CPU.solve_vector(t, b[0], lower, self._unit)[None]
            device.trsm(t, b.T, lower, self._unit)
            return b
        if a.comm.size > 1:
            square = replace(a.H, conjugated=False) if transpose else a
            return substitute_in_ring(square, self._lower != transpose, b, partial(self._divide, transpose))
        # Either way the work is a product with a strip of stored rows:
        # T gathers it before the diagonal block, and Tᵀ scatters it afterwards.
        x = device.xp.empty(b.shape, b.dtype)
        for span in self._spans if self._lower != transpose else reversed(self._spans):
            beside = slice(0, span.start) if self._lower else slice(span.stop, a.shape[1])
            strip = a.local[span, beside]
            if strip.size and not transpose:  # bᵢ ← bᵢ − Σⱼ Tᵢⱼ xⱼ
                device.multiply(strip, x[:, beside], b[:, span], -1)
            self._divide(transpose, span.start, b[:, span], x[:, span])
            if strip.size and transpose:  # bⱼ ← bⱼ − Tᵢⱼᵀ xᵢ
                device.multiply(strip.T, x[:, span], b[:, beside], -1)
        return x

    def _divide(self, transpose: bool, start: int, b: Array, out: Array) -> None:
        """xᵢ = Tᵢᵢ⁻¹ bᵢ, for the block that begins at `start`."""
        t = self._diagonal[start].T if transpose else self._diagonal[start]
        if self._inverted:
            self._matrix.device.multiply(t, b, out)
        else:
            out[...] = b
            self._matrix.device.trsm(t, out.T, self._lower != transpose, self._unit)
