"""The blocks A11, A12, A21 and A22 of one step of the blocked algorithm, as each rank sees them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tcsolve.arrays import Array
from tcsolve.matrix.comm import Exchange, Message
from tcsolve.matrix.dense import Matrix


class Submatrix(NamedTuple):
    """A view of a[rows, columns], with global indices."""

    a: Matrix
    rows: slice
    columns: slice

    @property
    def local(self) -> Array:
        """This process's entries, of which there may be none."""
        a, rows, columns = self
        return a.local[a.rows.span(rows.start, rows.stop), a.columns.span(columns.start, columns.stop)]


def partition(a: Matrix, span: slice, right: slice) -> list[Submatrix]:
    """Return A11, A12, A21 and A22, where A11 is a[span, span], and A12 and A22 have the columns `right`."""
    below = slice(span.stop, a.shape[0])
    return [Submatrix(a, rows, columns) for rows in (span, below) for columns in (span, right)]


class BlockColumn:
    """[A11; A21], which one process column owns. Its rows are counted from the diagonal.

    The *offset* of a process row is its cyclic distance from the process row that owns A11.
    Every rank of the grid has to call `exchange`, and so the broadcasts, equally often.
    """

    def __init__(self, a11: Submatrix, a21: Submatrix, exchange: Callable[[Exchange], None]) -> None:
        self.a, self.span = a, span = a11.a, a11.columns
        self.exchange = exchange
        self.a11, self.a21 = a11.local, a21.local
        self.local = Submatrix(a, slice(span.start, a.shape[0]), span).local  # both of them
        self.width: int = span.stop - span.start
        self.is_last: bool = span.stop == a.shape[1]
        self.offset: int = (a.rows.rank - a.rows.owner(span.start)) % a.rows.ranks
        self.is_mine: bool = a.columns.owns(span.start)
        self.has_a11 = self.is_mine and self.offset == 0

    def rank_at(self, offset: int) -> int:
        """Return the rank at this offset in this process column."""
        return self.a.rank_at(self._process_row(offset), self.a.columns.rank)

    def rows_at(self, offset: int) -> Array:
        """Return the rows that the process at this offset holds."""
        rows: Array = self.a.rows.indices(self._process_row(offset), self.span.start) - self.span.start
        return rows

    def _process_row(self, offset: int) -> int:
        return (self.a.rows.owner(int(self.span.start)) + offset) % self.a.rows.ranks

    def a11_or_buffer(self) -> Array:
        """Return A11 on its owner and, on the other processes of its column, a buffer to receive it."""
        if self.has_a11:
            return self.a11
        return self.a.device.xp.empty((self.width if self.is_mine else 0,) * 2, self.a.dtype)

    def broadcast_down(
        self, *arrays: Array, sends: Sequence[Message] = (), receives: Sequence[Message] = ()
    ) -> None:
        """Broadcast arrays from the owner of A11 to its process column, after any other messages."""
        shared = [(self._process_row(0), array) for array in arrays if self.is_mine]
        self.exchange(Exchange(sends, receives, shared, scope=self.a.rows.scope))

    def broadcast_along(self, *arrays: Array) -> None:
        """Broadcast arrays from each owner of the block column to its process row."""
        root = self.a.columns.owner(int(self.span.start))
        self.exchange(Exchange(shared=[(root, array) for array in arrays], scope=self.a.columns.scope))
