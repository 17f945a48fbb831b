"""The CPU device. It calls SciPy's BLAS and LAPACK in place, and runs NumPy's passes on several threads."""

import ctypes
import functools
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from tcsolve.arrays import Array, ArrayModule, CupyArray, DType, T
from tcsolve.device.base import Device, is_cupy
from tcsolve.device.cpu import compensated, emulation, fortran
from tcsolve.device.cpu.truncation import truncated_product
from tcsolve.device.discovery import core_count, host_memory, processor
from tcsolve.device.layout import describe, diag, is_row_major, spans, strips, trans, uplo
from tcsolve.device.operands import PackedB
from tcsolve.device.profile import for_host
from tcsolve.precision import Precision

_FEW_VECTORS = 3  # up to this many vectors, one level-2 call per vector is faster than one level-3 call
_SERIAL_DOT = 8192  # OpenBLAS computes a dot product of up to this length on one thread
_TILE = 256  # a transposing copy works on square tiles of this order, which fit in cache
# Row interchanges go through a temporary of about this many entries, and at least this many columns.
_SWAP_ENTRIES, _LEAST_SWAP_WIDTH = 2**18, 64
_MOST_THREADS = 16  # more threads find no more memory bandwidth
_TILES_PER_THREAD = 8  # with fewer tiles, starting a thread costs more than it saves
_BUFFER = 512  # entries; NumPy copies rows that are shorter than its buffer, which halves the speed
_CORES = core_count()
_CACHED_BYTES = 3 * 2**20 * max(2, _CORES)  # the assumed size of the last-level cache
Tiles = Sequence[tuple[slice, slice]]


class Cpu(Device):
    name = "cpu"
    label = f"{_CORES} cores, {platform.machine()}"
    xp = cast(ArrayModule, np)
    defaults = for_host(_CORES)
    is_gpu = False
    strip_entries = 2**16
    trusted_vectors = sys.maxsize
    _pack_a = staticmethod(emulation.pack_a)
    _pack_b = staticmethod(emulation.pack_b)

    def kind(self) -> str:
        threads = _blas_threads() or _CORES
        return f"{processor()}, {threads} thread{'s' if threads > 1 else ''}"

    def free_bytes(self) -> int:
        return host_memory()

    def to_device(self, array: Array) -> Array:
        return cast(CupyArray, array).get(order="A") if is_cupy(array) else array

    def _blas(self, routine: str, dtype: DType, *arguments: Any) -> None:
        bind(routine, dtype, *arguments)()

    def trsm(self, t: Array, b: Array, lower: bool, unit: bool = False) -> None:
        if b.shape[1] > _FEW_VECTORS or not b.size:
            return super().trsm(t, b, lower, unit)
        by_rows, ld = describe(t)
        flags = uplo(lower, by_rows), trans(by_rows), diag(unit)
        for column in b.T:
            self._blas("trsv", b.dtype, *flags, len(t), t, ld, column, _step(column))
        return None

    def accumulate(self, a: Array, x: Array, out: Array, sign: int) -> None:
        if len(x) > _FEW_VECTORS:
            return super().accumulate(a, x, out, sign)
        by_rows, ld = describe(a)
        # Multiply a strip by every vector while the strip is in the last-level cache.
        for rows, columns in strips(a, _CACHED_BYTES // a.itemsize if len(x) > 1 else a.size):
            strip = a[rows, columns]
            matrix = trans(by_rows), *(strip.T if by_rows else strip).shape, float(sign), strip, ld
            for source, target in zip(x[:, columns], out[:, rows], strict=True):
                self._blas("gemv", a.dtype, *matrix, source, _step(source), 1.0, target, _step(target))
        return None

    def _multiply_by_strips(self, a: Array, x: Array, out: Array, sign: int, magnitude: Array | None) -> None:
        if len(x) > _FEW_VECTORS or (x.dtype.kind == "c" and not is_row_major(a)):
            return super()._multiply_by_strips(a, x, out, sign, magnitude)
        # Each strip fits in one core's cache, and is too small to be worth starting BLAS's threads for.
        size, x = abs(x), sign * x
        for span in spans(0, a.shape[1], _SERIAL_DOT):
            for rows, columns in strips(a[:, span], self.strip_entries):
                strip = a[:, span][rows, columns].astype(x.dtype, copy=False)
                out[:, rows] += _serial_product(strip, x[:, span][:, columns])
                if magnitude is not None:
                    magnitude[:, rows] += _serial_product(abs(strip), size[:, span][:, columns])
        return None

    # ---- For one vector and a contiguous matrix, SciPy's wrappers take a fifth of the time of `bind`.

    def solve_vector(self, t: Array, b: Array, lower: bool, unit: bool) -> Array:
        """Return t⁻¹ b for a contiguous triangular t. `b` may be overwritten."""
        flip = not t.flags.f_contiguous
        return fortran.blas("trsv", t.dtype.char)(
            t.T if flip else t, b, 1, 0, lower != flip, flip, unit, True
        )

    def multiply_vector(self, a: Array, x: Array) -> Array:
        """Return a x for a contiguous a."""
        flip = not a.flags.f_contiguous
        return fortran.blas("gemv", a.dtype.char)(1, a.T if flip else a, x, trans=flip)

    def getrf(self, a: Array, own: bool = False) -> Array:
        pivots = np.empty(a.shape[1], fortran.INTEGER)
        with self._by_columns(a) as panel:
            self._blas("getrf", a.dtype, *a.shape, *panel, pivots, np.zeros(1, fortran.INTEGER))
        return (pivots - 1).astype(np.int32)

    def divide_rows(
        self, a: Array, upper: Array, unit: bool, conjugate: bool, bits: int, own: bool = False
    ) -> None:
        if bits:
            a[...] = emulation.divide_and_round(a, upper, unit, conjugate, bits)
        else:
            super().divide_rows(a, upper, unit, conjugate, bits)

    def potrf(self, a: Array) -> Array:
        by_rows, ld = describe(a)
        info = np.zeros(1, fortran.INTEGER)
        self._blas("potrf", a.dtype, uplo(lower=True, by_rows=by_rows), len(a), a, ld, info)
        return info

    def geqrf(self, a: Array) -> Array:
        n = a.shape[1]
        t, work = np.empty((2, n, n), a.dtype)
        with self._by_columns(a) as panel:  # geqrt is recursive, whereas geqrf would use level-2 BLAS
            self._blas("geqrt", a.dtype, *a.shape, n, *panel, t, n, work, np.zeros(1, fortran.INTEGER))
        return t.diagonal().copy()

    def swap_rows(self, a: Array, pivots: Array) -> None:
        if a.size:
            targets, sources = net_moves(pivots)
            for columns in spans(0, a.shape[1], max(_LEAST_SWAP_WIDTH, _SWAP_ENTRIES // len(pivots))):
                a[targets, columns] = a[sources, columns]

    def _reduced_update(self, c: Array, a: Array, b: PackedB, precision: Precision) -> None:
        if precision.parts:
            left, right = emulation.decode(a, precision), emulation.decode(b.data, precision)
            c, alpha = c.view(np.float32), float(b.scalars[0])
        else:
            left, right, alpha = emulation.to_tf32(a), emulation.to_tf32(b.data), -1.0
        # C ← C + α A B
        if precision.name == "int8":  # each sum is an integer times a power of two, and exact in FP64
            exact = np.empty(c.shape)
            self.gemm(exact, left.astype(float), right.astype(float), alpha)
            c += exact
        elif precision.truncates:
            left, right = left.view(np.float32), emulation.as_real_b(right)
            c += (alpha * truncated_product(left, right, precision, _in_parallel)).view(c.dtype)
        else:
            self.gemm(c, left, right, alpha, 1.0)

    def convert(
        self, out: Array, a: Array, scales: tuple[Array, Array] | None = None, conjugate: bool = False
    ) -> None:
        factors = [] if scales is None else [scales[0][:, None], scales[1]]
        factors = [np.broadcast_to(f, a.shape) for f in factors if (f != 1).any()]
        is_alike = is_row_major(a) == is_row_major(out)

        def work(tiles: Tiles) -> None:
            for where in tiles:
                tile = a[where].conj() if conjugate else a[where]
                if len(factors) == 2:
                    tile = tile * factors[0][where]
                if factors and is_alike:
                    np.multiply(tile, factors[-1][where], out=out[where], casting="same_kind")
                else:
                    out[where] = tile * factors[-1][where] if factors else tile  # only a copy transposes fast

        if is_alike:
            _in_parallel(work, list(strips(a, self.strip_entries)))
            return
        tiles = [(i, j) for i in spans(0, len(a), _TILE) for j in spans(0, a.shape[1], _TILE)]
        # Each thread writes pages of its own, so that none waits while another's page is cleared.
        _in_parallel(work, tiles if is_row_major(out) else sorted(tiles, key=lambda tile: tile[1].start))

    def row_maxima(self, a: Array, weights: Array | None, out: Array) -> None:
        def work(tiles: Tiles) -> Array:
            maxima = np.zeros(len(a))
            for rows, columns in tiles:
                tile = a[rows, columns]
                if weights is None and tile.strides[1] == tile.itemsize:
                    tile = tile.view(tile.real.dtype)
                if weights is None and tile.dtype.kind == "f":  # two reads cost less than forming |tile|
                    largest = np.maximum(tile.max(axis=1), -tile.min(axis=1))
                else:
                    size = np.maximum(abs(tile.real), abs(tile.imag)) if a.dtype.kind == "c" else abs(tile)
                    if weights is not None:
                        size = size.astype(float, copy=False)
                        size *= weights[columns]
                    largest = size.max(axis=1)
                np.maximum(maxima[rows], largest, out=maxima[rows])
            return maxima

        for maxima in _in_parallel(work, list(strips(a, self.strip_entries))):
            np.maximum(out, maxima, out=out)

    def bandwidth(self, a: Array) -> tuple[int, int]:
        below, above = scipy.linalg.bandwidth(a)
        return int(below), int(above)

    def multiply_exactly(self, a: Array, x: Array, scales: Array) -> tuple[Array, Array]:
        return compensated.sliced_product(a, x, scales, self.gemm)

    def project(self, basis: Array, w: Array) -> Array:
        # Unlike matmul, einsum does not start the threads of NumPy's BLAS, which would compete with SciPy's.
        return self.xp.einsum("jcn,cn->cj", basis, w.conj()).conj()

    def combine(self, basis: Array, h: Array, out: Array, sign: int) -> None:
        out += np.einsum("jcn,cj->cn", basis, sign * h)


def bind(routine: str, dtype: DType, *arguments: Any) -> Callable[[], None]:
    """Prepare a call of a BLAS or LAPACK routine. The arrays have to outlive the function that is returned.

    Fortran takes every argument by reference: a string is a flag, and a float a scalar of type `dtype`.
    """
    pointers: list[Any] = []
    for value in arguments:
        if isinstance(value, np.ndarray):
            pointers.append(value.ctypes.data)
        elif isinstance(value, str):
            pointers.append(value.encode())
        elif isinstance(value, float):
            pointers.append(fortran.scalar(value, dtype))
        else:
            pointers.append(ctypes.byref(fortran.C_INTEGER(value)))
    return functools.partial(fortran.exported(fortran.PREFIX[dtype.char] + routine, len(pointers)), *pointers)


@functools.cache
def _blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _blas_threads() -> int | None:
    """Return how many threads BLAS may use, or None if the library does not report it."""
    return min((int(library.num_threads) for library in _blas_libraries()), default=None)


def _in_parallel(work: Callable[[Sequence[Any]], T], tiles: Sequence[Any]) -> list[T]:
    """Divide the `tiles` of a NumPy pass among as many threads as BLAS may use; return each one's result."""
    count = max(1, min(_MOST_THREADS, len(tiles) // _TILES_PER_THREAD))
    if count > 1:
        count = min(count, _blas_threads() or count)

    def run(i: int) -> T:
        with np.errstate(all="ignore"):  # leaving the context also restores the size of the buffer
            np.setbufsize(_BUFFER)
            return work(tiles[i * len(tiles) // count : (i + 1) * len(tiles) // count])

    if count == 1:
        return [run(0)]
    with ThreadPoolExecutor(count - 1) as pool:
        others = pool.map(run, range(1, count))
        return [run(0), *others]


def _serial_product(strip: Array, x: Array) -> Array:
    """Return strip x for each vector, on one thread. OpenBLAS would use several for a complex gemv."""
    if strip.dtype.kind == "c":
        return cast(Array, np.vecdot(x.conj()[:, None], strip))  # vecdot conjugates its first argument
    return (strip @ x[..., None])[..., 0]


def _step(vector: Array) -> int:
    return max(1, int(vector.strides[0] // vector.itemsize))


def net_moves(pivots: Array) -> tuple[Array, Array]:
    """Return (targets, sources) such that a[targets] = a[sources] performs the interchanges `pivots`."""
    holds: dict[int, int] = {}
    for i, j in enumerate(pivots.tolist()):
        if i != j:
            holds[i], holds[j] = holds.get(j, j), holds.get(i, i)
    return np.array(list(holds), int), np.array(list(holds.values()), int)


CPU = Cpu()
