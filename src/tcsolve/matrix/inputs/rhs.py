"""SciPy's rules for the shapes of b and x, and b as the vectors that the ladder takes."""

import math
from typing import Any, Literal

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import device_of
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.precision import double

Trans = Literal["N", "T", "C"]


class RhsLayout:
    """The right-hand sides of a batch of matrices, as one stack with a matrix of columns for each.

    Batch axes along which A does not vary become more columns, so that A is factored once.

    Attributes
    ----------
    count, repeats
        How many matrices there are, and how many places in the `batch` each one serves.
    k, columns
        How many columns there are for each place, and for each matrix.
    """

    def __init__(
        self, a_shape: tuple[int, ...], b_shape: tuple[int, ...], scalar_divides: bool = True
    ) -> None:
        *a_batch, self.rows, self.unknowns = a_shape
        is_vector = len(b_shape) <= 1
        *b_batch, rows, self.k = (math.prod(b_shape), 1) if is_vector else b_shape
        self._b_batch = b_batch
        self._x_shape = [self.unknowns] if is_vector else [self.unknowns, self.k]
        if rows != self.rows and math.prod(a_shape) == 1 and scalar_divides:  # as SciPy's solve allows
            self._x_shape[0] = rows
            self.k *= rows
        elif rows != self.rows:
            hint = "; a batch of vectors needs a last axis of length 1" if a_batch else ""
            raise ValueError(
                f"incompatible shapes: a is {a_shape} and b is {b_shape}; b needs {self.rows} rows{hint}"
            )
        try:
            self.batch = np.broadcast_shapes(tuple(a_batch), tuple(b_batch)) if a_batch or b_batch else ()
        except ValueError:
            raise ValueError(f"the batch axes of a {a_shape} and of b {b_shape} do not broadcast") from None
        sizes = [1] * (len(self.batch) - len(a_batch)) + a_batch
        self._own = [axis for axis, size in enumerate(sizes) if size != 1]
        self._shared = [axis for axis, size in enumerate(sizes) if size == 1]
        self.count = math.prod(sizes)
        self.repeats = math.prod(self.batch[axis] for axis in self._shared)
        self.columns = self.repeats * self.k

    @property
    def x_shape(self) -> tuple[int, ...]:
        return *self.batch, *self._x_shape

    @property
    def _stacked_axes(self) -> list[int]:
        """The axes of a broadcast b, in their order in the stack."""
        return [*self._own, len(self.batch), *self._shared, len(self.batch) + 1]

    def stack(self, b: Array) -> Array:
        """Return b as (matrices, rows, columns)."""
        if not self.batch:
            return b.reshape(1, self.rows, self.k)
        device = device_of(b)
        with device.active():
            b = b.reshape(*self._b_batch, self.rows, self.k)
            b = device.xp.broadcast_to(b, (*self.batch, self.rows, self.k))
            return b.transpose(*self._stacked_axes).reshape(self.count, self.rows, self.columns)

    def unstack(self, x: Array, dtype: DType) -> Array:
        """Return a stack of solutions in the caller's shape."""
        device = device_of(x)
        with device.active():
            if self.batch:
                axes, shape = self._stacked_axes, (*self.batch, self.unknowns, self.k)
                x = x.reshape([shape[axis] for axis in axes]).transpose(*np.argsort(axes).tolist())
            return device.to_dtype(x, dtype).reshape(self.x_shape)

    def index(self, matrix: int) -> str:
        """Return where in the batch a matrix is first used."""
        place = np.zeros(len(self.batch), int)
        place[self._own] = np.unravel_index(matrix, [self.batch[axis] for axis in self._own])
        return str(place.item() if len(place) == 1 else tuple(place.tolist()))

    def arrange(self, items: list[Any]) -> Any:
        """Put one item for each repeat of each matrix into the batch's shape."""
        if not self.batch:
            return items[0]
        axes = [*self._own, *self._shared]
        array = np.empty(len(items), object)
        array[:] = items
        return array.reshape([self.batch[axis] for axis in axes]).transpose(np.argsort(axes))


def require_guess_like(x0: Any, shape: tuple[int, ...], dtype: DType) -> None:
    if x0.shape != shape:
        raise ValueError(f"x0 must have the shape of x, which is {shape}, not {x0.shape}")
    if x0.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError("x0 is complex, but a and b are real")


def stack_guess(x0: Array, layout: RhsLayout, dtype: DType, check_finite: bool) -> Array:
    """Return a guess at the x of one matrix, which has this `dtype`, as a matrix of columns."""
    require_guess_like(x0, layout.x_shape, dtype)
    if check_finite:
        require_finite(x0, "x0")
    with device_of(x0).active():
        x0 = x0.astype(double(dtype), copy=False)
    columns: Array = RhsLayout((layout.unknowns, layout.rows), x0.shape).stack(x0)[0]
    return columns


def to_vectors(b: Array, trans: Trans, a_dtype: DType) -> Array:
    """Return the columns of `b` as vectors for a solve with A or Aᴴ.

    Aᵀ x = b is Aᴴ x̄ = b̄. A real A solves for the real parts, and then for the imaginary parts.
    """
    if b.dtype.kind != "c":
        return b.T
    device = device_of(b)
    with device.active():
        if a_dtype.kind != "c":
            return device.xp.concatenate([b.real.T, b.imag.T])
        return b.T.conj() if trans == "T" else b.T


def from_vectors(x: Array, k: int, trans: Trans) -> Array:
    """Undo `to_vectors` for the solutions of `k` columns."""
    with device_of(x).active():
        if len(x) > k:
            return x[:k] + 1j * x[k:]
        return x.conj() if trans == "T" else x
