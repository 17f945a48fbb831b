"""A trial factorization of the first columns, which shows early what format the matrix needs.

The error of the factors grows with the multipliers. Where the diagonal outweighs the rest of its column,
FP16 factors need a few iterations at any order. Where it does not, as in a Gaussian matrix, they need
more and more.

Small pivots show that a matrix is ill conditioned. Large ones show nothing, so an early climb has to catch
the rest.
"""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import ceil_div
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import Scaled
from tcsolve.matrix.strips import fetch_columns
from tcsolve.precision import TINY

_COLUMNS = 64
_LEAST_PIVOT = 1e-4  # below it, FP32 factors of kernel and radial basis matrices fail, or are no faster


def measure_weight(a: Scaled, method: Method) -> float:
    """Return the mean of Σᵢ |lᵢₖ|² over the later half of a trial leaf. Every rank gets the same.

    The earlier half may have to take a few large singular values out, and so be heavier than the rest.
    """
    trial = _round_first_columns(a, method)
    width = trial.shape[1]
    # P Â[:, :width] = L U
    method.device.getrf(trial, method.blocking.own_leaf)
    later = trial[width:, width // 2 :]
    weight = method.device.to_host((abs(later) ** 2).sum()) / later.shape[1]
    return a.matrix.comm.bcast(float(weight))


def is_hopeless_in_fp32(a: Scaled, method: Method) -> bool:
    """Return whether the pivots are likely to end too small for FP32. Every rank gets the same.

    Those of a radial basis matrix decay like a power of their number, which is extrapolated as far as a power
    of −1. Those of a definite matrix are not extrapolated, since they level off at any nugget.
    """
    columns = _round_first_columns(a, method)
    n, width = columns.shape
    doublings = 0 if isinstance(method, Cholesky) else np.log2(n / width)

    def ends_too_small(trial: Array) -> bool:
        method.device.getrf(trial)
        earlier, later = (np.median(abs(trial.diagonal()[k // 2 : k])) for k in (width // 2, width))
        return bool(later * np.clip(later / (earlier + TINY), 0.5, 1) ** doublings < _LEAST_PIVOT)

    # A few rows clear most matrices, and start no threads of BLAS, which would slow the next pass over A.
    is_hopeless = (
        width == _COLUMNS and ends_too_small(columns[: 2 * width].copy()) and ends_too_small(columns)
    )
    return a.matrix.comm.bcast(is_hopeless)


def _round_first_columns(a: Scaled, method: Method) -> Array:
    device, matrix = method.device, a.matrix
    width = min(_COLUMNS, method.blocking.leaf, ceil_div(matrix.shape[1], 4))
    if matrix.comm.size > 1:
        columns = fetch_columns(matrix, slice(0, width))
    else:
        # A stored upper triangle has those columns as its first rows, and conjugates change no weight.
        stored = matrix.H if matrix.part.below == 0 else matrix
        columns = device.to_device(stored.read(slice(width)))
        if stored.part.mirror:
            columns = device.xp.concatenate(
                [stored.part.complete(device.xp, columns[:width]), columns[width:]]
            )
    trial = device.empty(columns.shape, method.precision.work_dtype(matrix.dtype))
    device.convert(trial, columns, (a.rows.factors, a.columns.factors[:width]))
    return trial
