"""The performance constants of each class of device, which the cost model and the factorizations read.

The GPU rows are estimates from data sheets, not measurements. `tcsolve tune` measures the row of the
device at hand, and `profile_file` stores that row. The fields of `Profile` are keys of the stored file.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Profile:
    """One row of the table. The flop rates are those of large matrix products."""

    block: int  # columns per step of the blocked factorization
    leaf: int  # columns that are factored in one call, without reduced-precision products
    lookahead: bool  # whether the next panel is factored concurrently with the trailing update
    fp16: float  # TFLOP/s
    tf32: float
    fp32: float
    fp64: float
    bandwidth: float  # GB/s
    column: float  # microseconds per column of cuSOLVER's pivoted panel
    latency: float  # microseconds of fixed cost per preconditioner solve
    # The remaining fields apply only to a GPU.
    own_leaf: bool = True  # whether tcsolve's kernels, and not cuSOLVER, factor the leaves below FP64
    own_column: float = 0.6  # microseconds per column of a leaf in those kernels
    room: float = 0.1  # the fraction of the multiprocessors that is reserved for the look-ahead panel
    int8: float = 0.0  # TFLOP/s of FP64 products that cuBLAS forms on INT8 Tensor Cores; 0 until measured

    def scaled(self, arithmetic: float, memory: float) -> "Profile":
        """Return this row with the flop rates multiplied by `arithmetic` and the bandwidth by `memory`."""
        rates = {name: getattr(self, name) * arithmetic for name in ("fp16", "tf32", "fp32", "fp64", "int8")}
        return replace(self, bandwidth=self.bandwidth * memory, **rates)


# fmt: off
TABLE = {
    #                   block  leaf  ahead  fp16  tf32  fp32   fp64  GB/s column latency
    "cpu":       Profile(  256,   64, False, 0.06, 0.06, 0.06,  0.03,   20,   0.0,  1000, own_leaf=False),
    "v100":      Profile( 2048,  256, True,    85,   14,   14,   6.8,  800,   4.0,   250),
    "t4":        Profile( 1024,  256, True,    35,    5,    5,  0.25,  260,   4.0,   250),
    "a100":      Profile( 2048,  256, True,   220,  110,   18,    18, 1400,   4.0,   250),
    "h100":      Profile( 2048,  256, False,  500,  260,   48,    55, 2700,   3.0,   250),
    "l4":        Profile( 1024,  256, True,    60,   30,   14,  0.45,  250,   3.0,   250),
    "l40":       Profile( 2048,  256, True,   250,   75,   45,   1.3,  720,   3.0,   250),
    "a100-mig":  Profile( 1024,  256, False,   29,   14,  2.3,   2.3,  175,   6.0,   250, own_column=1.2),
    "h100-mig":  Profile( 1024,  256, False,   60,   31,  5.8,   6.7,  340,   5.0,   250, own_column=1.2),
}
# fmt: on
# Products on Hopper occupy every multiprocessor, so look-ahead is off there unless tuning finds it faster.
_SMALLEST_SLICE = {"a100": 14, "h100": 16}  # the multiprocessors of the slice that a MIG row describes
_FULL_FP64_RATIO = 4  # on a GPU that is built for FP64, FP32 is at most this many times as fast
_MOST_MULTIPROCESSORS_OF_L4 = 80  # between the L4's 58 and the L40's 142


def for_gpu(capability: int, multiprocessors: int, fp64_ratio: int, name: str) -> Profile:
    """Return the row of a GPU. `fp64_ratio` is the ratio of its FP32 to its FP64 rate, as CUDA reports it."""
    full_fp64 = fp64_ratio <= _FULL_FP64_RATIO
    if capability < 80:  # before Ampere
        row = TABLE["v100" if full_fp64 else "t4"]
    elif full_fp64 or capability == 80 or 90 <= capability < 110:  # GPUs with HBM
        chip = "a100" if capability < 90 else "h100"
        slices = multiprocessors / _SMALLEST_SLICE[chip]
        row = TABLE[f"{chip}-mig"].scaled(slices, slices) if "MIG" in name else TABLE[chip]
    else:
        row = TABLE["l40" if multiprocessors > _MOST_MULTIPROCESSORS_OF_L4 else "l4"]
    # A row for GPUs with few FP64 units already has the right rate. Dividing its FP32 rate, which is
    # sustained and not peak, by the ratio of the peaks would give too little.
    if full_fp64 or row.fp64 < row.fp32 / _FULL_FP64_RATIO:
        return row
    return replace(row, fp64=row.fp32 / fp64_ratio)


def for_host(cores: int) -> Profile:
    """Scale the CPU's row, which describes two cores. Bandwidth grows more slowly than the flop rates."""
    return TABLE["cpu"].scaled(cores / 2, (cores / 2) ** 0.6)
