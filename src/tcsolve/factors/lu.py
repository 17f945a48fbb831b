"""P Â = L U with partial pivoting.

A GPU below FP64, and a grid, first try pivots from some of the rows, and fall back on a tournament of all.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import PackedB
from tcsolve.device.cuda.leaf import Kind, factor_window
from tcsolve.device.layout import spans
from tcsolve.device.operands import Halves
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.crout import factor_in_16_bits
from tcsolve.factors.determinant import Determinant, sign_of_permutation
from tcsolve.factors.method import Factors, PhaseTimer, StoredFactors
from tcsolve.factors.partition import BlockColumn, Submatrix
from tcsolve.factors.pivoting import (
    LocalSearches,
    has_choice,
    play_tournament,
    search_locally,
    swap_beside,
)
from tcsolve.factors.right_looking import factor_in_windows
from tcsolve.factors.scaling import Scaled
from tcsolve.factors.windowed import most_growth
from tcsolve.matrix.comm import Exchange
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import FP64

log = logging.getLogger("tcsolve")


class LUPanel(NamedTuple):
    l21: Array  # packed for the update
    pivots: Array  # empty without a pivot search
    l11: Array | None = None  # only in the process row of the diagonal block


@dataclass(frozen=True)
class LU(BlockedMethod[LUPanel]):
    _local: LocalSearches = field(default_factory=LocalSearches, compare=False)
    _in_windows: bool = False  # whether a leaf takes its pivots from a window, unchecked

    name = "lu"
    has_one_call = sends_block_row = True

    @property
    def searches(self) -> bool:
        """Whether it searches for pivots."""
        return True

    @property
    def _kind(self) -> Kind:
        return "PIVOTED" if self.searches else "UNPIVOTED"

    @property
    def tries_windows(self) -> bool:
        return self.blocking.own_leaf and self.searches and self._local.are_open

    @staticmethod
    def flops(m: int, n: int) -> float:
        return 2 / 3 * n**3

    def workspace(self, a: Matrix) -> int:
        if self.blocking.one_call and self.device.is_gpu:  # cuSOLVER takes as much again as the matrix
            return super().workspace(a) + self.work_bytes(a)
        return super().workspace(a)

    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        if self.blocking.is_compact:
            return factor_in_16_bits(self, a, self._kind, timer)
        if factors := self._try_to_factor(a, timer):
            return factors
        log.debug("pivots from some of the rows left L or U too large, so the pivots come from a tournament")
        timer.observer.begin(f"{self.precision.name} {self.name}", a.matrix.shape[1])
        closed = LocalSearches(are_open=False)
        return LU(self.device, self.precision, self.blocking, self.forbid_transpose, _local=closed).factor(
            a, timer
        )

    def _try_to_factor(self, a: Scaled, timer: PhaseTimer) -> "LUFactors | None":
        """Return None if windows or local searches were tried, and their pivots do not stand."""
        # Row swaps want contiguous rows, and the vendor's routine wants columns.
        # Factoring Âᴴ in place of Â saves a transposing copy.
        by_rows, is_alone = not self.blocking.one_call, a.matrix.comm.size == 1
        of_adjoint = is_alone and not self.forbid_transpose and a.matrix.is_by_rows != by_rows
        work = a.take_draft() or (a.H if of_adjoint else a).rounded(
            self.precision, self.blocking.block, by_rows
        )
        if is_alone and self.blocking.own_leaf and self._local.are_open:
            windowed = factor_in_windows(self, work, self._kind, timer)
            return LUFactors(work, windowed.order, of_adjoint, windowed.halves) if windowed else None
        factors = LUFactors(work, _order_after(work, self.factor_work(work, timer)), of_adjoint)
        has_grown = self._local.have_passed and not factors.measure_growth() <= most_growth(work.shape[0])
        return None if has_grown else factors

    def factor_leaf(self, columns: Array) -> Array:
        device, width = self.device, columns.shape[1]
        if self._in_windows or not self.searches:
            # P A11 = L11 U11, for the rows of a window
            pivots = device.xp.empty(width if self.searches else 0, np.int32)
            factor_window(columns, self._kind, slice(0, width), pivots)
            device.swap_rows(columns, pivots)
        elif self.precision.bits:
            # The search leaves multipliers that are not rounded, so it works on a copy.
            copy = columns.copy()
            pivots = device.getrf(copy, self.blocking.own_leaf)
            device.swap_rows(columns, pivots)
            columns[:width] = copy[:width]
        else:
            # P [A11; A21] = [L11; L21] U11
            return device.getrf(columns, self.blocking.own_leaf)
        # L21 = A21 U11⁻¹
        self.divide_rows(columns[width:], columns[:width])
        return pivots

    def join(self, columns: Array, first: Array, second: Array) -> Array:
        if not self.searches:
            return first
        pivots = self.device.xp.empty(len(first) + len(second), np.int32)
        pivots[: len(first)] = first
        self.device.xp.add(second, np.int32(len(first)), pivots[len(first) :])
        return pivots

    def factor_across(self, column: BlockColumn) -> Array:
        if not self.searches:
            u11 = column.a11_or_buffer()
            if column.has_a11:
                self.factor_columns(u11)
            column.broadcast_down(u11)
            # L21 = A21 U11⁻¹
            self.divide_rows(column.a21, u11)
            return self.device.xp.empty(0, np.int32)
        # FP64 gives the last verdict, and so takes the better pivots.
        is_whole = column.a.rows.ranks == 1
        if self.precision is not FP64 and self._local.are_open and (is_whole or has_choice(column)):
            pivots = search_locally(replace(self, _in_windows=self.blocking.own_leaf), column)
            self._local.note(has_passed=pivots is not None)
            if pivots is not None:
                return pivots
        if is_whole:
            return self.factor_columns(column.local) if column.is_mine else self.device.xp.empty(0, np.int32)
        return play_tournament(self, column)

    def pack(self, column: BlockColumn, pivots: Array) -> LUPanel:
        l21 = self.device.pack_a(column.local[:0] if column.is_last else column.a21, self.precision)
        return LUPanel(l21, pivots, column.a11 if column.has_a11 else None)

    def blank_panel(self, column: BlockColumn) -> LUPanel:
        width, dtype = column.width, column.a.dtype
        l21 = self.device.blank_a(len(column.a21), width, dtype, self.precision)
        l11 = self.device.empty((width, width), dtype) if column.offset == 0 else None
        return LUPanel(l21, self.device.xp.empty(width if self.searches else 0, np.int32), l11)

    def auxiliary(self, panel: LUPanel) -> Array:
        return panel.pivots

    def finish_block_row(self, column: BlockColumn, panel: LUPanel, a12: Submatrix) -> PackedB:
        a = column.a
        if self.searches:
            swap_beside(column, panel.pivots, a12.columns)
        if panel.l11 is None:
            u12 = self.device.blank_b(column.width, a12.local.shape[1], a.dtype, self.precision)
        else:
            # U12 = L11⁻¹ A12
            self._substitute(panel.l11, a12.local)
            u12 = self.device.pack_b(a12.local, self.precision)
        if a.rows.ranks > 1:
            shared = [(a.rows.owner(column.span.start), array) for array in u12 if u12.data.size]
            column.exchange(Exchange(shared=shared, scope=a.rows.scope))
        return u12

    def update(self, panel: LUPanel, a22: Submatrix, right: PackedB) -> None:
        # A22 ← A22 − L21 U12
        self.device.update(a22.local, panel.l21, right, self.precision)

    def _substitute(self, t: Array, b: Array) -> None:
        """b ← T⁻¹ b for a unit lower triangle, with most of the flops in products of the low precision."""
        device, precision = self.device, self.precision
        if not b.size:
            return
        if len(t) <= self.blocking.leaf:
            # bᵀ ← bᵀ T⁻ᵀ
            device.divide_rows(b.T, t.T, True, False, precision.bits, self.blocking.own_leaf)
            return
        first, second = slice(0, self.half(len(t))), slice(self.half(len(t)), len(t))
        # b1 ← T11⁻¹ b1
        self._substitute(t[first, first], b[first])
        # b2 ← T22⁻¹ (b2 − T21 b1)
        t21, b1 = device.pack_a(t[second, first], precision), device.pack_b(b[first], precision)
        device.update(b[second], t21, b1, precision)
        self._substitute(t[second, second], b[second])


class UnpivotedLU(LU):
    """Â = L U, for a matrix that is diagonally dominant by rows."""

    panel_cost = 0.3

    @property
    def searches(self) -> bool:
        return not self.blocking.own_leaf  # only our kernels do without a search


def _order_after(work: Matrix, pivots: list[Array]) -> Array:
    """Return the order in which the swaps of all panels leave the rows."""
    n = work.shape[0]
    order = work.device.xp.arange(n, dtype=np.int32)
    for span, swaps in zip(spans(0, n, work.columns.block), pivots, strict=True):
        work.device.swap_rows(order[span.start :].reshape(-1, 1), swaps)
    return order


class LUFactors(StoredFactors):
    """P, L and U of Â or, with `of_adjoint`, of Âᴴ. Row i of L U is row order[i] of that matrix."""

    def __init__(self, work: Matrix, order: Array, of_adjoint: bool, halves: Halves | None = None) -> None:
        super().__init__(work, halves)
        self.order, self.of_adjoint = order, of_adjoint
        self._l = self._prepare_triangle(lower=True, unit=True)
        self._u = self._prepare_triangle(lower=False)

    def solve(self, b: Array, adjoint: bool) -> Array:
        if adjoint == self.of_adjoint:
            # x = U⁻¹ L⁻¹ P b
            return self._substitute((self._l, False), (self._u, False), b, gather=self.order)
        # x = Pᵀ L⁻ᴴ U⁻ᴴ b
        return self._substitute((self._u, True), (self._l, True), b, scatter=self.order)

    def measure_growth(self) -> float:
        by_rows = self.work if self.work.is_by_rows or self.work.comm.size > 1 else self.work.H
        return float(by_rows.row_maxima().max())  # the entries of Â are below 1

    def determinant(self) -> Determinant:
        # det P · Π uᵢᵢ
        pivots, sign = self._fetch_diagonal(), sign_of_permutation(self.work.device.to_host(self.order))
        return Determinant.of(pivots.conj() if self.of_adjoint else pivots, np.array([sign]))
