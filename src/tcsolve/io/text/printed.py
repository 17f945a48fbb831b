"""Printed tables: blanks separate the cells, so only its position shows which column a name belongs to."""

import itertools
import re
from typing import NamedTuple

from tcsolve.io.text.lines import Line
from tcsolve.io.text.numbers import is_value


class Alignment(NamedTuple):
    """A table as pandas and R print it. Each name ends above the end of its column."""

    length: int  # the number of characters in every line
    labels: int  # the number of words left of the first name, in the first row
    columns: int
    corner: int  # the position at which those words end

    def align(self, line: Line) -> Line:
        """Count the cells from the right, since a label may hold blanks or be left out."""
        is_header = not line.text[: self.corner].strip()
        is_complete = len(line.cells) == self.labels + self.columns and not is_header
        if is_complete or len(line.text.rstrip()) != self.length:
            return line
        label = "" if is_header else " ".join(line.cells[: -self.columns])
        entries = line.cells[-self.columns :]
        return line._replace(cells=[label, *[""] * (self.labels + self.columns - len(entries) - 1), *entries])


def find_alignment(head: list[Line]) -> Alignment | None:
    length = len(head[-1].text.rstrip())
    aligned = [line for line in head if len(line.text.rstrip()) == length]
    least = min(map(_indent, aligned))
    headers = list(itertools.takewhile(lambda line: _indent(line) > least, aligned))
    ends = _ends(aligned[len(headers)])
    for header in reversed(headers):
        named = [end for end in ends if end > _indent(header)]
        is_row = len(header.cells) != len(named) and all(map(is_value, header.cells))
        if len(named) < len(ends) and set(named) <= set(_ends(header)) and not is_row:
            labels = len(ends) - len(named)
            return Alignment(length, labels, len(named), ends[labels - 1])
    return None


def with_corner(line: Line, row: Line) -> Line:
    """Restore the empty cells of an indented header. ``to_csv(sep=" ")`` writes one space for each."""
    missing = len(row.cells) - len(line.cells)
    is_corner = _indent(line) == missing <= 3 or (_indent(line) and missing == 1 and row.cells[0].isdecimal())
    return line._replace(cells=[""] * missing + list(line.cells)) if is_corner and not _indent(row) else line


def _indent(line: Line) -> int:
    return len(line.text) - len(line.text.lstrip(" "))


def _ends(line: Line) -> list[int]:
    return [word.end() for word in re.finditer(r"\S+", line.text)]
