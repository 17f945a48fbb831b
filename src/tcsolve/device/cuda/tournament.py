"""Launch the kernels of tournament.cu, which factor a tall FP32 leaf by LU with tournament pivoting."""

from functools import partial
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.launch import C_TYPES, NULL, WARP, view
from tcsolve.device.discovery import load_cupy
from tcsolve.device.layout import ceil_div, round_up

# These constants must match those of tournament.cu.
_STEP_BYTES = 128
_GROUP = 1024
_ROWS, _ELIMINATING_THREADS = 32, 128


def _kernel(a: Array, name: str) -> Any:
    return launch.kernel("tournament", f"{name}<{C_TYPES[a.dtype.char]}>", launch.index_of(a))


def factor(a: Array) -> Array:
    """Factor a row-major leaf in place and return its pivots, as `Device.getrf` does."""
    cupy, kernel, leaf = load_cupy(), partial(_kernel, a), view(a)
    (m, n), width = a.shape, _STEP_BYTES // a.itemsize
    pivots: Array = cupy.empty(n, np.int32)
    for start in range(0, n, width):
        candidates, count = NULL, m - start
        while count > _GROUP:
            groups = ceil_div(count, _GROUP)
            winners = cupy.empty(groups * width, np.int32)
            kernel("play_round")((groups,), (_GROUP,), (leaf, start, candidates, count, winners))
            candidates, count = winners, len(winners)
        threads = min(round_up(max(count, n), WARP), _GROUP)
        kernel("play_final")((1,), (threads,), (leaf, start, candidates, count, pivots))
        if below := m - min(start + width, n):
            kernel("eliminate")((ceil_div(below, _ROWS),), (_ELIMINATING_THREADS,), (leaf, start))
    return pivots
