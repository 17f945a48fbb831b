"""Â = Q R by Householder reflectors, each panel's in the compact form I − V T Vᴴ."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device, PackedB
from tcsolve.device.layout import spans
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.determinant import Determinant
from tcsolve.factors.method import PhaseTimer, StoredFactors, tall
from tcsolve.factors.partition import BlockColumn, Submatrix
from tcsolve.factors.scaling import Scaled, equilibrate_columns
from tcsolve.matrix.comm import Exchange
from tcsolve.matrix.dense import Matrix

_STRIP = 1024  # columns of C that are packed at a time for Vᴴ C, so that the packed copy stays small


class QRPanel(NamedTuple):
    v: Array  # packed for the update; empty for the last panel, which has none
    t: Array
    v_adjoint: Array  # likewise


class QR(BlockedMethod[QRPanel]):
    name = "qr"
    passes = 2  # the augmented system holds A and Aᴴ
    panels_per_block = 2

    @staticmethod
    def flops(m: int, n: int) -> float:
        return 2 * n * n * (m - n / 3)

    def operand_length(self, a: Matrix, block: int, copies: int) -> int:
        # Vᴴ of two panels, and a strip of C
        return super().operand_length(a, block, copies) + (2 + copies) * len(tall(a).local)

    def scratch_length(self, a: Matrix, block: int) -> int:
        return 3 * block * max(a.shape)  # the panel is gathered, and V is formed apart from it

    def factor(self, a: Scaled, timer: PhaseTimer) -> "QRFactors":
        work = a.rounded(self.precision, self.blocking.block)
        return QRFactors(work, self.factor_work(work, timer))

    def factor_leaf(self, columns: Array) -> Array:
        device, xp = self.device, self.device.xp
        tau = device.geqrf(columns)
        v = _reflectors(device, columns)
        t = xp.diag(tau)
        gram = xp.empty_like(t)
        device.gemm(gram, v.conj().T, v)
        # T⁻¹ = diag(tau)⁻¹ + the strict upper triangle of Vᴴ V, here multiplied by tau, which may be 0.
        if self.blocking.own_leaf:
            return device.invert(tau[:, None] * gram, len(tau), lower=False, unit=True) * tau
        device.trsm(tau[:, None] * gram, t, lower=False, unit=True)
        return t

    def join(self, columns: Array, first: Array, second: Array) -> Array:
        device, h = self.device, len(first)
        t = device.xp.zeros((columns.shape[1],) * 2, columns.dtype)
        t[:h, :h] = first
        t[h:, h:] = second
        # T12 = −T11 (V1ᴴ V2) T22
        inner = self._minus_product(
            device.pack_a(columns[h:, :h].T, self.precision, conjugate=True),
            _reflectors(device, columns[h:, h:]),
        )
        outer = device.xp.empty_like(t[:h, h:])
        device.gemm(outer, first, inner)
        device.gemm(t[:h, h:], outer, second)
        return t

    def _minus_product(self, left: Array, c: Array) -> Array:
        """Return −left · C."""
        device, precision = self.device, self.precision
        out = device.empty((len(left), c.shape[1]), c.dtype)
        out.fill(0)
        for strip in spans(0, c.shape[1], max(_STRIP, len(left))):
            device.update(out[:, strip], left, device.pack_b(c[:, strip], precision), precision)
        return out

    def factor_across(self, column: BlockColumn) -> Array:
        """Gather the panel to the process of its diagonal block."""
        device, local, dtype = self.device, column.local, column.a.dtype
        t = device.xp.empty((column.width,) * 2, dtype)
        if column.has_a11:
            shares = [device.to_device(column.rows_at(offset)) for offset in range(column.a.rows.ranks)]
            pieces = [local, *(device.xp.empty((len(share), column.width), dtype) for share in shares[1:])]
            messages = [(column.rank_at(offset), piece) for offset, piece in enumerate(pieces) if offset]
            column.exchange(Exchange(receives=messages))
            whole = device.empty((sum(map(len, shares)), column.width), dtype)
            for share, piece in zip(shares, pieces, strict=True):
                whole[share] = piece
            t = self.factor_columns(whole)
            for share, piece in zip(shares, pieces, strict=True):
                piece[...] = whole[share]
            column.broadcast_down(t, sends=messages)
        else:
            column.exchange(Exchange(sends=[(column.rank_at(0), local)]))
            column.broadcast_down(t, receives=[(column.rank_at(0), local)])
        return t

    def pack(self, column: BlockColumn, t: Array) -> QRPanel:
        if column.is_last:
            return QRPanel(t[:0], t, t[:0])
        v = _reflectors(self.device, column.local) if column.has_a11 else column.local
        pack = partial(self.device.pack_a, precision=self.precision)
        return QRPanel(pack(v), t, pack(v.T, conjugate=True))

    def blank_panel(self, column: BlockColumn) -> QRPanel:
        width, height = column.width, 0 if column.is_last else len(column.local)
        blank = partial(self.device.blank_a, dtype=column.a.dtype, precision=self.precision)
        t = self.device.xp.empty((width, width), column.a.dtype)
        return QRPanel(blank(height, width), t, blank(width, height))

    def auxiliary(self, panel: QRPanel) -> Array:
        return panel.t

    def finish_block_row(self, column: BlockColumn, panel: QRPanel, a12: Submatrix) -> PackedB:
        a = column.a
        if column.is_last:
            return self.device.blank_b(0, 0, a.dtype, self.precision)
        c = a12._replace(rows=slice(a12.rows.start, a.shape[0])).local  # C = [A12; A22]
        # W = −Vᴴ C
        w = self._minus_product(panel.v_adjoint, c)
        if a.rows.ranks > 1:
            column.exchange(Exchange(summed=[w], scope=a.rows.scope))
        # Z = −Tᴴ W
        z = self.device.empty(w.shape, w.dtype)
        self.device.gemm(z, panel.t.conj().T, w, -1.0)
        return self.device.pack_b(z, self.precision)

    def update(self, panel: QRPanel, a22: Submatrix, right: PackedB) -> None:
        c = a22._replace(rows=slice(a22.rows.start - len(panel.t), a22.rows.stop)).local  # C = [A12; A22]
        # C ← Qᴴ C = C − V Z
        self.device.update(c, panel.v, right, self.precision)


class LeastSquaresQR(QR):
    @staticmethod
    def scale(a: Matrix, row_maxima: Array, diagonal: Array) -> Scaled:
        return equilibrate_columns(tall(a))


def _reflectors(device: Device, columns: Array) -> Array:
    """Return V, with the ones and zeros in whose place the factored `columns` hold R."""
    xp, width = device.xp, columns.shape[1]
    v = device.empty(columns.shape, columns.dtype)
    v[:width] = xp.tril(columns[:width], -1) + xp.eye(width, dtype=columns.dtype)
    v[width:] = columns[width:]
    return v


class QRFactors(StoredFactors):
    """The factors of a tall or square matrix."""

    def __init__(self, work: Matrix, t_of_panels: list[Array]) -> None:
        super().__init__(work)
        self._r = self._prepare_triangle(lower=False)
        self._spans = spans(0, work.shape[1], work.columns.block)
        self._blocks = {}  # for this process column's panels: T, and the top and the rest of V
        for span, t in zip(self._spans, t_of_panels, strict=True):
            if work.columns.owns(span.start):
                top = work.rows.span(span.start, span.stop)
                v = work.local[:, work.columns.span(span.start, span.stop)]
                head = _reflectors(work.device, v[top]) if work.rows.owns(span.start) else v[top]
                self._blocks[span.start] = t, head, v[top.stop :]

    def gather_t(self) -> Array:
        """Return every panel's T, side by side and with zeros below a narrower last one, on the host."""
        a = self.work
        mine = a.device.xp.zeros((min(a.columns.block, a.shape[1]), a.columns.count), a.dtype)
        for start, (t, _, _) in self._blocks.items():
            mine[: len(t), a.columns.span(start, start + len(t))] = t
        return a.device.to_host(a.assemble(a.columns, mine, counts=a.rows.rank == 0))

    def determinant(self) -> Determinant:
        # Π rᵢᵢ · Π det Hᵢ, where a reflector H = I − τ v vᴴ has the determinant −τ / τ̄ unless τ = 0
        t = self.gather_t()
        tau = np.concatenate([t[:, span].diagonal() for span in self._spans])
        return Determinant.of(self._fetch_diagonal(), -(np.sign(tau[tau != 0]) ** 2))

    def _rotate(self, b: Array, adjoint: bool = False) -> Array:
        """Return Q b or Qᴴ b. `b` is overwritten."""
        a, device = self.work, self.work.device
        local = a.take(a.rows, b)
        for span in self._spans if adjoint else reversed(self._spans):
            top = a.rows.span(span.start, span.stop)
            is_mine = span.start in self._blocks
            # w = Vᴴ b
            w = device.xp.zeros((len(b), span.stop - span.start if is_mine else 0), b.dtype)
            if is_mine:
                t, head, tail = self._blocks[span.start]
                pairs = (head, local[:, top]), (tail, local[:, top.stop :])
                for v, part in pairs:
                    device.multiply(v.T, part, w, 1, conjugate=True)
            if a.rows.ranks > 1:
                a.comm.allreduce_sum([w], a.rows.scope)
            if is_mine:
                # b ← b − V T w, or with Tᴴ
                z = device.xp.empty_like(w)
                device.multiply(t.T if adjoint else t, w, z, conjugate=adjoint)
                for v, part in pairs:
                    device.multiply(v, z, part, -1)
            if a.columns.ranks > 1:
                a.comm.bcast_arrays([local[:, top.start :]], a.columns.owner(span.start), a.columns.scope)
        return a.assemble(a.rows, local, counts=a.columns.rank == 0)

    def solve(self, b: Array, adjoint: bool) -> Array:
        """Solve with a square matrix: x = R⁻¹ Qᴴ b, or Q R⁻ᴴ b."""
        if adjoint:
            return self._apply(lambda v: self._rotate(self._r.solve(v, adjoint=True)), b)
        return self._apply(lambda v: self._r.solve(self._rotate(v, adjoint=True)), b)

    def solve_r(self, b: Array, adjoint: bool) -> Array:
        return self._apply(partial(self._r.solve, adjoint=adjoint), b)

    def solve_augmented(self, b: Array, alpha: float) -> Array:
        """Solve [αI A; Aᴴ 0] [s; y] = [f; g], after Björck (1967)."""
        m, n = self.work.shape

        def solve(v: Array) -> Array:
            # h = R⁻ᴴ g
            h = self._r.solve(v[:, m:].copy(), adjoint=True)
            # [d1; d2] = Qᴴ f
            d = self._rotate(v[:, :m].copy(), adjoint=True)
            # y = R⁻¹ (d1 − α h)
            y = self._r.solve(d[:, :n] - alpha * h)
            # s = Q [h; d2 / α]
            d /= alpha
            d[:, :n] = h
            return self.work.device.xp.concatenate([self._rotate(d), y], axis=1)

        return self._apply(solve, b)
