"""Launch the kernel of substitute.cu, which solves with both triangular factors for a few vectors."""

import struct
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.launch import C_TYPES, THREADS, address, fields, view
from tcsolve.device.discovery import load_cupy
from tcsolve.device.layout import ceil_div, spans

STRIP = 32  # rows per thread block, as in substitute.cu
_TRIANGLE = struct.Struct("13qd")


class Sweep(NamedTuple):
    """One triangular solve, with the `lower` or upper triangle of t / scale, or with its `adjoint`.

    `t` holds FP32 numbers or FP16 words. `inverses` holds the inverses of the diagonal blocks as one block
    column. The order of the blocks must be a multiple of 32, unless there is only one block.
    """

    t: Array
    scale: float
    inverses: Array
    lower: bool
    adjoint: bool

    def pack(self) -> bytes:
        first = self.inverses[: self.inverses.shape[1]]
        t, inverse = (self.t.T, first.T) if self.adjoint else (self.t, first)
        apart = len(first) * fields(first)[3]
        flags = self.lower != self.adjoint, self.adjoint
        return _TRIANGLE.pack(*fields(t), *fields(inverse), apart, *flags, 1 / self.scale)


def substitute(first: Sweep, second: Sweep, b: Array, gather: Array | None, scatter: Array | None) -> Array:
    """Return x with x[:, scatter] = T₂⁻¹ T₁⁻¹ b[:, gather] for FP64 vectors. None means no permutation."""
    cupy, n = load_cupy(), b.shape[1]
    x: Array = cupy.empty(b.shape, b.dtype)
    triangles, blocks = launch.by_value(first.pack() + second.pack()), 2 * ceil_div(n, STRIP)
    types = ", ".join(C_TYPES[array.dtype.char] for array in (first.t, first.inverses, b))
    for group in spans(0, len(b), launch.VECTORS_PER_READ):
        count = launch.compiled_count(group.stop - group.start)
        kernel = launch.kernel("substitute", f"substitute<{types}, {count}>", launch.index_of(b))
        scratch, flags = cupy.empty(4 * count * n, b.dtype), cupy.zeros(blocks + 1, np.int32)
        vectors = view(b[group]), address(gather), view(x[group]), address(scatter)
        kernel((blocks,), (THREADS,), (triangles, *vectors, scratch, flags))
    return x
