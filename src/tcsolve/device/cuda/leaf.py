"""Launch the kernels of window.cu and divide.cu: a diagonal leaf, and the entries below and beside it."""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.launch import C_TYPES, THREADS, address, fields, view
from tcsolve.device.layout import ceil_div
from tcsolve.precision import FP32, Precision, most_spread

Kind = Literal["PIVOTED", "UNPIVOTED", "CHOLESKY"]
# These are the constants of the kernels.
WINDOW = 256  # rows, among which the pivots of a leaf are found
WIDEST_LEAF = 128  # real columns
_WINDOW_THREADS, _VECTORS, _MOST_TARGETS = 512, 64, 5
_TARGET, _SIDE = struct.Struct("6q4id"), struct.Struct("10q2i3f2q")
_PLAIN, _HALF, _BRAIN = range(3)


def widest(dtype: DType) -> int:
    """Return how many columns of FP32 factors the kernels take at once: 128, or 64 complex ones."""
    return WIDEST_LEAF // 2 if dtype.kind == "c" else WIDEST_LEAF


def factor_window(a: Array, kind: Kind, span: slice, pivots: Array | None = None) -> None:
    """Factor the diagonal leaf `span` of `a`. LU needs a row-major matrix; Cholesky takes the lower triangle.

    With a search, the rows of the leaf end up where its pivots were, and `pivots[span]` gets the swaps that
    bring them to the diagonal.
    """
    kernel = launch.kernel("window", f"factor_window<{C_TYPES[a.dtype.char]}, {kind}>", launch.index_of(a))
    kernel((1,), (_WINDOW_THREADS,), (view(a), span.start, span.stop - span.start, address(pivots)))


class Target(NamedTuple):
    """An array that receives the results of a division, with a row for each vector.

    With a format that is packed, it gets them times `scale`, as `operands` lays out an A or a B.
    The parts of an entry lie `apart` entries from each other. That is the width of a leaf if the array
    goes `by_leaves`, with all parts of one leaf before the next.
    """

    array: Array
    precision: Precision = FP32
    scale: float = 1.0
    is_b: bool = False
    apart: int = 0
    by_leaves: bool = False
    conjugate: bool = False

    def pack(self) -> bytes:
        data, _, _, vector, entry = fields(self.array)
        parts = self.precision.parts
        turn = entry if self.is_b and parts and self.array.itemsize == 4 else 0  # a complex word
        entry += turn
        strides = vector, entry, entry * max(0, parts - 1) * self.by_leaves, entry * self.apart, turn
        encoding = _PLAIN if not parts else _BRAIN if self.precision.name == "bf16" else _HALF
        low_part = int(self.is_b) if parts > 1 else -1
        return _TARGET.pack(data, *strides, encoding, parts, low_part, self.conjugate, self.scale)


class Side(NamedTuple):
    """The rows of `x`, which are to be divided by the upper triangle of `t` or by its conjugate.

    Each result is rounded to so many `bits`, if any, with a constant spacing below `least`. It overwrites
    its entry of `x`, and goes to the `targets` too. `peak` rises to the largest size of a result.
    """

    x: Array
    t: Array
    unit: bool = False
    conjugate: bool = False
    bits: int = 0
    least: float = 0.0
    peak: Array | None = None
    targets: Sequence[Target] = ()

    def pack(self) -> bytes:
        targets = [target.pack() for target in (Target(self.x), *self.targets)]
        coarseness = 1.5 * 2.0 ** (24 - self.bits) if self.bits else 0.0
        rounding = coarseness, self.least, most_spread(self.bits, self.conjugate)
        options = self.unit, self.conjugate, *rounding, address(self.peak), len(targets)
        head = _SIDE.pack(*fields(self.x), *fields(self.t), *options)
        return head + b"".join(targets).ljust(_MOST_TARGETS * _TARGET.size, b"\0")


class Division:
    """One or two sides, which are divided a leaf at a time. Their arrays have to outlive the calls."""

    def __init__(self, *sides: Side) -> None:
        x = sides[0].x
        self._kernel = launch.kernel("divide", f"divide<{C_TYPES[x.dtype.char]}>", launch.index_of(x))
        self._sides, self._vectors = len(sides), max(len(side.x) for side in sides)
        self._packed = launch.by_value(sides[0].pack() + sides[-1].pack())

    def divide(self, span: slice, skipped: int = 0) -> None:
        """x[skipped:, span] ← x[skipped:, span] t[span, span]⁻¹"""
        if skipped < self._vectors:
            grid = ceil_div(self._vectors - skipped, _VECTORS), self._sides
            self._kernel(grid, (THREADS,), (self._packed, span.start, span.stop - span.start, skipped))


def swap_rows(matrices: Sequence[Array], pivots: Array, span: slice) -> None:
    """For each i in `span`, swap rows i and pivots[i] ≥ i of up to four row-major matrices."""
    words = [a.view(np.uint32) for a in matrices if a.size]
    if words and span.start < span.stop:
        grid = min(ceil_div(max(a.shape[1] for a in words), launch.WARP), launch.ENOUGH_BLOCKS), len(words)
        views = b"".join(view(a).tobytes() for a in words).ljust(4 * view(None).itemsize, b"\0")
        swap = launch.kernel("swap", "swap_rows<unsigned>", launch.index_of(pivots))
        swap(
            grid,
            (launch.WARP, THREADS // launch.WARP),
            (launch.by_value(views), pivots, span.start, span.stop),
        )
