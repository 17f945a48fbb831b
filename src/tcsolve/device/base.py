"""The operations that algorithms ask of a device, and the part of them that all devices share.

Matrices are views in either memory order. Nothing here waits for the device unless it says so. The
defaults suit a device that works in the host's memory and has finished when a call returns.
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
Piece = tuple[slice, slice, Array]  # rows, columns, and the entries there
OVERWRITE = 0  # the `sign` of a product that replaces its target, where ±1 add to it
_MOST_STRIPS_AT_ONCE = 16  # more vectors repay a larger temporary, up to this many
_INT8_MARGIN = 1.25


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")  # no CuPy array can exist before CuPy has been imported
    return cupy is not None and isinstance(array, cupy.ndarray)


def int8_is_faster(profile: Profile) -> bool:
    """Whether INT8 products beat FP64 ones by enough to make up for the blocked algorithm's slower panels."""
    return profile.int8 > _INT8_MARGIN * profile.fp64


class Device(ABC):
    """A CPU or one GPU."""

    name: str
    label: str
    xp: ArrayModule
    defaults: Profile  # what applies without a saved profile
    is_gpu: bool
    strip_entries: int  # the size of a temporary copy of part of a matrix
    trusted_vectors: int  # `multiply` with more vectors than this rests on a library with known defects
    _panel_multiple = 1  # of the leading dimension of a panel's copy

    # ---- What it is

    @abstractmethod
    def kind(self) -> str:
        """Return the name under which a saved profile keeps the settings of every device like this one."""

    @cached_property
    def profile(self) -> Profile:
        """The settings in use. The file is read once, so that a process keeps giving the same bits."""
        return profile_file.saved(self.kind, self.defaults) or self.defaults

    @contextmanager
    def tuned(self, profile: Profile) -> Iterator[None]:
        """Try other settings, in every thread of this process. The file is not read for it."""
        before = vars(self).get("profile")
        self.profile = profile
        try:
            yield
        finally:
            del self.profile
            if before is not None:
                self.profile = before

    def require_libraries(self) -> None:  # noqa: B027 (the CPU's come with SciPy)
        """Raise DeviceUnavailableError if a library is missing that factorizations need."""

    @property
    def can_overlap(self) -> bool:
        """Whether `overlap` is safe."""
        return True

    @property
    def has_int8_fp64(self) -> bool:
        """Whether FP64 updates can run on INT8 Tensor Cores, as they do if the profile says that it pays."""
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
        """Return how much can be allocated now."""

    def reclaim(self, wanted: int) -> int:
        """Release cached memory if fewer than `wanted` bytes are free, and return how many are free then."""
        return self.free_bytes()

    def has_format(self, precision: Precision) -> bool:
        """Whether the hardware multiplies in this format."""
        return not precision.tensor_core

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return `array` on this device, copied only if it is elsewhere."""

    def to_host(self, array: Array, wait: bool = True) -> Array:
        """Return `array` on the host. Without `wait`, it is valid only after a later call with `wait`."""
        return array

    def pieces(self, a: Array, into: Array | None = None) -> Iterator[Piece]:
        """Yield `a`, which may be on the host, as pieces on this device; keep them in `into` if given."""
        yield slice(0, a.shape[0]), slice(0, a.shape[1]), a

    def overlap(self, urgent: Callable[[], T], bulk: Callable[[], None]) -> T:
        """Run two independent jobs so that `urgent` ends as early as it can, and return its result."""
        result = urgent()
        bulk()
        return result

    def mark(self) -> Any:
        """Return a point in this device's time."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        """Return the time between two marks that have passed."""
        return float(end - start)

    def empty(self, shape: tuple[int, int], dtype: DTypeLike, multiple: int = ALIGNMENT) -> Array:
        """Return a row-major matrix whose leading dimension is a multiple of `multiple`."""
        m, n = shape
        return self.xp.empty((m, round_up(n, multiple)), dtype)[:, :n]

    # ---- BLAS on views

    @abstractmethod
    def _blas(self, routine: str, dtype: DType, *arguments: Any) -> None:
        """Call a BLAS routine with Fortran's arguments: flags as letters, and scalars as floats."""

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
        """Return the inverses of the diagonal blocks of a triangular t, one below the other.

        The blocks have this `order`. A shorter last one leaves the rest of its rows unset.
        """
        stack = self.empty((len(t), order), t.dtype)
        for span in spans(0, len(t), order):
            identity = self.xp.eye(span.stop - span.start, dtype=t.dtype)
            inverse = stack[span, : len(identity)]
            inverse[...] = identity
            self.trsm(t[span, span], inverse, lower, unit)
        return stack

    # ---- Leaves of factorizations, in place. With `own`, a GPU takes our kernels, for FP32 by rows.

    @abstractmethod
    def _transpose(self, out: Array, a: Array) -> None:
        """out ← aᵀ, where both are row-major."""

    @contextmanager
    def _by_columns(self, a: Array) -> Iterator[Operand]:
        """Lend `a` in LAPACK's memory order."""
        if is_row_major(a.T):
            yield a, describe(a.T)[1]
            return
        copy = self.empty(a.T.shape, a.dtype, self._panel_multiple)
        self._transpose(copy, a)
        yield copy, describe(copy)[1]
        self._transpose(a, copy)

    @abstractmethod
    def getrf(self, a: Array, own: bool = False) -> Array:
        """LU of a tall panel. Return the row, counted from 0, that each step swapped in."""

    def divide_rows(
        self, a: Array, upper: Array, unit: bool, conjugate: bool, bits: int, own: bool = False
    ) -> None:
        """a ← a U⁻¹ for the `upper` triangle U or, in Cholesky, for its conjugate.

        With `bits`, each entry is rounded to so many as it is made, and the later ones make up for its error.
        If the diagonal of U exceeds `precision.most_spread`, they are all rounded afterwards.
        """
        # aᵀ ← U⁻ᵀ aᵀ
        self.trsm(upper.T.conj() if conjugate else upper.T, a.T, lower=True, unit=unit)

    @abstractmethod
    def potrf(self, a: Array) -> Array:
        """Lower Cholesky factor. Return LAPACK's `info` as an array of one entry."""

    @abstractmethod
    def geqrf(self, a: Array) -> Array:
        """Householder QR of a tall panel. Return tau."""

    @abstractmethod
    def swap_rows(self, a: Array, pivots: Array) -> None:
        """For i = 0, 1, ... swap rows i and pivots[i] ≥ i of a row-major matrix."""

    # ---- The update C ← C − A·B in a reduced precision, with operands as `operands` lays them out

    def blank_a(self, m: int, k: int, dtype: DType, precision: Precision) -> Array:
        """Return room for a packed A."""
        if not precision.parts:
            return self.empty((m, k), dtype)
        return self.empty((m, k * precision.parts), WORDS[dtype.char])

    def blank_b(self, k: int, n: int, dtype: DType, precision: Precision) -> PackedB:
        """Return room for a packed B."""
        if not precision.parts:
            return PackedB(self.empty((k, n), dtype), self.xp.empty(0, "f"))
        rows = 2 * k if dtype.kind == "c" else k
        return PackedB(self.empty((rows * precision.parts, n), WORDS[dtype.char]), self.xp.empty(2, "f"))

    def pack_a(self, a: Array, precision: Precision, conjugate: bool = False) -> Array:
        """Make the A of an update from entries of order 1 at most. The result may be a view of `a`."""
        if not precision.parts:
            return self._plain(a, conjugate)
        out = self.blank_a(len(a), a.shape[1], a.dtype, precision)
        if a.size:
            self._pack_a(out, a, precision, conjugate)
        return out

    def unpack_a(self, a: Array, dtype: DType, precision: Precision) -> Array:
        """Return the entries of a contiguous packed A, as they were rounded."""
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
        """Make the B of an update. The result may be a view of `b`."""
        if not precision.parts:
            return PackedB(self._plain(b, conjugate), self.xp.empty(0, "f"))
        out = self.blank_b(len(b), b.shape[1], b.dtype, precision)
        if b.size:
            self._pack_b(out, b, precision, conjugate)
        return out

    def _plain(self, a: Array, conjugate: bool) -> Array:
        if not (conjugate and a.dtype.kind == "c"):
            return a
        out = self.empty(a.shape, a.dtype)
        self.convert(out, a, conjugate=True)
        return out

    def update(self, c: Array, a: Array, b: PackedB, precision: Precision) -> None:
        """c ← c − a b for packed a and b, with FP32 sums if they are of less. `c` is row-major."""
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
        """Return an array of any shape in FP64, with its subnormal entries kept."""
        return a.astype(double(a.dtype), copy=False)

    def to_dtype(self, a: Array, dtype: DType) -> Array:
        """Return an array of any shape in C order and in this type, with subnormal results kept."""
        return a.astype(dtype, order="C", copy=False)

    @abstractmethod
    def row_maxima(self, a: Array, weights: Array | None, out: Array) -> None:
        """outᵢ ← max(outᵢ, maxⱼ |aᵢⱼ| weightsⱼ). NaN wins, and |z| is the larger of z's two parts."""

    @abstractmethod
    def bandwidth(self, a: Array) -> tuple[int, int]:
        """Return how many diagonals below and above the main one hold nonzeros. This waits."""

    @abstractmethod
    def multiply_exactly(self, a: Array, x: Array, scales: Array) -> tuple[Array, Array]:
        """Return a diag(scales) x as an unevaluated sum hi + lo, for real data and powers of two."""

    def multiply(
        self,
        a: Array,
        x: Array,
        out: Array,
        sign: int = OVERWRITE,
        conjugate: bool = False,
        magnitude: Array | None = None,
    ) -> None:
        """out ← a x, or out ± a x with a `sign`, in the precision of the vectors.

        `magnitude`, if given, likewise receives or gains |a||x|.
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
        """out ← out ± a x, where all have one type."""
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
        """Return the type in which `count` vectors are best solved for with factors of this type."""
        return factors

    def norms(self, v: Array) -> Array:
        """Return the 2-norm of each vector, as a column."""
        return self.xp.sqrt(self.xp.square(v.view("d")).sum(axis=1, keepdims=True))

    def orthonormalize(self, basis: Array, w: Array) -> Array:
        """Set the last vectors of `basis` to those of `w`, less their parts along the others, and normalized.

        Return, for each column, the sizes of those parts and then the norm. `w` is left unchanged.
        """
        others, last = basis[:-1], basis[-1]
        last[...] = w
        passes = []
        for _ in range(2 if len(others) else 0):  # classical Gram-Schmidt, twice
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
