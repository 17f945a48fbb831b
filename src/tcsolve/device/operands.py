"""The operands of the update C ← C − A·B: their packed layout, and their arguments to GEMM.

A packed operand consists of 16-bit words. A format of three parts splits each number into hi + lo.
Then A is [lo hi hi] and B is [hi; lo; hi], so that the small terms of the product are summed first.
A complex product is computed as one real product: each entry is a pair of words (re, im), and each row
of B is followed by i times that row.
"""

from typing import NamedTuple

from tcsolve.arrays import Array
from tcsolve.device.layout import ALIGNMENT, describe, round_up, spans, trans
from tcsolve.precision import Precision

WORDS = {"f": "uint16", "F": "uint32"}  # the type that holds one part of a float32 or of a complex64
Operand = tuple[Array, int]  # a matrix and its leading dimension
Gemm = tuple[tuple[str, str, int, int, int], Operand, Operand, Operand]  # (transa, transb, m, n, k), A, B, C


class PackedB(NamedTuple):
    """The operand B, with GEMM's two FP32 `scalars`: alpha, which undoes the scaling of A and B, and beta."""

    data: Array
    scalars: Array

    def columns(self, span: slice) -> "PackedB":
        return PackedB(self.data[:, span], self.scalars)

    def rows(self, terms: slice, depth: int) -> "PackedB":
        """Return the rows that multiply the columns `terms` of a packed A with `depth` columns."""
        each = len(self.data) // depth  # a packed complex row occupies two rows
        return PackedB(self.data[terms.start * each : terms.stop * each], self.scalars)


class Halves(NamedTuple):
    """An FP16 copy of triangular factors, scaled by `below` below the diagonal and by `above` above it.

    The diagonal leaves are not copied, so each leaf must lie within one diagonal block of a substitution.
    """

    words: Array
    below: float
    above: float


def short_sums(depth: int, precision: Precision) -> list[slice]:
    """Partition the inner dimension of a product, to limit the error from the truncated sums of Tensor Cores.

    The small terms of a split format come first. Their truncation is negligible, so they are not counted.
    """
    small_terms = depth - depth // max(1, precision.parts)
    first = min(depth, round_up(small_terms + precision.longest_sum, ALIGNMENT))
    return [slice(0, first), *spans(first, depth, precision.longest_sum)]


def column_major_product(c: Array, a: Array, b: Array) -> Gemm:
    """Return the arguments with which a column-major GEMM computes c = a b."""
    c_by_rows, ldc = describe(c)
    a_by_rows, lda = _describe_operand(a)
    b_by_rows, ldb = _describe_operand(b)
    (m, n), k = c.shape, a.shape[1]
    if c_by_rows:  # cᵀ = bᵀ aᵀ
        return (trans(not b_by_rows), trans(not a_by_rows), n, m, k), (b, ldb), (a, lda), (c, ldc)
    return (trans(a_by_rows), trans(b_by_rows), m, n, k), (a, lda), (b, ldb), (c, ldc)


def _describe_operand(a: Array) -> tuple[bool, int]:
    """Like `describe`, but a contiguous single column keeps the aligned leading dimension of its parent."""
    if a.shape[1] == 1 and a.strides[0] == a.itemsize:
        return False, describe(a.T)[1]
    return describe(a)
