"""A matrix in a .npy or HDF5 file, of which each rank reads its own blocks."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from tcsolve.arrays import Array, DType
from tcsolve.device import host_memory
from tcsolve.device.layout import spans
from tcsolve.io.errors import InputError
from tcsolve.io.hdf5 import load_h5py, open_dataset
from tcsolve.io.numpy_files import map_npy
from tcsolve.matrix.block_cyclic import BlockCyclic

_SAMPLES, _SAMPLE_ORDER = 8, 16  # the number of steps along a diagonal, and the order of each sampled block
_TILE = 2048  # A full checksum reads tiles of this order, which take 32 MiB in FP64.
_STRIP = 256  # the number of rows or columns that are read between two calls of `poll`


class MatrixFile:
    """An open matrix. `view` returns it as a memory map or an HDF5 dataset.

    The map is renewed for each strip, so that the pages of other ranks' blocks do not stay resident.
    Long reads call `poll` regularly, which raises if another rank has failed.
    """

    def __init__(self, name: str, view: Callable[[], Any]) -> None:
        self.name, self._view = name, view
        array = view()
        if array.ndim != 2:
            raise InputError(f"it holds {array.dtype} of shape {array.shape}, not a matrix of numbers")
        self.shape, self.dtype = array.shape, array.dtype
        self._by_columns = isinstance(array, np.ndarray) and np.isfortran(array)

    def sample_checksum(self, dtype: DType) -> int:
        """Return a checksum of a few small blocks on the diagonal and the antidiagonal."""
        if 0 in self.shape:
            return 0
        last_row, last_column = (max(0, size - _SAMPLE_ORDER) for size in self.shape)
        array = self._view()
        checksum = 0
        for k in range(_SAMPLES + 1):
            i, j = last_row * k // _SAMPLES, last_column * k // _SAMPLES
            for left in (j, last_column - j):
                block = array[i : i + _SAMPLE_ORDER, left : left + _SAMPLE_ORDER]
                checksum = zlib.crc32(np.asarray(block, dtype).tobytes(), checksum)
        return checksum

    def checksum(self, dtype: DType, poll: Callable[[], None]) -> int:
        """Return a checksum of the whole matrix, the same for row-major and column-major files."""
        checksum = 0
        for i in spans(0, self.shape[0], _TILE):
            for j in spans(0, self.shape[1], _TILE):
                poll()
                checksum = zlib.crc32(np.asarray(self._view()[i, j], dtype).tobytes(), checksum)
        return checksum

    def read(
        self, rows: BlockCyclic, columns: BlockCyclic, dtype: DType, sharers: int, poll: Callable[[], None]
    ) -> Array:
        """Return this rank's blocks. `sharers` is the number of ranks that share this node's memory."""
        if (size := rows.count * columns.count * dtype.itemsize) > host_memory() // sharers:
            raise MemoryError(
                f"this rank's share of {self.name} takes {size / 2**30:.3g} GiB, more than is free"
            )
        outer, inner = (columns, rows) if self._by_columns else (rows, columns)
        local = np.empty((outer.count, inner.count), dtype)
        for i in _runs(outer, _STRIP):
            poll()
            array = self._view().T if self._by_columns else self._view()
            for j in _runs(inner, max(1, inner.size)):
                local[outer.span(i.start, i.stop), inner.span(j.start, j.stop)] = array[i, j]
        return local.T if self._by_columns else local


def _runs(axis: BlockCyclic, longest: int) -> list[slice]:
    """Return this rank's global indices as slices of at most `longest` consecutive indices."""
    if axis.ranks == 1:
        return spans(0, axis.size, longest)
    blocks = spans(0, axis.size, axis.block)[axis.rank :: axis.ranks]
    return [run for block in blocks for run in spans(block.start, block.stop, longest)]


@contextlib.contextmanager
def open_matrix(path: Path, dataset: str | None) -> Iterator[MatrixFile]:
    """Open the file for `tcsolve.mpi.load`, whose callers get a ValueError if it holds no matrix."""
    with contextlib.ExitStack() as opened:
        try:
            if _is_npy(path):
                file = MatrixFile(str(path.resolve()), partial(map_npy, path))
            else:
                data = opened.enter_context(open_dataset(path, dataset, partial(_only_matrix, dataset)))
                if "MATLAB_class" in data.attrs:
                    raise InputError("it is a MATLAB file, whose matrices are transposed; save it as .npy")
                file = MatrixFile(f"{path.resolve()}:{data.name}", lambda: data)
        except (InputError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from error
        yield file


def _is_npy(path: Path) -> bool:
    """Return True for a .npy file and False for an HDF5 file. Any other file is refused."""
    with path.open("rb") as stream:
        if stream.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX:
            return True
    try:
        h5py = load_h5py()
    except ImportError as error:
        raise ImportError(f"{path} is not a .npy file, and HDF5 needs tcsolve's extra 'hdf5'") from error
    if not h5py.is_hdf5(path):
        raise InputError("it is neither .npy nor HDF5; read it on one rank and use tcsolve.mpi.distribute")
    return False


def _only_matrix(wanted: str | None, dimensions: dict[str, int]) -> str:
    names = [name for name, ndim in dimensions.items() if ndim == 2]
    if wanted is not None or len(names) != 1:
        raise InputError(f"it holds the matrices {names}; choose one with dataset=")
    return names[0]
