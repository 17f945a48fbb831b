"""LU and Cholesky on one GPU whose factors exist only in FP16, which takes 2n² bytes.

Each entry is rounded to FP16 as it is made, so the operands of the products are the factors themselves.
In Crout's order, each block column and block row is formed from A and the factors so far:

    [A11; A21] ← P [A11; A21] − [L10; L20] U01    and, once its pivots are known,    A12 ← P A12 − L10 U02.

The steps of windowed.py then factor them. So A is read once, and only one block is ever held in FP32.
The diagonal leaves are not rounded, and the substitutions take their inverses.
"""

import functools
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import PackedB, load_cupy, to_host
from tcsolve.device.cuda.leaf import WINDOW, Kind
from tcsolve.device.cuda.substitution import Sweep, substitute
from tcsolve.device.layout import ALIGNMENT, round_up, spans
from tcsolve.device.operands import Halves
from tcsolve.factors.determinant import Determinant, sign_of_permutation
from tcsolve.factors.method import Defect, Factors, Method, PhaseTimer, first_defect, vector_bytes
from tcsolve.factors.scaling import Scaled
from tcsolve.factors.windowed import Steps, operand_bytes
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.formula import Formula
from tcsolve.precision import FP16

_DEPTH = 8192  # of a real product. Tensor Cores truncate, so a longer sum would err by more than FP16 rounds.


class RefutedWindowsError(Exception):
    """The pivots need a tournament, and that needs a work matrix."""


def scratch_bytes(method: Method, a: Matrix) -> int:
    """Return the most that is needed beside the FP16 words, to factor or to solve."""
    n, (block, leaf, *_) = a.shape[0], method.blocking
    blocks = 3 if a.dtype.kind == "c" else 1  # a packed complex operand has two rows for each
    itemsize = FP16.work_dtype(a.dtype).itemsize
    to_factor = operand_bytes(method, a) + (blocks * block * (n + WINDOW) + leaf * n) * itemsize
    return max(to_factor, vector_bytes(a) + 2 * leaf * n * itemsize)  # the latter has the leaves' inverses


def factor_in_16_bits(method: Method, a: Scaled, kind: Kind, timer: PhaseTimer) -> "CompactFactors":
    # Pivots gather rows of A, which is fastest if they are contiguous.
    of_adjoint = kind != "CHOLESKY" and not a.matrix.is_by_rows
    with closing(_Crout(method, a.H if of_adjoint else a, kind)) as steps:
        for block in spans(0, a.matrix.shape[0], method.blocking.block):
            top = steps.make_column(block, timer)
            if kind != "CHOLESKY":
                steps.make_row(block, top, timer)
            steps.fetch_peaks()
            if not steps.confirm(-1):
                raise RefutedWindowsError
            timer.observer.advance(block.stop - block.start)
    assert steps.halves is not None
    halves, leaves, order = steps.halves, steps.leaves, None if kind == "CHOLESKY" else steps.order
    del steps, top  # the inverses take their place
    return CompactFactors(method, halves, leaves, order, of_adjoint)


class _Crout(Steps):
    def __init__(self, method: Method, a: Scaled, kind: Kind) -> None:
        matrix, xp = a.matrix, method.device.xp
        n, dtype = matrix.shape[0], FP16.work_dtype(matrix.dtype)
        super().__init__(method, n, dtype, kind)
        self._a = a
        self._formula = matrix.formula or Formula.of_array(matrix.local, matrix.part, matrix.device)
        # It holds a block column. The block row then takes the place of all but the top block.
        self._buffer = xp.empty(round_up(self._block, ALIGNMENT) * (self._padded + self._overhang), dtype)
        # In a matrix whose leading dimension is that of a leaf, the diagonal leaves do not overlap.
        band, strides = xp.empty(n * (self._leaf + 1), dtype), (self._leaf * dtype.itemsize, dtype.itemsize)
        self.leaves: Array = load_cupy().lib.stride_tricks.as_strided(band, (n, n), strides)

    def make_column(self, block: slice, timer: PhaseTimer) -> Array:
        """Make [L11; L21] and U11, and return the top block."""
        width, height = block.stop - block.start, self._height(block)
        with timer.timing("update"):
            column = self._form(0, slice(block.start, self._n), block, block.start)
        with timer.timing("panel"):
            top = column[:height]
            self._factor_top(block, top)
            self._swap_beside(block)
            if block.stop < self._n:
                self._divide(block, top, column[height:], None)
            for leaf in spans(0, width, self._leaf):
                self.leaves[block, block][leaf, leaf] = top[leaf, leaf]
        return top

    def make_row(self, block: slice, top: Array, timer: PhaseTimer) -> None:
        """Make U12."""
        if block.stop < self._n:
            with timer.timing("update"):
                row = self._form(top.size, block, slice(block.stop, self._n), block.start)
            with timer.timing("panel"):
                self._divide(block, top, None, row)

    def _form(self, offset: int, rows: slice, columns: slice, made: int) -> Array:
        """Return (P Â − L U)[rows, columns] for the `made` columns of L, with padding, in the buffer."""
        a, device, words = self._a, self._device, self._words
        assert words is not None
        m, n = rows.stop - rows.start, columns.stop - columns.start
        c = self._buffer[offset : offset + m * round_up(n, ALIGNMENT)].reshape(m, -1)
        order = self.order[rows]
        given = Matrix.single(self._formula[to_host(order).astype(int), columns], device)
        given = replace(given, conjugated=a.matrix.conjugated)
        given.scale_into(c[:, :n], a.rows.factors[order], a.columns.factors[columns])
        for terms in spans(0, made, self._block if c.dtype.kind == "c" else _DEPTH):
            padded = slice(columns.start, columns.start + c.shape[1])
            u = words[columns, terms].T if self._kind == "CHOLESKY" else words[terms, padded]
            device.update(c[:, : u.shape[1]], words[rows, terms], self._as_operand(u), FP16)
        return c

    def _as_operand(self, u: Array) -> PackedB:
        """Return rows of U as an operand B. For Cholesky, `u` holds their conjugates."""
        if self._dtype.kind != "c":
            return PackedB(u, self._scalars)
        data = self._device.blank_b(len(u), u.shape[1], self._dtype, FP16).data
        _interleave()(u, np.uint32((self._kind == "CHOLESKY") << 31), data[::2], data[1::2])
        return PackedB(data, self._scalars)


@functools.cache
def _interleave() -> Any:
    """Return a kernel that turns a pair of FP16 words (re, im) into z and i z, after flipping some signs."""
    body = "z = word ^ signs; turned = z << 16 | (z >> 16 ^ 0x8000)"
    return load_cupy().ElementwiseKernel(
        "uint32 word, uint32 signs", "uint32 z, uint32 turned", body, "times_i"
    )


class CompactFactors(Factors):
    """P, L and U of Â or, with `of_adjoint`, of Âᴴ. Without an `order`, they are Cholesky's L and Lᴴ."""

    def __init__(
        self, method: Method, halves: Halves, leaves: Array, order: Array | None, of_adjoint: bool
    ) -> None:
        self._order, self._of_adjoint = order, of_adjoint
        self._pivots = to_host(leaves.diagonal().copy())

        def prepare(lower: bool, unit: bool) -> Sweep:
            inverses = method.device.invert(leaves, min(method.blocking.leaf, len(leaves)), lower, unit)
            return Sweep(halves.words, halves.below if lower else halves.above, inverses, lower, False)

        self._l = prepare(lower=True, unit=order is not None)
        self._u = self._l._replace(adjoint=True) if order is None else prepare(lower=False, unit=False)
        self.nbytes = halves.words.nbytes + self._l.inverses.nbytes * (1 if order is None else 2)

    def solve(self, b: Array, adjoint: bool) -> Array:
        if adjoint == self._of_adjoint or self._order is None:
            # x = U⁻¹ L⁻¹ P b
            return substitute(self._l, self._u, b, self._order, None)
        # x = Pᵀ L⁻ᴴ U⁻ᴴ b
        return substitute(
            self._u._replace(adjoint=True), self._l._replace(adjoint=True), b, None, self._order
        )

    def find_defect(self) -> Defect | None:
        return first_defect(self._pivots)

    def determinant(self) -> Determinant:
        if self._order is None:
            # Π lᵢᵢ²
            return Determinant.of(self._pivots.real, self._pivots.real)
        # det P · Π uᵢᵢ
        sign = sign_of_permutation(to_host(self._order))
        return Determinant.of(self._pivots.conj() if self._of_adjoint else self._pivots, np.array([sign]))
