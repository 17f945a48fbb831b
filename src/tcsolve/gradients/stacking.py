"""SciPy's shapes and types, and a framework's `vmap`, reduced to a of (..., n, n) and b of (..., n, k).

Both then have the same batch axes. Those along which A does not vary have become columns, so that it is
factored once and its gradient is one product. `xp` is torch or jax.numpy, which differentiates these steps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tcsolve.arrays import DType
from tcsolve.matrix.inputs.rhs import RhsLayout
from tcsolve.matrix.inputs.validation import result_dtype

Unstack = Callable[[Any], Any]


def choose_dtypes(a: DType, b: DType) -> tuple[DType, DType]:
    """Return the types in which a and b are solved. Both have x's precision, but a real A stays real."""
    dtype = result_dtype(a, b)
    return dtype if a.kind == "c" else np.finfo(dtype).dtype, dtype


def stack(xp: Any, a: Any, b: Any) -> tuple[Any, Any, Unstack]:
    """Return a and b with the same batch axes, and the way from their x to the caller's shape."""
    if a.ndim < 2:
        a = a.reshape(1, math.prod(a.shape))
    a_shape, b_shape = tuple(a.shape), tuple(b.shape)
    if a_shape[-2] != a_shape[-1]:
        raise ValueError(
            f"Expected square matrix, got a of shape {a_shape}; lstsq solves rectangular systems"
        )
    layout = RhsLayout(a_shape, b_shape)
    batch, n = layout.batch, layout.rows
    sizes = (1,) * (len(batch) + 2 - len(a_shape)) + a_shape[:-2]
    shared = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    last = tuple(range(-len(shared), 0))
    sides = xp.broadcast_to(b.reshape(*b_shape[:-2], n, layout.k), (*batch, n, layout.k))
    sides = xp.moveaxis(sides, shared, last)
    moved_shape = tuple(sides.shape)
    x_shape = b_shape[-2:] or (1,)

    def unstack(x: Any) -> Any:
        return xp.moveaxis(x.reshape(moved_shape), last, shared).reshape(*batch, *x_shape)

    return a.reshape(*sizes, n, n), sides.reshape(*sizes, n, layout.columns), unstack


def stack_mapped(xp: Any, a: Any, b: Any, a_axis: int | None, b_axis: int | None) -> tuple[Any, Any, Unstack]:
    """Take in the axis of a `vmap`, which a or b may lack. It is the first axis of the unstacked x.

    What becomes of a does not depend on b, so a derivative meets the very stack that was factored.
    """
    if a_axis is not None:
        a = _move(xp, a, a_axis, 0)
        b = xp.broadcast_to(b, (a.shape[0], *b.shape)) if b_axis is None else _move(xp, b, b_axis, 0)
        return a, b, lambda x: x
    return a, *stack_as_columns(xp, b, b_axis)


def stack_as_columns(xp: Any, b: Any, axis: int | None) -> tuple[Any, Unstack]:
    """Take in the axis of a `vmap` that b alone has."""
    b = _move(xp, b, axis, -1)
    *rest, k, size = b.shape
    return b.reshape(*rest, k * size), lambda x: _move(xp, x.reshape(*x.shape[:-1], k, size), -1, 0)


def _move(xp: Any, array: Any, source: int | None, destination: int) -> Any:
    return xp.moveaxis(array, (source,), (destination,))  # PyTorch's vmap has a rule only for tuples
