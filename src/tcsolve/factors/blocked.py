"""The right-looking blocked algorithm that LU, Cholesky and QR share, on any process grid.

    [A11 A12]    1. Factor the panel [A11; A21], and broadcast it along the process rows.
    [A21 A22]    2. Compute the block row, which takes the place of A12.
                 3. Update the trailing matrix A22 by one low-precision product, and continue with A22.

A wide panel is factored by this same algorithm over its two halves, which gives the recursive
algorithms of Toledo (1997) and of Elmroth and Gustavson (2000).
"""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from tcsolve.arrays import Array
from tcsolve.device import PackedB
from tcsolve.device.layout import ceil_div, round_up, spans
from tcsolve.factors.crout import scratch_bytes
from tcsolve.factors.lookahead import LookAhead
from tcsolve.factors.method import Method, PhaseTimer, tall, vector_bytes
from tcsolve.factors.partition import BlockColumn, Submatrix, partition
from tcsolve.factors.windowed import operand_bytes
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.triangular import solve_block
from tcsolve.precision import FP64

P = TypeVar("P", bound=tuple[Any, ...])  # a method's named tuple of what steps 2 and 3 need of a panel
LEAD = 3  # the leading part of a split block row has 1 / LEAD of its columns
_SLACK = 1.25  # allows for temporaries, and for fragmentation of the memory pool


def factor_blocked(method: "BlockedMethod[P]", a: Matrix, timer: PhaseTimer, overlaps: bool) -> list[Array]:
    """Factor `a` in place, and return each panel's auxiliary array. The equations are those of LU.

    With `overlaps`, the next panel is updated first, and is factored during the rest of the update.
    """
    n, auxiliaries = a.shape[1], []
    lookahead = LookAhead(a, timer, overlaps)
    is_split = overlaps and method.sends_block_row and a.rows.ranks > 1
    for span in spans(0, n, a.columns.block):
        # A12 and A22 begin right after the panel, unless the update is split: see `_factor_panel`.
        middle = _split_point(a, span) if is_split and span.start else span.stop
        a11, a12, a21, a22 = partition(a, span, slice(middle, n))
        column = BlockColumn(a11, a21, lookahead.exchange)

        # 1. The panel: P [A11; A21] = [L11; L21] U11
        factor_panel = partial(_factor_panel, method, column, middle, lookahead)
        panel = lookahead.run("panel", factor_panel, needs=middle)
        auxiliaries.append(method.auxiliary(panel))
        timer.observer.advance(column.width)
        if span.stop < middle == n:  # the leading part was the whole block row
            continue

        # 2. The block row: U12 = L11⁻¹ A12
        u12 = lookahead.run("update", partial(method.finish_block_row, column, panel, a12))

        # 3. The trailing update: A22 ← A22 − L21 U12
        lookahead.defer(partial(method.update, panel), a22, u12)
        del u12  # so that its memory is free before the next block row is allocated
    return auxiliaries


def _factor_panel(method: "BlockedMethod[P]", column: BlockColumn, middle: int, lookahead: LookAhead) -> P:
    """Factor a panel, and take steps 2 and 3 for any leading columns between it and column `middle`.

    This is rocHPL's split update: a block row is communicated in two parts, each during the update with the
    other part, so that no rank has to wait idle for it.
    """
    panel = method.factor_panel(column)
    if column.span.stop < middle:
        _, a12, _, a22 = partition(column.a, column.span, slice(column.span.stop, middle))
        lookahead.defer(partial(method.update, panel), a22, method.finish_block_row(column, panel, a12))
    return panel


def _split_point(a: Matrix, span: slice) -> int:
    """Return where the leading part of a block row ends. Each process column gets equally many blocks."""
    n: int = a.shape[1]
    return min(n, int(span.stop) + round_up(ceil_div(n - span.stop, LEAD), a.columns.block * a.columns.ranks))


class BlockedMethod(Method, Generic[P]):
    """The three steps of one factorization, whose factored panels are of type P.

    A *leaf* is a panel so narrow that it is factored in the precision of its storage, without recursion.
    A panel's *auxiliary array* is the output that its entries do not hold: LU's pivots, Cholesky's
    failure flags, or the triangular factor T of QR's block reflector.
    """

    has_one_call: ClassVar[bool] = False  # whether `factor_leaf` is fast enough for a whole matrix
    sends_block_row: ClassVar[bool] = False  # whether one process row computes it and broadcasts it
    panel_cost: ClassVar[float] = 1.0  # the time for a panel, relative to one with a pivot search
    passes: ClassVar[int] = 1  # how often an iteration of refinement reads A and the factors
    panels_per_block: ClassVar[int] = 1  # a GPU's tuned block size over this method's panel width

    @staticmethod
    @abstractmethod
    def flops(m: int, n: int) -> float:
        """Return the operation count for a real m × n matrix."""

    @property
    def tries_windows(self) -> bool:
        """Whether the next panel tries pivots from windows (windowed.py), which all ranks have to accept."""
        return False

    def factor_work(self, work: Matrix, timer: PhaseTimer) -> list[Array]:
        """Factor the whole work matrix in place, and return each panel's auxiliary array."""
        if not self.blocking.one_call:
            return factor_blocked(self, work, timer, self.blocking.lookahead)
        with timer.timing("panel"):
            auxiliary = self.factor_leaf(work.local)
        with timer.timing("update"):  # there is none, but a report lists both phases
            timer.observer.advance(work.shape[1])
        return [auxiliary]

    # ---- 1. The panel

    def factor_panel(self, column: BlockColumn) -> P:
        """Factor a panel, and broadcast it along the process rows. Every rank of the grid calls this."""
        auxiliary = None
        if column.a.rows.ranks > 1 or (column.a.comm.size > 1 and self.tries_windows):
            auxiliary = self.factor_across(column)
        elif column.is_mine:
            auxiliary = self.factor_columns(column.local)
        if auxiliary is not None and column.is_mine:
            panel = self.pack(column, auxiliary)
        else:
            panel = self.blank_panel(column)
        if column.a.columns.ranks > 1:
            column.broadcast_along(*(array for array in panel if array is not None))
        return panel

    @abstractmethod
    def factor_across(self, column: BlockColumn) -> Array:
        """Factor in place a panel that is spread over a process column, and return its auxiliary array."""

    def factor_columns(self, columns: Array) -> Array:
        """Factor in place a panel that is whole on this process, and return its auxiliary array."""
        width = columns.shape[1]
        if width <= self.blocking.leaf:
            return self.factor_leaf(columns)
        halves = Matrix.single(columns, self.device, self.half(width))
        return self.join(columns, *factor_blocked(self, halves, PhaseTimer(), overlaps=False))

    def divide_rows(self, rows: Array, u: Array, conjugate: bool = False) -> None:
        """rows ← rows U⁻¹ for an upper triangular U or its conjugate, with low-precision products."""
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
        l1 = device.pack_a(rows[:, first], precision)
        u12 = device.pack_b(u[first, second], precision, conjugate)
        device.update(rows[:, second], l1, u12, precision)
        self.divide_rows(rows[:, second], u[second, second], conjugate)

    def half(self, width: int) -> int:
        """Return where to split `width` columns: after whole leaves, which keeps the products aligned."""
        return round_up(ceil_div(width, 2), self.blocking.leaf)

    @abstractmethod
    def factor_leaf(self, columns: Array) -> Array:
        """Factor a leaf in place, and return its auxiliary array."""

    def join(self, columns: Array, first: Array, second: Array) -> Array:
        """Combine the auxiliary arrays of the two halves of a factored panel."""
        return self.device.xp.concatenate([first, second])

    @abstractmethod
    def pack(self, column: BlockColumn, auxiliary: Array) -> P:
        """Pack this process's rows of a factored panel for steps 2 and 3."""

    @abstractmethod
    def blank_panel(self, column: BlockColumn) -> P:
        """Return the buffers in which the other processes of the row receive the result of `pack`."""

    @abstractmethod
    def auxiliary(self, panel: P) -> Array:
        """Return the auxiliary array of a packed panel."""

    # ---- 2. The block row, and 3. the trailing update

    @abstractmethod
    def finish_block_row(self, column: BlockColumn, panel: P, a12: Submatrix) -> PackedB:
        """Return the right operand of the update, for this process's columns of `a12`.

        Unless the method `sends_block_row`, `a12` has all the columns after the panel.
        """

    @abstractmethod
    def update(self, panel: P, a22: Submatrix, right: PackedB) -> None:
        """Update a strip of the trailing matrix, given the same columns of the right operand."""

    # ---- Memory

    def workspace(self, a: Matrix) -> int:
        if self.blocking.one_call:
            return super().workspace(a)
        if self.blocking.is_compact:
            return int(self.work_bytes(a) / 2 + _SLACK * scratch_bytes(self, a))
        m, n = tall(a).local.shape
        block = min(self.blocking.block, *a.shape)
        itemsize = self.precision.work_dtype(a.dtype).itemsize
        on_grid = a.comm.size > 1

        if self.precision.parts:
            operand_itemsize = self.precision.parts * itemsize // 2
        else:  # an operand is a view of the work matrix, unless it is communicated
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
        """Return the total length of the operands that exist at once: A11, two panels and a block row.

        Each is `block` wide. A packed right operand holds each entry `copies` times.
        """
        m, n = tall(a).local.shape
        return int(block + 2 * max(m - block, 0) + copies * max(n - block, 0))

    def scratch_length(self, a: Matrix, block: int) -> int:
        """Return the number of entries in temporary copies: of a leaf, and of rows that ranks exchange."""
        m, n = tall(a).local.shape
        return int(2 * self.blocking.leaf * m + (max(m, 3 * n) * block if a.rows.ranks > 1 else 0))
