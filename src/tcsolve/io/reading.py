"""Detect a file's format from its content, and open the file with the reader for that format."""

import contextlib
import itertools
import re
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from numpy.lib.format import MAGIC_PREFIX

from tcsolve.arrays import Array
from tcsolve.io.decoding import open_text
from tcsolve.io.errors import InputError, explain
from tcsolve.io.hdf5 import open_hdf5
from tcsolve.io.limits import require_numbers
from tcsolve.io.market import open_market
from tcsolve.io.matlab import open_matlab
from tcsolve.io.numpy_files import open_npy, open_npz
from tcsolve.io.saved.archive import HEADER
from tcsolve.io.source import Source
from tcsolve.io.text.lines import numbered

Format = Literal["npy", "npz", "matlab", "hdf5", "market", "text"]

_SIGNATURES: dict[bytes, Format] = {MAGIC_PREFIX: "npy", b"PK\x03\x04": "npz", b"\x89HDF\r\n\x1a\n": "hdf5"}
# A MATLAB file of version 4 has no signature, but starts with a small integer in either byte order.
_MATLAB_4 = re.compile(rb"..\0\0|\0\0", re.DOTALL)
# This matches the matrix type, the sizes, and the parenthesis that opens the line of Fortran formats.
_HARWELL_BOEING = re.compile(r"^[RCPIQ][SUHZR][AE](?: +\d+){3,4} *\n *\(", re.I | re.M)
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_OPENERS = {"npy": open_npy, "npz": open_npz, "matlab": open_matlab, "hdf5": open_hdf5, "market": open_market}


@contextlib.contextmanager
def input_errors(source: Source) -> Iterator[None]:
    """Turn any exception into an InputError that names the file. A damaged file can cause nearly any."""
    try:
        yield
    except Exception as error:
        cause = explain(error).removeprefix(f"{source.path}: ")
        raise InputError(f"cannot read {source.role} from {source.path}: {cause}") from error


def detect(source: Source) -> Format:
    found = _detect(source.path)
    if source.name is not None and found in ("npy", "market", "text"):
        raise InputError(f"it holds one unnamed array, so leave out ':{source.name}'")
    return found


def is_saved_solver(source: Source) -> bool:
    """Whether `source` is a saved solver. With a name, as in FILE:matrix, it is an array in that file."""
    # A file that is missing or damaged is left to the readers of arrays, which report the cause.
    with contextlib.suppress(Exception):
        if source.name is None and source.path.is_file():
            with zipfile.ZipFile(source.path) as archive:
                return HEADER in archive.namelist()
    return False


def declared_shape(source: Source) -> tuple[int, ...]:
    """Return the shape of an array in any format but delimited text, which declares none."""
    with _OPENERS[detect(source)](source) as stored:
        return tuple(map(int, stored.shape))


def read(source: Source) -> Array:
    """Return an array in any format but delimited text."""
    with _OPENERS[detect(source)](source) as stored:
        array = stored.load()
    require_numbers(array.dtype)
    return array


def _detect(path: Path) -> Format:
    suffix = path.suffix.lower()
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError("it is a folder, a pipe or a device, not a file")
    with path.open("rb") as stream:
        start = stream.read(128)  # MATLAB's header has this length, and ends in the version and byte order.
    if not start:
        raise InputError("the file is empty")
    if start.startswith(_PICKLES):
        raise InputError("it is a pickle, and pickles are never loaded; save the array with numpy.save")
    if start.startswith(b"MATLAB") and start[124:] in (b"\0\1IM", b"\0\2IM", b"\1\0MI", b"\2\0MI"):
        return "matlab"
    for signature, found in _SIGNATURES.items():
        if start.startswith(signature):
            return found
    if start.startswith(b"# Created by Octave"):
        raise InputError("it is in Octave's own text format; save it with 'save -v7'")
    if suffix in (".npy", ".npz"):
        raise InputError(f"it does not start like a {suffix} file")
    if suffix in (".h5", ".hdf5"):  # The signature may follow a user block.
        return "hdf5"
    if suffix == ".mat" and _MATLAB_4.match(start):  # 'save -ascii' writes text under this suffix too.
        return "matlab"
    with open_text(path) as text:
        head = [line.text for line in itertools.islice(numbered(text), 5)]  # as in a Harwell-Boeing header
    if any(line.lower().lstrip("% ").startswith("matrixmarket") for line in head):
        return "market"
    if _HARWELL_BOEING.search("\n".join(head)):
        raise InputError(
            "it is a Harwell-Boeing or Rutherford-Boeing file; use the matrix's .mtx or .mat file"
        )
    if ".mtx" in map(str.lower, path.suffixes):  # Read as a table, its indices would be taken for entries.
        raise InputError("line 1: the banner '%%MatrixMarket matrix ...' is missing")
    return "text"
