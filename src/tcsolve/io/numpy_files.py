"""NumPy's .npy and .npz files, and the .npz files of `scipy.sparse.save_npz`."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import scipy  # SciPy loads scipy.sparse on first use, which keeps `import tcsolve` fast.
from numpy.lib import format as npy

from tcsolve.arrays import Array, DType
from tcsolve.io.errors import InputError
from tcsolve.io.limits import densify, require_memory, require_numbers, require_room_for_factors
from tcsolve.io.source import LazyArray, Source


def map_npy(path: Path) -> Array:
    """Return a read-only memory map of a .npy file."""
    with path.open("rb") as stream:
        shape, dtype = _header(stream)
    require_numbers(dtype)
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        raise InputError(f"it is truncated or damaged: its header declares shape {shape}; {error}") from error


@contextlib.contextmanager
def open_npy(source: Source) -> Iterator[LazyArray]:
    array = map_npy(source.path)

    def load() -> Array:
        require_room_for_factors(array.shape, array.dtype)
        return array

    yield LazyArray(array.shape, load)


@contextlib.contextmanager
def open_npz(source: Source) -> Iterator[LazyArray]:
    if not zipfile.is_zipfile(source.path):
        raise InputError("it is a damaged or truncated zip archive")
    with zipfile.ZipFile(source.path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise InputError("it is a zip archive with no NumPy array in it; save a spreadsheet as CSV")
        sparse = source.name is None and {"format", "shape", "data"} <= set(names)
        wanted = names if sparse else [source.choose(names)]
        for name in wanted:
            with archive.open(f"{name}.npy") as stream:
                shape, dtype = _header(stream)
            if not (sparse and name == "format"):
                require_numbers(dtype)
            require_memory(shape, dtype)
        with archive.open("shape.npy" if sparse else f"{wanted[0]}.npy") as stream:
            if sparse:
                shape = tuple(npy.read_array(stream, allow_pickle=False).tolist())
                require_memory(shape, float)
                yield LazyArray(shape, lambda: densify(scipy.sparse.load_npz(source.path)))
            else:
                yield LazyArray(shape, lambda: npy.read_array(stream, allow_pickle=False))


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], DType]:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype
