"""A dense matrix, block-cyclic over a grid of processes. One process is a grid of 1 × 1."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, cast, overload

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, Device, device_of, to_host
from tcsolve.device.base import OVERWRITE
from tcsolve.device.cpu import compensated, hermitian
from tcsolve.device.layout import is_row_major, spans, strips
from tcsolve.matrix.block_cyclic import BlockCyclic
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.formula import Formula, Tile
from tcsolve.matrix.structure import WHOLE, StoredPart

# A tile of a triangle or a band has a masked copy as wide as it is high. A GPU wants fewer, higher tiles.
_LEAST_TILE, _MOST_TILE, _TILES_ON_GPU = 256, 2048, 8
_MIRRORED_AT_ONCE = 512  # whole columns, which every rank then holds
SMALL_ORDER = 2048  # up to which a pass on the host is one call of BLAS: more would cost what they gain


@dataclass(frozen=True, eq=False)
class Matrix:
    """This process's share of a matrix.

    `local` may stay on the host though `device` is a GPU; every pass then streams it. It may also be a
    `Formula`, which every pass computes. Only a matrix on one process has a `part` other than the whole.
    Every method is collective.
    """

    local: Array
    rows: BlockCyclic
    columns: BlockCyclic
    device: Device
    comm: Comm = SOLO
    part: StoredPart = WHOLE
    conjugated: bool = False

    @staticmethod
    def single(array: Array | Formula, device: Device, block: int = 1, part: StoredPart = WHOLE) -> "Matrix":
        rows, columns = BlockCyclic(array.shape[0], block), BlockCyclic(array.shape[1], block)
        return Matrix(cast(Array, array), rows, columns, device, part=part)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def dtype(self) -> DType:
        return self.local.dtype

    @property
    def formula(self) -> Formula | None:
        local: object = self.local
        return local if isinstance(local, Formula) else None

    def with_formula(self, **changes: Any) -> "Matrix":
        """Return this matrix, with some fields of its formula changed if it has one."""
        return replace(self, local=cast(Array, replace(self.formula, **changes))) if self.formula else self

    @property
    def is_by_rows(self) -> bool:
        return not self.formula.is_transposed if self.formula else is_row_major(self.local)

    @property
    def is_mirrored(self) -> bool:
        """Whether one stored triangle stands for a Hermitian matrix."""
        return self.part.mirror == "hermitian" or (self.part.mirror is not None and self.dtype.kind != "c")

    @property
    def name(self) -> str:
        """What tells a distributed matrix from the others, in the same words on every rank."""
        return f"the one from call {self.comm.origin} on the communicator"

    @property
    def H(self) -> "Matrix":
        """The adjoint, as a view."""
        flipped = self.dtype.kind == "c" and not self.conjugated
        return Matrix(
            self.local.T, self.columns, self.rows, self.device, self.comm, self.part.transposed, flipped
        )

    @cached_property
    def is_small_and_whole(self) -> bool:
        """Whether it is one small, contiguous array on the host, just as it is stored."""
        is_plain = self.device is CPU and self.comm.size == 1 and self.part == WHOLE and not self.conjugated
        return (
            is_plain and not self.formula and self.local.flags.forc and 0 < self.local.size <= SMALL_ORDER**2
        )

    def suits_halving(self, x: Array) -> bool:
        """Whether a product with these vectors would gain by reading only a triangle, on the host."""
        is_plain = self.device is CPU and self.comm.size == 1 and not self.formula
        return is_plain and len(x) <= 2 and x.dtype == self.dtype and self.shape[0] > _LEAST_TILE

    def overlaps(self, other: "Matrix") -> bool:
        """Whether this process's two shares may be in the same memory."""
        if self.formula or other.formula:  # a formula that has changed is noticed in its next pass
            return False
        home = device_of(self.local)
        return home is device_of(other.local) and bool(home.xp.may_share_memory(self.local, other.local))

    def rank_at(self, p: int, q: int) -> int:
        """The rank of the process that is number p along the rows and q along the columns."""
        return p * self.rows.stride + q * self.columns.stride

    def owner(self, i: int, j: int) -> int:
        return self.rank_at(self.rows.owner(i), self.columns.owner(j))

    # ---- Vectors, whole and local

    @cached_property
    def _indices(self) -> dict[BlockCyclic, Array]:
        spread = [axis for axis in (self.rows, self.columns) if axis.ranks > 1]
        return {axis: self.device.to_device(axis.indices()) for axis in spread}

    def take(self, axis: BlockCyclic, x: Array) -> Array:
        """Return this process's entries of whole vectors along one of the two axes."""
        return x if axis.ranks == 1 else x.take(self._indices[axis], axis=-1)

    def assemble(self, axis: BlockCyclic, local: Array, counts: bool = True) -> Array:
        """Return the sum, as whole vectors, of the local ones of every process for which it `counts`."""
        if self.comm.size == 1:
            return local
        whole = self.device.xp.zeros((*local.shape[:-1], axis.size), local.dtype)
        if counts:
            whole[..., self._indices.get(axis, slice(None))] = local
        self.comm.allreduce_sum([whole], "all")
        return whole

    # ---- Tiles

    @cached_property
    def _views(self) -> list[Tile]:
        a, part = self.local, self.part
        if part == WHOLE:
            return [(slice(0, a.shape[0]), slice(0, a.shape[1]), a, self.conjugated)]
        n = self.shape[1]
        height = max(_LEAST_TILE, min(n // _TILES_ON_GPU, _MOST_TILE)) if self.device.is_gpu else _LEAST_TILE
        tiles = []
        for rows in spans(0, n, height):
            # The part's edge crosses the columns `near`, of which a masked copy is kept.
            near = slice(max(0, rows.start - (part.below or 0)), min(n, rows.stop + (part.above or 0)))
            block = part.complete(device_of(a).xp, a[rows, near], rows.start, near.start)
            tiles.append((rows, near, block, self.conjugated))
            far = slice(0, near.start) if part.below is None else slice(near.stop, n)
            if None in (part.below, part.above) and far.start < far.stop:
                tiles.append((rows, far, a[rows, far], self.conjugated))
                if part.mirror:
                    tiles.append((far, rows, a[rows, far].T, self.conjugated != (part.mirror == "hermitian")))
        return tiles

    def _select_lower_views(self) -> list[Tile]:
        if self.part != WHOLE:
            return [tile for tile in self._views if tile[1].start < tile[0].stop]
        if self.comm.size > 1:
            return self._views
        cuts = [(rows, slice(0, rows.stop)) for rows in spans(0, self.shape[0], _MOST_TILE)]
        return [(*cut, self.local[cut], self.conjugated) for cut in cuts]

    def _tiles(self, lower: bool = False) -> Iterator[Tile]:
        if self.formula:
            yield from ((i, j, tile, flip != self.conjugated) for i, j, tile, flip in self.formula.tiles())
            return
        for rows, columns, view, conjugate in self._select_lower_views() if lower else self._views:
            for i, j, piece in self.device.pieces(view):
                yield _within(rows, i), _within(columns, j), piece, conjugate

    def completed(self, part: StoredPart) -> "Matrix":
        """Return the matrix that `part` of this one stands for. On a grid, that takes a copy."""
        if part == WHOLE:
            return self
        if self.comm.size == 1 or self.formula:
            return replace(self, part=part if self.comm.size == 1 else WHOLE).with_formula(part=part)
        xp = self.device.xp
        rows, columns = xp.asarray(self.rows.indices()), xp.asarray(self.columns.indices())
        local = xp.empty(self.local.shape, self.dtype)
        for i, j in strips(local, self.device.strip_entries):
            local[i, j] = xp.where(part.holds(rows[i], columns[j]), self.local[i, j], 0)
        if not part.mirror:
            return replace(self, local=local)
        # A ← T + Tᵀ (or Tᴴ) for the stored triangle T, with half of that on the diagonal
        for span in spans(0, self.shape[0], min(self.columns.block, _MIRRORED_AT_ONCE)):
            i, j = self.rows.span(span.start, span.stop), self.columns.span(span.start, span.stop)
            mine = xp.zeros((span.stop - span.start, len(rows)), self.dtype)
            mine[columns[j] - span.start] = xp.where(part.holds(rows, columns[j]), local[:, j], 0).T
            image = self.take(self.columns, self.assemble(self.rows, mine))[rows[i] - span.start]
            image = image.conj() if part.mirror == "hermitian" else image
            local[i] = xp.where(rows[i, None] == columns, (image + local[i]) / 2, image + local[i])
        return replace(self, local=local)

    # ---- Passes

    def entries(self, rows: Array, columns: Array) -> Array:
        """Return the stored entries at some global positions, on the host."""
        mine = np.flatnonzero(self.rows.owns(rows) & self.columns.owns(columns))
        places = self.rows.position(rows[mine]), self.columns.position(columns[mine])
        values = self.formula.entries(*places) if self.formula else self.local[places]
        if self.comm.size > 1:
            own = values
            values = self.device.xp.zeros(len(rows), self.dtype)
            values[mine] = self.device.to_device(own)
            self.comm.allreduce_sum([values], "all")
        values = to_host(values)
        return values.conj() if self.conjugated else values

    def read(self, columns: slice = slice(None)) -> Array:
        """Return some local columns as they are stored, or would be."""
        return self.formula[:, columns].stored() if self.formula else self.local[:, columns]

    def scan(self, into: Array | None = None) -> Array:
        """Return, on the host, the largest stored entry of each local row, whatever the `part`.

        The entries of a host array that pass through the device are kept in `into`.
        """
        most = self.device.xp.zeros(len(self.local))
        for rows, _, piece, *_ in self._tiles() if self.formula else self.device.pieces(self.local, into):
            self.device.row_maxima(piece, None, most[rows])
        return self.device.to_host(most)

    def row_maxima(self, weights: Array | None = None) -> Array:
        """Return maxⱼ |aᵢⱼ| weightsⱼ for every row, on the host."""
        most = self.device.xp.zeros(len(self.local))
        weights = None if weights is None else self.take(self.columns, self.device.to_device(weights))
        for rows, columns, tile, _ in self._tiles():
            self.device.row_maxima(tile, None if weights is None else weights[columns], most[rows])
        return self.merge_maxima(self.device.to_host(most))

    def merge_maxima(self, local: Array) -> Array:
        """Combine the processes' row maxima."""
        whole = np.zeros(self.rows.size)
        whole[self.rows.indices()] = local
        return self.comm.allreduce_max(whole)

    def scale_into(self, out: Array, rows: Array, columns: Array, lower: bool = False) -> None:
        """out ← this process's share of diag(rows) A diag(columns); at least its `lower` triangle."""
        part = self.formula.part if self.formula else self.part
        if part != WHOLE and (lower or not part.mirror):
            out.fill(0)
        rows, columns = self.take(self.rows, rows), self.take(self.columns, columns)
        for i, j, tile, conjugate in self._tiles(lower):
            self.device.convert(out[i, j], tile, (rows[i], columns[j]), conjugate)

    @overload
    def multiply(
        self, x: Array, magnitude: Literal[True], maxima: Array | None = None
    ) -> tuple[Array, Array]: ...
    @overload
    def multiply(
        self, x: Array, magnitude: bool = False, maxima: Array | None = None
    ) -> tuple[Array, Array | None]: ...
    def multiply(
        self, x: Array, magnitude: bool = False, maxima: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Return A x, and |A||x| or None, from one read of A, which also raises the local row `maxima`."""
        if len(x) == 1 and not magnitude and self.is_small_and_whole and x.dtype == self.local.dtype:
            return CPU.multiply_vector(self.local, x[0])[None], None
        if magnitude and self.is_mirrored and self.suits_halving(x):
            return hermitian.multiply_with_magnitude(self.local, self.part.below is None, self.conjugated, x)
        x = self.take(self.columns, x)
        if (
            self.part == WHOLE
            and self.local.size
            and device_of(self.local) is self.device
            and not self.formula
        ):
            make, sign = self.device.xp.empty, OVERWRITE  # one tile needs no clearing
        else:
            make, sign = self.device.xp.zeros, 1
        y = make((len(x), len(self.local)), x.dtype)
        z = make(y.shape) if magnitude else None
        for rows, columns, tile, conjugate in self._tiles():
            z_rows = None if z is None else z[:, rows]
            self.device.multiply(tile, x[:, columns], y[:, rows], sign, conjugate, z_rows)
            if maxima is not None:
                self.device.row_maxima(tile, None, maxima[rows])
        return self.assemble(self.rows, y), None if z is None else self.assemble(self.rows, z)

    def multiply_exactly(self, x: Array, scales: Array) -> tuple[Array, Array]:
        """Return A diag(scales) x as hi + lo, to about twice the precision of FP64."""
        xp = self.device.xp
        x, scales = self.take(self.columns, x), self.take(self.columns, scales)
        is_complex = x.dtype.kind == "c"
        # (p + iq)(u + iv) is p [u; v] + q [−v; u], real parts above imaginary ones.
        vectors = [xp.concatenate([x.real, x.imag]), xp.concatenate([-x.imag, x.real])] if is_complex else [x]
        shares = xp.zeros((self.columns.ranks, 2, len(vectors[0]), len(self.local)))
        total = shares[self.columns.rank]
        for rows, columns, tile, conjugate in self._tiles():
            if not tile.size:
                continue
            factors = [(tile.real, 1), (tile.imag, -1 if conjugate else 1)] if is_complex else [(tile, 1)]
            for (entries, sign), v in zip(factors, vectors, strict=False):
                term = self.device.multiply_exactly(entries, sign * v[:, columns], scales[columns])
                total[0, :, rows], total[1, :, rows] = compensated.add(tuple(total[:, :, rows]), *term)
        (high, low), *others = self.assemble(self.rows, shares)  # exact: each entry has one source
        for term in others:
            high, low = compensated.add((high, low), *term)
        k = len(x)
        return (high[:k] + 1j * high[k:], low[:k] + 1j * low[k:]) if is_complex else (high, low)


def _within(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)
