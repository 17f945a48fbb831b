"""The readings of a file of delimited text, and the matrix that each gives.

The file is read twice, to count the rows and to fill the matrix, so that the text is never all in memory.
"""

import array
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import host_memory
from tcsolve.device.layout import spans
from tcsolve.io.decoding import open_text
from tcsolve.io.errors import InputError, counted
from tcsolve.io.text.dialect import BLANKS, Dialect, find_decimal, find_dialects, split
from tcsolve.io.text.flags import Flags
from tcsolve.io.text.lines import Line, content, numbered
from tcsolve.io.text.numbers import is_value, parse, parse_rows
from tcsolve.io.text.outline import Outline, find_outline
from tcsolve.io.text.printed import Alignment, find_alignment, with_corner

_DECLARATION = re.compile(r'"?sep=(.)"?[,;]*', re.IGNORECASE)  # the line in which Excel names the delimiter
_LIKE_A_COMMENT = re.compile(r"[#%!]\S")
_HEAD_CHARACTERS, _HEAD_LINES = 1 << 14, 4  # The outline is found from this much text, plus this many lines.
_CELLS_AT_A_TIME = 1 << 12


@dataclass(frozen=True)
class Table:
    """One reading: the entries lie below line `header`, and right of `index` columns of labels."""

    path: Path
    flags: Flags
    dialect: Dialect
    alignment: Alignment | None
    outline: Outline
    header: int
    index: int
    first: Line  # the first row
    rows: int = 0
    # keys[k] holds each row's label, encoded by `key`, if the first k columns are taken for labels.
    keys: dict[int, Array] = field(default_factory=dict, compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.outline.width - self.index

    def lines(self) -> Iterator[Line]:
        """Yield the rows, split into cells."""
        with open_text(self.path) as stream:
            for line in itertools.dropwhile(lambda line: line.number <= self.header, numbered(stream)):
                text = content(line.text)
                if text != line.text and self._is_hidden_row(line):
                    text = line.text
                if text and not _DECLARATION.fullmatch(text):
                    line = Line(line.number, text, split(text, self.dialect.delimiter))
                    yield self.alignment.align(line) if self.alignment else line

    def _is_hidden_row(self, line: Line) -> bool:
        """Whether `line` is a row whose label starts like a comment, as #1 and %change do."""
        margin, width, labels = self.outline.margin, self.outline.width, self.outline.labels
        if not labels or not _LIKE_A_COMMENT.search(line.text):
            return False
        cells = split(line.text, self.dialect.delimiter)[margin : margin + width]
        if len(cells) < width or not all(map(is_value, cells[labels:])):
            return False
        if not _LIKE_A_COMMENT.search(" ".join(cells[:labels])):
            return False
        if self.flags.index is None:
            row = self.flags.spell("index", self.index)
            raise line.error(f"this may be a row ({row}), or a comment, whose mark needs a space after it")
        return True

    def load(self) -> Array:
        rows, columns = self.shape
        _require_room(rows, 8 * columns)
        values = np.empty(self.shape)
        start, lines = self.outline.margin + self.index, map(self._entries, self.lines())
        for span in spans(0, rows, 1 + _CELLS_AT_A_TIME // columns):
            chunk = list(itertools.islice(lines, span.stop - span.start))
            if len(chunk) < span.stop - span.start:
                raise InputError("it was changed while it was read")
            block = parse_rows(chunk, self.dialect.decimal or "point", start)
            if not np.can_cast(block.dtype, values.dtype):
                _require_room(rows, block.itemsize * columns)
                values = values.astype(block.dtype)
            values[span] = block
        return values

    def _entries(self, line: Line) -> Line:
        margin, width, remarks = self.outline[:3]
        stop = margin + width
        if len(line.cells) < stop + remarks or line.length > stop + remarks or any(line.cells[:margin]):
            values = counted(line.length - line.indent, "value")
            advice = f"; if it is a title, pass {self.flags.spell('header', line.number)}"
            raise line.error(
                f"the row has {values}, but other rows have {width + remarks}"
                + advice * (line.number == self.first.number)
            )
        return line._replace(cells=line.cells[margin + self.index : stop])

    def label(self, line: Line, index: int) -> str:
        return " ".join(" ".join(line.cells[self.outline.margin :][:index]).split())

    def notes(self) -> list[str]:
        margin, width, remarks = self.outline[:3]
        stop = margin + width
        has_gap = len(self.first.cells) == self.rows > width > 1 and "" in self.first.cells
        happened = {
            f"skipped {_span('line', 1, self.header)} as a title or header": self.header,
            f"skipped {_span('column', margin + 1, margin + self.index)} as row labels": self.index,
            f"skipped {_span('column', stop + 1, stop + remarks)} as remarks": remarks,
            f"skipped column {1 if margin else stop + 1} as empty, so the matrix is not square": has_gap,
            "read commas as decimal marks": self.dialect.decimal == "comma" and not self.flags.decimal,
        }
        return [note for note, applies in happened.items() if applies]


def find_tables(path: Path, flags: Flags, a: Dialect | None, columns_of_a: int | None) -> list[Table]:
    """Return a reading for each dialect and header that the file allows. For b, `a` is the dialect of A."""
    head, later_rows = _head(path, flags.header or 0)
    declared = _DECLARATION.fullmatch(head[0].text)
    if declared and len(head) > 1:
        head, dialects = head[1:], [Dialect(declared[1])]
    else:
        dialects = find_dialects(head, flags, a)
    tables = []
    for dialect in dialects:
        lines = [
            line._replace(cells=list(map(sys.intern, split(line.text, dialect.delimiter)))) for line in head
        ]
        alignment = None
        if dialect.delimiter == BLANKS:
            alignment = find_alignment(lines)
            lines = [alignment.align(line) if alignment else with_corner(line, lines[-1]) for line in lines]
        outline = find_outline(lines, later_rows, flags, columns_of_a, dialect.delimiter == BLANKS)
        if outline.labels >= outline.width:
            raise head[-1].error(f"{flags.spell('index', flags.index)} leaves no column of numbers")
        header = min(outline.headers)
        table = _scan(Table(path, flags, dialect, alignment, outline, header, outline.labels, head[0]), a)
        for header in outline.headers:
            skipped, first = next(pair for pair in enumerate(table.lines()) if pair[1].number > header)
            keys = {index: column[skipped:] for index, column in table.keys.items()}
            tables.append(replace(table, header=header, first=first, rows=table.rows - skipped, keys=keys))
    return tables


def _head(path: Path, header: int) -> tuple[list[Line], int]:
    """Return the first lines, and the number of later lines. Counting stops once A cannot be square."""
    head, characters = [], 0
    with open_text(path) as stream:
        lines = (Line(line.number, text) for line in numbered(stream) if (text := content(line.text)))
        for line in lines:
            head.append(line)
            characters += len(line.text) * (line.number > header)
            if characters > _HEAD_CHARACTERS:
                head += itertools.islice(lines, _HEAD_LINES)
                break
        if not head:
            raise InputError("the file is empty, but for blank lines and comments")
        later = sum(1 for _ in itertools.islice(lines, len(head[-1].text)))
    if header and header not in (line.number for line in head):
        raise InputError(f"--header names line {header}, which is blank, a comment or beyond the end")
    return head, later


def _scan(table: Table, a: Dialect | None) -> Table:
    """Count the rows, encode their labels and find the decimal mark, in one pass."""
    outline, columns = table.outline, table.shape[1]
    keys = {
        index: array.array("q")
        for index in (table.index, outline.proposed)
        if 0 < index < table.index + columns
    }
    rows = 0

    def entries() -> Iterator[Line]:
        nonlocal rows
        for rows, line in enumerate(table.lines(), 1):
            if rows.bit_count() == 1:  # At each power of two, require room for as many rows again.
                _require_room(rows, 8 * (columns + len(keys)))
            for index, column in keys.items():
                column.append(key(table.label(line, index)))
            cells = line.cells[outline.margin :][table.index : outline.width]
            if line.number > max(outline.headers) or all(map(is_value, cells)):  # A title is no evidence.
                yield Line(line.number, "", cells)

    lines = entries()
    decimal = table.flags.decimal or table.dialect.decimal
    decimal = decimal or find_decimal(lines, table.dialect.delimiter, table.flags, a)
    for _ in lines:  # Finish the pass if find_decimal has not.
        pass
    encoded = {index: np.frombuffer(column, np.int64) for index, column in keys.items()}
    return replace(table, dialect=table.dialect._replace(decimal=decimal), rows=rows, keys=encoded)


def key(label: str) -> int:
    """Encode a label in 8 bytes: a whole number as itself, and any other as a negative hash."""
    if label.isdecimal() and len(label) < 19:
        return int(label)
    number = parse(label.removeprefix("[").removesuffix(",]").replace(",", "."), "point")  # R prints [1,]
    if isinstance(number, float) and number.is_integer() and 0 <= number < 2**53:
        return int(number)
    return -1 - hash(label.casefold() if number is None else repr(number)) % 2**62


def _require_room(rows: int, bytes_per_row: int) -> None:
    if rows * bytes_per_row > host_memory():
        raise InputError("its numbers are too many for the free memory")


def _span(unit: str, first: int, last: int) -> str:
    return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"
