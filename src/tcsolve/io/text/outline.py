"""Where the entries lie in a table: below which line, and right of which column.

Words cannot be entries, so they are skipped at once. A header or an index of numbers could be entries, so
without proof it is only proposed, and `tcsolve.io.system` weighs it against the other file.
"""

import enum
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tcsolve.io.text.flags import Flags
from tcsolve.io.text.lines import Line
from tcsolve.io.text.numbers import is_value

_DATE = r"\d+([-/.])\d+\1\d+|\d{4}(-\d\d$|Q\d)|\d+:\d\d|\d+ days"
_WORD = re.compile(rf"{_DATE}|(?!(?:true|false)$)[^\W\d_]|\[\d+,\]", re.IGNORECASE)  # or R's [1,]
_INDEX_NAME = re.compile(r"index|idx|id|node|row|level_\d|rownames?", re.IGNORECASE)
_QUOTED_LABEL = re.compile(r'"\d+(\.\d+)?"[^"]*\d[^"]*')  # R's row name, beside numbers without quotes
_YEARS = range(1900, 2100)


class Evidence(enum.IntEnum):
    NONE = 0
    SUSPECTED = 1  # enough to refuse the reading that takes the numbers for entries
    MARKED = 2  # enough for a proof, if the other file confirms it
    PROVEN = 3


class Outline(NamedTuple):
    margin: int  # the number of empty columns on the left
    width: int  # the number of columns of labels and entries after those
    remarks: int  # the number of columns of words after those
    names: Sequence[str]  # the cells of the header, if there is one
    headers: dict[int, Evidence]  # each line on which the header may end, from the top; 0 stands for none
    labels: int  # the number of columns that are labels in every reading
    proposed: int  # a larger number of columns that may be labels
    evidence: Evidence  # for that


def find_outline(
    head: list[Line], later_rows: int, flags: Flags, columns_of_a: int, has_blanks: bool
) -> Outline:
    """Judge a table by its first lines, which so many `later_rows` follow.

    `has_blanks` says that blanks separate the cells.
    """
    lines = [line for line in head if line.number > (flags.header or 0)]
    last = next((line for line in reversed(lines) if any(map(is_value, line.cells))), None)
    if last is None:
        raise head[-1].error(f"{head[-1].text.strip()[:40]!r} is not a number, and no row follows it", 1)

    # The last line is the pattern of a row: perhaps words, then entries, then perhaps words again.
    entries = [column for column, cell in enumerate(last.cells) if is_value(cell)]
    start, remarks = max(entries[0], flags.index or 0), last.length - entries[-1] - 1
    rows = [line for line in lines if line is last or _is_row(line, start, remarks, last.length)]
    stop = max(statistics.multimode(row.length for row in rows))
    margin = min(row.indent for row in rows)
    upper = next((line for line in reversed(lines) if line.number < rows[0].number), last)
    for column, (name, cell) in enumerate(zip(upper.cells, last.cells, strict=False)):
        if name and not cell and not margin <= column < stop and upper.length > upper.indent + 1:
            advice = f"if line {upper.number} is a title, pass {flags.spell('header', upper.number)}"
            raise last.error(f"the cell under {name!r} is empty; {advice}", column + 1)

    head, rows = ([line._replace(cells=line.cells[margin:]) for line in some] for some in (head, rows))
    width = stop - margin
    headers = _find_headers(head, rows, flags, start - margin, width, columns_of_a)
    complete = [row for row in rows if row.number > min(headers) and row.length == width]
    rows = list(itertools.dropwhile(lambda row: row.indent, complete))
    if not rows:
        return Outline(margin, width, 0, [], headers, flags.index or 0, width, Evidence.NONE)
    above = [line for line in head if line.number < rows[0].number and line.number <= max(headers)]
    names = next((line.cells[:width] for line in reversed(above) if line.length == width), [])
    if not (names and all(_are_words(rows, column) for column in range(width - remarks, width))):
        remarks = 0
    rows = [row._replace(cells=row.cells[: width - remarks]) for row in rows]
    if flags.index is None:
        rows_of_a = len(rows) + later_rows if flags.role == "A" else None
        labels, proposed, evidence = _find_index(above, rows, names, rows_of_a, has_blanks)
    else:
        labels, proposed, evidence = flags.index, flags.index + 1, Evidence.NONE
    return Outline(margin, width - remarks, remarks, names, headers, labels, proposed, evidence)


def _is_row(line: Line, start: int, remarks: int, length: int) -> bool:
    """Whether `line` holds entries, perhaps in a damaged row that has to be reported and not skipped."""
    cells = list(filter(None, line.cells[start : line.length - remarks]))
    if cells and all(map(is_value, cells)) and line.length >= length:
        return True
    return all(is_value(word[0]) for word in re.finditer(r"[^\s,;|]+", line.text))  # with any delimiter


def _find_headers(
    head: list[Line], rows: list[Line], flags: Flags, start: int, width: int, columns_of_a: int
) -> dict[int, Evidence]:
    certain = flags.header or 0
    for upper, line in itertools.pairwise([Line(0, ""), *head]):
        if line == rows[0] != rows[-1] and _is_header(line, upper, rows[-1], flags, width):
            certain, rows = line.number, rows[1:]
    evidence = _evidence_of_header(rows, start, flags, columns_of_a)
    if evidence is Evidence.PROVEN and flags.header is None:
        return {rows[0].number: evidence}

    # A line of words and numbers may be a title, such as "Case 1", or a damaged row.
    above = [line for line in head if certain < line.number < rows[0].number]
    titles = [line for line in above if not _resembles_a_row(line, width)]
    headers = {titles[-1].number if titles else certain: Evidence.PROVEN}
    if flags.header is None and above:
        headers.setdefault(above[-1].number, Evidence.MARKED)
    if flags.header is None and evidence:
        headers[rows[0].number] = evidence
    return headers


def _is_header(line: Line, upper: Line, row: Line, flags: Flags, width: int) -> bool:
    """Whether the numbers on `line` are in quotes unlike those of `row`, or follow a corner."""
    is_quoted = line.text.count('"') == 2 * len(line.cells) and "," not in "".join(line.cells)
    # Under a complete header, it may be a row without a label. The upper levels of a MultiIndex repeat.
    names = upper.cells[upper.indent : width]
    is_under_header = upper.length == width and len(set(names)) == len(names) and all(names)
    return flags.header != 0 and (
        (is_quoted and not row.text.rstrip(",; \t").endswith('"'))
        or (line.indent > 0 and line.length == width and not is_under_header and flags.index != 0)
        or (bool(_INDEX_NAME.fullmatch(line.cells[0])) and line.cells[0] != row.cells[0])
    )


def _resembles_a_row(line: Line, width: int) -> bool:
    if not any(map(is_value, line.cells)) or line.indent or _INDEX_NAME.fullmatch(line.cells[0]):
        return False
    return line.length == width or is_value(line.cells[0])


def _evidence_of_header(rows: list[Line], start: int, flags: Flags, columns_of_a: int) -> Evidence:
    """Weigh the first of `rows` as a header that names the columns by numbers."""
    first, *below = rows
    if not below or (first.indent and flags.index == 0):
        return Evidence.NONE
    if first.indent or (start and first.cells[0][:1].isalpha() and below[0].cells[0][:1].isdecimal()):
        return Evidence.MARKED  # its label is missing, or a word above numbers or dates
    names = first.cells[start : first.length]
    entries = [cell for row in below for cell in row.cells[start : first.length]]
    is_apart = len(set(names)) == len(names) and _are_spelt_apart(names, entries)
    if is_apart and _counts(names, 0) and _are_surely_floats(entries, len(names)):
        return Evidence.PROVEN if len(names) > 1 else Evidence.MARKED
    if flags.role == "A" and len(rows) == len(names) == 2:  # a square matrix of order 2 stands as it is
        return Evidence(is_apart and _are_surely_floats(entries, 2))
    if _counts(names, 0) or any(_counts(names, year) for year in _YEARS):
        return Evidence.MARKED if is_apart or len(names) > 1 else Evidence.SUSPECTED
    return Evidence(is_apart or _counts(names, columns_of_a))  # b may be the last columns of A's frame


def _find_index(
    above: list[Line], rows: list[Line], names: Sequence[str], rows_of_a: int | None, has_blanks: bool
) -> tuple[int, int, Evidence]:
    """Return how many columns are labels for certain, a larger number, and the evidence for that."""
    width = len(rows[0].cells)

    def after_words(start: int) -> int:
        return next((column for column in range(start, width) if not _are_words(rows, column)), width - 1)

    labels = after_words(0)
    column = [row.cells[labels] for row in rows]
    entries = [cell for row in rows for cell in row.cells[labels + 1 :]]
    are_integers = all(map(str.isdecimal, column)) and len(set(column)) == len(column)
    is_apart = are_integers and _are_spelt_apart(column, entries)
    is_beside_floats = is_apart and _are_surely_floats(entries, len(rows))
    is_sequence = are_integers and _counts(column, int(column[0])) and len(rows) + width > 3
    origin = int(column[0]) if is_sequence else None
    excess = width - labels - rows_of_a if rows_of_a else None  # of columns over rows
    is_order_2 = excess == 0 and len(rows) == 2
    is_named = bool(names and _INDEX_NAME.fullmatch(names[labels]))
    short = (
        above[-1].cells if above and len(above[-1].cells) == width - 1 > 1 and all(above[-1].cells) else []
    )

    corner = len(list(itertools.takewhile(lambda name: not name or name.startswith("Unnamed: 0"), names)))
    if labels < corner < width:
        is_proven = (
            any(names[:corner])
            or _are_default_names(names[corner:])
            or any(not any(is_value(row.cells[k]) for row in rows) for k in range(labels, corner + 1))
            or (corner == 1 and is_beside_floats)
            or (
                corner == 1
                and not is_order_2
                and (origin == 0 or (origin == 1 and (is_apart or len(rows) > 3)))
            )
        )
    else:
        is_proven = not corner and (
            _are_default_names(short)
            or (is_named and origin in (0, 1))
            or (origin == 0 and is_beside_floats and excess in (None, 1) and len(rows) > 1)
        )
    proposed = max(corner, labels + 1)
    if proposed < width and (is_proven or all(_QUOTED_LABEL.fullmatch(row.text) for row in rows)):
        return after_words(proposed), after_words(proposed) + 1, Evidence.NONE
    if labels < corner or is_beside_floats or (is_apart and (not is_order_2 or origin == 0)):
        return labels, proposed, Evidence.MARKED
    if corner or not are_integers:
        return labels, proposed, Evidence.NONE

    is_headed = bool(names or short)
    if excess == 0:  # a square matrix is a sensible reading, so it takes more to doubt it
        counts = (origin == 0) + (
            origin is not None and len(rows) > 2
        ) + is_headed >= 2 and origin is not None
    else:
        counts = origin is not None and (origin < len(rows) or len(rows) > 2)
    lacks_a_name = bool(short) and not (has_blanks and excess == 0)  # as opposed to a title of as many words
    return labels, proposed, Evidence(counts or is_named or lacks_a_name or (is_headed and excess == 1))


def _are_words(rows: list[Line], column: int) -> bool:
    return all(_WORD.match(row.cells[column]) and not is_value(row.cells[column]) for row in rows)


def _counts(cells: Sequence[str], origin: int) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, origin))


def _are_default_names(names: Sequence[str]) -> bool:
    """Whether these are pandas' 0, 1, 2 or R's V1, V2, V3."""
    return _counts(names, 0) or (bool(names) and all(name == f"V{j}" for j, name in enumerate(names, 1)))


def _are_spelt_apart(labels: Sequence[str], entries: Sequence[str]) -> bool:
    """Whether one group is all integers and the other has none."""
    spellings = [{cell.lstrip("+-−").isdecimal() for cell in cells} for cells in (labels, entries)]
    return spellings in ([{True}, {False}], [{False}, {True}])


def _are_surely_floats(entries: Sequence[str], integers: int) -> bool:
    """Whether so many `integers` cannot be entries by chance: 4 is written 4.0, or fractions are long."""
    return any(re.search(r"[.,]0+(?!\d)" + r"|[.,]\d{3}" * (integers > 2), cell) for cell in entries)
