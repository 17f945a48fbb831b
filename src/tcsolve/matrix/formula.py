"""A matrix that is never stored: its entries are computed, one tile at a time, whenever they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import Device, device_of, to_host
from tcsolve.device.layout import spans
from tcsolve.matrix.inputs.validation import result_dtype, unwrap
from tcsolve.matrix.structure import WHOLE, StoredPart
from tcsolve.precision import U, double
from tcsolve.progress import observing

Function = Callable[[Any, Any], Any]  # the caller's f(rows, columns)
Evaluate = Callable[[Array, Array, Device], Array]  # from indices on the host to a tile on the device
Tile = tuple[slice, slice, Array, bool]  # local rows and columns, their entries, and whether to conjugate
# The order of a tile. The least fits a core's cache. A GPU needs more work in each launch.
_LEAST_TILE, _MOST_TILE, _TILES_ON_GPU = 256, 4096, 16
_SAMPLE = 16  # the order of the corner that is computed in several tiles
_NOISE = 5e-3  # of its largest entry, by which those may differ
_TEMPORARIES = 8  # the arrays of a tile's size that f is assumed to hold at once


def call_for_tile(f: Function, rows: Any, columns: Any, dtype: DType | None) -> Array:
    """Return f(rows, columns), or raise an error that says what is wrong with it."""
    m, n, library = len(rows), len(columns), "CuPy" if device_of(rows).is_gpu else "NumPy"
    try:
        value = f(rows, columns)
    except Exception as error:
        advice = " If f needs NumPy's, pass device='cpu'." * (library == "CuPy")
        error.add_note(f"f raised this for {m} rows and {n} columns, given as {library} arrays.{advice}")
        raise
    tile = unwrap(value, "the tile that f returns")[0]
    if tile.shape != (m, n):
        raise ValueError(
            f"f returned shape {tile.shape} for {m} rows and {n} columns; it gets 1-D "
            "indices, so write rows[:, None] to make a tile"
        )
    if dtype is not None and tile.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"f returned complex numbers for a {dtype} matrix; pass dtype=complex")
    return tile


def _evaluate(f: Function, dtype: DType, rows: Array, columns: Array, device: Device) -> Array:
    tile = call_for_tile(f, device.xp.array(rows), device.xp.array(columns), dtype)
    return device.to_dtype(device.to_device(tile), dtype)


def _fetch(a: Array, rows: Array, columns: Array, device: Device) -> Array:
    """Return a[rows, columns] on the device. One of the two has to be a run of consecutive indices."""
    view = a[tuple(slice(k[0], k[-1] + 1) if (np.diff(k) == 1).all() else k for k in (rows, columns))]
    if device_of(view) is device:
        return view
    tile = device.xp.empty(view.shape, view.dtype)
    for _ in device.pieces(view, into=tile):
        pass
    return tile


@dataclass
class Passes:
    """What the passes over one formula share. The first records A v, which every later one must reproduce."""

    shows_progress: bool = False
    count: int = 0
    image: Array | None = None
    tolerance: Array | None = None


@dataclass(frozen=True, eq=False)
class Formula:
    """The entries at some global `rows` and `columns`, or their transpose. It stands in for `Matrix.local`.

    Only the `part` is computed, and the other entries are its mirror image or zero.
    """

    evaluate: Evaluate
    dtype: DType
    rows: Array
    columns: Array
    device: Device
    order: int  # of the whole matrix
    part: StoredPart = WHOLE
    is_transposed: bool = False
    passes: Passes | None = None  # a submatrix has none, and is not checked

    nbytes = 0

    @staticmethod
    def of_function(f: Function, dtype: DType, rows: Array, columns: Array, device: Device) -> "Formula":
        order = int(np.sqrt(len(rows) * len(columns)))
        return Formula(partial(_evaluate, f, dtype), dtype, rows, columns, device, order)

    @staticmethod
    def of_array(a: Array, part: StoredPart, device: Device) -> "Formula":
        """Return the square matrix that `part` of `a` stands for."""
        indices = np.arange(len(a))
        return Formula(partial(_fetch, a), a.dtype, indices, indices, device, len(a), part)

    # ---- What it has in common with an array

    @property
    def shape(self) -> tuple[int, int]:
        m, n = len(self.rows), len(self.columns)
        return (n, m) if self.is_transposed else (m, n)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # even without rows

    @property
    def T(self) -> "Formula":
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, key: tuple[slice | Array, slice | Array]) -> "Formula":
        rows, columns = key[::-1] if self.is_transposed else key
        return replace(self, rows=self.rows[rows], columns=self.columns[columns], passes=None)

    def diagonal(self, offset: int = 0, *axes: int) -> Array:
        steps = np.arange(len(self) - abs(offset))
        return self.entries(steps - min(offset, 0), steps + max(offset, 0))

    def entries(self, rows: Array, columns: Array) -> Array:
        """Return the entries at these pairs of positions, on the host, from the tiles that cover them."""
        (some_rows, i), (some_columns, j) = (np.unique(k, return_inverse=True) for k in (rows, columns))
        if len(some_rows) * len(some_columns) <= self._side**2:
            return to_host(self[some_rows, some_columns].stored()[i, j])
        halves = zip(np.array_split(rows, 2), np.array_split(columns, 2), strict=True)
        return np.concatenate([self.entries(*half) for half in halves])

    def stored(self) -> Array:
        """Return all the entries as an array on the device."""
        array = self.device.xp.zeros(self.shape, self.dtype)
        for rows, columns, tile, conjugate in self.tiles():
            array[rows, columns] = tile.conj() if conjugate else tile
        return array

    # ---- Tiles

    @property
    def _side(self) -> int:
        return max(_LEAST_TILE, min(self.order // _TILES_ON_GPU, _MOST_TILE) * self.device.is_gpu)

    @property
    def scratch(self) -> int:
        """The bytes that are left free for f."""
        return _TEMPORARIES * min(self._side**2, self.size) * double(self.dtype).itemsize

    def tiles(self) -> Iterator[Tile]:
        """Yield every tile that is not zero. Each is valid only until the next is requested."""
        if not self.size:
            return
        m, n, side = len(self.rows), len(self.columns), self._side
        height, width = max(side, side**2 // n), max(side, side**2 // m)
        # Of a whole mirrored matrix, each tile off the diagonal serves for its image too.
        is_folded = self.part.mirror is not None and self.rows is self.columns
        places = [(i, j) for i in spans(0, m, height) for j in spans(0, n, width)]
        if self.part != WHOLE and (is_folded or not self.part.mirror):
            places = [(i, j) for i, j in places if self._overlap(self.rows[i], self.columns[j])]
        computed = ((i, j, self._compute(self.rows[i], self.columns[j])) for i, j in places)
        for i, j, tile in self._check(self.passes, computed, len(places)) if self.passes else computed:
            given, flipped = (i, j, tile), (j, i, tile.T)
            yield *(flipped if self.is_transposed else given), False
            if is_folded and i != j:
                yield *(given if self.is_transposed else flipped), self.part.mirror == "hermitian"

    def _overlap(self, rows: Array, columns: Array) -> int:
        """Return 0 if a tile lies outside the part, 2 if it lies inside and off the diagonal, and else 1."""
        least, most = columns.min() - rows.max(), columns.max() - rows.min()  # of j − i
        below, above = (np.inf if width is None else width for width in (self.part.below, self.part.above))
        return int(-below <= most and least <= above) + int(-below < least and most < above)

    def _compute(self, rows: Array, columns: Array) -> Array:
        part, device, xp = self.part, self.device, self.device.xp
        overlap = 2 if part == WHOLE else self._overlap(rows, columns)
        if overlap == 2:
            return self.evaluate(rows, columns, device)

        def image(tile: Array) -> Array:
            return tile.T.conj() if part.mirror == "hermitian" else tile.T

        if overlap == 0:
            return image(self.evaluate(columns, rows, device))
        i, j = device.to_device(rows), device.to_device(columns)
        is_held = part.holds(i, j)
        tile = xp.where(is_held, self.evaluate(rows, columns, device), 0)
        if part.mirror:
            other = tile if np.array_equal(rows, columns) else self.evaluate(columns, rows, device)
            tile = xp.where(is_held, tile, image(other))
        if part.mirror == "hermitian" and self.dtype.kind == "c":
            tile = xp.where(i[:, None] == j, tile.real, tile)
        return device.to_dtype(tile, self.dtype)

    def _check(
        self, passes: Passes, computed: Iterator[tuple[slice, slice, Array]], count: int
    ) -> Iterator[tuple[slice, slice, Array]]:
        """Pass the tiles on, and then raise unless they were finite, and the same as in the first pass."""
        device, m, n = self.device, len(self.rows), len(self.columns)
        # |vⱼ| < 1 / 2n, so that no sum overflows.
        draws = np.random.default_rng(n).uniform(-1, 1, (1, n))
        v = device.to_device(((draws + np.sign(draws)) / (4 * n)).astype(double(self.dtype)))
        image = device.xp.zeros((1, m), v.dtype)
        magnitude = device.xp.zeros((1, m)) if passes.image is None else None
        passes.count += 1
        with observing(passes.shows_progress) as observer:
            observer.begin(f"pass {passes.count} over f", count)
            for i, j, tile in computed:
                sizes = None if magnitude is None else magnitude[:, i]
                device.multiply(tile, v[:, j], image[:, i], 1, magnitude=sizes)
                yield i, j, tile
                observer.advance()
        found = to_host(image)[0]
        if not np.isfinite(found).all():
            row = int(np.argmin(np.isfinite(found)))
            entries = to_host(replace(self, is_transposed=False)[row : row + 1, :].stored())[0]
            column = next((f", column {j}" for j in self.columns[~np.isfinite(entries)]), "")
            raise ValueError(f"f returned NaN or infinity in row {self.rows[row]}{column}, as {self.dtype}")
        if magnitude is not None:
            self._require_any_tiling()
            # A sum in another order differs by less than this, and so does no harm to a residual.
            passes.image, passes.tolerance = found, max(16, n**0.5) * U * to_host(magnitude)[0]
        elif (has_changed := abs(found - passes.image) > passes.tolerance).any():
            raise ValueError(
                f"f returned different values the second time, in row {self.rows[has_changed][0]}: it must "
                "depend on the indices alone. If the matrix was meant to change, pass it to Solver.update"
            )

    def _require_any_tiling(self) -> None:
        """Every pass has the same tiles, so no pass would show that an entry depends on its tile."""
        whole, steps = replace(self, is_transposed=False), np.arange(min(_SAMPLE, *self.shape))
        corner, mirrored = (to_host(whole[rows, steps].stored()) for rows in (steps, steps[::-1]))
        shifted = to_host(whole[1 : self._side, : self._side].stored()[: len(steps) - 1, : len(steps)])
        # f may work in FP32, and a distance from a Gram matrix then keeps only half of those digits.
        has_moved = abs(shifted - corner[1:]).max(initial=0) > _NOISE * abs(corner).max()
        # However small a shift of each tile's own diagonal is, it stands out from the rounding errors.
        change, diagonal = abs(mirrored - corner[::-1]), np.eye(len(steps), dtype=bool)
        noise = change[~(diagonal | diagonal[::-1])].max(initial=0 if len(steps) > 3 else np.inf)
        if has_moved or np.count_nonzero(change[diagonal] > 8 * noise) > len(steps) / 3:
            raise ValueError(
                "f returned different values the second time, for the same entries in another tile: it must "
                "depend on the indices alone. Take no scale from a tile, and find the diagonal of the matrix "
                "as rows[:, None] == columns"
            )


def like_b(x: Array) -> Array:
    """Stands for the conversion of x where A is no array of any library, so that x takes the kind of b."""
    return x


class FunctionMatrix:
    """What `tcsolve.from_function` returns. A `dtype` of None is found by each solve."""

    def __init__(self, f: Function, shape: tuple[int, int], dtype: DType | None) -> None:
        self._f, self.shape, self.dtype = f, shape, dtype

    def _on(self, device: Device) -> Formula:
        m, n = self.shape
        rows, dtype = np.arange(m), self.dtype
        if dtype is None and m * n:
            dtype = result_dtype(call_for_tile(self._f, device.xp.arange(1), device.xp.arange(1), None).dtype)
        return Formula.of_function(self._f, np.dtype(dtype), rows, rows if m == n else np.arange(n), device)

    def __repr__(self) -> str:
        return f"from_function({self._f!r}, {self.shape}, dtype={self.dtype})"

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise never_stored("it can only be the matrix a of a solve")


def never_stored(consequence: str) -> TypeError:
    return TypeError(f"a matrix that is a formula is never stored, so {consequence}")
