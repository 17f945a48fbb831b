"""Strided matrix views and their BLAS flags. BLAS sees a row-major view as the transposed matrix."""

from collections.abc import Iterator

from tcsolve.arrays import Array

ALIGNMENT = 8  # entries; Tensor Cores need offsets and leading dimensions that are multiples of 16 bytes


def trans(transposed: bool) -> str:
    return "T" if transposed else "N"


def uplo(lower: bool, by_rows: bool) -> str:
    """Return BLAS's flag for a triangle. To BLAS, the lower triangle of a row-major matrix is upper."""
    return "L" if lower != by_rows else "U"


def diag(unit: bool) -> str:
    return "U" if unit else "N"


def is_row_major(a: Array) -> bool:
    """Whether each row of `a` is contiguous, and the rows are in increasing order and do not overlap."""
    (m, n), (down, across) = a.shape, a.strides
    return bool((across == a.itemsize or n <= 1) and (down >= n * a.itemsize or m <= 1))


def suits_blas(a: Array) -> bool:
    whole_steps = all(stride % a.itemsize == 0 for stride in a.strides)
    return whole_steps and (is_row_major(a) or is_row_major(a.T))


def describe(a: Array) -> tuple[bool, int]:
    """Return whether `a` is row-major, and its leading dimension."""
    if is_row_major(a):
        return True, max(a.strides[0] // a.itemsize, a.shape[1], 1)
    return False, max(a.strides[1] // a.itemsize, a.shape[0], 1)


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(i, min(i + step, stop)) for i in range(start, stop, step)]


def strips(a: Array, entries: int) -> Iterator[tuple[slice, slice]]:
    """Partition `a` into strips of about `entries` entries: rows, or columns if `a` is column-major."""
    m, n = a.shape
    if not is_row_major(a) and is_row_major(a.T):
        yield from ((rows, columns) for columns, rows in strips(a.T, entries))
    elif n:
        yield from ((rows, slice(0, n)) for rows in spans(0, m, max(1, entries // n)))


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple
