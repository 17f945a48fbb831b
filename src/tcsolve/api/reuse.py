"""The entry points that return a solver."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from tcsolve.driver.dispatch import guard_of, unwrap_to_keep
from tcsolve.factors.qr import QR
from tcsolve.io.saved.archive import Reader
from tcsolve.io.saved.header import Header
from tcsolve.matrix.block_cyclic import BlockCyclic
from tcsolve.matrix.comm import SOLO, Comm, require_agreement
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Forecast, Problem, declared
from tcsolve.mpi.geometry import agree_on_geometry, row_grid
from tcsolve.mpi.guard.call import collective
from tcsolve.mpi.guard.communicators import Communicators
from tcsolve.options import Options, parse, require_count
from tcsolve.solver import Solver


def factorize(
    a: Any,
    *,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    solves: int | None = None,
    **options: Unpack[Options],
) -> Solver:
    """Factor one matrix for many solves; a rectangular one for least squares.

    The arguments are those of `solve`. A singular matrix may go unnoticed until the first solve, which
    carries the probe for it. One that is declared positive definite and is not raises here.

    Parameters
    ----------
    a : (M, N) array_like or DistributedMatrix
        The matrix. Refinement needs it, so the solver keeps a copy, unless it is a formula.
    overwrite_a : bool
        Keep a reference in place of that copy. `a` must then stay unchanged while the solver is used,
        or be passed to `Solver.update` after each change.
    solves : int, optional
        How many solves to expect with each matrix, so that "auto" starts with the factors that are
        cheapest for so many. Without it, the solver finds out as it goes.

    Returns
    -------
    Solver

    Examples
    --------
    >>> import tcsolve
    >>> with tcsolve.factorize([[3, 1], [1, 2]]) as solver:
    ...     solver.solve([9, 8])
    array([2., 3.])
    """
    with guard_of(a):
        solver = unfactored(a, lower, overwrite_a, check_finite, assume_a, solves, **options)
        solver._factor()
        return solver


def unfactored(
    a: Any,
    /,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    solves: int | None = None,
    **options: Unpack[Options],
) -> Solver:
    """Return a solver that has read `a`. It factors in its first solve, when the columns are known."""
    with guard_of(a):
        settings = parse(options)
        if solves is not None:
            require_count("solves", solves)
            solves = int(solves)
        matrix, restore, keep = unwrap_to_keep(a, "borrow" if overwrite_a else "copy", settings)
        is_square = matrix.shape[0] == matrix.shape[1]
        if not is_square and assume_a not in (None, "general", "gen"):
            raise ValueError(f"assume_a={assume_a!r} needs a square matrix, but a has shape {matrix.shape}")
        problem = Problem(declared(assume_a, lower), assume_a, not is_square, Forecast(solves))
        request = Request(problem, settings, matrix.dtype, check_finite)
        return Solver(matrix, request, restore, keep, overwrite_a)


def load(path: str | os.PathLike[str], comm: Any = None, *, device: str | None = None) -> Solver:
    """Return the solver that `Solver.save` wrote, with its matrix, factors and options.

    On the same kind of machine, with the same libraries, threads and ranks, it gives the bits that the
    saved one would have. Anywhere else it meets the same contract.

    Parameters
    ----------
    path : path-like
        The file. Under MPI, only rank 0 reads it.
    comm : mpi4py.MPI.Intracomm, optional
        The ranks that are to share the solver, all of which call this. Their number may differ from that
        of those that saved it.
    device : {None, "cpu", "cuda", "cuda:N"}
        By default a GPU if the saved solver worked on one and there is one, and otherwise the CPU.

    Returns
    -------
    Solver
        Its answers are CuPy arrays if the matrix was on a GPU and it works on one, and otherwise NumPy's.

    Raises
    ------
    ValueError
        If the file is damaged, is no saved solver, or has a newer format.
    """
    with ExitStack() as stack:
        comms = None if comm is None else stack.enter_context(collective(comm))
        line = SOLO if comms is None else row_grid(comms)
        require_agreement(line, call="load", path=os.fspath(path))
        stream = None if line.rank else stack.enter_context(Path(path).open("rb"))
        solver = Solver.__new__(Solver)
        lay_out = partial(_lay_out, comms) if comms and line.size > 1 else None
        solver._read(Reader(stream, os.fspath(path), line), device, lay_out)
        return solver


def _lay_out(comms: Communicators, header: Header) -> tuple[Comm, BlockCyclic, BlockCyclic]:
    """Keep the saved grid if it has as many ranks. The blocks of a QR have to be its panels."""
    ranks = header.grid[0] * header.grid[1]
    grid = header.grid if ranks == comms.world.size else None
    block = header.block if ranks > 1 else None
    if header.factors and issubclass(header.factors.method, QR):
        block = header.factors.panel
    geometry = agree_on_geometry(comms, "load", header.shape, header.request.dtype, grid, block, None)
    return geometry.comm, geometry.rows, geometry.columns
