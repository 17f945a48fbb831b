"""Emulate the operands of Tensor Core formats in NumPy: scale, round or prune, and pack in 16-bit words.

An int8 entry is stored as the integer times its power-of-two scale, which BF16 represents exactly.
The scales therefore need no array of their own when an operand is sliced or sent to another rank.
"""

import math

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cpu import fortran
from tcsolve.device.operands import PackedB
from tcsolve.precision import Precision, max_pivot_ratio

_WIDEST_EXPONENT = 80  # clamps the exponent of max|B|, so that B's scale and alpha are normal FP32 numbers
_IN_BF16 = "bf16", "int8"


def to_tf32(a: Array) -> Array:
    """Round float32 or complex64 to 11 significant bits, with ties away from zero as the hardware does."""
    bits = np.ascontiguousarray(a).view(np.uint32)
    return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(a.dtype)


def to_int8(a: Array, axis: int) -> Array:
    """Round float32 to q · 2ᵉ with integers |q| ≤ 127, where each vector along `axis` has its least e."""
    peaks = abs(a).max(axis=axis, keepdims=True).astype(float)
    exponents = np.maximum(np.frexp(peaks / 127.5)[1], np.finfo(np.float32).minexp)
    rounded: Array = np.ldexp(np.rint(np.ldexp(a, -exponents)), exponents)
    return rounded


def prune(a: Array) -> Array:
    """Keep the two largest of every four adjacent entries of a row. Of equal entries, the later is kept."""
    m, k = a.shape
    fours = np.pad(a, ((0, 0), (0, -k % 4))).reshape(m, -1, 4)
    smaller = np.argsort(abs(fours), axis=2, kind="stable")[..., :2]
    np.put_along_axis(fours, smaller, 0, axis=2)
    return fours.reshape(m, -1)[:, :k]


def divide_and_round(a: Array, upper: Array, unit: bool, conjugate: bool, bits: int) -> Array:
    """Compute `Device.divide_rows` in FP32. A zero pivot gives zero multipliers, as in LAPACK's LU."""
    x, u = np.array(a, order="F"), np.asfortranarray(upper.conj() if conjugate else upper)
    pivots = np.ones(len(u), u.dtype) if unit else u.diagonal()
    inverses = np.divide(1, pivots, out=np.zeros_like(pivots), where=pivots != 0)
    compensates = abs(pivots).max() <= max_pivot_ratio(bits, conjugate) * abs(pivots).min()
    gemv, splitter = fortran.blas("gemv", a.dtype.char), np.float32(2 ** (24 - bits) + 1)

    def rounded(entries: Array) -> Array:
        large = splitter * entries  # Veltkamp's splitting
        return large - (large - entries)

    for k, inverse in enumerate(inverses):
        # xₖ = fl((aₖ − Σⱼ xⱼ uⱼₖ) / uₖₖ)
        column = gemv(-inverse, x[:, :k], u[:k, k], inverse, x[:, k]) if k else x[:, k] * inverse
        x[:, k] = rounded(column) if compensates else column
    return x if compensates else rounded(x)


def as_real_b(b: Array) -> Array:
    """Return the real matrix that acts on pairs (re, im) as the contiguous `b` acts on complex numbers."""
    if b.dtype.kind != "c":
        return b
    return np.stack([b, 1j * b], axis=1).reshape(-1, b.shape[1]).view(np.float32)


def encode(a: Array, precision: Precision) -> Array:
    """Round float32 to the nearest 16-bit words of this format."""
    if precision.name in _IN_BF16:
        bits = a.view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    if precision.name == "fp8":  # E4M3 has four significant bits, from 2⁻⁶ to 448: a subset of FP16
        spacing = np.ldexp(np.float32(1), np.maximum(np.frexp(a)[1], -5) - 4)
        a = np.clip(np.rint(a / spacing) * spacing, -448, 448)
    return a.astype(np.float16).view(np.uint16)


def decode(words: Array, precision: Precision) -> Array:
    words = words.view(np.uint16)
    if precision.name in _IN_BF16:
        return (words.astype(np.uint32) << 16).view(np.float32)
    return words.view(np.float16).astype(np.float32)


def pack_a(out: Array, a: Array, precision: Precision, conjugate: bool) -> None:
    """out ← [lo hi hi], or [hi] in a format of one part, for the scaled `a`."""
    if precision.is_sparse:
        a = prune(a)
    a = np.ascontiguousarray(a.conj() if conjugate else a).view(np.float32)
    a = to_int8(a, axis=1) if precision.name == "int8" else a * np.float32(precision.left_scale)
    high = encode(a, precision)
    parts = [_low(a, high, precision), high, high] if precision.parts == 3 else [high]
    out.view(np.uint16)[...] = np.concatenate(parts, axis=1)


def pack_b(out: PackedB, b: Array, precision: Precision, conjugate: bool) -> None:
    """out ← [hi; lo; hi], or [hi] in a format of one part, for the scaled `b`; also set alpha and beta."""
    b = as_real_b(np.ascontiguousarray(b.conj() if conjugate else b))
    exponent = min(max(math.frexp(abs(b).max())[1], -_WIDEST_EXPONENT), _WIDEST_EXPONENT)
    scale = 2.0 ** (precision.right_peak - exponent) if precision.right_peak else 1.0
    out.scalars[:] = -1 / (scale * precision.left_scale), 1
    b = to_int8(b, axis=0) if precision.name == "int8" else b * np.float32(scale)
    high = encode(b, precision)
    parts = [high, _low(b, high, precision), high] if precision.parts == 3 else [high]
    out.data.view(np.uint16)[...] = np.concatenate(parts)


def _low(a: Array, high: Array, precision: Precision) -> Array:
    return encode(a - decode(high, precision), precision)
