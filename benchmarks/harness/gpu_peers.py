"""The peers on a GPU. The workspace and column-major A of cuSOLVER's refinement solvers are not timed."""

from functools import partial
from typing import Any

import numpy as np

from harness import irs
from harness.answer import Answer
from tcsolve.cli.tune.timing import Call, Contender, plain
from tcsolve.device import load_cupy
from tcsolve.device.cuda.toolkit import binding

FP64_SOLVE, FP64_CHOLESKY = "cupy.linalg.solve", "potrf"
# By the data's type: factors in FP16, TF32 and FP32.
_CLASSICAL = {"d": ("DHgesv", "DXgesv", "DSgesv"), "D": ("ZKgesv", "ZYgesv", "ZCgesv")}
_EXPERT = {
    f"IRSXgesv {lowest} {refinement}": (lowest, refinement)
    for lowest, refinement in [("fp16", "gmres"), ("tf32", "gmres"), ("fp16", "nested")]
}
REFINING = *_CLASSICAL["d"], *_CLASSICAL["D"], *_EXPERT


def _refining(routine: str, a: Any, b: Any, columns: int = 1) -> Call:
    """A gesv or gels routine, for `columns` copies of b. CuPy's binding returns the iteration count."""
    cupy, cusolver = load_cupy(), binding("cuSOLVER")
    handle, (m, n) = cupy.cuda.device.get_cusolver_handle(), a.shape
    a, b = a.copy(order="F"), cupy.tile(b, columns)  # a fallback overwrites a
    x = cupy.full(m * columns, np.nan, a.dtype)  # gels wants m rows here too
    pivots, info = cupy.empty(n, np.int32), cupy.zeros(1, np.int32)
    work = None

    def arguments() -> tuple[int, ...]:
        matrix, vectors = (n, columns, a.data.ptr, m), (b.data.ptr, m, x.data.ptr, m)
        head = (m, *matrix) if routine.endswith("gels") else (*matrix, pivots.data.ptr)
        return handle, *head, *vectors, 0 if work is None else work.data.ptr

    size = getattr(cusolver, f"{routine.lower()}_bufferSize")(*arguments())  # in bytes
    work = cupy.empty(size, np.uint8)

    def call() -> Answer:
        count = getattr(cusolver, routine.lower())(*arguments(), size, info.data.ptr)
        if status := info.item():
            raise np.linalg.LinAlgError(f"{routine} returned info = {status}")
        return Answer(x[:n], count)

    return call


def peers(problem: str, a: Any, b: Any) -> dict[str, Contender]:
    """The first is the baseline of the ratios."""
    lapack = load_cupy("cupyx.lapack")
    return {
        "solve": {
            FP64_SOLVE: plain(load_cupy().linalg.solve, a, b),
            **{routine: partial(_refining, routine, a, b) for routine in _CLASSICAL[a.dtype.char]},
            **{name: partial(irs.gesv, a, b, *choice) for name, choice in _EXPERT.items()},
        },
        # A symmetric matrix is its own transpose, which spares CuPy a change of memory order.
        "pos": {FP64_CHOLESKY: plain(lapack.posv, a if a.flags.f_contiguous else a.T, b)},
        "lstsq": {
            "geqrf": plain(lapack.gels, a, b),
            "DHgels": partial(_refining, "DHgels", a, b),
            # Some releases refuse a tall system with one column, so CuPy's own wrapper passes two.
            "DHgels, b twice": partial(_refining, "DHgels", a, b, 2),
        },
    }[problem]
