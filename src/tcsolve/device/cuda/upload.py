"""Move a host matrix to a GPU in pinned chunks, each copied while the one before it is used."""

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

_CHUNKS = 32  # enough that the first, which nothing hides, is a small part of the whole
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**26  # a chunk has to repay its launches, and pinned memory is scarce
_BYTES_PER_THREAD = 2**20  # a smaller part of a chunk does not repay waking a thread
_ROWS_PER_THREAD = 4  # with fewer, whole rows would make the parts too unequal


def pinned(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialised array in page-locked host memory."""
    count = math.prod(shape)
    memory = load_cupy().cuda.alloc_pinned_memory(max(1, count) * dtype.itemsize)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def chunk_bytes(total: int) -> int:
    return min(max(total // _CHUNKS, _LEAST_BYTES), _MOST_BYTES)


def staging_shape(a: Array) -> tuple[int, int, int]:
    """Return the shape of two buffers that each hold a chunk of whole rows of `a`."""
    m, n = a.shape
    return 2, min(m, max(1, chunk_bytes(a.nbytes) // (n * a.itemsize))), n


def staged(a: Array, staging: Array) -> Generator[tuple[slice, Array], None, None]:
    """Copy the chunks of `a` into the two buffers of `staging` in turn, and yield the rows and copy of each.

    One core cannot feed the link, so all that the process may use take part, however few BLAS is given.
    No thread writes while this is suspended, and an exception waits for them all. Should a second interrupt
    cut that wait short, their views still keep the memory from returning to its pool.
    """
    cores = core_count()
    with ThreadPoolExecutor(max(1, cores - 1), "tcsolve-upload") as pool:  # it starts threads on demand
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
    """Yield pieces of `a` that are ready on the current stream, copied on the stream `copier`.

    Without `into`, which is contiguous, a piece lasts until the next one is asked for.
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
    used = [current.record()] * 2  # the pool may have handed out memory that this stream still reads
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
                    copied[1 - slot].synchronize()  # its buffer is the next to be filled
    finally:
        copier.synchronize()  # before the pinned memory returns to its pool
