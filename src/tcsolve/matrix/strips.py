"""Access to a distributed matrix in strips of a few whole rows or columns, which bounds the memory used.

Every rank has to make the same calls.
"""

from collections.abc import Iterator

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, Device, device_of, to_host
from tcsolve.device.layout import spans
from tcsolve.matrix.block_cyclic import grid_axes
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import double

_STRIP_BYTES = 2**24
_MIN_COLUMNS = 7  # with the probe column, the eight that a GPU kernel handles in one pass

# ---- Columns, on every rank


def empty_like(b: Matrix, rows: int, dtype: DType, device: Device) -> Matrix:
    """Return an uninitialised matrix with `rows` rows, and the columns, grid and block size of `b`."""
    grid = b.rows.ranks, b.columns.ranks
    row_axis, column_axis = grid_axes((rows, b.shape[1]), grid, b.rows.block, b.comm.rank)
    with device.active():
        local = device.xp.empty((row_axis.count, column_axis.count), dtype)
    return Matrix(local, row_axis, column_axis, device, b.comm.on(device, is_new=True))


def columns_at_once(a_shape: tuple[int, int], b: Matrix, copies: int) -> int:
    """Return how many columns of b to process together.

    Their `copies` in FP64 take as much memory as the mean of a rank's shares of A, b and x.
    """
    (m, n), k = a_shape, b.shape[1]
    if b.comm.size == 1:
        return max(k, 1)
    share = (m * n + (m + n) * k) * b.dtype.itemsize // (3 * b.comm.size)
    return max(_MIN_COLUMNS, share // (copies * max(m, n, 1) * double(b.dtype).itemsize))


def fetch_columns(b: Matrix, span: slice) -> Array:
    """Return the whole columns b[:, span] on every rank."""
    own = b.columns.span(span.start, span.stop)
    with b.device.active():
        vectors = b.device.xp.zeros((span.stop - span.start, b.rows.count), b.dtype)
        vectors[_offsets(b, span)] = b.device.to_device(b.read(own)).T
        return b.assemble(b.rows, vectors).T  # an exact sum: each entry is nonzero on one rank only


def store_columns(x: Matrix, span: slice, columns: Array) -> None:
    """Set this rank's part of x[:, span] from the whole `columns`."""
    with x.device.active():
        vectors = x.device.to_dtype(x.device.to_device(columns).T, x.dtype)
        x.local[:, x.columns.span(span.start, span.stop)] = x.take(x.rows, vectors[_offsets(x, span)]).T


def _offsets(b: Matrix, span: slice) -> Array:
    """Return the offsets of this rank's columns within `span`."""
    own = b.columns.span(span.start, span.stop)
    return b.device.to_device(b.columns.index(np.arange(own.start, own.stop)) - span.start)


# ---- Rows, on rank 0


def cut_into_strips(a: Matrix) -> list[slice]:
    """Return the rows of each strip. On a grid, a strip is at most an eighth of a rank's share."""
    m, n = a.shape
    if not n:
        return []
    most = m if a.comm.size == 1 else m // (8 * a.comm.size)
    return spans(0, m, max(1, min(most, _STRIP_BYTES // (n * a.dtype.itemsize))))


def gather_strips(a: Matrix) -> Iterator[tuple[slice, Array]]:
    """Yield the row range of each strip with its entries on the host. Only rank 0 gets the entries."""
    comm = a.comm.on(CPU)
    for rows in cut_into_strips(a):
        with device_of(a.local).active():
            own = np.ascontiguousarray(to_host(a.local[a.rows.span(rows.start, rows.stop)]))
        if comm.size == 1:
            yield rows, own
            continue
        places = places_in_strip(a, rows) if comm.rank == 0 else {}
        pieces = {rank: np.empty((i.size, j.size), a.dtype) for rank, (i, j) in places.items() if rank}
        comm.exchange([(0, own)] if comm.rank else [], list(pieces.items()))
        strip = np.empty((0 if comm.rank else rows.stop - rows.start, a.shape[1]), a.dtype)
        for rank, place in places.items():
            strip[place] = pieces.get(rank, own)
        yield rows, strip


def places_in_strip(a: Matrix, rows: slice) -> dict[int, tuple[Array, ...]]:
    """Return, for each rank, the index of its entries in a strip."""
    owners = a.rows.owner(np.arange(rows.start, rows.stop))
    columns = [a.columns.indices(q) for q in range(a.columns.ranks)]
    return {
        a.rank_at(p, q): np.ix_(np.flatnonzero(owners == p), columns[q])
        for p in range(a.rows.ranks)
        for q in range(a.columns.ranks)
    }
