"""Pair the rows of b with the equations when both files label their rows."""

import itertools

import numpy as np

from tcsolve.arrays import Array
from tcsolve.io.errors import InputError
from tcsolve.io.text.table import Table, key


def order_of_rows(
    a: Table | None, b: Table | None, pairing: str | None, transposed: bool, b_is_row: bool
) -> Array | None:
    """Return the order in which to take the entries of b, or None for the order of the file."""
    of_a, of_b = _labels(a, transposed), _labels(b, b_is_row)
    if pairing == "by-position":
        return None
    if b is None or of_a is None or of_b is None or len(of_a) != len(of_b):
        if pairing:
            raise InputError("--index by-label needs labels in both files, and only text has them")
        return None
    if np.array_equal(of_a, of_b):
        return None
    order = np.empty(len(of_a), int)
    order[np.argsort(of_a)] = np.argsort(of_b)
    is_permutation = np.array_equal(of_b[order], of_a) and len(np.unique(of_a)) == len(of_a)
    if is_permutation and pairing:
        return order

    # Default row numbers do not contradict words or other row numbers, so such rows are paired by position.
    # The same holds for the names of columns, which need not label the equations.
    is_uninformative = all(_are_row_numbers(keys) or (keys < 0).all() for keys in (of_a, of_b))
    is_uninformative &= _are_row_numbers(of_a) or _are_row_numbers(of_b)
    if not pairing and not is_permutation and (is_uninformative or transposed or b_is_row):
        return None
    row = 0 if b_is_row else int(np.argmax(of_a != of_b))
    line = next(itertools.islice(b.lines(), row, None))
    by_label = "--index by-label to reorder b, or " if is_permutation else ""
    raise line.error(f"the labels differ from those of A; pass {by_label}--index by-position to ignore them")


def _labels(table: Table | None, of_columns: bool) -> Array | None:
    if table is None:
        return None
    if not of_columns:
        return table.keys.get(table.index)
    names = table.outline.names[table.index :][: table.shape[1]]
    return np.array([key(" ".join(name.split())) for name in names]) if names else None


def _are_row_numbers(keys: Array) -> bool:
    return bool(keys[0] in (0, 1) and (np.diff(keys) == 1).all())
