"""The operations that the algorithms require of a device, with the code that the CPU and a GPU share.

Matrices are strided views, row-major or column-major. No method synchronizes unless its docstring says so.
The default implementations assume a synchronous device that works in host memory.
A leaf is a panel so narrow that it is factored in one call, without reduced-precision products.
"""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

from numpy.typing import DTypeLike

from tcsolve.arrays import Array, ArrayModule, DType, T
from tcsolve.device import profile_file
from tcsolve.device.cpu.emulation import decode
from tcsolve.device.layout import (
    ALIGNMENT,
    describe,
    diag,
    is_row_major,
    round_up,
    spans,
    strips,
    trans,
    uplo,
)
from tcsolve.device.operands import WORDS, Operand, PackedB, column_major_product, short_sums
from tcsolve.device.profile import Profile
from tcsolve.precision import FP64, TINY, Precision, double

Context = AbstractContextManager[Any]
Piece = tuple[slice, slice, Array]  # a submatrix: its rows, its columns and its entries
OVERWRITE = 0  # the `sign` with which a product overwrites its output; +1 adds to it, and −1 subtracts
_MOST_STRIPS_AT_ONCE = 16  # a strip grows with the number of vectors that share it, up to this factor
_INT8_MARGIN = 1.25  # outside its products, the blocked FP64 algorithm is slower than cuSOLVER's getrf


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")  # no CuPy array can exist before CuPy has been imported
    return cupy is not None and isinstance(array, cupy.ndarray)


def int8_is_faster(profile: Profile) -> bool:
    """Whether FP64 products are faster on INT8 Tensor Cores, by enough to justify the blocked algorithm."""
    return profile.int8 > _INT8_MARGIN * profile.fp64


class Device(ABC):
    """A CPU or one GPU."""

    name: str
    label: str
    xp: ArrayModule
    defaults: Profile  # the settings that apply if no profile has been saved
    is_gpu: bool
    strip_entries: int  # the number of entries in a strip, a part of a matrix that is copied temporarily
    trusted_vectors: int  # with more vectors, `multiply` calls a library that has known defects
    _panel_multiple = 1  # the leading dimension of a panel's copy is a multiple of this

    # ---- Identity, settings and synchronization

    @abstractmethod
    def kind(self) -> str:
        """Return the key of this device's settings in a saved profile. Identical devices share a key."""

    @cached_property
    def profile(self) -> Profile:
        """The settings in use. The file is read only once, so that a process's results are reproducible."""
        return profile_file.saved(self.kind, self.defaults) or self.defaults

    @contextmanager
    def tuned(self, profile: Profile) -> Iterator[None]:
        """Use `profile` temporarily, in every thread of this process, without reading the saved profile."""
        before = vars(self).get("profile")
        self.profile = profile
        try:
            yield
        finally:
            del self.profile
            if before is not None:
                self.profile = before

    def require_libraries(self) -> None:  # noqa: B027 (SciPy supplies the CPU's libraries)
        """Raise DeviceUnavailableError if a library that the factorizations need is missing."""

    @property
    def can_overlap(self) -> bool:
        """Whether the installed libraries give correct results when `overlap` runs two jobs concurrently."""
        return True

    @property
    def has_int8_fp64(self) -> bool:
        """Whether FP64 updates can run on INT8 Tensor Cores. They do so if `int8_is_faster` holds too."""
        return False

    def wait(self) -> None:  # noqa: B027
        """Wait until all work on this device has finished."""

    def wait_for_stream(self) -> None:  # noqa: B027
        """Wait until the work that this thread has queued on its current stream has finished."""

    # ---- Memory and time

    def active(self) -> Context:
        """Return a context in which this device is the current one."""
        return nullcontext()

    @abstractmethod
    def free_bytes(self) -> int:
        """Return the number of bytes that can be allocated now."""

    def reclaim(self, wanted: int) -> int:
        """Release cached memory if fewer than `wanted` bytes are free, and return the free bytes."""
        return self.free_bytes()

    def has_format(self, precision: Precision) -> bool:
        """Whether the hardware can multiply matrices in this format."""
        return not precision.tensor_core

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return `array` on this device, copying it only if it is elsewhere."""

    def to_host(self, array: Array, wait: bool = True) -> Array:
        """Return `array` on the host. Without `wait`, the copy is valid only after a later call waits."""
        return array

    def pieces(self, a: Array, into: Array | None = None) -> Iterator[Piece]:
        """Yield the submatrices of `a` on this device. A host array is uploaded, into `into` if given."""
        yield slice(0, a.shape[0]), slice(0, a.shape[1]), a

    def overlap(self, urgent: Callable[[], T], bulk: Callable[[], None]) -> T:
        """Run two independent jobs, giving priority to `urgent`, and return the result of `urgent`."""
        result = urgent()
        bulk()
        return result

    def mark(self) -> Any:
        """Return a timestamp for the moment at which the work queued so far finishes."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        """Return the time between two marks. The device must have reached both."""
        return float(end - start)

    def empty(self, shape: tuple[int, int], dtype: DTypeLike, multiple: int = ALIGNMENT) -> Array:
        """Return an uninitialized row-major matrix whose leading dimension is a multiple of `multiple`."""
        m, n = shape
        return self.xp.empty((m, round_up(n, multiple)), dtype)[:, :n]

    # ---- BLAS on views

    @abstractmethod
    def _blas(self, routine: str, dtype: DType, *arguments: Any) -> None:
        """Call a BLAS routine with Fortran's argument list. Flags are letters, and scalars are floats."""

    def gemm(self, c: Array, a: Array, b: Array, alpha: float = 1.0, beta: float = 0.0) -> None:
        """c ← alpha a b + beta c, in the precision of the arrays."""
        if c.size:
            flags_and_sizes, first, second, result = column_major_product(c, a, b)
            self._blas("gemm", c.dtype, *flags_and_sizes, alpha, *first, *second, beta, *result)

    def trsm(self, t: Array, b: Array, lower: bool, unit: bool = False) -> None:
        """b ← t⁻¹ b for a triangular t."""
        if b.size:
            t_by_rows, ldt = describe(t)
            b_by_rows, ldb = describe(b)
            side, shape = ("R", b.T.shape) if b_by_rows else ("L", b.shape)  # by rows, bᵀ ← bᵀ t⁻ᵀ
            flags = side, uplo(lower, t_by_rows), trans(t_by_rows != b_by_rows), diag(unit)
            self._blas("trsm", b.dtype, *flags, *shape, 1.0, t, ldt, b, ldb)

    def invert(self, t: Array, order: int, lower: bool, unit: bool = False) -> Array:
        """Return the inverses of the diagonal blocks of a triangular t, arranged as one block column.

        Each block has the given `order`. If the last block is smaller, the rest of its rows is uninitialized.
        """
        inverses = self.empty((len(t), order), t.dtype)
        for span in spans(0, len(t), order):
            identity = self.xp.eye(span.stop - span.start, dtype=t.dtype)
            inverse = inverses[span, : len(identity)]
            inverse[...] = identity
            self.trsm(t[span, span], inverse, lower, unit)
        return inverses

    # ---- In-place factorization of leaves. `own` selects tcsolve's GPU kernels, which need row-major FP32.

    def _transpose(self, out: Array, a: Array) -> None:
        """out ← aᵀ, where both are row-major."""
        self.convert(out.T, a)

    @contextmanager
    def _by_columns(self, a: Array) -> Iterator[Operand]:
        """Yield `a` in column-major order for LAPACK. A row-major `a` is copied, and then copied back."""
        if is_row_major(a.T):
            yield a, describe(a.T)[1]
            return
        copy = self.empty(a.T.shape, a.dtype, self._panel_multiple)
        self._transpose(copy, a)
        yield copy, describe(copy)[1]
        self._transpose(a, copy)

    @abstractmethod
    def getrf(self, a: Array, own: bool = False) -> Array:
        """Factor a tall panel by LU with row pivoting. Return LAPACK's `ipiv`, but counted from 0."""

    def divide_rows(
        self, a: Array, upper: Array, unit: bool, conjugate: bool, bits: int, own: bool = False
    ) -> None:
        """a ← a U⁻¹, where U is the upper triangle of `upper`, or its conjugate (for Cholesky).

        If `bits` is nonzero, each entry is rounded to that many bits as soon as it is computed, so that later
        entries compensate for its rounding error. If the diagonal entries of U differ by more than
        `precision.max_pivot_ratio`, compensation is unstable, and all entries are rounded at the end.
        """
        # aᵀ ← U⁻ᵀ aᵀ
        self.trsm(upper.T.conj() if conjugate else upper.T, a.T, lower=True, unit=unit)

    @abstractmethod
    def potrf(self, a: Array) -> Array:
        """Overwrite the lower triangle with its Cholesky factor. Return LAPACK's `info` in an array."""

    @abstractmethod
    def geqrf(self, a: Array) -> Array:
        """Factor a tall panel by Householder QR. Return LAPACK's `tau`."""

    @abstractmethod
    def swap_rows(self, a: Array, pivots: Array) -> None:
        """For i = 0, 1, ... swap rows i and pivots[i] ≥ i of a row-major matrix."""

    # ---- The update C ← C − A·B in reduced precision. operands.py describes the packed operands.

    def blank_a(self, m: int, k: int, dtype: DType, precision: Precision) -> Array:
        """Return an uninitialized packed A for an m × k matrix."""
        if not precision.parts:
            return self.empty((m, k), dtype)
        return self.empty((m, k * precision.parts), WORDS[dtype.char])

    def blank_b(self, k: int, n: int, dtype: DType, precision: Precision) -> PackedB:
        """Return an uninitialized packed B for a k × n matrix."""
        if not precision.parts:
            return PackedB(self.empty((k, n), dtype), self.xp.empty(0, "f"))
        rows = 2 * k if dtype.kind == "c" else k
        return PackedB(self.empty((rows * precision.parts, n), WORDS[dtype.char]), self.xp.empty(2, "f"))

    def pack_a(self, a: Array, precision: Precision, conjugate: bool = False) -> Array:
        """Pack the operand A, whose entries must be at most of order 1. The result may be a view of `a`."""
        if not precision.parts:
            return self._conjugated(a, conjugate)
        out = self.blank_a(len(a), a.shape[1], a.dtype, precision)
        if a.size:
            self._pack_a(out, a, precision, conjugate)
        return out

    def unpack_a(self, a: Array, dtype: DType, precision: Precision) -> Array:
        """Return the rounded entries that a contiguous packed A represents."""
        if not precision.parts:
            return a
        depth = a.shape[1] // precision.parts
        entries = self.xp.zeros((len(a), depth), dtype)
        if a.size:
            reals = entries.view("f")
            for part in spans(0, min(2, precision.parts) * reals.shape[1], reals.shape[1]):
                reals += decode(a.view("uint16")[:, part], precision)
            reals /= precision.left_scale
        return entries

    def pack_b(self, b: Array, precision: Precision, conjugate: bool = False) -> PackedB:
        """Pack the operand B. The result may be a view of `b`."""
        if not precision.parts:
            return PackedB(self._conjugated(b, conjugate), self.xp.empty(0, "f"))
        out = self.blank_b(len(b), b.shape[1], b.dtype, precision)
        if b.size:
            self._pack_b(out, b, precision, conjugate)
        return out

    def _conjugated(self, a: Array, conjugate: bool) -> Array:
        if not (conjugate and a.dtype.kind == "c"):
            return a
        out = self.empty(a.shape, a.dtype)
        self.convert(out, a, conjugate=True)
        return out

    def update(self, c: Array, a: Array, b: PackedB, precision: Precision) -> None:
        """c ← c − a b for packed a and b and a row-major c. Formats below FP32 accumulate in FP32."""
        if not (c.size and a.size):
            return
        by_int8 = precision is FP64 and int8_is_faster(self.profile) and self.has_int8_fp64
        if not (precision.tensor_core or by_int8):
            self.gemm(c, a, b.data, -1.0, 1.0)
            return
        for terms in short_sums(a.shape[1], precision):
            self._reduced_update(c, a[:, terms], b.rows(terms, a.shape[1]), precision)

    @abstractmethod
    def _pack_a(self, out: Array, a: Array, precision: Precision, conjugate: bool) -> None: ...

    @abstractmethod
    def _pack_b(self, out: PackedB, b: Array, precision: Precision, conjugate: bool) -> None: ...

    @abstractmethod
    def _reduced_update(self, c: Array, a: Array, b: PackedB, precision: Precision) -> None: ...

    # ---- Passes over a matrix

    @abstractmethod
    def convert(
        self, out: Array, a: Array, scales: tuple[Array, Array] | None = None, conjugate: bool = False
    ) -> None:
        """out ← diag(scales[0]) a diag(scales[1]), formed in FP64 and rounded once."""

    def to_fp64(self, a: Array) -> Array:
        """Return an array of any shape in FP64, without flushing subnormal entries to zero."""
        return a.astype(double(a.dtype), copy=False)

    def to_dtype(self, a: Array, dtype: DType) -> Array:
        """Return an array of any shape in C order and in `dtype`, without flushing subnormal results."""
        return a.astype(dtype, order="C", copy=False)

    @abstractmethod
    def row_maxima(self, a: Array, weights: Array | None, out: Array) -> None:
        """outᵢ ← max(outᵢ, maxⱼ |aᵢⱼ| weightsⱼ), where |z| = max(|Re z|, |Im z|). NaN propagates."""

    @abstractmethod
    def bandwidth(self, a: Array) -> tuple[int, int]:
        """Return the lower and upper bandwidths. This synchronizes the device."""

    @abstractmethod
    def multiply_exactly(self, a: Array, x: Array, scales: Array) -> tuple[Array, Array]:
        """Return a diag(scales) x as an unevaluated sum hi + lo. Data are real, and scales powers of two."""

    def multiply(
        self,
        a: Array,
        x: Array,
        out: Array,
        sign: int = OVERWRITE,
        conjugate: bool = False,
        magnitude: Array | None = None,
    ) -> None:
        """out ← a x, or out ← out ± a x if `sign` is ±1, in the precision of the vectors.

        If `magnitude` is given, |a||x| is likewise written to it or added to it.
        """
        if sign == OVERWRITE:
            sign = 1
            out.fill(0)
            if magnitude is not None:
                magnitude.fill(0)
        if conjugate and a.dtype.kind == "c":  # conj(a) x = conj(a conj(x))
            image = self.xp.zeros_like(out)
            self.multiply(a, x.conj(), image, sign, magnitude=magnitude)
            out += image.conj()
        elif a.size and a.dtype == x.dtype and magnitude is None:
            self.accumulate(a, x, out, sign)
        elif a.size:
            self._multiply_by_strips(a, x, out, sign, magnitude)

    def accumulate(self, a: Array, x: Array, out: Array, sign: int) -> None:
        """out ← out ± a x, for arrays of one type."""
        self.gemm(out, x, a.T, float(sign), 1.0)

    def _multiply_by_strips(self, a: Array, x: Array, out: Array, sign: int, magnitude: Array | None) -> None:
        size = None if magnitude is None else abs(x)
        for rows, columns in strips(a, self.strip_entries * min(len(x), _MOST_STRIPS_AT_ONCE)):
            strip = a[rows, columns] if a.dtype == x.dtype else self.to_fp64(a[rows, columns])
            self.accumulate(strip, x[:, columns], out[:, rows], sign)
            if magnitude is not None and size is not None:
                self.accumulate(abs(strip), size[:, columns], magnitude[:, rows], 1)

    # ---- Blocks of vectors

    def vector_dtype(self, factors: DType, count: int) -> DType:
        """Return the type to use for `count` right-hand sides in a solve with factors of type `factors`."""
        return factors

    def norms(self, v: Array) -> Array:
        """Return the 2-norm of each vector, as a column."""
        return self.xp.sqrt(self.xp.square(v.view("d")).sum(axis=1, keepdims=True))

    def orthonormalize(self, basis: Array, w: Array) -> Array:
        """Take an Arnoldi step: orthonormalize `w` against `basis[:-1]` and store the result in `basis[-1]`.

        Return, for each right-hand side, the new column of the Hessenberg matrix. `w` is left unchanged.
        """
        others, last = basis[:-1], basis[-1]
        last[...] = w
        passes = []
        for _ in range(2 if len(others) else 0):  # classical Gram-Schmidt with reorthogonalization
            # h = Vᴴ w, and w ← w − V h
            passes.append(self.project(others, last))
            self.combine(others, passes[-1], last, -1)
        size = self.norms(last)
        last /= size + TINY
        size = size.astype(w.dtype, copy=False)
        return self.xp.concatenate([passes[0] + passes[1], size], axis=1) if passes else size

    @abstractmethod
    def project(self, basis: Array, w: Array) -> Array:
        """Return h[c, j] = basis[j, c]ᴴ w[c]."""

    @abstractmethod
    def combine(self, basis: Array, h: Array, out: Array, sign: int) -> None:
        """out[c] ← out[c] ± Σⱼ h[c, j] basis[j, c]."""
