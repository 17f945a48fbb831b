"""The steps of LU and Cholesky on one GPU below FP64, with each leaf's pivots from the next 256 rows.

    [A11 A12]    1. Factor the top block A11, leaf by leaf. This is the only chain of short kernels.
    [A21 A22]    2. Give its row swaps to the other columns, and make L21 and U12.

right_looking.py then updates A22 at once. crout.py updates each block only when its turn comes.
The last windows of a top block reach below it, so that block has some more rows than columns: its overhang.
The kernel that makes L21 and U12 also writes them as the operands of the updates, with fixed scales.
Both the pivots and the scales are guesses, which the largest |l| and |u| confirm or refute.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import PackedB, load_cupy
from tcsolve.device.cuda import leaf as kernels
from tcsolve.device.cuda.leaf import WINDOW, Division, Kind, Side, Target
from tcsolve.device.layout import ALIGNMENT, round_up, spans
from tcsolve.device.operands import WORDS, Halves
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import ROW_MULTIPLE
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import FP16

MOST_WINDOWED_MULTIPLIER = 16.0  # dense matrices stay below 5, and FP16 operands hold up to 64
_GROUP = 1024  # columns, which bounds both the passes over a block and the depth of its narrow products
_HALF = np.finfo(np.float16)


class Operands(NamedTuple):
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


class Steps:
    """The operands and the pivots of one factorization. The FP32 blocks are the caller's, and row-major.

    Cholesky makes L if it `makes_l`, and otherwise Lᴴ.
    """

    def __init__(self, method: Method, n: int, dtype: DType, kind: Kind, makes_l: bool = True) -> None:
        self._device, self._precision, self._kind = device, precision, _ = (
            method.device,
            method.precision,
            kind,
        )
        self._n, self._dtype, self._leaf = n, dtype, method.blocking.leaf
        self._block = block = min(method.blocking.block, n)
        self._group = round_up(_GROUP, self._leaf)
        self._makes_l, self._makes_u = makes_l, kind != "CHOLESKY" or not makes_l
        self._overhang = WINDOW - self._leaf if kind == "PIVOTED" else 0
        # Updates and swaps run on into the rows' padding, which keeps products aligned at any order.
        self._padded = round_up(n, ALIGNMENT)
        self.order = device.xp.arange(n, dtype=np.int32)  # row i of L U is row order[i] of the matrix
        self._pivots = device.xp.empty(block, np.int32)
        self._peaks = device.xp.zeros(2, np.float32)
        self._copies: list[tuple[Array, Any]] = []  # of those on the host, each with the event of its arrival

        # The scales put the largest entries that `confirm` lets pass just inside FP16's range.
        self._l_scale = self._u_scale = precision.left_scale
        self._is_in_fp16 = self._l_scale != 1
        if self._is_in_fp16 and kind != "CHOLESKY":
            self._u_scale = 2.0 ** math.floor(math.log2(float(_HALF.max) / most_growth(n)))
        self._scalars = device.to_device(np.array([-1 / (self._l_scale * self._u_scale), 1], np.float32))

        # A product inside a block takes some of its leaves, so these operands hold one leaf after another.
        self._top = self._blank(min(block + self._overhang, n), round_up(block, ALIGNMENT))
        self._inner = self._blank(n - block, self._padded - block if n > block else 0)

        self._words = self.halves = None
        if method.blocking.keeps_halves:
            self._words = device.empty((n, self._padded), WORDS[dtype.char], ROW_MULTIPLE)
            words = self._words[:, :n]
            self.halves = Halves(words if makes_l else words.T, self._l_scale, self._u_scale)

    def _blank(self, rows: int, columns: int) -> Operands:
        device, kind = self._device, (self._dtype, self._precision)
        right = device.blank_b(self._block, columns, *kind)._replace(scalars=self._scalars)
        return Operands(device.blank_a(rows, self._block, *kind), right)

    def _height(self, block: slice) -> int:
        return int(min(block.stop + self._overhang, self._n) - block.start)

    # ---- 1. The top block

    def _factor_top(self, block: slice, a: Array) -> None:
        """Factor `a`, which is the top block with its overhang and its padding."""
        start, width = block.start, block.stop - block.start
        diagonal = a[:, :width] if self._makes_l else a[:, :width].T
        sides = (a[:, :width] if self._makes_l else None), (a[:width, :width] if self._makes_u else None)
        division = self._prepare_division(block, a, *sides, [self._top])
        left, right = self._top.left[: len(a)], self._top.right.columns(slice(a.shape[1]))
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

    # ---- 2. The entries below and beside it

    def _swap_beside(self, block: slice, *matrices: Array) -> None:
        """Give a top block's swaps to `order`, to the FP16 words, and to `matrices` that begin with it."""
        if self._kind == "PIVOTED":
            words = [] if self._words is None else [self._words[block.start :, : block.start]]
            rows = [*matrices, self.order[block.start :, None], *words]
            kernels.swap_rows(rows, self._pivots, slice(0, block.stop - block.start))

    def _divide(
        self, block: slice, top: Array, below: Array | None, beside: Array | None, *more: Operands
    ) -> None:
        """Turn the rows `below` the overhang into L21, and the padded columns `beside` the block into U12.

        They are also packed into `more` operands, which have all small parts before the large ones.
        """
        width, rest = block.stop - block.start, self._n - block.stop
        overhang = len(top) - width
        operands = [Operands(left[overhang:], right) for left, right in (self._inner, *more)]
        unpadded = None if beside is None else beside[:, :rest]
        division = self._prepare_division(block, top, below, unpadded, operands, (len(top), width))
        l21, u12 = (
            operands[0].left[: rest - overhang],
            operands[0].right.columns(slice(self._padded - block.stop)),
        )

        def catch_up(coming: slice, made: slice) -> None:
            if below is not None:
                self._subtract(below[:, coming], l21, self._top.right.columns(coming), made)
            if beside is not None:
                self._subtract(beside[coming], self._top.left[coming], u12, made)

        # Looking left, an entry is updated twice: by the groups before its own, and by the leaves of that.
        for group in spans(0, width, self._group):
            catch_up(group, slice(0, group.start))
            for leaf in spans(group.start, group.stop, self._leaf):
                catch_up(leaf, slice(group.start, leaf.start))
                # L21 = A21 U11⁻¹ and U12 = L11⁻¹ A12
                division.divide(leaf)

    def _prepare_division(
        self,
        block: slice,
        top: Array,
        below: Array | None,
        beside: Array | None,
        operands: Sequence[Operands],
        firsts: tuple[int, int] = (0, 0),
    ) -> Division:
        """Describe some rows of L and columns of U, whose `firsts` count from the diagonal of `block`."""
        precision, is_cholesky = self._precision, self._kind == "CHOLESKY"
        lefts, rights = [], []
        for number, (left, right) in enumerate(operands):
            layout = (self._block, False) if number else (self._leaf, True)
            lefts.append(Target(left, precision, self._l_scale, False, *layout))
            rights.append(Target(right.data.T, precision, self._u_scale, True, *layout))

        def side(is_u: bool, x: Array, own: list[Target], other: list[Target]) -> Side:
            targets, scale = list(own), own[0].scale
            if is_cholesky:  # U = Lᴴ
                targets += [target._replace(conjugate=True) for target in other]
            if self._words is not None:
                words = self._words.T if is_u else self._words
                targets.append(Target(words[block.start + firsts[is_u] :, block], FP16, scale))
            t = top.T if is_u != is_cholesky else top
            least = float(_HALF.smallest_normal) / scale if self._is_in_fp16 else 0.0
            rounding = precision.bits, least, self._peaks[int(is_u) :]
            return Side(x, t, is_u and not is_cholesky, is_cholesky, *rounding, targets)

        sides = [] if below is None else [side(False, below, lefts, rights)]
        return Division(*sides, *([] if beside is None else [side(True, beside.T, rights, lefts)]))

    def _terms(self, entries: slice) -> slice:
        parts = max(1, self._precision.parts)
        return slice(parts * entries.start, parts * entries.stop)

    def _subtract(self, c: Array, left: Array, right: PackedB, entries: slice) -> None:
        """c ← c − left · right, with only some whole leaves of those operands."""
        terms = self._terms(entries)
        self._device.update(c, left[:, terms], right.rows(terms, left.shape[1]), self._precision)

    # ---- The guesses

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
