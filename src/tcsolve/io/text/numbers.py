"""Parse numbers as spreadsheets, Fortran, MATLAB, R and Python write them."""

import cmath
import contextlib
import functools
import re
from collections.abc import Sequence

import numpy as np

from tcsolve.arrays import Array
from tcsolve.io.text.flags import Decimal
from tcsolve.io.text.lines import Line

_TYPOGRAPHY = str.maketrans("−–\x96\xa0\u2009\u202f’\x92", "---   ''")  # \x96 and \x92 are Windows-1252
_GROUPED = {
    "point": re.compile(r"[+-]?[1-9]\d{0,2}(?:[, ']\d{3})+(?:\.\d*)?"),
    "comma": re.compile(r"[+-]?[1-9]\d{0,2}(?:[. ']\d{3})+(?:,\d*)?"),
}
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dq](?=[+-]?\d)|(?<=\d)(?=[+-]\d{3}$)")  # 1.0d0 and 1.0-100
_IMAGINARY = re.compile(r"\(?[\d.e+-]*[\d.][ij]\)?")
_IN_PLACE_OF_A_NUMBER = re.compile(
    r"n/?a|null|none|missing|-|\?|\*+|#.*|[$€£] ?[\d.,]+|[\d.,]+ ?[%€]", re.IGNORECASE
)
_ACCOUNTING = re.compile(r"\([\d.,]+\)|[\d.,]+-")


def parse(cell: str, decimal: Decimal) -> float | complex | None:
    """Return the value of `cell`, or None if it is not a number with this decimal mark."""
    text = cell.translate(_TYPOGRAPHY).lower().replace("+-", "-")
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub("[, ']" if decimal == "point" else "[. ']", "", text)
    if "_" in text or (decimal == "comma" and "." in text):
        return None
    if decimal == "comma":
        text = text.replace(",", ".")
    if "." in text or "d" in text:
        text = _FORTRAN_EXPONENT.sub("e", text)
    try:
        return complex(text.replace("i", "j")) if _IMAGINARY.fullmatch(text) else float(text)
    except ValueError:
        return None


@functools.lru_cache(1024)
def is_value(cell: str) -> bool:
    """Whether `cell` is a number or a placeholder for one, such as N/A, as opposed to a label."""
    is_number = parse(cell, "point") is not None or parse(cell, "comma") is not None
    return is_number or bool(_IN_PLACE_OF_A_NUMBER.fullmatch(cell) or _ACCOUNTING.fullmatch(cell))


def parse_rows(rows: Sequence[Line], decimal: Decimal = "point", skipped: int = 0) -> Array:
    """Return the numbers in rows of equal length. An error counts the `skipped` columns to their left."""
    texts = ("\t".join(row.cells).replace("D", "e") or "empty" for row in rows)
    if decimal == "comma":
        texts = (text.replace(".", "?").replace(",", ".") for text in texts)
    with contextlib.suppress(ValueError):
        values = np.loadtxt(texts, delimiter="\t", comments=None, ndmin=2)
        if values.shape == (len(rows), len(rows[0].cells)) and np.isfinite(values).all():
            return values
    return np.array([parse_row(row, decimal, skipped) for row in rows])


def parse_row(row: Line, decimal: Decimal = "point", skipped: int = 0) -> Array:
    values = [parse(cell, decimal) for cell in row.cells]
    for column, (cell, value) in enumerate(zip(row.cells, values, strict=True), skipped + 1):
        if value is None:
            raise row.error(_why_not_a_number(cell), column)
        if not cmath.isfinite(value):
            raise row.error(f"{cell!r} is not a finite number", column)
    return np.array(values)


def _why_not_a_number(cell: str) -> str:
    if not cell:
        return "the cell is empty; write 0 for a zero"
    if cell == "*":
        return "'*' marks a scale factor in MATLAB's rounded display; save the matrix with writematrix"
    if _ACCOUNTING.fullmatch(cell):
        return f"{cell!r} is not a number; if it is negative, put a minus sign in front"
    return f"{cell[:40]!r} is not a number; --header skips a title, and --index a column of labels"
