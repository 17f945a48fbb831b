"""The formats in which a matrix can be factored."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tcsolve.arrays import DType

PrecisionName = Literal["fp16-sparse", "fp8", "int8", "bf16", "fp16", "tf32", "fp16x3", "fp32", "fp64"]

U = 2.0**-53  # the unit roundoff of FP64
U32 = 2.0**-24
TINY = 1e-300  # added to a size that may be zero. A complex division by much less overflows.


@dataclass(frozen=True)
class Precision:
    """How the operands of a factorization's matrix products are rounded.

    Attributes
    ----------
    roundoff
        The unit roundoff of an operand. In int8 it is relative to the largest entry of a row or column,
        and in fp16-sparse it is about the share of the norm that pruning drops.
    capability
        The lowest CUDA compute capability with this format; None if it is only ever emulated.
    parts
        How many 16-bit words stand for one number in a packed operand; 0 if operands are not packed.
    bits
        The significant bits to which LU and Cholesky round their entries as they make them, outside the
        diagonal leaves, so that the operands are the factors themselves; 0 if they do not.
    left_scale, right_peak
        For formats of narrow range: in an update C ← C − A·B, the factor applied to A, whose entries are
        of order 1 at most, and the power of two just below which the largest entry of B is put.
    longest_sum
        How many terms one Tensor Core product may sum. Truncation leaves a relative error of about
        2⁻²⁹ for each, or a few times that if all have one sign, so a finer format needs shorter sums.
    truncates
        Whether the CPU's emulation truncates those sums too.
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
        """Whether the A of an update keeps only two of every four entries."""
        return self.name == "fp16-sparse"

    def work_dtype(self, dtype: DType) -> DType:
        """The type in which the factors of a matrix of type `dtype` are stored."""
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


def most_spread(bits: int, is_cholesky: bool) -> float:
    """The ratio of a leaf's diagonal entries up to which a substitution makes up for its rounding errors.

    Beyond it, such an error divided by a small pivot would be larger than the multiplier itself.
    Cholesky's diagonal holds the roots of the pivots.
    """
    return float(2 ** (bits / 2 if is_cholesky else bits))


def double(dtype: DType) -> DType:
    """float64 or complex128, whichever holds `dtype`."""
    return np.dtype("D" if dtype.kind == "c" else "d")


def is_single(dtype: DType) -> bool:
    return dtype.char in "fF"


def native(dtype: DType) -> Precision:
    """The precision in which LAPACK would factor a matrix of this type."""
    return FP32 if is_single(dtype) else FP64


def epsilon(dtype: DType) -> float:
    """The rcond below which a matrix of this type is numerically singular."""
    return 2 * (U32 if is_single(dtype) else U)
