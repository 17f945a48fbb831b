"""Read the two sides of a system: right, or refused.

A text file may have several readings. Those in which the shapes of A and b agree are kept. If one is left,
and it discards no number without proof, it is taken. Otherwise the refusal names the flags that choose.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.io.errors import InputError
from tcsolve.io.reading import blamed_on, declared_shape, detect, read
from tcsolve.io.source import Source
from tcsolve.io.text.dialect import COMMAS
from tcsolve.io.text.evidence import Evidence
from tcsolve.io.text.flags import flags_for
from tcsolve.io.text.numbers import is_value
from tcsolve.io.text.pairing import order_of_rows
from tcsolve.io.text.table import Table, survey


@dataclasses.dataclass(frozen=True)
class Reading:
    """`doubts` are the choices that set it apart from the plainest reading of the file.

    Each is described for the user, and has the evidence for it.
    """

    source: Source
    shape: tuple[int, ...]
    table: Table | None = None
    doubts: Mapping[str, Evidence] = dataclasses.field(default_factory=dict, compare=False)

    def load(self) -> Array:
        with blamed_on(self.source):
            return self.table.load() if self.table else read(self.source)

    def notes(self) -> list[str]:
        return [f"{self.source.path.name}: {note}" for note in self.table.notes()] if self.table else []


@dataclasses.dataclass(frozen=True)
class System:
    a: Reading
    b: Reading
    order: Array | None = None  # of the rows of b, if they are paired by label

    def right_side(self) -> Array:
        b = self.b.load()
        if _is_row(b.shape, self.a.shape) or (self.b.table and b.shape[1] == 1):
            b = b.reshape(-1)
        return b if self.order is None else b[self.order]


def readings(source: Source, options: Mapping[str, Any], a: Reading | None = None) -> list[Reading]:
    """Return what the file may hold. `options` has the user's flags, and for b, `a` is a reading of A."""
    with blamed_on(source):
        if detect(source) != "text":
            found = [Reading(source, declared_shape(source))]
        else:
            dialect, columns = (a.table.dialect if a.table else None, a.shape[1]) if a else (None, None)
            tables = survey(source.path, flags_for(source.role, options), dialect, columns)
            found = [Reading(source, table.shape, table, _doubts(table, tables)) for table in tables]
    if source.role == "A":
        require_matrix(source, found[0].shape)
    return found


def require_matrix(source: Source, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"A has to be a matrix with rows and columns, but {source.path} has shape {shape}")


def choose(of_a: list[Reading], b_source: Source, options: Mapping[str, Any]) -> System:
    """Return the one system that the readings of A and the file of b allow."""
    pairs = [
        pair
        for a, b in itertools.product(of_a, readings(b_source, options, of_a[0]))
        for pair in itertools.product(_with_indexes(a, b), _with_indexes(b, a))
    ]
    fitting = [(a, b) for a, b in pairs if _fits(b.shape, a.shape)]
    if not fitting:
        raise _mismatch(*pairs[0], pairs[-1])
    # Two headers from pandas prove each other.
    fitting = [pair for pair in fitting if all(Evidence.PROVEN in r.doubts.values() for r in pair)] or fitting

    # The shapes settle a choice that is marked, and that every fitting pair makes.
    choices = [{**a.doubts, **b.doubts} for a, b in fitting]
    doubts = dict.fromkeys(itertools.chain(*choices))
    unsettled = [doubt for doubt in doubts if any(made.get(doubt, 0) < Evidence.MARKED for made in choices)]
    if unsettled or len(fitting) > 1:
        raise InputError(f"the text can be read in more than one way: {'; '.join(unsettled or doubts)}")
    ((a, b),) = fitting
    if 0 in b.shape:
        raise InputError(f"b has no columns: {b_source.path} has shape {b.shape}")
    pairing = flags_for("b", options).pairing
    with blamed_on(b_source):
        order = order_of_rows(
            a.table, b.table, pairing, options.get("transposed", False), _is_row(b.shape, a.shape)
        )
    return System(a, b, order)


def _is_row(b: tuple[int, ...], a: tuple[int, ...]) -> bool:
    return b == (1, a[0]) and a[0] != 1


def _fits(b: tuple[int, ...], a: tuple[int, ...]) -> bool:
    return _is_row(b, a) or (len(b) in (1, 2) and b[0] == a[0])


def _doubts(table: Table, tables: list[Table]) -> dict[str, Evidence]:
    """Describe how `table` differs from the first of its file's `tables`, in its dialect and its header."""
    doubts = {}
    if table.dialect != tables[0].dialect:
        choices = dict(COMMAS[each.dialect] for each in tables)
        doubts[_doubt(table, tables[0].first.number, "the comma", "decimal", choices)] = Evidence.MARKED
    for upper, lower in itertools.pairwise(headers := table.outline.headers):
        doubt = _doubt(table, lower, "it", "header", {upper: "a row", lower: "a header"})
        if lower <= table.header:
            doubts[doubt] = headers[lower]
        elif lower == table.first.number and table.first.indent > table.outline.margin:
            doubts[doubt] = Evidence.SUSPECTED  # as a row, it starts with an empty cell
    return doubts


def _doubt(table: Table, line: int, subject: str, flag: str, choices: Mapping[Any, str]) -> str:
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
    indexed = dataclasses.replace(table, index=index)
    if evidence is Evidence.PROVEN:
        return [Reading(reading.source, indexed.shape, indexed, reading.doubts)]
    subject = "the first column" if index == 1 else f"column {table.outline.margin + index}"
    doubt = _doubt(table, table.outline.start, subject, "index", {table.index: "values", index: "labels"})
    alternative = Reading(
        reading.source, indexed.shape, indexed, {**reading.doubts, doubt: Evidence.SUSPECTED}
    )
    return [reading, alternative] if evidence else [reading]


def _evidence_of_sharing(table: Table, other: Table) -> Evidence:
    """Weigh the columns that `table` proposes as an index, if the `other` file starts with them too."""
    index, evidence = table.outline.proposed, table.outline.evidence
    column = table.keys[index]
    names = list(zip(table.outline.names[:2], other.outline.names[:2], strict=False))
    has_one_name = len(names) == 2 and names[0][0] == names[0][1] != "" and names[1][0] != names[1][1]
    arrange = np.sort if len(column) > 2 else np.asarray  # the rows may be in another order
    shared = [count for count, keys in other.keys.items() if np.array_equal(arrange(keys), arrange(column))]
    if not shared or (column == column[0]).all():  # a constant column is an intercept
        return Evidence(has_one_name and index == 1)
    if shared[0] == other.index:  # there they are labels for certain
        return Evidence.PROVEN if evidence is Evidence.MARKED else Evidence.SUSPECTED
    a, b = (table, other) if table.flags.role == "A" else (other, table)
    if a.shape[0] == a.shape[1] <= b.shape[1]:  # b may be A itself, or the identity
        return Evidence(has_one_name)
    are_marked = evidence is other.outline.evidence is Evidence.MARKED
    return Evidence.PROVEN if are_marked and (column == other.keys[shared[0]]).all() else Evidence.SUSPECTED


def _mismatch(a: Reading, b: Reading, most_skipped: tuple[Reading, Reading]) -> InputError:
    for reading in most_skipped:
        if reading.table:
            reading.load()  # a damaged line is the likelier cause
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
