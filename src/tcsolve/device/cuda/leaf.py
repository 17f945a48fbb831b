"""Launch the kernels for a leaf: factor its diagonal block, solve for L21 and U12, and interchange rows."""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.launch import C_TYPES, THREADS, address, fields, view
from tcsolve.device.layout import ceil_div
from tcsolve.precision import FP32, Precision, max_pivot_ratio

Kind = Literal["PIVOTED", "UNPIVOTED", "CHOLESKY"]
# These constants must match those of window.cu and divide.cu.
WINDOW = 256  # the pivots of a leaf are sought among this many rows
WIDEST_LEAF = 128  # columns of real entries
_WINDOW_THREADS, _VECTORS, _MOST_TARGETS = 512, 64, 5
_TARGET, _SIDE = struct.Struct("6q4id"), struct.Struct("10q2i3f2q")
_PLAIN, _HALF, _BRAIN = range(3)


def widest(dtype: DType) -> int:
    """Return the widest leaf that the kernels can factor: 128 real or 64 complex columns."""
    return WIDEST_LEAF // 2 if dtype.kind == "c" else WIDEST_LEAF


def factor_window(a: Array, kind: Kind, span: slice, pivots: Array | None = None) -> None:
    """Factor the diagonal leaf `span` of `a`. LU needs a row-major matrix; Cholesky uses the lower triangle.

    With pivoting, each row of L11 and U11 overwrites the row from which its pivot came.
    `pivots[span]` receives the interchanges that move those rows to the diagonal.
    """
    kernel = launch.kernel("window", f"factor_window<{C_TYPES[a.dtype.char]}, {kind}>", launch.index_of(a))
    kernel((1,), (_WINDOW_THREADS,), (view(a), span.start, span.stop - span.start, address(pivots)))


class Target(NamedTuple):
    """An array that receives the results of a `Division`, with one row for each vector.

    In a packed format the results are multiplied by `scale` and laid out as an operand A, or B if `is_b`.
    The parts of an entry lie `apart` entries from each other. With `by_leaves`, all parts of one leaf
    precede those of the next leaf, and `apart` is the width of a leaf.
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
        turn = entry if self.is_b and parts and self.array.itemsize == 4 else 0  # from a complex row to i·row
        entry += turn
        strides = vector, entry, entry * max(0, parts - 1) * self.by_leaves, entry * self.apart, turn
        encoding = _PLAIN if not parts else _BRAIN if self.precision.name == "bf16" else _HALF
        low_part = int(self.is_b) if parts > 1 else -1
        return _TARGET.pack(data, *strides, encoding, parts, low_part, self.conjugate, self.scale)


class Side(NamedTuple):
    """The triangular solve x ← x T⁻¹, where T is the upper triangle of `t` or its conjugate.

    If `bits` is nonzero, each result is rounded to that many bits, with gradual underflow below `least`.
    The results are also written to the `targets`, and `peak` is raised to their largest magnitude.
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
        rounding = coarseness, self.least, max_pivot_ratio(self.bits, self.conjugate)
        options = self.unit, self.conjugate, *rounding, address(self.peak), len(targets)
        head = _SIDE.pack(*fields(self.x), *fields(self.t), *options)
        return head + b"".join(targets).ljust(_MOST_TARGETS * _TARGET.size, b"\0")


class Division:
    """One or two triangular solves that advance a leaf at a time. Their arrays must outlive the calls."""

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
