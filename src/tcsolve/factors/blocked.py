"""The right-looking blocked algorithm that LU, Cholesky and QR share, on any grid.

    [A11 A12]    1. Factor the panel [A11; A21], and send it along the process rows.
    [A21 A22]    2. Finish the block row A12.
                 3. Update A22 by one product in the low precision, and go on with A22.

A wide panel is factored by this same algorithm over its two halves, which gives the recursive
algorithms of Toledo (1997) and of Elmroth and Gustavson (2000).
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic

from tcsolve.arrays import Array
from tcsolve.device import PackedB
from tcsolve.device.layout import ceil_div, round_up, spans
from tcsolve.factors.method import Method, PhaseTimer, tall, vector_bytes
from tcsolve.factors.panel import Columns, P, arrays_of
from tcsolve.factors.task import Steps, Task
from tcsolve.factors.windowed import operand_bytes
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.triangular import solve_block
from tcsolve.precision import FP64

_HOST_UPDATE_WIDTH = 1024  # columns between looks at messages and at Ctrl-C
LEAD = 3  # the first part of a block row is the whole over this
_SLACK = 1.25  # for temporaries, and for the gaps between blocks of a memory pool


class BlockedMethod(Method, Generic[P]):
    """The steps of one factorization, whose panels are of type P.

    A panel's *extra* is what its factored entries do not show: pivots, failures, or the triangular
    factor of its reflectors.
    """

    has_one_call: ClassVar[bool] = False  # whether `factor_leaf` is fast enough for a whole matrix
    sends_block_row: ClassVar[bool] = False  # from one process row to the others, and so in two parts
    panel_cost: ClassVar[float] = 1.0  # the time of a panel's column, over that with a pivot search
    passes: ClassVar[int] = 1  # over the factors and over A, in a step of refinement
    panels_per_block: ClassVar[int] = 1  # how many of its panels are as wide as a GPU's tuned block

    @staticmethod
    @abstractmethod
    def flops(m: int, n: int) -> float:
        """Count the operations on a real matrix."""

    @property
    def tries_windows(self) -> bool:
        """Whether the next panel on a grid begins with a search for pivots that has to be checked."""
        return False

    def factor_work(self, work: Matrix, timer: PhaseTimer) -> list[Array]:
        """Factor the whole work matrix in place, and return each panel's extra."""
        return factor_blocked(self, work, timer, self.blocking.lookahead)

    # ---- 1. The panel

    def factor_panel(self, columns: Columns) -> Steps[P]:
        """Factor a panel, and send it along the process rows. Every rank of the grid calls this."""
        extra = None
        if columns.a.rows.ranks > 1 or (columns.a.comm.size > 1 and self.tries_windows):
            extra = yield from self.factor_across(columns)
        elif columns.is_mine:
            extra = self.factor_columns(columns.local)
        panel = (
            self.pack(columns, extra) if extra is not None and columns.is_mine else self.blank_panel(columns)
        )
        if columns.a.columns.ranks > 1:
            yield columns.along(*arrays_of(panel))
        return panel

    @abstractmethod
    def factor_across(self, columns: Columns) -> Steps[Array]:
        """Factor, in place, a panel that is spread over a process column. Its ranks all get the extra."""

    def factor_columns(self, columns: Array) -> Array:
        """Factor, in place, columns that are whole on this process, and return their extra."""
        width = columns.shape[1]
        if width <= self.blocking.leaf:
            return self.factor_leaf(columns)
        halves = Matrix.single(columns, self.device, self.half(width))
        return self.join(columns, *factor_blocked(self, halves, PhaseTimer()))

    def divide_rows(self, rows: Array, u: Array, conjugate: bool = False) -> None:
        """rows ← rows U⁻¹ for an upper triangle or its conjugate, with the products in the low precision."""
        device, precision, width = self.device, self.precision, len(u)
        if not rows.size:
            return
        if width <= self.blocking.leaf:
            device.divide_rows(rows, u, False, conjugate, precision.bits, self.blocking.own_leaf)
            return
        first, second = slice(0, self.half(width)), slice(self.half(width), width)
        # L1 = A1 U11⁻¹
        self.divide_rows(rows[:, first], u[first, first], conjugate)
        # L2 = (A2 − L1 U12) U22⁻¹
        l1, u12 = (
            device.pack_a(rows[:, first], precision),
            device.pack_b(u[first, second], precision, conjugate),
        )
        device.update(rows[:, second], l1, u12, precision)
        self.divide_rows(rows[:, second], u[second, second], conjugate)

    def half(self, width: int) -> int:
        """Where to split `width` columns: at a whole number of leaves, which keeps products aligned."""
        return round_up(ceil_div(width, 2), self.blocking.leaf)

    @abstractmethod
    def factor_leaf(self, columns: Array) -> Array:
        """Factor a few columns in place, in their own precision, and return their extra."""

    def join(self, columns: Array, first: Array, second: Array) -> Array:
        """Combine the extras of the two halves of `columns`."""
        return self.device.xp.concatenate([first, second])

    @abstractmethod
    def pack(self, columns: Columns, extra: Array) -> P:
        """Make the panel of this process's row from its share of the factored `columns`."""

    @abstractmethod
    def blank_panel(self, columns: Columns) -> P:
        """Return room for that on the other processes of the row."""

    @abstractmethod
    def extra(self, panel: P) -> Array:
        """Return what the factors keep of a panel."""

    # ---- 2. The block row, and 3. the update

    @abstractmethod
    def finish_block_row(self, columns: Columns, panel: P, among: slice) -> Steps[PackedB]:
        """Return the update's second operand, for this process's share of the columns `among`.

        Those are all after the panel, unless the method `sends_block_row`.
        """

    @abstractmethod
    def update(self, a: Matrix, panel: P, row: PackedB, columns: slice) -> None:
        """Update some local columns of A22. `row` holds just those."""

    def subtract(self, a: Matrix, left: Array, right: PackedB, columns: slice) -> None:
        """Subtract left · right from the last rows of some local columns."""
        self.device.update(a.local[len(a.local) - len(left) :, columns], left, right, self.precision)

    # ---- Memory

    def workspace(self, a: Matrix) -> int:
        if self.blocking.one_call:
            return super().workspace(a)
        m, n = tall(a).local.shape
        block = min(self.blocking.block, *a.shape)
        itemsize = self.precision.work_dtype(a.dtype).itemsize
        on_grid = a.comm.size > 1

        if self.precision.parts:
            operand_itemsize = self.precision.parts * itemsize // 2
        else:  # an operand is a view, unless it travels
            operand_itemsize = itemsize if on_grid else 0
        operands = self.operand_length(a, block, 2 if a.dtype.kind == "c" else 1) * block * operand_itemsize
        to_factor = operands + self.scratch_length(a, block) * itemsize
        if self.has_one_call and self.blocking.own_leaf and not on_grid:
            to_factor = max(to_factor, int(operand_bytes(self, a) / _SLACK))

        to_solve = vector_bytes(a)
        if self.device.is_gpu and self.precision is not FP64:  # the inverses of the diagonal blocks
            to_solve += 2 * min(m, n) * (block if on_grid else solve_block(n)) * itemsize
        copies = 1.5 if self.blocking.keeps_halves else 1
        return int(copies * self.work_bytes(a) + _SLACK * max(to_factor, to_solve))

    def operand_length(self, a: Matrix, block: int, copies: int) -> int:
        """Add up the long sides of the operands alive at once: A11, two panels, and a block row.

        A second operand holds so many `copies` of each entry.
        """
        m, n = tall(a).local.shape
        return int(block + 2 * max(m - block, 0) + copies * max(n - block, 0))

    def scratch_length(self, a: Matrix, block: int) -> int:
        """Count the entries that are copied: of a leaf and, across ranks, of a panel or of swapped rows."""
        m, n = tall(a).local.shape
        return int(2 * self.blocking.leaf * m + (max(m, 3 * n) * block if a.rows.ranks > 1 else 0))


def factor_blocked(
    method: BlockedMethod[P], a: Matrix, timer: PhaseTimer, lookahead: bool = False
) -> list[Array]:
    """Factor `a` in place, and return each panel's extra.

    With `lookahead`, the next panel is updated first, then factored and sent while the rest is updated.
    A block row that has to travel does so in two parts, each during the update with the other, as in
    rocHPL's split update. So a rank waits for no message that it has just asked for.
    """
    n = a.shape[1]
    blocks = spans(0, n, a.columns.block)
    is_split = lookahead and method.sends_block_row and a.rows.ranks > 1
    columns = Columns(a, blocks[0])
    panel = Task(method.factor_panel(columns), a.comm, timer, "panel").finish()
    step = _Step(method, columns, panel, timer, slice(columns.span.stop, columns.span.stop))
    del panel
    extras = []
    for following in [*blocks[1:], None]:
        extras.append(method.extra(step.panel))
        step.finish_block_row()
        timer.observer.advance(step.columns.width)
        if following is None:
            break
        ahead = slice(following.stop, _find_middle(a, following) if is_split else following.stop)
        next_step = Task(_begin_step(method, Columns(a, following), timer, ahead), a.comm, timer, "panel")
        if lookahead and ahead.stop < n:
            step.update(ahead.stop)
            step.update_during(next_step)
        else:
            step.update(n)
        step = next_step.finish()
    return extras


def _find_middle(a: Matrix, span: slice) -> int:
    """Where the first part of a block row ends. It has as many blocks for each process column."""
    n: int = a.shape[1]
    return min(n, int(span.stop) + round_up(ceil_div(n - span.stop, LEAD), a.columns.block * a.columns.ranks))


@dataclass
class _Step(Generic[P]):
    """A factored panel, which is applied to the columns after it, from left to right."""

    method: BlockedMethod[P]
    columns: Columns
    panel: P
    timer: PhaseTimer
    ready: slice  # the columns that are next to be updated,
    row: PackedB | None = None  # and their part of the block row

    def finish_block_row(self) -> None:
        """Make the rest of the block row, and meanwhile update the columns that have theirs."""
        a = self.columns.a
        rest = slice(self.ready.stop, a.shape[1])
        if self.row is not None and rest.start == rest.stop:
            return
        errand = Task(
            self.method.finish_block_row(self.columns, self.panel, rest), a.comm, self.timer, "update"
        )
        if self.row is not None:
            self.update_during(errand)
        self.ready, self.row = rest, errand.finish()

    def update(self, stop: int, errand: Task[Any] | None = None) -> None:
        """Update the columns that are ready, up to `stop`."""
        a, stop = self.columns.a, max(stop, self.ready.start)
        assert self.row is not None
        local = a.columns.span(self.ready.start, stop)
        for part in spans(0, local.stop - local.start, a.shape[1] if a.device.is_gpu else _HOST_UPDATE_WIDTH):
            with self.timer.timing("update"):
                some = slice(local.start + part.start, local.start + part.stop)
                self.method.update(a, self.panel, self.row.columns(part), some)
            (errand or a.comm).poll()
        self.ready, self.row = (
            slice(stop, self.ready.stop),
            self.row.columns(slice(local.stop - local.start, None)),
        )

    def update_during(self, errand: Task[Any]) -> None:
        self.columns.a.device.overlap(errand.start, partial(self.update, self.ready.stop, errand))


def _begin_step(
    method: BlockedMethod[P], columns: Columns, timer: PhaseTimer, ahead: slice
) -> Steps[_Step[P]]:
    """Factor a panel, and make its block row for the columns `ahead`, if there are any."""
    panel = yield from method.factor_panel(columns)
    row = (yield from method.finish_block_row(columns, panel, ahead)) if ahead.start < ahead.stop else None
    return _Step(method, columns, panel, timer, ahead, row)
