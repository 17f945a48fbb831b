"""The evidence that the first line of numbers in a table is a header, or its first column an index."""

import enum
import itertools
import re
from collections.abc import Sequence

from tcsolve.io.text.lines import Line
from tcsolve.io.text.numbers import is_value

INDEX_NAME = re.compile(r"index|idx|id|no\.|nr\.?|node|row|level_\d|rownames?", re.IGNORECASE)
_DATE = r"\d+([-/.])\d+\1\d+|\d{4}(-\d\d$|Q\d)|\d+:\d\d|\d+ days"
_WORD = re.compile(rf"{_DATE}|(?!(?:true|false)$)\(?[^\W\d_]|\[\d+,\]", re.IGNORECASE)  # or R's [1,]
_QUOTED_LABEL = re.compile(r'"\d+(\.\d+)?"[^"]*\d[^"]*')  # R quotes a row's name, but not its entries.
_YEARS = range(1900, 2100)


class Evidence(enum.IntEnum):
    NONE = 0
    SUSPECTED = 1  # The reading that takes the numbers for entries is refused.
    MARKED = 2  # The other file can complete the proof: by its shape for a header, or by the same index.
    PROVEN = 3  # An index is skipped. A header is skipped if the other file has such a header too.


def weigh_header(rows: list[Line], labels: int, columns_of_a: int | None) -> Evidence:
    """Return the evidence that the first of `rows` is a header. Their first `labels` columns are labels."""
    first, *below = rows
    if not below:
        return Evidence.NONE
    if first.indent or (labels and first.cells[0][:1].isalpha() and below[0].cells[0][:1].isdecimal()):
        return Evidence.MARKED  # The label of the line is missing, or is a word above numbers or dates.
    names = first.cells[labels : first.length]
    entries = [cell for row in below for cell in row.cells[labels : first.length]]
    is_apart = _are_spelt_apart(names, entries)
    if is_apart and _counts(names, 0) and _show_floats(entries, columns_of_a is not None or len(names) > 2):
        return Evidence.PROVEN  # pandas writes this with index=False.
    if columns_of_a is None and len(rows) == len(names) == 2:  # In a 2 × 2 A, a row 0, 1 is common.
        return Evidence(is_apart and _show_floats(entries, False))
    if any(_counts(names, origin) for origin in (0, *_YEARS)):
        return Evidence.MARKED if is_apart or len(names) > 1 else Evidence.SUSPECTED
    # b may be the last columns of A's frame.
    return Evidence(is_apart or _counts(names, columns_of_a or 0) or (labels > 0 and _counts(names, 1)))


def weigh_index(
    rows: list[Line], names: Sequence[str], short: Sequence[str], rows_of_a: int | None, has_blanks: bool
) -> tuple[int, int, Evidence]:
    """Return the number of columns that are certainly labels, a larger proposed number, and its evidence.

    `names` is a header with a cell for each column. `short` is a header that lacks one, as R writes it.
    The *corner* is the header's cells above the index, which pandas and R leave empty.
    """
    width = len(rows[0].cells)
    words = _after_words(rows, 0)
    corner = len(list(itertools.takewhile(lambda name: not name or name.startswith("Unnamed: 0"), names)))
    proposed = max(corner, words + 1)
    column = [row.cells[words] for row in rows]
    entries = [cell for row in rows for cell in row.cells[words + 1 :]]

    # Consecutive integers count only in three or more rows, since in two they often occur by chance.
    are_integers = all(map(str.isdecimal, column)) and len(set(column)) == len(column)
    origin = int(column[0]) if are_integers and _counts(column, int(column[0])) else None
    is_long_run = origin is not None and len(rows) > 2
    steps = {int(lower) - int(upper) for upper, lower in itertools.pairwise(column)} if are_integers else {0}
    is_apart = are_integers and _are_spelt_apart(column, entries)
    is_beside_floats = is_apart and _show_floats(entries, len(rows) > 2)
    is_square, is_square_without = (width - words - skipped == rows_of_a for skipped in (0, 1))
    is_order_2 = is_square and len(rows) == 2
    has_index_name = bool(names and INDEX_NAME.fullmatch(names[words]))

    # An empty corner may also be the indentation of a title, or a zero that was left blank.
    has_corner = words < corner < width
    corner_proofs = (
        any(names[:corner]),  # "Unnamed: 0" is an index that pandas has read as a column.
        _are_default_names(names[corner:]),
        are_integers and sum(not is_value(name) for name in names[corner:]) > 2,
        any(not any(is_value(row.cells[k]) for row in rows) for k in range(words, min(corner + 1, width))),
        corner == 1 and (is_long_run or is_beside_floats),
        corner == 1 and not is_order_2 and len(rows) + width > 3 and (origin == 0 or origin == is_apart == 1),
    )
    other_proofs = (
        all(_QUOTED_LABEL.fullmatch(row.text) for row in rows),
        _are_default_names(short),
        bool(short) and is_long_run and is_square_without,
        origin in (0, 1) and has_index_name,
        origin in (0, 1) and is_beside_floats and is_square_without,
        origin in (0, 1) and is_long_run and is_apart and not rows_of_a and _show_floats(entries, False),
    )
    if proposed < width and ((has_corner and any(corner_proofs)) or any(other_proofs)):
        return _after_words(rows, proposed), _after_words(rows, proposed) + 1, Evidence.NONE
    if has_corner or is_beside_floats or (is_apart and (origin == 0 or not is_order_2)):
        return words, proposed, Evidence.MARKED

    # If A is square with the first column, suspecting that column takes two signs of an index.
    is_headed = bool(names or short)
    signs = (origin == 0) + is_long_run + is_headed if is_square else 2 * (origin in (0, 1) or is_long_run)
    suspicions = (
        origin is not None and signs >= 2 and (rows_of_a != 1 or origin == 0),
        len(rows) > 2 and min(steps) > 0 and is_square_without,
        len(rows) > 2 and min(steps) > 1 and [*map(str, steps)] == column[:1],  # 10, 20, 30
        has_index_name,
        bool(short) and not (has_blanks and is_square),  # Otherwise `short` is a title of that many words.
        is_headed and is_square_without,
    )
    return words, proposed, Evidence(are_integers and not corner and any(suspicions))


def are_words(rows: list[Line], column: int) -> bool:
    return all(_WORD.match(row.cells[column]) and not is_value(row.cells[column]) for row in rows)


def _after_words(rows: list[Line], start: int) -> int:
    last = len(rows[0].cells) - 1
    return next((column for column in range(start, last) if not are_words(rows, column)), last)


def _counts(cells: Sequence[str], origin: int) -> bool:
    """Whether the cells are origin, origin + 1, and so on."""
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, origin))


def _are_default_names(names: Sequence[str]) -> bool:
    """Whether these are pandas' 0, 1, 2 or R's V1, V2, V3."""
    return _counts(names, 0) or (bool(names) and all(name == f"V{j}" for j, name in enumerate(names, 1)))


def _are_spelt_apart(labels: Sequence[str], entries: Sequence[str]) -> bool:
    """Whether the `labels` are distinct, and one group is all integers while the other has none."""
    spellings = [{cell.lstrip("+-−").isdecimal() for cell in cells} for cells in (labels, entries)]
    return len(set(labels)) == len(labels) and spellings in ([{True}, {False}], [{False}, {True}])


def _show_floats(entries: Sequence[str], by_length: bool) -> bool:
    """Whether an integer is written as 4.0 or, if `by_length`, an entry has three or more decimals."""
    return any(re.search(r"[.,]0+(?!\d)" + r"|[.,]\d{3}" * by_length, cell) for cell in entries)
