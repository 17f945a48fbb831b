"""Find the dialect of a table: the delimiter between its cells, and its decimal mark."""

import csv
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple, get_args

from tcsolve.io.text.flags import Decimal, Flags
from tcsolve.io.text.lines import Line
from tcsolve.io.text.numbers import is_value, parse

BLANKS = " "  # as a delimiter: any run of spaces and tabs

_ONLY_NUMBERS = re.compile(r"(?=.*\d)[\d\s,;|\"'.()+\-−eEdDij]+")
_LABEL_AND_ONE_COMMA = re.compile(r"[^\W\d][^,]*(?<! ) \d+,\S+")  # site 1,5
_NO_PAIR_OF_INTEGERS = re.compile(r"^\s*[-−]0,|,0\d|,\d{10}|;")


class Dialect(NamedTuple):
    delimiter: str
    decimal: Decimal | None = None  # None leaves it to `find_decimal`


# The three meanings of the only comma on a line, each with its value of --decimal and its description.
COMMAS = {
    Dialect(",", "point"): ("point", "a delimiter"),
    Dialect(BLANKS, "comma"): ("comma", "a decimal mark"),
    Dialect(BLANKS, "point"): ("thousands", "a mark of thousands"),
}


def split(text: str, delimiter: str) -> list[str]:
    if delimiter == BLANKS:
        text = text.replace("\t", " ").strip().rstrip("; ")
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def find_dialects(head: list[Line], flags: Flags, of_a: Dialect | None) -> list[Dialect]:
    """Return the dialect of the first lines, or several if a comma may be part of a number."""
    *above, last = head
    below_header = (line for line in above if line.number > (flags.header or 0))
    sample = [*(line.text for line in below_header if _ONLY_NUMBERS.fullmatch(line.text)), last.text]
    delimiter = _find_delimiter(sample[-20:])
    are_grouped, are_fractions = (
        delimiter == "," and _is_one_column(sample, mark) for mark in get_args(Decimal)
    )
    may_be_mark = are_fractions or (delimiter == BLANKS and _LABEL_AND_ONE_COMMA.fullmatch(last.text))
    if not (are_grouped or may_be_mark):
        return [Dialect(delimiter)]
    if are_grouped and (
        flags.thousands or any("," not in text or re.search(r",0\d", text) for text in sample)
    ):
        return [Dialect(BLANKS)]  # Neither 1,034 nor 950 is a pair of numbers.

    as_delimiter, as_mark, _ = COMMAS
    if flags.decimal:
        return [as_mark if flags.decimal == "comma" and may_be_mark else as_delimiter]
    a_has_commas = flags.role == "A" or (of_a is not None and of_a.delimiter == ",")
    has_whole_number = not all("," in text for text in sample)
    has_one_name = any(re.fullmatch(r'"[^",]*"', line.text) for line in above)  # from R's write.csv2
    shows_fractions = any(map(_NO_PAIR_OF_INTEGERS.search, sample)) or (has_whole_number and not a_has_commas)
    if are_fractions and (has_one_name or shows_fractions):
        return [Dialect(BLANKS)]
    has_header = any(_is_header(line.text, max(1, last.text.count(","))) for line in above)
    if has_header and not (of_a and of_a.decimal == "comma"):
        return [as_delimiter]
    # In A, two lines such as 4,1 are a 2 × 2 matrix. In b they are only if that is diagonal, like I.
    is_diagonal = a_has_commas and re.fullmatch(r"\S*[1-9]0*,0 0,\d+", " ".join(sample))
    if delimiter == "," and len(sample) == 2 and not has_whole_number and (flags.role == "A" or is_diagonal):
        return [as_delimiter]
    return list(itertools.compress(COMMAS, (True, may_be_mark, are_grouped)))


def _is_one_column(sample: list[str], decimal: Decimal) -> bool:
    return all(parse(text.strip("; \t"), decimal) is not None and text[0] != "," for text in sample)


def _is_header(text: str, commas: int) -> bool:
    """Whether `text` is names with `commas` commas and no spaces between them, and not a title or a row."""
    has_numbers = any(map(is_value, text.split())) and not text.startswith(",")
    return text.count(",") == commas and ", " not in text and not has_numbers


def _find_delimiter(sample: list[str]) -> str:
    """Of the delimiters that occur, return the one that leaves the fewest characters outside numbers."""
    unquoted = "".join(re.sub(r'"[^"]*"', "0", text).strip().rstrip("; \t") for text in sample)
    found = [mark for mark in ";|\t ," if mark in re.sub(" *, *", ",", unquoted)]
    if "\t" in found:
        found.insert(found.index("\t") + 1, BLANKS)
        if _tabs_only_align(sample):
            found.remove("\t")
    return min(found, key=lambda mark: sum(_leftover(text, mark) for text in sample), default=BLANKS)


def _leftover(text: str, delimiter: str) -> int:
    cells = split(text, delimiter)
    if len(cells) > 1 and cells[0][:1].isalpha():  # a label
        del cells[0]
    return sum(len(cell) - cell.count(" ") for cell in cells if not is_value(cell))


def _tabs_only_align(sample: list[str]) -> bool:
    """Whether a run of tabs is one delimiter that aligns the columns, and does not enclose empty cells."""
    gaps = {tuple(map(bool, split(text, "\t"))) for text in sample}
    if len(set(map(len, gaps))) > 1:
        return True
    return len(gaps) == 1 and "\t\t" in sample[0].strip() and len(sample) != len(gaps.pop())


def find_decimal(rows: Iterable[Line], delimiter: str, flags: Flags, of_a: Dialect | None) -> Decimal:
    """Return the decimal mark that the cells show.

    A cell such as ``1,234`` proves nothing. It is read as a fraction if other cells show that mark in
    fractions, and as thousands only if another cell, such as ``1,234.5``, groups its digits that way.
    """
    proof: dict[Decimal, tuple[int, str]] = {}
    unclear: dict[Decimal, tuple[int, str]] = {}
    grouping = False
    for row in rows:
        text = "".join(row.cells)
        if ("," not in text or "comma" in proof) and ("." not in text or "point" in proof):
            continue
        for cell in row.cells:
            point, comma = parse(cell, "point"), parse(cell, "comma")
            if (point is None) != (comma is None):
                proof.setdefault("comma" if point is None else "point", (row.number, cell))
                grouping |= "," in cell and "." in cell
            elif point != comma and re.search("[.,]", cell):
                unclear.setdefault("comma" if "," in cell else "point", (row.number, cell))
    advice = f"pass {flags.spell('decimal', 'point')} or {flags.spell('decimal', 'comma')}"
    if len(proof) == 2:
        (first, example), (number, cell) = sorted(proof.values())
        raise Line(number, "").error(f"{cell!r} and {example!r} on line {first} have different decimal marks")
    expects_comma = delimiter == ";" or (of_a is not None and of_a.decimal == "comma")
    decimal = next(iter(proof), "comma" if expects_comma and unclear else "point")
    if (ambiguous := unclear.get("point" if decimal == "comma" else "comma")) and not grouping:
        raise Line(ambiguous[0], "").error(f"{ambiguous[1]!r} may be a fraction or thousands; {advice}")
    return decimal
