"""The GPU device. All work is queued on the caller's current CuPy stream."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from tcsolve.arrays import Array, CupyArray, DType, T
from tcsolve.device.base import OVERWRITE, Context, Device, Piece, is_cupy
from tcsolve.device.cuda import launch, leaf, toolkit, tournament, upload
from tcsolve.device.cuda.launch import C_TYPES, NULL, THREADS, WARP, view
from tcsolve.device.cuda.libraries import ThreadStreams
from tcsolve.device.cuda.splitting import halves, long_axis, short_copies, short_products
from tcsolve.device.discovery import load_cupy, require_gpus
from tcsolve.device.layout import ceil_div, describe, is_row_major, round_up, uplo
from tcsolve.device.operands import PackedB, column_major_product
from tcsolve.device.profile import for_gpu
from tcsolve.errors import DeviceUnavailableError
from tcsolve.precision import TINY, Precision, double, is_single

_FEW_VECTORS = 2 * launch.VECTORS_PER_READ  # up to this many, tcsolve's kernels are faster than cuBLAS
_SINGLE_TO_DOUBLE_RATIO = 87  # cudaDevAttrSingleToDoublePrecisionPerfRatio, which CuPy does not name
_BLOCKS_PER_MULTIPROCESSOR = 2048 // THREADS  # enough for full occupancy
# Handles, kernels and NCCL allocate outside CuPy's pool. They are left this much, or 1/32 of a smaller GPU.
_RESERVE = 2**30
_INVERTED_BYTES = 32  # the bytes of each row of an inverse that one thread block of invert.cu computes
# Up to these sizes of the basis, one fused kernel orthonormalizes faster than ten separate calls.
_MOST_FUSED_VECTORS, _MOST_FUSED_ENTRIES = 128, 2**20


class Cuda(Device):
    is_gpu = True
    strip_entries = 2**20
    trusted_vectors = _FEW_VECTORS
    _panel_multiple = WARP

    def __init__(self, index: int) -> None:
        self.xp = load_cupy()
        self.index, self.name = index, f"cuda:{index}"
        runtime = self.xp.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.label = properties["name"].decode()
        self.capability = 10 * properties["major"] + properties["minor"]
        self._multiprocessors = properties["multiProcessorCount"]
        fp64_ratio = runtime.deviceGetAttribute(_SINGLE_TO_DOUBLE_RATIO, index)
        self.defaults = for_gpu(self.capability, self._multiprocessors, fp64_ratio, self.label)
        self._blocks = _BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors
        self._streams = ThreadStreams()

    def kind(self) -> str:
        return f"{self.label}, {self._multiprocessors} multiprocessors"

    def require_libraries(self) -> None:
        toolkit.require_toolkit(self.capability)

    @property
    def can_overlap(self) -> bool:
        return toolkit.WRONG_BESIDE_A_KERNEL not in toolkit.defects(self.capability)

    @property
    def has_int8_fp64(self) -> bool:
        return toolkit.has_int8_fp64(self.capability)

    def wait(self) -> None:
        self.xp.cuda.Device(self.index).synchronize()

    def wait_for_stream(self) -> None:
        with self.active():
            self.xp.cuda.get_current_stream().synchronize()

    def active(self) -> Context:
        return cast(Context, self.xp.cuda.Device(self.index))

    def free_bytes(self) -> int:
        # Unused memory in CuPy's pool is not counted, because it may be too fragmented to use.
        with self.active():
            pool = load_cupy().get_default_memory_pool()
            free, total = self.xp.cuda.runtime.memGetInfo()
            free -= min(_RESERVE, total // 32)
            free = min(free, pool.get_limit() - pool.total_bytes()) if pool.get_limit() else free
            return max(0, int(free))

    def reclaim(self, wanted: int) -> int:
        if (free := self.free_bytes()) >= wanted:
            return free
        with self.active():
            load_cupy().get_default_memory_pool().free_all_blocks()
        return self.free_bytes()

    def has_format(self, precision: Precision) -> bool:
        return precision.capability is not None and precision.capability <= self.capability

    def to_device(self, array: Array) -> Array:
        if is_cupy(array) and (source := cast(CupyArray, array)).device.id != self.index:
            with source.device:  # a copy through the host needs no peer access, and orders the two streams
                array = source.get(order="A")
        with self.active():
            return self.xp.asarray(array)

    def to_host(self, array: Array, wait: bool = True) -> Array:
        if wait:
            return cast(CupyArray, array).get()
        return cast(CupyArray, array).get(out=upload.pinned(array.shape, array.dtype), blocking=False)

    def pieces(self, a: Array, into: Array | None = None) -> Iterator[Piece]:
        if is_cupy(a):
            yield from super().pieces(a)
        elif a.size:
            yield from upload.chunks(a, into, self._streams.stream("copy"))

    def overlap(self, urgent: Callable[[], T], bulk: Callable[[], None]) -> T:
        current, panel_stream = self.xp.cuda.get_current_stream(), self._streams.stream("panel")
        panel_stream.wait_event(current.record())
        # A product keeps its multiprocessors until it ends, so some must be reserved for the panel.
        with self._streams.handles().confined_to(round((1 - self.profile.room) * self._multiprocessors)):
            bulk()  # queued first, so that it runs even while `urgent` blocks the host
        try:
            with panel_stream:
                return urgent()
        finally:
            current.wait_event(panel_stream.record())

    def mark(self) -> Any:
        return self.xp.cuda.get_current_stream().record(self.xp.cuda.Event())

    def seconds(self, start: Any, end: Any) -> float:
        return float(self.xp.cuda.get_elapsed_time(start, end)) / 1e3

    def _blas(self, routine: str, dtype: DType, *arguments: Any) -> None:
        self._streams.handles().blas(routine, dtype, *arguments)

    def _kernel(self, file: str, name: str, *parameters: object) -> Any:
        return launch.kernel(file, f"{name}<{', '.join(map(str, parameters))}>", self.index)

    def gemm(self, c: Array, a: Array, b: Array, alpha: float = 1.0, beta: float = 0.0) -> None:
        for c_part, a_part, b_part, adds in short_products(c, a, b):
            super().gemm(c_part, a_part, b_part, alpha, 1.0 if adds else beta)

    def trsm(self, t: Array, b: Array, lower: bool, unit: bool = False) -> None:
        if long_axis(b) == 1:
            for columns in halves(b.shape[1]):
                self.trsm(t, b[:, columns], lower, unit)
        elif long_axis(b) is None and long_axis(t) is None:
            super().trsm(t, b, lower, unit)
        else:
            # x1 = t11⁻¹ b1, and x2 = t22⁻¹ (b2 − t21 x1)
            first, second = halves(len(t)) if lower else reversed(halves(len(t)))
            self.trsm(t[first, first], b[first], lower, unit)
            self.gemm(b[second], t[second, first], b[first], -1.0, 1.0)
            self.trsm(t[second, second], b[second], lower, unit)

    def invert(self, t: Array, order: int, lower: bool, unit: bool = False) -> Array:
        if order > launch.MOST_THREADS or not is_single(t.dtype):  # the kernel needs one thread per row
            return super().invert(t, order, lower, unit)
        inverses = self.empty((len(t), order), t.dtype)
        grid = ceil_div(order * t.itemsize, _INVERTED_BYTES), ceil_div(len(t), order)
        invert = self._kernel("invert", "invert_blocks", C_TYPES[t.dtype.char])
        invert(grid, (round_up(order, WARP),), (view(inverses), view(t), int(lower), int(unit)))
        return inverses

    def _transpose(self, out: Array, a: Array) -> None:
        for target, source in short_copies(out.T, a):
            given = source, describe(source)[1]
            result = target, describe(target.T)[1]
            self._blas("geam", a.dtype, "T", "T", *source.shape, 1.0, *given, 0.0, *given, *result)

    def _workspace(self, routine: str, dtype: DType, *arguments: Any) -> Array:
        size = self._streams.handles().solver(f"{routine}_bufferSize", dtype, *arguments)
        return self.xp.empty(size, dtype)

    def getrf(self, a: Array, own: bool = False) -> Array:
        if own:
            return tournament.factor(a)
        pivots, info = self.xp.empty(a.shape[1], np.int32), self.xp.empty(1, np.int32)
        with self._by_columns(a) as panel:
            work = self._workspace("getrf", a.dtype, *a.shape, *panel)
            self._streams.handles().solver("getrf", a.dtype, *a.shape, *panel, work, pivots, info)
        _zero_based_pivots()(pivots, np.int32(len(a)), pivots)
        return pivots

    def divide_rows(
        self, a: Array, upper: Array, unit: bool, conjugate: bool, bits: int, own: bool = False
    ) -> None:
        if own or bits:  # cuBLAS cannot round entries during the substitution
            leaf.Division(leaf.Side(a, upper, unit, conjugate, bits)).divide(slice(0, len(upper)))
        else:
            super().divide_rows(a, upper, unit, conjugate, bits)

    def potrf(self, a: Array) -> Array:
        by_rows, ld = describe(a)
        matrix = uplo(lower=True, by_rows=by_rows), len(a), a, ld
        info = self.xp.empty(1, np.int32)
        work = self._workspace("potrf", a.dtype, *matrix)
        self._streams.handles().solver("potrf", a.dtype, *matrix, work, work.size, info)
        return info

    def geqrf(self, a: Array) -> Array:
        tau = self.xp.empty(a.shape[1], a.dtype)
        info = self.xp.empty(1, np.int32)
        with self._by_columns(a) as panel:
            work = self._workspace("geqrf", a.dtype, *a.shape, *panel)
            self._streams.handles().solver("geqrf", a.dtype, *a.shape, *panel, tau, work, work.size, info)
        return tau

    def swap_rows(self, a: Array, pivots: Array) -> None:
        leaf.swap_rows([a], pivots, slice(0, len(pivots)))

    def _pack(self, name: str, out: Array, a: Array, precision: Precision, *arguments: object) -> None:
        encoding = "Brain" if precision.name == "bf16" else "Half"
        pack = self._kernel("cast", name, encoding, precision.parts, C_TYPES[a.dtype.char])
        pack(*launch.cover(a.shape, self._blocks, is_row_major(a)), (view(out), view(a), *arguments))

    def _pack_a(self, out: Array, a: Array, precision: Precision, conjugate: bool) -> None:
        self._pack("pack_left", out, a, precision, precision.left_scale, int(conjugate))

    def _pack_b(self, out: PackedB, b: Array, precision: Precision, conjugate: bool) -> None:
        compact = b if is_row_major(b) else b.T
        grid, block = launch.cover(compact.shape, self._blocks, True)
        peaks = self.xp.empty(grid[0] * grid[1], np.float32)  # the largest entry that each thread block finds
        if precision.right_peak:
            self._kernel("cast", "peaks", C_TYPES[b.dtype.char])(grid, block, (view(compact), peaks))
        scaling = out.scalars, peaks, peaks.size, precision.right_peak, precision.left_scale
        self._pack("pack_right", out.data, b, precision, *scaling, int(conjugate))

    def _reduced_update(self, c: Array, a: Array, b: PackedB, precision: Precision) -> None:
        data = b.data
        if precision.parts and c.dtype.kind == "c":  # a packed complex product is one real product
            c, a, data = c.view(np.float32), a.view(np.uint16), data.view(np.uint16)
        for *part, _ in short_products(c, a, data):  # every part adds to c
            self._streams.handles().tensor_gemm(precision.name, column_major_product(*part), b.scalars)

    def convert(
        self, out: Array, a: Array, scales: tuple[Array, Array] | None = None, conjugate: bool = False
    ) -> None:
        if not a.size:
            return
        rows, columns = scales or (NULL, NULL)
        if not is_row_major(out):  # outᵀ ← diag(columns) aᵀ diag(rows)
            out, a, rows, columns = out.T, a.T, columns, rows
        function = self._kernel("cast", "convert", C_TYPES[out.dtype.char], C_TYPES[a.dtype.char])
        arguments = view(out), view(a), rows, columns, int(conjugate)
        function(*launch.cover(a.shape, self._blocks, is_row_major(a)), arguments)

    def to_fp64(self, a: Array) -> Array:
        if not is_single(a.dtype):
            return super().to_fp64(a)
        return _convert_precision(a, self.xp.empty_like(a, double(a.dtype)))

    def to_dtype(self, a: Array, dtype: DType) -> Array:
        if is_single(a.dtype) or not is_single(dtype) or a.dtype.kind != dtype.kind:
            return super().to_dtype(a, dtype)
        return _convert_precision(a, self.xp.empty(a.shape, dtype))

    def _ones(self, n: int) -> Array:
        return self.xp.broadcast_to(self.xp.ones(1), (1, n))

    def row_maxima(self, a: Array, weights: Array | None, out: Array) -> None:
        if a.size:
            x = self._ones(a.shape[1]) if weights is None else weights[None]
            launch.reduce("Maximum", a, x, out[None], None, sign=1)

    def bandwidth(self, a: Array) -> tuple[int, int]:
        widths = self.xp.empty((2, len(a)))
        launch.reduce("Reach", a, self._ones(a.shape[1]), widths[:1], widths[1:], OVERWRITE)
        below, above = self.to_host(widths.max(axis=1))
        return int(below), int(above)

    def multiply_exactly(self, a: Array, x: Array, scales: Array) -> tuple[Array, Array]:
        high, low = self.xp.empty((2, len(x), len(a)))
        launch.reduce("ExactProduct", a, x * scales, high, low, OVERWRITE)
        return high, low

    def multiply(
        self,
        a: Array,
        x: Array,
        out: Array,
        sign: int = OVERWRITE,
        conjugate: bool = False,
        magnitude: Array | None = None,
    ) -> None:
        if len(x) > _FEW_VECTORS or x.dtype != double(x.dtype) or not a.size:
            super().multiply(a, x, out, sign, conjugate, magnitude)
        else:
            operation = f"Product<{C_TYPES[x.dtype.char]}, {'false' if magnitude is None else 'true'}>"
            launch.reduce(operation, a, x, out, magnitude, sign, conjugate)

    def vector_dtype(self, factors: DType, count: int) -> DType:
        return double(factors) if count <= _FEW_VECTORS else factors

    def orthonormalize(self, basis: Array, w: Array) -> Array:
        count, k, n = basis.shape
        if count > _MOST_FUSED_VECTORS or count * n > _MOST_FUSED_ENTRIES:
            return super().orthonormalize(basis, w)
        h = self.xp.empty((k, count), w.dtype)
        launch.per_column("orthonormalize", w, view(basis.reshape(-1, n)), view(w), view(h), TINY)
        return h

    def project(self, basis: Array, w: Array) -> Array:
        j, k, n = basis.shape
        h = self.xp.empty((k, j), w.dtype)
        adjoint = "C" if w.dtype.kind == "c" else "T"
        operands = basis, k * n, n, w, n, n  # each operand, its leading dimension and its batch stride
        self._blas("gemmStridedBatched", w.dtype, adjoint, "N", j, 1, n, 1.0, *operands, 0.0, h, j, j, k)
        return h

    def combine(self, basis: Array, h: Array, out: Array, sign: int) -> None:
        j, k, n = basis.shape
        operands = float(sign), basis, k * n, n, h, j, j, 1.0, out, n, n
        self._blas("gemmStridedBatched", h.dtype, "N", "N", n, 1, j, *operands, k)


@functools.cache
def _zero_based_pivots() -> Any:
    """Return a kernel that counts pivots from 0, and clamps them in case NaN has misled the pivot search."""
    body = "out = min(max(pivot - 1, (int)i), rows - 1)"
    return load_cupy().ElementwiseKernel("int32 pivot, int32 rows", "int32 out", body, "pivots_from_zero")


def _convert_precision(a: Array, out: Array) -> Array:
    """Convert between FP32 and FP64 and return `out`. CuPy's `astype` flushes subnormal numbers to zero."""
    convert = _widen() if is_single(a.dtype) else _narrow()
    convert(a.real, out.real)
    if a.dtype.kind == "c":
        convert(a.imag, out.imag)
    return out


@functools.cache
def _widen() -> Any:
    body = 'double wide; asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"((float)a)); out = wide'
    return load_cupy().ElementwiseKernel("float32 a", "float64 out", body, "widen")


@functools.cache
def _narrow() -> Any:
    body = 'float single; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(single) : "d"((double)a)); out = single'
    return load_cupy().ElementwiseKernel("float64 a", "float32 out", body, "narrow")


_open = functools.cache(Cuda)


def gpu(index: int | None = None) -> Cuda:
    """Return the GPU with this index, or the current one."""
    count = require_gpus()
    if index is None:
        index = load_cupy().cuda.runtime.getDevice()
    if index >= count:
        raise DeviceUnavailableError(
            f"there is no cuda:{index}: {count} device(s) are visible, numbered from 0; "
            "check CUDA_VISIBLE_DEVICES"
        )
    return _open(index)
