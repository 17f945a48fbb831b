"""Write a solution in the format that the file's suffix names. Every format keeps every bit."""

import gzip
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from numpy.lib import format as npy

from tcsolve.arrays import Array, DType
from tcsolve.io.atomic import replacing, require_replaceable
from tcsolve.io.errors import OutputError
from tcsolve.io.hdf5 import load_h5py
from tcsolve.precision import double

Writer = Callable[[Any, Array], None]


def require_output(path: Path) -> None:
    """Raise now what `write` would raise after the solve."""
    if _writer(path) is _hdf5:
        load_h5py()
    require_replaceable(path, _holds_only_x, "a file with the array x and nothing else")


def write(path: Path, x: Array) -> None:
    with replacing(path) as stream:
        _writer(path)(stream, x)
        require_output(path)  # Another program may have added arrays to the old file during the solve.


def is_written_in_strips(path: Path) -> bool:
    return path.name.lower().endswith((".npy", ".h5", ".hdf5"))


def write_strips(
    stream: Any, path: Path, shape: tuple[int, int], dtype: DType, strips: Iterable[tuple[slice, Array]]
) -> None:
    """Write a .npy or HDF5 file from `strips`, which yields (rows, entries) from the top of x down."""
    require_output(path)
    if _writer(path) is _hdf5:
        with load_h5py().File(stream, "w") as file:
            dataset = file.create_dataset("x", shape, dtype)
            for rows, strip in strips:
                dataset[rows] = strip
        return
    npy.write_array_header_1_0(
        stream, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    )
    for _, strip in strips:
        stream.write(strip.data)


def _hdf5(stream: Any, x: Array) -> None:
    with load_h5py().File(stream, "w") as file:
        file["x"] = x


def _market(stream: Any, x: Array) -> None:
    scipy.io.mmwrite(stream, _columns(x), symmetry="general")


def _text(stream: Any, x: Array, delimiter: str) -> None:
    columns = _columns(x)
    cell = "%.16e%+.16ej" if x.dtype.kind == "c" else "%.16e"
    np.savetxt(stream, columns.view(float), fmt=delimiter.join([cell] * columns.shape[1]))


def _columns(x: Array) -> Array:
    """Return `x` as a matrix in double precision, since text is read back in double precision."""
    return np.ascontiguousarray(x.reshape(len(x), -1), double(x.dtype))


def _gzipped(writer: Writer, stream: Any, x: Array) -> None:
    with gzip.GzipFile("", "wb", fileobj=stream, mtime=0) as packed:
        writer(packed, x)


def _holds_only_x(path: Path) -> bool:
    """Whether replacing the file would lose nothing but an earlier solution."""
    match path.suffix.lower():
        case ".h5" | ".hdf5":
            with load_h5py().File(path, "r") as file:
                is_x = list(file) == ["x"] and hasattr(file["x"], "shape")  # A group has no shape.
                return is_x and not (file.attrs or file["x"].attrs or file.userblock_size)
        case ".npz":
            with zipfile.ZipFile(path) as archive:
                return archive.namelist() == ["x.npy"]
        case ".mat":
            variables = [(name, kind) for name, _, kind in scipy.io.whosmat(path)]
            return variables in ([("x", "double")], [("x", "single")])
    return True


_TEXT: dict[str, Writer] = {
    ".mtx": _market,
    ".csv": partial(_text, delimiter=","),
    ".tsv": partial(_text, delimiter="\t"),
    ".txt": partial(_text, delimiter=" "),
    ".dat": partial(_text, delimiter=" "),
}
_WRITERS: dict[str, Writer] = {
    ".npy": lambda stream, x: np.save(stream, x, allow_pickle=False),
    ".npz": lambda stream, x: np.savez(stream, x=x),
    ".mat": lambda stream, x: scipy.io.savemat(stream, {"x": x}, oned_as="column"),
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    **_TEXT,
}


def _writer(path: Path) -> Writer:
    name = path.name.lower()
    for suffix, writer in _WRITERS.items():
        if name.endswith(suffix):
            return writer
        if name.endswith(f"{suffix}.gz") and suffix in _TEXT:
            return partial(_gzipped, writer)
    raise OutputError(f"cannot tell which format to write {path} in; end its name in {', '.join(_WRITERS)}")
