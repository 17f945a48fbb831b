"""The windowed LU and Cholesky of an FP32 work matrix, in place.

After the two steps of windowed.py, a third updates all of A22, beginning with the next top block.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tcsolve.arrays import Array
from tcsolve.device import load_cupy
from tcsolve.device.cuda.leaf import Kind
from tcsolve.device.layout import ALIGNMENT, is_row_major, round_up, spans
from tcsolve.device.operands import Halves
from tcsolve.factors.method import Method, PhaseTimer
from tcsolve.factors.windowed import Steps
from tcsolve.matrix.dense import Matrix

CHOLESKY_STRIPS = 16  # across the matrix in Cholesky's update: more would waste fewer flops, in more calls


class Windowed(NamedTuple):
    order: Array  # row i of L U is row order[i] of the matrix
    halves: Halves | None


def factor_in_windows(method: Method, work: Matrix, kind: Kind, timer: PhaseTimer) -> Windowed | None:
    """Factor `work` in place. If a guess proves wrong, return None, and `work` is spoilt."""
    with closing(_RightLooking(method, work.local, kind)) as steps:
        blocks, looks_ahead = spans(0, work.shape[0], method.blocking.block), method.blocking.lookahead
        for number, (block, following) in enumerate(zip(blocks, [*blocks[1:], None], strict=True)):
            with timer.timing("panel"):
                if not (number and looks_ahead):
                    steps.factor_top(block)
                steps.divide(block)
            steps.fetch_peaks()
            timer.observer.advance(block.stop - block.start)
            if following is None:
                break
            with timer.timing("update"):
                top, *others = steps.cut_trailing_matrix(following)
                steps.update(following.start, [top])
                # Most failures come at once. Later blocks are checked one block late, to keep the GPU busy.
                if not steps.confirm(max(0, number - 1)):
                    return None
                update = partial(steps.update, following.start, others)
                if looks_ahead:
                    method.device.overlap(partial(steps.factor_top, following), update)
                else:
                    update()
        return Windowed(steps.order, steps.halves) if steps.confirm(-1) else None


class _RightLooking(Steps):
    """Cholesky makes L or Lᴴ, whichever lets the work matrix be row-major."""

    def __init__(self, method: Method, work: Array, kind: Kind) -> None:
        super().__init__(method, len(work), work.dtype, kind, is_row_major(work))
        by_rows = work if self._makes_l else work.T
        self._a = load_cupy().lib.stride_tricks.as_strided(by_rows, (self._n, self._padded), by_rows.strides)
        # The update of A22 wants the small parts of all leaves first, since Tensor Cores truncate their sums.
        self._outer = self._inner
        if self._precision.parts > 1:
            self._outer = self._blank(len(self._inner.left), self._inner.right.data.shape[1])

    def _cut_top(self, block: slice) -> Array:
        start, width = block.start, round_up(block.stop - block.start, ALIGNMENT)
        top: Array = self._a[start : start + self._height(block), start : start + width]
        return top

    def factor_top(self, block: slice) -> None:
        self._factor_top(block, self._cut_top(block))

    def divide(self, block: slice) -> None:
        a, top, (start, stop) = self._a, self._cut_top(block), (block.start, block.stop)
        self._swap_beside(block, a[start:, :start], a[start:, round_up(stop, ALIGNMENT) :])
        if stop == self._n:
            return
        below = a[start + len(top) :, block] if self._makes_l else None
        more = [] if self._outer is self._inner else [self._outer]
        self._divide(block, top, below, a[block, stop:] if self._makes_u else None, *more)
        if len(overhang := top[stop - start :]):  # its rows of L21 were made with the top block
            self._outer.left[: len(overhang)] = self._device.pack_a(overhang, self._precision)

    def cut_trailing_matrix(self, following: slice) -> list[tuple[slice, slice]]:
        """Return the rows and columns of the next top block, and of the rest of A22 in two parts."""
        height, width = self._height(following), round_up(following.stop - following.start, ALIGNMENT)
        m, n = (size - following.start for size in self._a.shape)
        return [
            (slice(0, height), slice(0, width)),
            (slice(0, height), slice(width, n)),
            (slice(height, m), slice(0, n)),
        ]

    def update(self, corner: int, parts: Sequence[tuple[slice, slice]]) -> None:
        """A22 ← A22 − L21 U12, in some parts of the A22 that begins at the diagonal entry `corner`."""
        a22, (l21, u12) = self._a[corner:, corner:], self._outer
        height = round_up(self._n // CHOLESKY_STRIPS + 1, self._leaf) if self._kind == "CHOLESKY" else self._n
        for rows, columns in parts:
            # Cholesky's strips end at the diagonal, which leaves out half of the flops.
            for strip in spans(rows.start, rows.stop, height):
                first = (
                    columns.start
                    if self._makes_l
                    else max(columns.start, strip.start // ALIGNMENT * ALIGNMENT)
                )
                last = columns.stop if self._makes_u else min(columns.stop, round_up(strip.stop, ALIGNMENT))
                some = slice(first, max(first, last))
                self._device.update(a22[strip, some], l21[strip], u12.columns(some), self._precision)
