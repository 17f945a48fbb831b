"""Upload a host matrix in chunks through pinned memory, so that copying overlaps with computing."""

import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, cast

import numpy as np

from tcsolve.arrays import Array, CupyArray, DType
from tcsolve.device.base import Piece
from tcsolve.device.discovery import core_count, load_cupy
from tcsolve.device.layout import is_row_major, spans

_CHUNKS = 32  # the copy of the first chunk overlaps with nothing, so it should be a small fraction
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**26  # a chunk must amortize its launches, but pinned memory is scarce
_BYTES_PER_THREAD = 2**20  # for fewer bytes, waking a thread costs more than it saves
_ROWS_PER_THREAD = 4  # with fewer rows per thread, a chunk is divided by columns to balance the load


def pinned(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialized array in page-locked host memory."""
    count = math.prod(shape)
    memory = load_cupy().cuda.alloc_pinned_memory(max(1, count) * dtype.itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def chunk_bytes(total: int) -> int:
    return min(max(total // _CHUNKS, _LEAST_BYTES), _MOST_BYTES)


def staging_shape(a: Array) -> tuple[int, int, int]:
    """Return the shape of a pair of buffers, each of which holds a chunk of whole rows of `a`."""
    m, n = a.shape
    return 2, min(m, max(1, chunk_bytes(a.nbytes) // (n * a.itemsize))), n


def staged(a: Array, staging: Array) -> Generator[tuple[slice, Array], None, None]:
    """Copy the chunks of `a` into the two buffers of `staging` in turn; yield each chunk's rows and buffer.

    One core cannot saturate the link to the GPU, so all available cores copy, whatever BLAS's thread limit.
    No thread writes while the generator is suspended, and an exception propagates only after all have ended.
    If a second interrupt cuts that wait short, the threads' views keep the pinned memory allocated.
    """
    cores = core_count()
    with ThreadPoolExecutor(max(1, cores - 1), "tcsolve-upload") as pool:  # threads start on demand
        for number, rows in enumerate(spans(0, len(a), staging.shape[1])):
            chunk = staging[number % 2, : rows.stop - rows.start]
            count = max(1, min(cores, chunk.nbytes // _BYTES_PER_THREAD))
            axis = 0 if len(chunk) >= _ROWS_PER_THREAD * count else 1
            mine, *others = zip(*(np.array_split(x, count, axis) for x in (chunk, a[rows])), strict=True)
            copies = [pool.submit(np.copyto, *part) for part in others]
            np.copyto(*mine)
            for copy in copies:
                copy.result()
            yield rows, chunk


def chunks(a: Array, into: Array | None, copier: Any) -> Iterator[Piece]:
    """Upload `a` on the stream `copier`, and yield each piece once the current stream may use it.

    The pieces are parts of `into`, which must be contiguous. Without `into`, a piece is valid only until
    the next one is requested.
    """
    layout = a if into is None else into
    if not is_row_major(layout) and abs(layout.strides[0]) < abs(layout.strides[1]):
        for columns, rows, piece in chunks(a.T, None if into is None else into.T, copier):
            yield rows, columns, piece.T
        return
    current = load_cupy().cuda.get_current_stream()
    staging = pinned(staging_shape(a), a.dtype)
    target = load_cupy().empty(staging.shape, a.dtype) if into is None else into
    copied: list[Any] = [None, None]
    used = [current.record()] * 2  # the pool may have returned memory that this stream is still reading
    try:
        with closing(staged(a, staging)) as filled:
            for number, (rows, chunk) in enumerate(filled):
                slot = number % 2
                piece = target[slot, : len(chunk)] if into is None else target[rows]
                copier.wait_event(used[slot])
                cast(CupyArray, piece).data.copy_from_host_async(chunk.ctypes.data, piece.nbytes, copier)
                copied[slot] = copier.record()
                current.wait_event(copied[slot])
                yield rows, slice(0, a.shape[1]), piece
                if into is None:
                    used[slot] = current.record()
                if copied[1 - slot] is not None and rows.stop < len(a):
                    copied[1 - slot].synchronize()  # that chunk's buffer is filled next
    finally:
        copier.synchronize()  # the copies must end before the pinned memory returns to its pool
