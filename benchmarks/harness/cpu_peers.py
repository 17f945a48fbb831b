"""The peers on a CPU. LAPACK's routines get a column-major copy of A, and making it is not timed."""

from functools import partial

import numpy as np
from scipy.linalg import lapack

from harness import usual_calls
from harness.answer import Answer
from tcsolve.cli.tune.timing import Call, Contender
from tcsolve.device.cpu import fortran, host


def _require_success(routine: str, info: int) -> None:
    if info:
        raise np.linalg.LinAlgError(f"{routine} returned info = {info}")


def _refining(routine: str, a: np.ndarray, b: np.ndarray) -> Call:
    """dsgesv or dsposv, which SciPy exports only to Cython."""
    n, a = len(a), a.copy(order="F")  # a fallback overwrites it

    def call() -> Answer:
        x, work, single = np.empty(n), np.empty(n), np.empty(n * (n + 1), np.float32)
        pivots, (count, info) = np.empty(n, fortran.INTEGER), np.zeros((2, 1), fortran.INTEGER)
        head = (n, 1, a, n, pivots) if routine == "dsgesv" else ("L", n, 1, a, n)
        host.bind(routine.removeprefix("d"), a.dtype, *head, b, n, x, n, work, single, count, info)()
        _require_success(routine, info[0])
        return Answer(x, int(count[0]))

    return call


def _sgetrf(a: np.ndarray) -> Call:
    """The FP32 factorization alone: the floor under any solver that refines from it."""
    single = a.astype(np.float32, order="F")

    def call() -> None:
        _require_success("sgetrf", lapack.sgetrf(single, overwrite_a=True)[2])

    return call


def _dgels(a: np.ndarray, b: np.ndarray) -> Call:
    """FP64 Householder QR. SciPy's `lstsq` takes an SVD as well."""
    a, work = a.copy(order="F"), int(lapack.dgels_lwork(*a.shape, 1)[0])

    def call() -> np.ndarray:
        _, x, info = lapack.dgels(a, b, lwork=work, overwrite_a=True)
        _require_success("dgels", info)
        return x[: a.shape[1]]

    return call


def peers(problem: str, a: np.ndarray, b: np.ndarray) -> dict[str, Contender]:
    """Return the usual calls and then LAPACK's routines. The first peer is the baseline of `speedup`."""
    in_fp32 = {"dsgesv": partial(_refining, "dsgesv", a, b), "sgetrf": partial(_sgetrf, a)}
    routines = {
        "solve": {} if np.iscomplexobj(a) else in_fp32,
        "pos": {"dsposv": partial(_refining, "dsposv", a, b)},
        "lstsq": {"dgels": partial(_dgels, a, b)},
    }
    return usual_calls.contenders(problem, a, b) | routines[problem]
