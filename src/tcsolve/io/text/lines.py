"""Number the lines of a text file, and drop blank lines, comments and rules."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

from tcsolve.device import host_memory
from tcsolve.io.errors import InputError

_SPREADSHEET_ERROR = r"N/A|NV\b|[A-Z/0]+[!?]|#{3,}\s*[,;\t]"
_COMMENT = re.compile(rf"#(?<!\S#)(?!{_SPREADSHEET_ERROR}).*")
_REMARKS = ("%", "!", "//", "Freq: ", "Name: ", "dtype: ")  # pandas prints the last three below a Series
_FILLER = re.compile(r"[\s,;|\"]*+|(?=[+|:\s]*+(?:---|===))[-=+|:\s]++")
_REAL = r"\d*\.\d*(?:[eEdD][+-]?\d+)?"
_RESPELLINGS = {  # These numbers would be split in the wrong place, and are rewritten first.
    re.compile(rf"\(\s*([+-]?{_REAL})\s*,\s*\+?(-?{_REAL})\s*\)"): r"\1+\2j",  # (1.0, 2.0)
    re.compile(r" (?<=[\d.] )([+-]) +(?=[\d.]+(?:[eE][+-]?\d+)?[ij])"): r"\1",  # 1 + 2i
    re.compile(r"-(?<=[ED][+-]\d\d-)(?=\d?\.\d+[ED][+-]\d\d(?![ij]))"): " -",  # 1.0E+00-2.0E+00
}
_BYTES_PER_CHARACTER = 200  # This bounds the length of a line, since the first few lines are held as cells.


class Line(NamedTuple):
    number: int
    text: str
    cells: Sequence[str] = ()

    @property
    def indent(self) -> int:
        """The number of empty cells at the start."""
        return next((i for i, cell in enumerate(self.cells) if cell), 0)

    @property
    def length(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return len(self.cells) - next((i for i, cell in enumerate(reversed(self.cells)) if cell), 0)

    def error(self, message: str, column: int | None = None) -> InputError:
        place = f"line {self.number}, column {column}" if column else f"line {self.number}"
        return InputError(f"{place}: {message}")


def numbered(stream: IO[str]) -> Iterator[Line]:
    """Yield the lines that are not blank, numbered as an editor numbers them."""
    longest = host_memory() // _BYTES_PER_CHARACTER
    for number, text in enumerate(iter(partial(stream.readline, longest), ""), 1):
        if "\0" in text:
            raise InputError(f"line {number} holds binary data: the file is damaged, or in an unknown format")
        if len(text) == longest:
            raise InputError(f"line {number} is too long for the free memory; a .npy file needs far less")
        text = text.replace("\ufeff", "").replace("\u200b", "").rstrip("\n\x1a")  # invisible in an editor
        if text.strip():
            yield Line(number, text)


def content(text: str) -> str:
    """Return a line without its comment, or nothing if it holds only delimiters and rules."""
    text = _COMMENT.sub("", text)
    if _FILLER.fullmatch(text) or text.lstrip().startswith(_REMARKS):
        return ""
    for pattern, replacement in _RESPELLINGS.items():
        text = pattern.sub(replacement, text)
    return text
