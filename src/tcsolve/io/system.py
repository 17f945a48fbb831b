"""Read A and b. Text is either read correctly or refused; it is never guessed.

A *reading* of a text file is one choice of its dialect, its header and its index columns.
The readings in which the shapes of A and b agree are kept.
If one pair is left, and it discards no number without proof, that pair is taken.
Otherwise the error names the flags that choose between the readings.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.io.errors import InputError
from tcsolve.io.reading import declared_shape, detect, input_errors, read
from tcsolve.io.source import Source
from tcsolve.io.text.dialect import COMMAS
from tcsolve.io.text.evidence import Evidence
from tcsolve.io.text.flags import flags_for
from tcsolve.io.text.numbers import is_value
from tcsolve.io.text.pairing import order_of_rows
from tcsolve.io.text.table import Table, find_tables


@dataclasses.dataclass(frozen=True)
class Reading:
    """One interpretation of a file. Only text has a `table`, and only text has more than one reading.

    `assumptions` lists how this reading differs from the one that takes every number for an entry.
    Each key describes the ambiguity for the user, and its value is the evidence for this reading.
    """

    source: Source
    shape: tuple[int, ...]
    table: Table | None = None
    assumptions: Mapping[str, Evidence] = dataclasses.field(default_factory=dict, compare=False)

    def load(self) -> Array:
        with input_errors(self.source):
            return self.table.load() if self.table else read(self.source)

    def notes(self) -> list[str]:
        return [f"{self.source.path.name}: {note}" for note in self.table.notes()] if self.table else []


@dataclasses.dataclass(frozen=True)
class SystemReading:
    a: Reading
    b: Reading
    order: Array | None = None  # the permutation of the rows of b, if they are paired with A's by label

    def right_side(self) -> Array:
        b = self.b.load()
        if _is_row(b.shape, self.a.shape) or (self.b.table and b.shape[1] == 1):
            b = b.reshape(-1)
        return b if self.order is None else b[self.order]


def readings(source: Source, options: Mapping[str, Any], a: Reading | None = None) -> list[Reading]:
    """Return the readings of a file. `options` has the user's flags. For b, `a` is a reading of A."""
    with input_errors(source):
        if detect(source) != "text":
            found = [Reading(source, declared_shape(source))]
        else:
            dialect, columns = (a.table.dialect if a.table else None, a.shape[1]) if a else (None, None)
            tables = find_tables(source.path, flags_for(source.role, options), dialect, columns)
            found = [Reading(source, table.shape, table, _assumptions(table, tables)) for table in tables]
    if source.role == "A":
        require_matrix(source, found[0].shape)
    return found


def require_matrix(source: Source, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"A has to be a matrix with rows and columns, but {source.path} has shape {shape}")


def choose(of_a: list[Reading], b_source: Source, options: Mapping[str, Any]) -> SystemReading:
    """Return the one system that the readings of A and the file of b allow."""
    pairs = [
        pair
        for a, b in itertools.product(of_a, readings(b_source, options, of_a[0]))
        for pair in itertools.product(_with_indexes(a, b), _with_indexes(b, a))
    ]
    fitting = [(a, b) for a, b in pairs if _fits(b.shape, a.shape)]
    if not fitting:
        raise _mismatch(*pairs[0], pairs[-1])
    # If both files start with pandas' default header 0, 1, 2, ..., each confirms that the other is one.
    confirmed = [pair for pair in fitting if all(Evidence.PROVEN in r.assumptions.values() for r in pair)]
    fitting = confirmed or fitting

    # The shapes prove an assumption if its evidence is at least MARKED and every fitting pair makes it.
    of_pairs = [{**a.assumptions, **b.assumptions} for a, b in fitting]
    every = dict.fromkeys(itertools.chain(*of_pairs))
    unproven = [each for each in every if any(made.get(each, 0) < Evidence.MARKED for made in of_pairs)]
    if unproven or len(fitting) > 1:
        raise InputError(f"the text can be read in more than one way: {'; '.join(unproven or every)}")
    ((a, b),) = fitting
    if 0 in b.shape:
        raise InputError(f"b has no columns: {b_source.path} has shape {b.shape}")
    pairing, transposed = flags_for("b", options).pairing, options.get("transposed", False)
    with input_errors(b_source):
        order = order_of_rows(a.table, b.table, pairing, transposed, _is_row(b.shape, a.shape))
    return SystemReading(a, b, order)


def _is_row(b: tuple[int, ...], a: tuple[int, ...]) -> bool:
    return b == (1, a[0]) and a[0] != 1


def _fits(b: tuple[int, ...], a: tuple[int, ...]) -> bool:
    return _is_row(b, a) or (len(b) in (1, 2) and b[0] == a[0])


def _assumptions(table: Table, tables: list[Table]) -> dict[str, Evidence]:
    """Describe how `table` differs from the first of its file's `tables`, in its dialect and its header."""
    made = {}
    if table.dialect != tables[0].dialect:
        choices = dict(COMMAS[each.dialect] for each in tables)
        made[_ambiguity(table, tables[0].first.number, "the comma", "decimal", choices)] = Evidence.MARKED
    for upper, lower in itertools.pairwise(headers := table.outline.headers):
        ambiguity = _ambiguity(table, lower, "it", "header", {upper: "a row", lower: "a header"})
        if lower <= table.header:
            made[ambiguity] = headers[lower]
        elif lower == table.first.number and table.first.indent > table.outline.margin:
            made[ambiguity] = Evidence.SUSPECTED  # Read as a row, the line would start with an empty cell.
    return made


def _ambiguity(table: Table, line: int, subject: str, flag: str, choices: Mapping[Any, str]) -> str:
    either = " or ".join(f"{what} ({table.flags.spell(flag, value)})" for value, what in choices.items())
    return f"{table.path.name}, line {line}: {subject} may be {either}"


def _with_indexes(reading: Reading, other: Reading) -> list[Reading]:
    """Return `reading` with each number of label columns that is plausible beside the `other` file."""
    table = reading.table
    if not table or table.flags.index is not None or table.outline.proposed not in table.keys:
        return [reading]
    index, evidence = table.outline.proposed, table.outline.evidence
    if other.table:
        evidence = max(evidence, _evidence_of_sharing(table, other.table))
    if evidence is Evidence.NONE:
        return [reading]
    indexed = dataclasses.replace(table, index=index)
    if evidence is Evidence.PROVEN:
        return [Reading(reading.source, indexed.shape, indexed, reading.assumptions)]
    subject = "the first column" if index == 1 else f"column {table.outline.margin + index}"
    choices = {table.index: "values", index: "labels"}
    ambiguity = _ambiguity(table, table.outline.start, subject, "index", choices)
    assumptions = {**reading.assumptions, ambiguity: Evidence.SUSPECTED}
    return [reading, Reading(reading.source, indexed.shape, indexed, assumptions)]


def _evidence_of_sharing(table: Table, other: Table) -> Evidence:
    """Return the evidence for `table`'s proposed index that comes from its occurrence in the `other` file."""
    index, evidence = table.outline.proposed, table.outline.evidence
    column = table.keys[index]
    names = list(zip(table.outline.names[:2], other.outline.names[:2], strict=False))
    has_one_name = len(names) == 2 and names[0][0] == names[0][1] != "" and names[1][0] != names[1][1]
    arrange = np.sort if len(column) > 2 else np.asarray  # The rows may be in another order.
    shared = [count for count, keys in other.keys.items() if np.array_equal(arrange(keys), arrange(column))]
    if not shared or (column == column[0]).all():  # A constant column is the intercept of a regression.
        return Evidence(has_one_name and index == 1)
    if shared[0] == other.index:  # In the other file, these columns are certainly labels.
        return Evidence.PROVEN if evidence is Evidence.MARKED else Evidence.SUSPECTED
    a, b = (table, other) if table.flags.role == "A" else (other, table)
    if a.shape[0] == a.shape[1] <= b.shape[1]:  # b may be A itself, or the identity.
        return Evidence(has_one_name)
    are_marked = evidence is other.outline.evidence is Evidence.MARKED
    return Evidence.PROVEN if are_marked and (column == other.keys[shared[0]]).all() else Evidence.SUSPECTED


def _mismatch(a: Reading, b: Reading, most_skipped: tuple[Reading, Reading]) -> InputError:
    """Return the error for shapes that agree in no reading, with the likely causes."""
    for reading in most_skipped:
        if reading.table:
            reading.load()  # This raises for a damaged line, which is the likeliest cause.
    causes = [*a.notes(), *b.notes()]
    for this, other in (a, b), (b, a):
        if (table := this.table) and other.shape:
            name, spell = table.path.name, table.flags.spell
            if table.rows > other.shape[0]:
                line = table.first.number
                causes.append(f"if line {line} of {name} is a header, pass {spell('header', line)}")
            elif any(map(is_value, table.outline.names)):
                causes.append(f"if line {table.header} of {name} is a row, pass {spell('header', 0)}")
    if a.table or b.table:
        causes.append("a blank line or an empty first cell is not a zero, so write 0")
    return InputError(
        f"A is {a.shape[0]} x {a.shape[1]}, so b needs {a.shape[0]} rows, "
        f"but {b.source.path} has shape {b.shape}" + "".join(f"; {cause}" for cause in causes)
    )
