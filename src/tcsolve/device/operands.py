"""The operands of the update C ← C − A·B: how they are packed, and how GEMM is told of them.

A packed operand is made of 16-bit words. With three parts, A is [lo hi hi] and B is [hi; lo; hi], so
that the small terms are summed first. A complex product is one real product: entries are pairs of
words, and row j of B is followed by i times itself.
"""

from typing import NamedTuple

from tcsolve.arrays import Array
from tcsolve.device.layout import ALIGNMENT, describe, round_up, spans, trans
from tcsolve.precision import Precision

WORDS = {"f": "uint16", "F": "uint32"}  # what holds one part of a float32 or of a complex64
Operand = tuple[Array, int]  # a matrix and its leading dimension
Gemm = tuple[tuple[str, str, int, int, int], Operand, Operand, Operand]  # (transa, transb, m, n, k), A, B, C


class PackedB(NamedTuple):
    """The B of an update, and two FP32 numbers: the alpha that undoes both operands' scales, and beta."""

    data: Array
    scalars: Array

    def columns(self, span: slice) -> "PackedB":
        return PackedB(self.data[:, span], self.scalars)

    def rows(self, terms: slice, depth: int) -> "PackedB":
        """Return what multiplies these `terms` of a packed A that has `depth` columns."""
        each = len(self.data) // depth  # two rows for a packed complex entry
        return PackedB(self.data[terms.start * each : terms.stop * each], self.scalars)


class Halves(NamedTuple):
    """An FP16 copy of triangular factors, which holds them times two scales.

    Their diagonal leaves are left unset, so each has to lie within one diagonal block of a substitution.
    """

    words: Array
    below: float
    above: float


def short_sums(depth: int, precision: Precision) -> list[slice]:
    """Cut the terms of a product into sums that are short enough for Tensor Cores, which truncate them.

    The small terms of a split format come first, and lose too little to count.
    """
    small_terms = depth - depth // max(1, precision.parts)
    first = min(depth, round_up(small_terms + precision.longest_sum, ALIGNMENT))
    return [slice(0, first), *spans(first, depth, precision.longest_sum)]


def column_major_product(c: Array, a: Array, b: Array) -> Gemm:
    """State c = a b for a column-major GEMM."""
    c_by_rows, ldc = describe(c)
    a_by_rows, lda = _describe_operand(a)
    b_by_rows, ldb = _describe_operand(b)
    (m, n), k = c.shape, a.shape[1]
    if c_by_rows:  # cᵀ = bᵀ aᵀ
        return (trans(not b_by_rows), trans(not a_by_rows), n, m, k), (b, ldb), (a, lda), (c, ldc)
    return (trans(a_by_rows), trans(b_by_rows), m, n, k), (a, lda), (b, ldb), (c, ldc)


def _describe_operand(a: Array) -> tuple[bool, int]:
    """A single column fits both orders, and keeps its parent's aligned leading dimension."""
    if a.shape[1] == 1 and a.strides[0] == a.itemsize:
        return False, describe(a.T)[1]
    return describe(a)
