"""Â = L Lᴴ, in the lower triangle. A shift would cost iterations and hide indefiniteness."""

from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import PackedB, to_host
from tcsolve.device.cuda.leaf import factor_window
from tcsolve.device.layout import spans
from tcsolve.device.operands import Halves
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.crout import factor_in_16_bits
from tcsolve.factors.determinant import Determinant
from tcsolve.factors.method import Defect, Factors, PhaseTimer, StoredFactors
from tcsolve.factors.partition import BlockColumn, Submatrix
from tcsolve.factors.right_looking import CHOLESKY_STRIPS, factor_in_windows
from tcsolve.factors.scaling import Scaled, equilibrate_symmetric
from tcsolve.matrix.comm import Exchange
from tcsolve.matrix.dense import Matrix


class CholeskyPanel(NamedTuple):
    l21: Array  # packed for the update
    failures: Array  # nonzero for each column at which a leaf failed
    l21_adjoint: PackedB | None = None  # this process's columns of it, once the panel has arrived


class Cholesky(BlockedMethod[CholeskyPanel]):
    name = "cholesky"
    has_one_call = True
    panel_cost = 0.3

    @staticmethod
    def flops(m: int, n: int) -> float:
        return n**3 / 3

    @staticmethod
    def scale(a: Matrix, row_maxima: Array, diagonal: Array) -> Scaled:
        return equilibrate_symmetric(a, diagonal)

    def operand_length(self, a: Matrix, block: int, copies: int) -> int:
        width = max(a.local.shape[1] - block, 0)
        on_the_way = 5 if a.comm.size > 1 else 0  # L21ᴴ in pieces, gathered, and unpacked
        return int(super().operand_length(a, block, copies) + (2 * copies + on_the_way) * width)

    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        if self.blocking.is_compact:
            return factor_in_16_bits(self, a, "CHOLESKY", timer)
        # The vendor's routine and the windowed algorithm take either order, so we transpose nothing for them.
        is_windowed = self.blocking.own_leaf and a.matrix.comm.size == 1
        is_lower_stored = a.matrix.part.below is None
        by_rows = not (self.blocking.one_call or is_windowed) or a.matrix.is_by_rows == is_lower_stored
        work = a.take_draft() or a.rounded(self.precision, self.blocking.block, by_rows, lower=True)
        if is_windowed:
            windowed = factor_in_windows(self, work, "CHOLESKY", timer)
            assert windowed is not None  # only LU guesses
            return CholeskyFactors(work, [], windowed.halves)
        return CholeskyFactors(work, self.factor_work(work, timer))

    def factor_leaf(self, columns: Array) -> Array:
        xp, width = self.device.xp, columns.shape[1]
        a11, a21 = columns[:width], columns[width:]
        # A11 = L11 L11ᴴ
        if self.blocking.own_leaf:  # a failure leaves NaN on the diagonal
            factor_window(a11, "CHOLESKY", slice(0, width))
            failed = xp.zeros(width, bool)
        else:
            info = self.device.potrf(a11)
            failed = xp.arange(1, width + 1, dtype=info.dtype) == info
        # L21 = A21 L11⁻ᴴ. An inverse would cost a factor κ(L11) in accuracy, and so break down sooner.
        self.divide_rows(a21, a11.T, conjugate=True)
        return failed.view(np.uint8)

    def factor_across(self, column: BlockColumn) -> Array:
        l11, failures = column.a11_or_buffer(), self.device.xp.empty(column.width, np.uint8)
        if column.has_a11:
            # A11 = L11 L11ᴴ
            failures = self.factor_columns(l11)
        column.broadcast_down(l11, failures)
        # L21 = A21 L11⁻ᴴ
        self.divide_rows(column.a21, l11.T, conjugate=True)
        return failures

    def factor_panel(self, column: BlockColumn) -> CholeskyPanel:
        a, span = column.a, column.span
        panel = super().factor_panel(column)
        if a.comm.size == 1 and not self.precision.is_sparse:  # L21ᴴ has to be pruned as L21 was
            rows = column.a21[: a.shape[1] - span.stop]
        else:
            packed = _rows_for_columns(column, panel.l21)
            rows = self.device.unpack_a(packed, a.dtype, self.precision)
        return panel._replace(l21_adjoint=self.device.pack_b(rows.T, self.precision, conjugate=True))

    def pack(self, column: BlockColumn, failures: Array) -> CholeskyPanel:
        l21 = column.local[:0] if column.is_last else column.a21
        return CholeskyPanel(self.device.pack_a(l21, self.precision), failures)

    def blank_panel(self, column: BlockColumn) -> CholeskyPanel:
        l21 = self.device.blank_a(len(column.a21), column.width, column.a.dtype, self.precision)
        return CholeskyPanel(l21, self.device.xp.empty(column.width, np.uint8))

    def auxiliary(self, panel: CholeskyPanel) -> Array:
        return panel.failures

    def finish_block_row(self, column: BlockColumn, panel: CholeskyPanel, a12: Submatrix) -> PackedB:
        assert panel.l21_adjoint is not None
        return panel.l21_adjoint

    def update(self, panel: CholeskyPanel, a22: Submatrix, right: PackedB) -> None:
        # Strips that start at the diagonal leave out the upper triangle, and so half of the flops.
        a, leaf, local = a22.a, self.blocking.leaf, a22.local
        first = a.columns.before(a22.columns.start)
        for strip in spans(0, local.shape[1], leaf * max(1, a.shape[0] // (CHOLESKY_STRIPS * leaf))):
            top = a.rows.before(a.columns.index(first + strip.start)) - a.rows.before(a22.rows.start)
            # A22 ← A22 − L21 L21ᴴ
            self.device.update(local[top:, strip], panel.l21[top:], right.columns(strip), self.precision)


def _rows_for_columns(column: BlockColumn, l21: Array) -> Array:
    """Return the rows of L21 that have the numbers of this process's columns from `start` on.

    Each is held by one process of this process column.
    """
    a, start = column.a, column.span.stop
    rows, device, wanted = a.rows, a.device, a.columns.indices(start=start)
    mine = l21[device.to_device(rows.position(wanted[rows.owns(wanted)]) - rows.before(start))]
    if rows.ranks == 1:
        return mine
    places = {p: np.flatnonzero(rows.owner(wanted) == p) for p in np.unique(rows.owner(wanted)).tolist()}
    pieces = {
        p: mine if p == rows.rank else device.xp.empty((len(place), l21.shape[1]), l21.dtype)
        for p, place in places.items()
    }
    column.exchange(Exchange(shared=list(pieces.items()), scope=rows.scope))
    gathered = device.xp.empty((len(wanted), l21.shape[1]), l21.dtype)
    for p, place in places.items():
        gathered[device.to_device(place)] = pieces[p]
    return gathered


class CholeskyFactors(StoredFactors):
    def __init__(self, work: Matrix, failures: list[Array], halves: Halves | None = None) -> None:
        super().__init__(work, halves)
        self._failures = work.device.xp.concatenate(failures) if failures else np.empty(0)
        self._l = self._prepare_triangle(lower=True)

    def solve(self, b: Array, adjoint: bool) -> Array:
        # x = L⁻ᴴ L⁻¹ b
        return self._substitute((self._l, False), (self._l, True), b)

    def find_defect(self) -> Defect | None:
        failures = np.flatnonzero(to_host(self._failures))
        # Our kernel reports no failure, and cuSOLVER none for NaN, so the diagonal is looked at as well.
        return Defect(int(failures[0])) if len(failures) else super().find_defect()

    def determinant(self) -> Determinant:
        # Π lᵢᵢ²
        diagonal = self._fetch_diagonal().real
        return Determinant.of(diagonal, diagonal)
