"""Equilibration by powers of two, which changes no digit. The scaled matrix Â = R A C is never stored."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.matrix.dense import SMALL_ORDER, Matrix
from tcsolve.matrix.structure import WHOLE
from tcsolve.precision import FP32, TINY, Precision

ROW_MULTIPLE = 64  # of a work matrix's leading dimension, as Tensor Cores like it
SAMPLE = 128  # rows
_ALIKE = 3  # the largest ratio of the sizes of such rows
_HEADROOM = 1.5  # by which a later row may exceed those of the sample
_HARMLESS_EXPONENT = 32  # an overall scale up to this power of two cannot take a product out of range


class Scales:
    """The scales 2^exponents of the rows or of the columns.

    `maxima` holds the largest entry of each of those rows or columns of Â, or a lower bound.
    """

    def __init__(self, device: Device, exponents: Array, maxima: Array) -> None:
        self.on_host = exponents.astype(np.int32)
        self.least, self.most = int(exponents.min()), int(exponents.max())
        self.exponents = device.to_device(self.on_host)
        self.factors = device.to_device(np.ldexp(1.0, exponents))
        self.maxima = device.to_device(maxima)

    def apply(self, x: Array) -> Array:
        """Scale the entries of each vector. The result may be `x` itself."""
        scaled: Array = x * self.factors if self.least or self.most else x
        return scaled

    @property
    def spread(self) -> int:
        """The binary logarithm of the largest scale over the smallest."""
        return self.most - self.least


@dataclass(frozen=True, eq=False)
class Scaled:
    """Â = R A C, as an operator on blocks of vectors."""

    matrix: Matrix
    rows: Scales
    columns: Scales
    drafts: list[Matrix] = field(default_factory=list)  # the work matrix, if the first pass over A made it

    def take_draft(self) -> Matrix | None:
        """It serves once, since it is factored in place."""
        return self.drafts.pop() if self.drafts else None

    @cached_property
    def H(self) -> "Scaled":
        return Scaled(self.matrix.H, self.columns, self.rows)

    def multiply(self, x: Array) -> Array:
        """Return Â x."""
        y = self.matrix.multiply(self.columns.apply(x))[0]
        y *= self.rows.factors
        return y

    def multiply_with_magnitude(self, x: Array) -> tuple[Array, Array]:
        """Return Â x and |Â||x|, from one read of A."""
        y, magnitude = self.matrix.multiply(self.columns.apply(x), magnitude=True)
        y *= self.rows.factors
        return y, magnitude * self.rows.factors

    def multiply_exactly(self, x: Array) -> tuple[Array, Array]:
        high, low = self.matrix.multiply_exactly(x, self.columns.factors)
        return high * self.rows.factors, low * self.rows.factors

    def rounded(self, precision: Precision, block: int, by_rows: bool = True, lower: bool = False) -> Matrix:
        """Return a copy of Â, to be factored in place in `precision`. `block` applies on one process."""
        work = blank_work(self.matrix, precision, block, by_rows)
        self.matrix.scale_into(work.local, self.rows.factors, self.columns.factors, lower)
        return work

    def moduli(self) -> Matrix:
        """Return |Â| in FP32, on the host."""
        copy = self.rounded(FP32, 1, self.matrix.is_by_rows)
        in_place = None if copy.dtype.kind == "c" else copy.local
        return replace(copy, local=np.abs(copy.local, out=in_place))


def blank_work(a: Matrix, precision: Precision, block: int, by_rows: bool) -> Matrix:
    """Return room for factors of `a`. `block` applies on one process."""
    m, n = a.local.shape
    multiple = ROW_MULTIPLE if a.device.is_gpu or max(m, n) > SMALL_ORDER else 1
    empty = partial(a.device.empty, dtype=precision.work_dtype(a.dtype), multiple=multiple)
    local = empty((m, n)) if by_rows else empty((n, m)).T
    if a.comm.size == 1:
        return Matrix.single(local, a.device, block)
    return replace(a, local=local, conjugated=False)


def exponents_for(maxima: Array) -> Array:
    """Return the powers of two that bring `maxima` into [½, 1), as far as FP64 holds them."""
    exponents: Array = -np.frexp(maxima)[1]
    return exponents.clip(max=np.finfo(float).maxexp - 1)


def _balanced(a: Matrix, rows: Array, columns: Array, row_max: Array, column_max: Array) -> Scaled:
    # R and C share the overall scale, so that A (C x) stays in range for entries like 1e±308.
    shift = int(rows.max() + rows.min() - columns.max() - columns.min()) // 4
    if abs(shift) <= _HARMLESS_EXPONENT:
        shift = 0
    return Scaled(a, Scales(a.device, rows - shift, row_max), Scales(a.device, columns + shift, column_max))


def row_exponents(row_maxima: Array, has_headroom: bool) -> Array:
    """Rows of about one size share a scale, since a chance factor of two would mislead the pivot search.

    With headroom, the first rows mostly settle that scale, so that it is known before the rest are read.
    """
    rows = exponents_for(row_maxima)
    if row_maxima.max() / _ALIKE <= row_maxima.min():
        expected = _HEADROOM * row_maxima[:SAMPLE].max(keepdims=True)
        rows[:] = min(rows.min(), exponents_for(expected)[0]) if has_headroom else rows.min()
    return rows


def is_sampled(a: Matrix) -> bool:
    """Whether the first rows of A are a small part of it, and at hand."""
    return a.comm.size == 1 and a.shape[0] >= 4 * SAMPLE


def equilibrate(a: Matrix, row_maxima: Array, diagonal: Array) -> Scaled:
    """Scale the rows, and then the columns, so that the largest entry of each lies in [½, 1), or near it."""
    rows = row_exponents(row_maxima, a.device.is_gpu and is_sampled(a))
    row_scales = np.ldexp(1.0, rows)
    row_max = np.ldexp(row_maxima, rows)
    if is_sampled(a) and a.part == WHOLE:
        # Where the first rows and the diagonal show that no column would gain more than 8, a pass is saved.
        seen = Matrix.single(a.local[:SAMPLE, :], a.device).H.row_maxima(row_scales[:SAMPLE])
        if len(diagonal):
            seen = np.maximum(seen, abs(diagonal) * row_scales)
        if seen.min() >= 1 / 16:
            return _balanced(a, rows, np.zeros_like(rows), row_max * seen.min(), seen * seen.min())
    column_maxima = a.H.row_maxima(row_scales)
    if column_maxima.min() < TINY and (given := a.H.row_maxima()).min() > 0:
        # Scaling the rows first has made a column underflow, so the columns go first.
        columns = exponents_for(given)
        row_maxima = a.row_maxima(np.ldexp(1.0, columns))
        rows = exponents_for(row_maxima)
        return _balanced(a, rows, columns, np.ldexp(row_maxima, rows), np.ldexp(given, columns))
    columns = exponents_for(column_maxima)
    return _balanced(a, rows, columns, row_max, np.ldexp(column_maxima, columns))


def equilibrate_symmetric(a: Matrix, diagonal: Array) -> Scaled:
    """Scale rows and columns alike, so that a positive diagonal lies in [¼, 1)."""
    exponents = exponents_for(diagonal) // 2
    scales = Scales(a.device, exponents, np.ldexp(diagonal, 2 * exponents))
    return Scaled(a, scales, scales)


def equilibrate_columns(a: Matrix) -> Scaled:
    """Scale the columns alone, since scaling rows would change a least-squares problem."""
    column_maxima = a.H.row_maxima()
    columns = exponents_for(column_maxima)
    row_max = a.row_maxima(np.ldexp(1.0, columns))
    return _balanced(a, np.zeros(a.shape[0], int), columns, row_max, np.ldexp(column_maxima, columns))
