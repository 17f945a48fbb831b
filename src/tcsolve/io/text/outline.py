"""Find the entries in a table: the line below which they lie, and the column at which they start.

Words cannot be entries, so a header or an index of words is always skipped.
A header or an index of numbers could be entries. Without proof it is therefore only proposed,
and `tcsolve.io.system` decides with the help of the other file.
"""

import itertools
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tcsolve.io.text.evidence import INDEX_NAME, Evidence, are_words, weigh_header, weigh_index
from tcsolve.io.text.flags import Flags
from tcsolve.io.text.lines import Line
from tcsolve.io.text.numbers import is_value


class Outline(NamedTuple):
    margin: int  # the number of empty columns on the left
    width: int  # the number of columns of labels and entries after those
    remarks: int  # the number of columns of words after those
    names: Sequence[str]  # the cells of the header, if there is one
    headers: dict[int, Evidence]  # each line on which the header may end, from the top; 0 stands for none
    start: int  # the first line that may be a row
    labels: int  # the number of columns that are labels in every reading
    proposed: int  # a larger number of columns that may be labels
    evidence: Evidence  # the evidence that the `proposed` columns are labels


def find_outline(
    head: list[Line], later_rows: int, flags: Flags, columns_of_a: int | None, has_blanks: bool
) -> Outline:
    """Return the outline of a table from its first lines, `head`, which `later_rows` more rows follow.

    `columns_of_a` is None for A itself. `has_blanks` says that blanks separate the cells.
    """
    lines = [line for line in head if line.number > (flags.header or 0)]
    last = next((line for line in reversed(lines) if any(map(is_value, line.cells))), None)
    if last is None:
        raise head[-1].error(f"{head[-1].text.strip()[:40]!r} is not a number, and no row follows it", 1)

    # The last line serves as the pattern of a row: optional labels, then entries, then optional remarks.
    entries = [column for column, cell in enumerate(last.cells) if is_value(cell)]
    start, remarks = max(entries[0], flags.index or 0), last.length - entries[-1] - 1
    rows = [line for line in lines if line is last or _is_row(line, start, remarks, last.length)]
    if len(rows) > 1 and rows[0].cells[0][:1].isalpha() and not rows[1].text.startswith(" "):
        is_title = lines[lines.index(rows[0]) + 1].text.startswith(" ")  # "Case 1" above a printed header
        rows = rows[is_title:]

    # Empty columns at either side are skipped, unless the header names one: then its values are missing.
    stop = max(statistics.multimode(row.length for row in rows))
    margin = min(row.indent for row in rows)
    upper = next((line for line in reversed(lines) if line.number < rows[0].number), last)
    is_header = upper.length > upper.indent + 1 and not any(map(is_value, upper.cells))
    for column, (name, cell) in enumerate(zip(upper.cells, last.cells, strict=False)):
        if is_header and name and not cell and not margin <= column < stop:
            advice = f"if line {upper.number} is a title, pass {flags.spell('header', upper.number)}"
            raise last.error(f"the cell under {name!r} is empty; {advice}", column + 1)

    # Find the header, and then the labels and remarks in the complete rows below it.
    head, rows = ([line._replace(cells=line.cells[margin:]) for line in some] for some in (head, rows))
    width = stop - margin
    headers = _find_headers(head, rows, flags, start - margin, width, columns_of_a)
    complete = [row for row in rows if row.number > min(headers) and row.length == width]
    rows = list(itertools.dropwhile(lambda row: row.indent, complete))
    if not rows:
        return Outline(margin, width, 0, [], headers, last.number, flags.index or 0, width, Evidence.NONE)
    above = [line for line in head if line.number < rows[0].number and line.number <= max(headers)]
    names = next((line.cells[:width] for line in reversed(above) if line.length == width), [])
    if not (names and all(are_words(rows, column) for column in range(width - remarks, width))):
        remarks = 0
    rows = [row._replace(cells=row.cells[: width - remarks]) for row in rows]
    if flags.index is None:
        rows_of_a = len(rows) + later_rows if flags.role == "A" else None
        line = above[-1].cells if above else []
        short = line if len(line) == width - remarks - 1 > 1 and all(line) else []
        labels, proposed, evidence = weigh_index(rows, names, short, rows_of_a, has_blanks)
    else:
        labels, proposed, evidence = flags.index, flags.index + 1, Evidence.NONE
    return Outline(
        margin, width - remarks, remarks, names, headers, rows[0].number, labels, proposed, evidence
    )


def _is_row(line: Line, start: int, remarks: int, length: int) -> bool:
    """Whether `line` holds entries, perhaps in a damaged row that has to be reported and not skipped."""
    cells = list(filter(None, line.cells[start : line.length - remarks]))
    if cells and all(map(is_value, cells)) and line.length >= length:
        return True
    return all(is_value(word[0]) for word in re.finditer(r"[^\s,;|]+", line.text))  # with any delimiter


def _find_headers(
    head: list[Line], rows: list[Line], flags: Flags, start: int, width: int, columns_of_a: int | None
) -> dict[int, Evidence]:
    certain = flags.header or 0
    for upper, line in itertools.pairwise([Line(0, ""), *head]):
        if line == rows[0] != rows[-1] and _is_header(line, upper, rows[-1], flags, width):
            certain, rows = line.number, rows[1:]

    # A line of words and numbers may be a title, such as "Case 1", or a damaged row.
    above = [line for line in head if certain < line.number < rows[0].number]
    titles = [line for line in above if not _resembles_a_row(line, width)]
    headers = {titles[-1].number if titles else certain: Evidence.PROVEN}
    if flags.header is None and above:
        headers.setdefault(above[-1].number, Evidence.MARKED)
    is_entry_blank = rows[0].indent and flags.index == 0
    if flags.header is None and not is_entry_blank and (evidence := weigh_header(rows, start, columns_of_a)):
        headers[rows[0].number] = evidence
    return headers


def _is_header(line: Line, upper: Line, row: Line, flags: Flags, width: int) -> bool:
    """Whether a line of numbers is a header: it alone is quoted, or starts with an empty cell or "id"."""
    is_quoted = line.text.count('"') == 2 * len(line.cells) and "," not in "".join(line.cells)
    # Under a complete header, a line that starts with an empty cell may be a row that lacks its label.
    # An upper level of a pandas MultiIndex repeats its names, and so does not count as complete.
    names = upper.cells[upper.indent : width]
    is_under_header = upper.length == width and len(set(names)) == len(names) and all(names)
    return flags.header != 0 and (
        (is_quoted and not row.text.rstrip(",; \t").endswith('"'))
        or (line.indent > 0 and line.length == width and not is_under_header and flags.index != 0)
        or (bool(INDEX_NAME.fullmatch(line.cells[0])) and line.cells[0] != row.cells[0])
    )


def _resembles_a_row(line: Line, width: int) -> bool:
    if not any(map(is_value, line.cells)) or line.indent or INDEX_NAME.fullmatch(line.cells[0]):
        return False
    return line.length == width or is_value(line.cells[0])
