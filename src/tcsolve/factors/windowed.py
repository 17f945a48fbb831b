"""LU and Cholesky on one GPU below FP64, with the pivots of each leaf from a window of the next 256 rows.

    [A11 A12]    1. Factor the top block A11, leaf by leaf. This is the only chain of short kernels.
    [A21 A22]    2. Give its row swaps to the other columns, and make L21 and U12 together.
                 3. Update A22, beginning with the next top block.

The last windows of a top block reach below it, so that block has some more rows than columns: its overhang.
The kernel that makes L21 and U12 also writes them as the operands of the updates, with fixed scales.
Both the pivots and the scales are guesses, which the largest |l| and |u| confirm or refute.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import PackedB, load_cupy
from tcsolve.device.cuda import leaf as kernels
from tcsolve.device.cuda.leaf import WINDOW, Division, Kind, Side, Target
from tcsolve.device.layout import ALIGNMENT, is_row_major, round_up, spans
from tcsolve.device.operands import WORDS, Halves
from tcsolve.factors.method import Method, PhaseTimer
from tcsolve.factors.scaling import ROW_MULTIPLE
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import FP16

MOST_WINDOWED_MULTIPLIER = 16.0  # dense matrices stay below 5, and FP16 operands hold up to 64
CHOLESKY_STRIPS = 16  # across the matrix in Cholesky's update: more would waste fewer flops, in more calls
_GROUP = 1024  # columns, which bounds both the passes over a block and the depth of its narrow products
_HALF = np.finfo(np.float16)


class Windowed(NamedTuple):
    order: Array  # row i of L U is row order[i] of the matrix
    halves: Halves | None


class _Operands(NamedTuple):
    """Some rows of L and columns of U, across one block."""

    left: Array
    right: PackedB


def most_growth(n: int) -> float:
    """The largest entry of U with which guessed pivots stand. A random matrix stays well under it.

    Multipliers above 1 can compound from panel to panel, as in a periodic band. Then we factor again.
    """
    return float(2 * n ** (2 / 3))


def operand_bytes(method: Method, a: Matrix) -> int:
    """Return the size of the operands: those of a top block, and one or two sets of L21 and U12."""
    n, parts = a.shape[0], method.precision.parts
    block, itemsize = min(method.blocking.block, n), method.precision.work_dtype(a.dtype).itemsize
    lines = min(block + WINDOW, n) + (n - block) * (2 if parts > 1 else 1)
    each = parts * itemsize // 2 * (3 if a.dtype.kind == "c" else 2) if parts else 2 * itemsize
    return int(lines * block * each)


def factor_in_windows(method: Method, work: Matrix, kind: Kind, timer: PhaseTimer) -> Windowed | None:
    """Factor `work` in place. If a guess proves wrong, return None, and `work` is spoilt."""
    with closing(_Steps(method, work.local, kind)) as steps:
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


class _Steps:
    """The arrays of one factorization. Cholesky makes L or Lᴴ, whichever lets the matrix be row-major."""

    def __init__(self, method: Method, work: Array, kind: Kind) -> None:
        self._device, self._precision, self._kind = method.device, method.precision, kind
        self._work, self._n, self._leaf = work, len(work), method.blocking.leaf
        self._group = round_up(_GROUP, self._leaf)
        self._makes_l = is_row_major(work)
        self._makes_u = kind != "CHOLESKY" or not self._makes_l
        self._overhang = WINDOW - self._leaf if kind == "PIVOTED" else 0
        device, n, block = self._device, self._n, min(method.blocking.block, len(work))

        # Updates and swaps run on into the rows' padding, which keeps products aligned at any order.
        by_rows, padded = work if self._makes_l else work.T, round_up(n, ALIGNMENT)
        self._a = load_cupy().lib.stride_tricks.as_strided(by_rows, (n, padded), by_rows.strides)
        self.order = device.xp.arange(n, dtype=np.int32)
        self._pivots = device.xp.empty(block, np.int32)
        self._peaks = device.xp.zeros(2, np.float32)
        self._copies: list[tuple[Array, Any]] = []  # of those on the host, each with the event of its arrival

        # The scales put the largest entries that `confirm` lets pass just inside FP16's range.
        self._l_scale = self._u_scale = self._precision.left_scale
        self._is_in_fp16 = self._l_scale != 1
        if self._is_in_fp16 and kind != "CHOLESKY":
            self._u_scale = 2.0 ** math.floor(math.log2(float(_HALF.max) / most_growth(n)))
        scalars = device.to_device(np.array([-1 / (self._l_scale * self._u_scale), 1], np.float32))

        def blank(rows: int, columns: int) -> _Operands:
            right = device.blank_b(block, columns, work.dtype, self._precision)._replace(scalars=scalars)
            return _Operands(device.blank_a(rows, block, work.dtype, self._precision), right)

        # A product inside a block takes some of its leaves, so those operands hold one leaf after another.
        # The update of A22 wants the small parts of all leaves first, since Tensor Cores truncate their sums.
        self._top = blank(min(block + self._overhang, n), round_up(block, ALIGNMENT))
        self._inner = self._outer = blank(n - block, padded - block if n > block else 0)
        if self._precision.parts > 1:
            self._outer = blank(len(self._inner.left), self._inner.right.data.shape[1])
        self._block = block

        self._words = self.halves = None
        if method.blocking.keeps_halves:
            self._words = device.empty((n, padded), WORDS[work.dtype.char], ROW_MULTIPLE)
            words = self._words[:, :n]
            self.halves = Halves(words if self._makes_l else words.T, self._l_scale, self._u_scale)

    # ---- 1. The top block

    def factor_top(self, block: slice) -> None:
        start, width, height = block.start, block.stop - block.start, self._height(block)
        across = slice(start, start + round_up(width, ALIGNMENT))
        a = self._a[start : start + height, across]
        diagonal = self._work[start : start + height, block]
        division = self._prepare_division(block, slice(0, height), slice(0, width), [self._top])
        left, right = self._top.left[:height], self._top.right.columns(slice(a.shape[1]))
        # Each leaf updates the columns of its group at once. Those beyond wait for the whole group.
        for group in spans(0, width, self._group):
            beyond = slice(round_up(group.stop, ALIGNMENT), None)
            for leaf in spans(group.start, group.stop, self._leaf):
                # P A11 = L11 U11, for the rows of a window
                kernels.factor_window(diagonal, self._kind, leaf, self._pivots)
                if self._kind == "PIVOTED":
                    words = [] if self._words is None else [self._words[start:, start : start + leaf.start]]
                    kernels.swap_rows(
                        [a, left[:, self._terms(slice(0, leaf.start))], *words], self._pivots, leaf
                    )
                if self._makes_u:  # the pivot rows cannot wait
                    self._subtract(
                        a[leaf, beyond], left[leaf], right.columns(beyond), slice(group.start, leaf.start)
                    )
                # L21 = A21 U11⁻¹ and U12 = L11⁻¹ A12
                division.divide(leaf, skipped=leaf.stop)
                # A22 ← A22 − L21 U12
                if leaf.stop < group.stop:
                    near = slice(leaf.stop, beyond.start)
                    self._subtract(a[leaf.stop :, near], left[leaf.stop :], right.columns(near), leaf)
            self._subtract(a[group.stop :, beyond], left[group.stop :], right.columns(beyond), group)

    def _height(self, block: slice) -> int:
        return int(min(block.stop + self._overhang, self._n) - block.start)

    # ---- 2. The entries below and beside it

    def divide(self, block: slice) -> None:
        start, stop, width, height = block.start, block.stop, block.stop - block.start, self._height(block)
        if self._kind == "PIVOTED":
            sides = [
                self._a[start:, :start],
                self._a[start:, round_up(stop, ALIGNMENT) :],
                self.order[start:, None],
            ]
            words = [] if self._words is None else [self._words[start:, :start]]
            kernels.swap_rows([*sides, *words], self._pivots, slice(0, width))
        if stop == self._n:
            return
        a, size, overhang = self._a[start:, start:], self._n - start, height - width
        operands = [self._inner] if self._outer is self._inner else [self._inner, self._outer]
        operands = [_Operands(left[overhang:], right) for left, right in operands]
        division = self._prepare_division(block, slice(height, size), slice(width, size), operands)
        l21, u12 = operands[0].left[: size - height], operands[0].right.columns(slice(a.shape[1] - width))

        def catch_up(coming: slice, made: slice) -> None:
            if self._makes_l:
                self._subtract(a[height:, coming], l21, self._top.right.columns(coming), made)
            if self._makes_u:
                self._subtract(a[coming, width:], self._top.left[coming], u12, made)

        # Looking left, an entry is updated twice: by the groups before its own, and by the leaves of that.
        for group in spans(0, width, self._group):
            catch_up(group, slice(0, group.start))
            for leaf in spans(group.start, group.stop, self._leaf):
                catch_up(leaf, slice(group.start, leaf.start))
                # L21 = A21 U11⁻¹ and U12 = L11⁻¹ A12
                division.divide(leaf)
        if overhang:  # its rows of L21 were made with the top block
            self._outer.left[:overhang] = self._device.pack_a(a[width:height, :width], self._precision)

    def _prepare_division(
        self, block: slice, below: slice, beside: slice, operands: Sequence[_Operands]
    ) -> Division:
        """Describe some rows of L and columns of U, which are counted from the diagonal of `block`."""
        start, precision, is_cholesky = block.start, self._precision, self._kind == "CHOLESKY"
        a, width = self._a[start:, start:], block.stop - block.start
        lefts, rights = [], []
        for number, (left, right) in enumerate(operands):
            layout = (self._block, False) if number else (self._leaf, True)
            lefts.append(Target(left, precision, self._l_scale, False, *layout))
            rights.append(Target(right.data.T, precision, self._u_scale, True, *layout))

        def side(is_u: bool, vectors: slice, own: list[Target], other: list[Target]) -> Side:
            def orient(array: Array) -> Array:
                return (array.T if is_u else array)[vectors, :width]

            targets, scale = list(own), own[0].scale
            if is_cholesky:  # U = Lᴴ
                targets += [target._replace(conjugate=True) for target in other]
            if self._words is not None:
                targets.append(Target(orient(self._words[start:, start:]), FP16, scale))
            t = a.T if is_u != is_cholesky else a
            least = float(_HALF.smallest_normal) / scale if self._is_in_fp16 else 0.0
            rounding = precision.bits, least, self._peaks[int(is_u) :]
            return Side(orient(a), t, is_u and not is_cholesky, is_cholesky, *rounding, targets)

        sides = [side(False, below, lefts, rights)] if self._makes_l else []
        return Division(*sides, *([side(True, beside, rights, lefts)] if self._makes_u else []))

    def fetch_peaks(self) -> None:
        """Begin to copy the largest |l| and |u| so far. Cholesky has guessed nothing, and needs none."""
        if self._kind != "CHOLESKY":
            peaks = self._device.to_host(self._peaks, wait=False)
            self._copies.append((peaks, load_cupy().cuda.get_current_stream().record()))

    def confirm(self, number: int) -> bool:
        """Wait for the peaks up to the block of this number, and return whether the guesses stand."""
        if not self._copies:
            return True
        peaks, arrival = self._copies[number]
        arrival.synchronize()
        return bool(peaks[0] <= MOST_WINDOWED_MULTIPLIER and peaks[1] <= most_growth(self._n))

    def close(self) -> None:
        """Pinned memory must not return to its pool while a copy into it is on its way."""
        self.confirm(-1)

    # ---- 3. The update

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

    def _terms(self, entries: slice) -> slice:
        parts = max(1, self._precision.parts)
        return slice(parts * entries.start, parts * entries.stop)

    def _subtract(self, c: Array, left: Array, right: PackedB, entries: slice) -> None:
        """c ← c − left · right, with only some whole leaves of those operands."""
        terms = self._terms(entries)
        self._device.update(c, left[:, terms], right.rows(terms, left.shape[1]), self._precision)
