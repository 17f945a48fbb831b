"""ScaLAPACK's pdgesv through ctypes, at its best block size and grid."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from harness import ranks
from tcsolve import mpi
from tcsolve.cli.tune.timing import Call, timed
from tcsolve.device import CPU

Layout = tuple[tuple[int, int], int]  # the grid and the block size


def load(path: str) -> ctypes.CDLL:
    """Load the library once MPI has started, or raise OSError."""
    library, started = ctypes.CDLL(path), ctypes.c_int()
    if not all(hasattr(library, name) for name in ("pdgesv_", "blacs_gridinit_", "MPI_Initialized")):
        raise OSError(f"{path} does not export pdgesv, BLACS and MPI")
    library.MPI_Initialized(ctypes.byref(started))
    if not started.value:
        raise OSError(f"{path} is linked to another MPI library than the one that mpi4py uses")
    return library


def _call(routine: Any, *arguments: Any) -> None:
    values = [np.array(value, np.int32) if isinstance(value, int) else value for value in arguments]
    routine(*(v if isinstance(v, bytes) else ctypes.c_void_p(v.ctypes.data) for v in values))


class Pdgesv:
    """The benchmark's system in one layout. Copying A, which pdgesv overwrites, is not timed."""

    def __init__(self, library: ctypes.CDLL, comm: Any, b: np.ndarray, layout: Layout, context: int) -> None:
        self._library, self._comm, self._b, n = library, comm, b, len(b)
        self._a = a = mpi.from_function(ranks.entries(n, CPU), (n, n), comm, grid=layout[0], block=layout[1])
        self._rows = ranks.owned(a, comm.rank)[0]
        self._descriptors = [
            np.array([1, context, n, width, a.block, a.block, 0, 0, max(1, len(self._rows))], np.int32)
            for width in (n, 1)
        ]

    def prepare(self) -> Call:
        a, x, n = self._a.local.copy(order="F"), self._b[self._rows], len(self._b)
        pivots, info = np.empty(len(x) + self._a.block, np.int32), np.zeros(1, np.int32)

        def call() -> np.ndarray:
            of_a, of_x = self._descriptors
            _call(self._library.pdgesv_, n, 1, a, 1, 1, of_a, pivots, x, 1, 1, of_x, info)
            if info[0]:
                raise np.linalg.LinAlgError(f"pdgesv returned info = {info[0]}")
            return x

        return call

    def whole(self, share: np.ndarray) -> np.ndarray:
        """Gather x, which lives in the first column of the grid."""
        x = np.zeros(len(self._b))
        if self._comm.rank % self._a.grid[1] == 0:
            x[self._rows] = share
        return self._comm.allreduce(x)


@contextmanager
def system(library: ctypes.CDLL, comm: Any, b: np.ndarray, layout: Layout) -> Iterator[Pdgesv]:
    context = np.array(comm.py2f(), np.int32)  # in Fortran, a communicator is a system context
    _call(library.blacs_gridinit_, context, b"R", *layout[0])
    try:
        yield Pdgesv(library, comm, b, layout, int(context))
    finally:
        _call(library.blacs_gridexit_, context)


def search(library: ctypes.CDLL, comm: Any, b: np.ndarray, blocks: Sequence[int]) -> dict[Layout, float]:
    """Time one solve for each block size on each grid. Beyond 8 ranks, only grids from 1 : 1 to 1 : 8."""
    grids = [(p, comm.size // p) for p in range(1, comm.size + 1) if comm.size % p == 0]
    if comm.size > 8:
        grids = [(p, q) for p, q in grids if p <= q <= 8 * p] or grids
    with system(library, comm, b[: max(blocks)], (grids[0], min(blocks))) as warm_up:
        warm_up.prepare()()
    seconds = {}
    for layout in itertools.product(grids, blocks):
        with system(library, comm, b, layout) as peer:
            seconds[layout] = timed(peer.prepare(), comm.Barrier)[0]
    return comm.bcast(seconds)
