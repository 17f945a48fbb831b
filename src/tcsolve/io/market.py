"""Matrix Market files.

SciPy reads the header, and NumPy the entries. `scipy.io.mmread` is not used, because it stops
quietly at the first character that it does not expect (``1.5D+02`` becomes 1.5, ``1,5`` becomes 1), fills
a truncated symmetric array with zeros, and crashes on a file that ends in a space.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator

import numpy as np
import scipy.io

from tcsolve.arrays import Array
from tcsolve.io.decoding import open_text
from tcsolve.io.errors import InputError
from tcsolve.io.limits import require_memory
from tcsolve.io.source import LazyArray, Source
from tcsolve.io.text.lines import Line, numbered
from tcsolve.io.text.numbers import parse_row

_CHUNK = 1 << 14  # lines parsed at a time
_VALUES_PER_ENTRY = {"pattern": 0, "complex": 2}


@contextlib.contextmanager
def open_market(source: Source) -> Iterator[LazyArray]:
    with open_text(source.path) as text:
        lines = numbered(text)
        banner = next(line for line in lines if "matrixmarket" in line.text.lower())
        content = (line for line in lines if not line.text.lstrip().startswith("%"))
        header = _header(banner, next(content, banner))
        require_memory(header[:2], float)
        yield LazyArray(header[:2], lambda: _read(content, *header))


def _read(
    content: Iterator[Line], rows: int, columns: int, count: int, layout: str, field: str, symmetry: str
) -> Array:
    dtype = np.dtype(complex if field == "complex" else float)
    indices = 2 if layout == "coordinate" else 0
    width = indices + _VALUES_PER_ENTRY.get(field, 1)
    require_memory((rows, columns), dtype)
    require_memory((count, width + 1), float)  # The extra column holds the line numbers.
    table, numbers = _entries(content, count, width)
    values = np.ascontiguousarray(table[:, indices:]).view(dtype)[:, 0] if width > indices else np.ones(count)
    if layout == "array" and symmetry == "general":
        return values.reshape(columns, rows).T
    if layout == "array":
        j, i = np.triu_indices(rows, 1 if symmetry == "skew-symmetric" else 0)  # A zero diagonal is omitted.
    else:
        i, j = _positions(table[:, :2], numbers, (rows, columns), symmetry)
    matrix = np.zeros((rows, columns), dtype)
    np.add.at(matrix, (i, j), values)  # Duplicate entries are summed, as in SciPy and MATLAB.
    if symmetry != "general":
        mirrored = {"hermitian": np.conj, "skew-symmetric": np.negative}.get(symmetry, np.positive)
        off = i != j
        np.add.at(matrix, (j[off], i[off]), mirrored(values[off]))
    return matrix


def _header(banner: Line, sizes: Line) -> tuple[int, int, int, str, str, str]:
    kind = " ".join(banner.text.lower().partition("matrixmarket")[2].split())
    header = f"%%MatrixMarket {kind}\n{' '.join(sizes.text.split())}\n".encode(errors="replace")
    try:
        rows, columns, count, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header))
    except (ValueError, OverflowError) as error:
        cause = str(error).split(": ", 1)[-1]
        raise InputError(
            f"lines {banner.number} and {sizes.number} are no Matrix Market header: {cause}"
        ) from error
    if not all(size.isdigit() for size in sizes.text.split()):
        raise sizes.error("the sizes have to be whole numbers")
    if symmetry != "general" and rows != columns:
        raise sizes.error(f"a {symmetry} matrix cannot be {rows} x {columns}")
    if layout == "array" and field == "pattern":
        raise banner.error("a pattern has to be in coordinate format")
    if layout == "array":
        triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        count = rows * columns if symmetry == "general" else triangle
    return rows, columns, count, layout, field, symmetry


def _entries(lines: Iterator[Line], count: int, width: int) -> tuple[Array, Array]:
    """Return `count` entries of `width` numbers each, and the line number of each entry."""
    table = np.empty((count, width))
    numbers = np.empty(count, int)
    done = 0
    while chunk := list(itertools.islice(lines, min(_CHUNK, count - done))):
        table[done : done + len(chunk)] = _parse(chunk, width)
        numbers[done : done + len(chunk)] = [line.number for line in chunk]
        done += len(chunk)
    if done < count:
        raise InputError(f"it is truncated: its header declares {count} entries, but only {done} follow")
    if extra := next(lines, None):
        raise extra.error(f"more than the {count} entries that the header declares")
    return table, numbers


def _parse(chunk: list[Line], width: int) -> Array:
    """Try NumPy's fast parser. The slow one accepts Fortran's exponents, and names the line of an error."""
    with contextlib.suppress(ValueError):
        table = np.loadtxt([line.text for line in chunk], comments=None, ndmin=2)
        if table.shape == (len(chunk), width) and np.isfinite(table).all():
            return table
    rows = [parse_row(line._replace(cells=line.text.partition("%")[0].split())) for line in chunk]
    for line, row in zip(chunk, rows, strict=True):
        if len(row) != width or row.dtype.kind == "c":
            raise line.error(
                f"{line.text.strip()[:60]!r} is not the {width} real number(s) that the header implies"
            )
    return np.array(rows)


def _positions(indices: Array, numbers: Array, shape: tuple[int, int], symmetry: str) -> tuple[Array, Array]:
    """Return the row and column indices of the entries, counted from 0."""
    outside = ((indices < 1) | (indices > shape) | (indices % 1 != 0)).any(axis=1)
    if outside.any():
        raise InputError(
            f"line {numbers[outside][0]}: the position is outside the {shape[0]} x {shape[1]} matrix, "
            "whose indices start at 1"
        )
    i, j = indices.T.astype(np.int64) - 1
    if symmetry != "general":
        twice = (i < j) & np.isin(j * shape[0] + i, i * shape[0] + j)
        if twice.any():
            raise InputError(
                f"line {numbers[twice][0]}: this entry's mirror image is listed too, though a {symmetry} "
                "file holds one triangle; declare the matrix 'general'"
            )
    return i, j
