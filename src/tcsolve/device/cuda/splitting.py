"""Split BLAS calls so that no operand spans 2³¹ entries.

cuBLAS takes 32-bit sizes, and does not promise to compute its offsets in 64 bits. A square matrix
exceeds that span from order 46,341.
"""

from collections.abc import Iterator

from tcsolve.arrays import Array
from tcsolve.device.layout import ALIGNMENT, round_up

LONGEST_SPAN = 2**31 - 1


def long_axis(a: Array) -> int | None:
    """Return the axis along which the view `a` must be split, or None if its span is short enough."""
    (m, n), (down, across) = a.shape, a.strides
    if max(m * down, n * across) <= LONGEST_SPAN * a.itemsize:
        return None
    axis = 0 if m * down >= n * across else 1
    if a.shape[axis] == 1:  # this stride is either unused or equal to the length of the other axis
        return None
    return axis


def halves(n: int) -> tuple[slice, slice]:
    """Split range(n) near the middle, at an aligned index if n is large enough."""
    middle = round_up(n // 2, ALIGNMENT) if n > ALIGNMENT else n // 2
    return slice(0, middle), slice(middle, n)


def short_products(
    c: Array, a: Array, b: Array, adds: bool = False
) -> Iterator[tuple[Array, Array, Array, bool]]:
    """Yield the product c = a b as smaller products. Each has a flag: whether it adds to an earlier one."""
    cut_c, cut_a, cut_b = long_axis(c), long_axis(a), long_axis(b)
    if cut_c == 0 or cut_a == 0:
        for rows in halves(c.shape[0]):
            yield from short_products(c[rows], a[rows], b, adds)
    elif cut_c == 1 or cut_b == 1:
        for columns in halves(c.shape[1]):
            yield from short_products(c[:, columns], a, b[:, columns], adds)
    elif cut_a == 1 or cut_b == 0:
        first, second = halves(b.shape[0])
        yield from short_products(c, a[:, first], b[first], adds)
        yield from short_products(c, a[:, second], b[second], adds=True)
    else:
        yield c, a, b, adds


def short_copies(out: Array, a: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the copy out ← a as pairs (target, source) whose spans are short enough."""
    axis = long_axis(a) if long_axis(out) is None else long_axis(out)
    if axis is None:
        yield out, a
        return
    for half in halves(a.shape[axis]):
        part = (half, slice(None)) if axis == 0 else (slice(None), half)
        yield from short_copies(out[part], a[part])
