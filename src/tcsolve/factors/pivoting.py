"""Pivots for a panel whose rows are spread over a process column, with no message for each of its columns.

Pivots need only be good enough to keep the entries from growing. Either search leaves L and U in place,
and returns the swaps as `Device.getrf` does, to the ranks of that process column.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cpu.host import net_moves
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.partition import BlockColumn
from tcsolve.factors.windowed import MOST_WINDOWED_MULTIPLIER
from tcsolve.matrix.comm import Exchange, Message

_MOST_MULTIPLIER = 3.0  # about what a tournament leaves, and within the range of every format's operands
LEAST_LOCAL_BLOCKS = 3  # from fewer rows, a local search seldom finds pivots that pass
_MOST_MISSES = 3  # in a row, after which no local search is tried


@dataclass
class LocalSearches:
    """How searches among some of the rows, a GPU's windows included, have fared in one factorization."""

    are_open: bool = True
    have_passed: bool = False  # any of them
    misses: int = 0

    def note(self, has_passed: bool) -> None:
        self.have_passed |= has_passed
        self.misses = 0 if has_passed else self.misses + 1
        self.are_open = self.misses < _MOST_MISSES


def has_choice(column: BlockColumn) -> bool:
    """Whether the process of the diagonal block has enough rows to choose from."""
    a, span = column.a, column.span
    return bool(a.shape[0] - span.start > (LEAST_LOCAL_BLOCKS - 1) * a.rows.ranks * a.rows.block)


def search_locally(method: BlockedMethod[Any], column: BlockColumn) -> Array | None:
    """Take the pivots from the diagonal block's own process, and check them (Duff, Hogg and Lopez, 2020).

    A GPU takes them from windows of those rows.
    If a multiplier is too large, every rank gets None, and the columns are as they were.
    """
    device, local = method.device, column.local
    before = local.copy()
    u11, pivots = column.a11_or_buffer(), device.xp.empty(column.width, np.int32)
    if column.has_a11:
        pivots = device.to_device(column.rows_at(0).astype(np.int32))[method.factor_columns(local)]
    column.broadcast_down(u11, pivots)

    passes, in_windows = True, method.blocking.own_leaf
    if column.has_a11:
        passes = bool(device.to_host(abs(u11.diagonal()).min()) >= np.finfo(u11.dtype).tiny)
    else:
        # L21 = A21 U11⁻¹
        method.divide_rows(local, u11)
    # Only rows that took no part in the search can have large multipliers.
    if passes and column.a21.size and (in_windows or not column.has_a11):
        most = device.xp.zeros(len(column.a21))
        device.row_maxima(column.a21, None, most)
        limit = MOST_WINDOWED_MULTIPLIER if in_windows else _MOST_MULTIPLIER
        passes = bool(device.to_host(most.max()) <= limit)
    column.exchange(Exchange(flag=not passes))
    if column.a.comm.any_flagged:
        local[...] = before
        return None
    return pivots


def play_tournament(method: BlockedMethod[Any], column: BlockColumn) -> Array:
    """Let the pivot rows of each process meet in pairs, up a tree (Grigori, Demmel and Xiang, 2011)."""
    device, local, width, offset = method.device, column.local, column.width, column.offset
    xp, a, span = device.xp, column.a, column.span
    height = a.shape[0] - span.start
    entrants, names = local, device.to_device(column.rows_at(offset).astype(np.int32))
    # One process's rows may have low rank, and rounding errors over its tiny pivots would overflow.
    unrounded = (
        replace(method, precision=replace(method.precision, bits=0)) if method.precision.bits else method
    )
    gap = 1
    while gap < a.rows.ranks and gap * a.rows.block < height:
        plays = column.is_mine and offset % gap == 0
        if plays and len(entrants) > width:
            winners = _play(unrounded, entrants)[1]
            entrants, names = entrants[winners], names[winners]
        count = min(width, height - (offset + gap) * a.rows.block)  # that the process at offset + gap offers
        if plays and offset % (2 * gap):
            column.exchange(
                Exchange(sends=[(column.rank_at(offset - gap), array) for array in (entrants, names)])
            )
        elif plays and offset + gap < a.rows.ranks and count > 0:
            theirs = xp.empty((count, width), a.dtype), xp.empty(count, np.int32)
            column.exchange(Exchange(receives=[(column.rank_at(offset + gap), array) for array in theirs]))
            entrants, names = xp.concatenate([entrants, theirs[0]]), xp.concatenate([names, theirs[1]])
        else:
            column.exchange(Exchange())
        gap *= 2

    lu11, pivots = xp.empty((width if column.is_mine else 0, width), a.dtype), xp.empty(width, np.int32)
    if column.has_a11:
        lu11, winners = _play(method, entrants)
        pivots = device.to_device(_swaps_for(device.to_host(names[winners])))
    column.broadcast_down(lu11, pivots)

    swap_across(column, pivots if column.is_mine else pivots[:0], [local])
    if column.has_a11:
        local[:width] = lu11
    # L21 = A21 U11⁻¹
    method.divide_rows(column.a21, lu11)
    return pivots


def _play(method: BlockedMethod[Any], rows: Array) -> tuple[Array, Array]:
    """Factor a copy of `rows`. Return its L11 and U11, and which rows were the pivots."""
    device, width = method.device, rows.shape[1]
    copy = device.empty((len(rows), width), rows.dtype)
    copy[...] = rows
    order = device.xp.arange(len(rows), dtype=np.int32)
    device.swap_rows(order.reshape(-1, 1), method.factor_columns(copy))
    return copy[:width], order[:width]


def _swaps_for(winners: Array) -> Array:
    """Return the swaps that bring these rows to the top, in this order."""
    place_of: dict[int, int] = {}
    row_at: dict[int, int] = {}
    pivots = np.empty(len(winners), np.int32)
    for i, winner in enumerate(winners.tolist()):
        pivots[i] = j = place_of.get(winner, winner)
        row_at[j] = displaced = row_at.get(i, i)
        place_of[displaced] = j
    return pivots


def swap_beside(column: BlockColumn, pivots: Array, among: slice) -> None:
    """Give a panel's row swaps to the columns `among` and, with the last of those, to the columns before it.

    Every rank has the `pivots`.
    """
    a, span, device = column.a, column.span, column.a.device
    rows, before = a.local[a.rows.before(span.start) :], span.start if among.stop == a.shape[1] else 0
    sides = [rows[:, a.columns.span(0, before)], rows[:, a.columns.span(among.start, among.stop)]]
    if a.rows.ranks > 1:
        on_host = device.to_host(pivots)
        if a.rows.owner(on_host).any():
            swap_across(column, pivots, sides)
            return
        pivots = device.to_device(a.rows.position(on_host))
    for side in sides if column.offset == 0 else []:
        device.swap_rows(side, pivots)


def swap_across(column: BlockColumn, pivots: Array, sides: list[Array]) -> None:
    """Swap rows of `sides`, which start at the diagonal, with one message for each pair of processes."""
    rows, device, start = column.a.rows, column.a.device, column.span.start
    xp, widths = device.xp, [side.shape[1] for side in sides]
    targets, sources = (start + moved for moved in net_moves(device.to_host(pivots)))

    def positions(indices: Array) -> Array:
        return device.to_device(rows.position(indices) - rows.before(start))

    sends: list[Message] = []
    receives: list[Message] = []
    arrivals = []
    for p in range(rows.ranks if any(widths) else 0):
        peer = column.a.rank_at(p, column.a.columns.rank)
        leaving = sources[rows.owns(sources) & (rows.owner(targets) == p)]
        arriving = targets[rows.owns(targets) & (rows.owner(sources) == p)]
        if len(leaving):
            entries = xp.concatenate([side[positions(leaving)] for side in sides], axis=1)
            sends += [(peer, entries)] if p != rows.rank else []
        if len(arriving):
            if p != rows.rank:
                entries = xp.empty((len(arriving), sum(widths)), column.a.dtype)
                receives.append((peer, entries))
            arrivals.append((positions(arriving), entries))
    column.exchange(Exchange(sends, receives))
    for where, entries in arrivals:
        for side, end in zip(sides, np.cumsum(widths).tolist(), strict=True):
            side[where] = entries[:, end - side.shape[1] : end]
