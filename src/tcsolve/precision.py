"""The floating-point formats in which a matrix can be factored."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tcsolve.arrays import DType

PrecisionName = Literal["fp16-sparse", "fp8", "int8", "bf16", "fp16", "tf32", "fp16x3", "fp32", "fp64"]

U = 2.0**-53  # the unit roundoff of FP64
U32 = 2.0**-24  # the unit roundoff of FP32
TINY = 1e-300  # added to a divisor that may be zero; complex division by a much smaller number overflows


@dataclass(frozen=True)
class Precision:
    """How the operands of the updates C ← C − A·B of a factorization are rounded.

    Attributes
    ----------
    roundoff
        The unit roundoff of an operand. In int8 it is relative to the largest entry of a row or column.
        In fp16-sparse it is roughly the fraction of the norm that pruning discards.
    capability
        The lowest CUDA compute capability that has this format, or None if the format is always emulated.
    parts
        The number of 16-bit words that represent one number in a packed operand, or 0 if nothing is packed.
    bits
        The significant bits to which LU and Cholesky round each entry outside the diagonal leaves as they
        compute it, or 0 for no rounding. The operands of the updates then equal the stored factors.
    left_scale, right_peak
        The scaling that prevents underflow in a format of narrow range. A, whose entries are at most of
        order 1, is multiplied by `left_scale`. B is scaled so that max|bᵢⱼ| is just below 2^`right_peak`.
    longest_sum
        The largest inner dimension of one Tensor Core product. Truncation adds a relative error of about
        2⁻²⁹ per term, or a few times that if all terms have one sign, so a finer format needs shorter sums.
    truncates
        Whether the emulation on the CPU also truncates its sums, as Tensor Cores do.
    """

    name: PrecisionName
    roundoff: float
    capability: int | None
    parts: int = 0
    bits: int = 0
    left_scale: float = 1.0
    right_peak: int = 0
    longest_sum: int = 2**16
    truncates: bool = False

    @property
    def tensor_core(self) -> bool:
        return self.name not in ("fp32", "fp64")

    @property
    def is_sparse(self) -> bool:
        """Whether the operand A of an update keeps only two of every four entries (2:4 sparsity)."""
        return self.name == "fp16-sparse"

    def work_dtype(self, dtype: DType) -> DType:
        """Return the type in which the factors of a matrix of type `dtype` are stored."""
        return double(dtype) if self.name == "fp64" else np.dtype("F" if dtype.kind == "c" else "f")


PRECISIONS: dict[str, Precision] = {
    p.name: p
    for p in (
        Precision("fp16-sparse", 2.0**-1, None, parts=1, bits=11, left_scale=2.0**10, right_peak=15),
        Precision("fp8", 2.0**-4, None, parts=1, bits=4, left_scale=2.0**7, right_peak=8),
        Precision("int8", 2.0**-7, None, parts=1),
        Precision("bf16", 2.0**-8, 80, parts=1, bits=8),
        Precision("fp16", 2.0**-11, 70, parts=1, bits=11, left_scale=2.0**10, right_peak=15),
        Precision("tf32", 2.0**-11, 80, bits=11),
        Precision("fp16x3", 2.0**-22, 70, parts=3, left_scale=2.0**10, right_peak=15, longest_sum=2**12),
        Precision("fp32", U32, 0),
        Precision("fp64", U, 0),
    )
}
FP16, FP16X3, FP32, FP64 = (PRECISIONS[name] for name in ("fp16", "fp16x3", "fp32", "fp64"))


def max_pivot_ratio(bits: int, is_cholesky: bool) -> float:
    """Return the largest ratio of a leaf's diagonal entries for which rounding during substitution is safe.

    Beyond this ratio, a rounding error divided by a small pivot would exceed the multiplier itself.
    The diagonal of a Cholesky factor holds the square roots of the pivots, so its limit is the square root.
    """
    return float(2 ** (bits / 2 if is_cholesky else bits))


def double(dtype: DType) -> DType:
    """Return complex128 for a complex `dtype`, and float64 otherwise."""
    return np.dtype("D" if dtype.kind == "c" else "d")


def is_single(dtype: DType) -> bool:
    return dtype.char in "fF"


def native(dtype: DType) -> Precision:
    """Return the precision in which LAPACK would factor a matrix of this type."""
    return FP32 if is_single(dtype) else FP64


def epsilon(dtype: DType) -> float:
    """Return the machine epsilon 2u. A matrix of this type with a smaller rcond is numerically singular."""
    return 2 * (U32 if is_single(dtype) else U)
