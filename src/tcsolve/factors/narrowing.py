"""The weight of the columns of L, which tells whether one FP16 product will do in place of three.

The error of the factors grows with the multipliers. Where the diagonal outweighs the rest of its column,
FP16 factors need a few iterations at any order. Where it does not, as in a Gaussian matrix, they need
more and more. The first columns do not show ill-conditioning, which an early climb has to catch.
"""

from tcsolve.device.layout import ceil_div
from tcsolve.factors.method import Method
from tcsolve.factors.scaling import Scaled
from tcsolve.matrix.strips import fetch_columns

_COLUMNS = 64


def measure_weight(a: Scaled, method: Method) -> float:
    """Return the mean of Σᵢ |lᵢₖ|² over the later half of a trial leaf. Every rank gets the same.

    The earlier half may have to take a few large singular values out, and so be heavier than the rest.
    """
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
    device.convert(trial, columns, (a.rows.factors, a.columns.factors))
    # P Â[:, :width] = L U
    device.getrf(trial, method.blocking.own_leaf)
    later = trial[width:, width // 2 :]
    weight = device.to_host((abs(later) ** 2).sum()) / later.shape[1]
    return matrix.comm.bcast(float(weight))
