"""Triangular solves on a process grid, with messages between neighbours only (after Li and Coleman, 1989).

The owner of the diagonal block Tᵢᵢ computes xᵢ, which is passed from rank to rank in its process column.
That column first updates the next few blocks of b and sends them to the next process column.
The update of the remaining blocks then overlaps with the work of the other process columns.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tcsolve.arrays import Array
from tcsolve.device.layout import spans
from tcsolve.matrix.comm import RelayStep, Transfer
from tcsolve.matrix.dense import Matrix

# xᵢ ← Tᵢᵢ⁻¹ bᵢ, given the first index of block i, bᵢ and xᵢ
DiagonalSolve = Callable[[int, Array, Array], None]


def substitute_in_ring(t: Matrix, lower: bool, b: Array, solve: DiagonalSolve) -> Array:
    """Return T⁻¹ b, where T is the lower or upper triangle of `t`. `b` is overwritten."""
    # The sum of `rest` over a process row is b minus the updates so far, so only one column starts with b.
    rest = t.take(t.rows, b)
    if not t.columns.owns(0 if lower else t.shape[1] - 1):
        rest.fill(0)
    x = t.device.xp.zeros(b.shape, b.dtype)
    t.comm.relay(list(_steps(t, lower, rest, x, solve)))
    t.comm.allreduce_sum([x], "all")  # exact, since each entry is nonzero on one rank only
    return x


def _steps(t: Matrix, lower: bool, rest: Array, x: Array, solve: DiagonalSolve) -> Iterator[RelayStep]:
    """Yield this rank's computations and transfers in order."""
    rows, columns, xp = t.rows, t.columns, t.device.xp
    direction = 1 if lower else -1
    blocks = spans(0, t.shape[1], rows.block)[::direction]
    above, below = (t.rank_at((rows.rank + s) % rows.ranks, columns.rank) for s in (-direction, direction))
    left, right = (t.rank_at(rows.rank, (columns.rank + s) % columns.ranks) for s in (-direction, direction))

    def rows_of(some: list[slice]) -> slice:
        first, last = (some[0], some[-1])[::direction] if some else (slice(0, 0),) * 2
        return rows.span(first.start, last.stop)

    def subtract(own: slice, span: slice, x_i: Array) -> None:
        # bⱼ ← bⱼ − Tⱼᵢ xᵢ
        if (strip := t.local[own, columns.span(span.start, span.stop)]).size:
            t.device.multiply(strip, x_i, rest[:, own], -1)

    for i, span in enumerate(blocks):
        if not columns.owns(span.start):
            continue
        next_turn = i + columns.ranks  # the next block of this process column
        if i:  # add the updates that the previous process columns have accumulated
            sums = rest[:, rows_of(blocks[i : next_turn - 1])]
            received = xp.empty(sums.shape, x.dtype)
            yield Transfer(left, received, is_send=False)
            yield partial(xp.add, sums, received, sums)

        # Compute or receive xᵢ, and pass it on. Its owner is at distance 0.
        distance = direction * (rows.rank - rows.owner(span.start)) % rows.ranks
        active_rows = min(rows.ranks, len(blocks) - i)  # the process rows that still have equations
        if distance >= active_rows:
            continue
        if distance:
            x_i = xp.empty(x[:, span].shape, x.dtype)
            yield Transfer(above, x_i, is_send=False)
        else:
            x_i = x[:, span]
            yield partial(solve, span.start, rest[:, rows_of([span])], x_i)
        if distance + 1 < active_rows:
            yield Transfer(below, x_i, is_send=True)

        # The next process column waits for the near blocks, so they are updated first.
        near = rows_of(blocks[i + 1 : next_turn])
        yield partial(subtract, near, span, x_i)
        yield Transfer(right, rest[:, near], is_send=True)
        yield partial(subtract, rows_of(blocks[next_turn:]), span, x_i)
