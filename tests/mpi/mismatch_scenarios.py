"""What ranks run to disagree with each other, and to look for leaks."""

import contextlib
import gc
import itertools
import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scenarios import main
from support import assert_contract, normal

import tcsolve
from tcsolve import mpi
from tcsolve.mpi.runtime import load_mpi

A, B = normal(12, 12), normal(12)


def different_arguments(comm, device):
    solve, lstsq, factorize = (
        partial(call, device=device) for call in (tcsolve.solve, tcsolve.lstsq, tcsolve.factorize)
    )
    a, odd = mpi.distribute(A, comm, block=2), comm.rank == comm.size - 1
    others = [
        (mpi.distribute(2 * A, comm, block=2), "from call"),
        (mpi.distribute(A, comm, block=3), "block 2.*block 3"),
        (mpi.distribute(A, comm, (comm.size, 1), 2), f"grid 1 x {comm.size}.*grid {comm.size} x 1"),
        (mpi.distribute(A + 0j, comm, block=2), "float64.*complex128"),
    ]
    first, second, closed = factorize(a), factorize(a), factorize(a)
    if odd:
        closed.close()
    apply, wide = first.aspreconditioner(), np.ones((12, 300))
    cases = [
        (partial(call, a, *b), partial(call, other, *b), f"disagree on matrix.*{words}")
        for other, words in others
        for call, b in [(solve, [B]), (lstsq, [B]), (factorize, [])]
    ] + [
        (lambda: first.solve(B), lambda: second.solve(B), "disagree on solver"),
        (lambda: closed.solve(B), lambda: closed.solve(B), f"rank {comm.size - 1}: this solver is closed"),
        (lambda: solve(a, B), lambda: lstsq(a, B), "solve.*lstsq"),
        (lambda: solve(a, B), lambda: factorize(a), "disagree on call.*solve.*factorize"),
        (lambda: solve(a, wide), lambda: factorize(a), "300 column.*factorize"),
        (lambda: solve(a, B), lambda: solve(a, wide), "disagree on b"),
        (lambda: solve(a, B), lambda: solve(a, B + 0j), "disagree on b"),
        (lambda: solve(a, B), lambda: first.solve(B), "disagree on call"),
        (lambda: solve(a, B), lambda: mpi.distribute(A, comm), "disagree on call.*distribute"),
        (lambda: mpi.from_function(np.add.outer, A.shape, comm), lambda: solve(a, B), "from_function"),
        (lambda: apply @ B, lambda: apply @ (B + 1), "disagree on vector"),
        (lambda: apply @ B, lambda: apply.H @ B, "disagree on trans"),
        (lambda: apply @ B, lambda: second.aspreconditioner() @ B, "disagree on solver"),
        (lambda: apply @ B, lambda: first.solve(B), "disagree on call.*preconditioner"),
    ]
    for usual, unusual, words in cases:
        with pytest.raises(ValueError, match=words):
            unusual() if odd else usual()
        assert_contract(A, first.solve(B), B)


def different_files(comm, device):
    a = normal(400, 400)
    almost = a.copy()
    almost[30, 100] += 1  # outside the sample
    with tempfile.TemporaryDirectory() as own:
        path = Path(own) / "a.npy"
        as_on_other_nodes = mock.patch.object(Path, "resolve", lambda _: Path("/scratch/a.npy"))
        for other, naming in itertools.product(
            (2 * a, almost), (contextlib.nullcontext(), as_on_other_nodes)
        ):
            np.save(path, other if comm.rank == 1 else a)
            with naming, pytest.raises(ValueError, match=r"disagree on the file.*a\.npy on rank 1"):
                mpi.load(path, comm)
        np.save(path, np.asfortranarray(a) if comm.rank == 1 else a)
        assert np.array_equal(mpi.load(path, comm).local, mpi.distribute(a, comm).local)
        with mock.patch("tcsolve.io.matrix_file.MatrixFile.checksum") as reads_all:
            mpi.load(comm.bcast(path), comm)
        reads_all.assert_not_called()


def spare_communicators(comm):
    """Return how many more communicators MPI can make, up to 3000."""
    mpi, made = load_mpi(), []
    try:
        while len(made) < 3000:
            made.append(mpi.COMM_SELF.Dup())
    except mpi.Exception:
        pass
    for each in made:
        each.Free()
    return len(made)


def no_communicator_leaks(comm, device):
    """Ranks drop their matrices at different moments, and the collector of cycles is off."""
    gc.disable()
    before, kept = spare_communicators(comm), []
    for turn in range(1000):
        part = comm.Split(0, (-1) ** turn * comm.rank)
        grid = (2, part.size // 2) if turn % 2 else None
        matrix = mpi.distribute(A, part, grid, 6)
        if turn % 50 == 0:
            solver = tcsolve.factorize(matrix, precision="fp32", device=device)
            tcsolve.solve(matrix, B, device=device)
            with pytest.raises(ValueError, match="disagree"):
                solver.solve(B + part.rank)
        part.Free()
        kept = [*kept, matrix][-1 - comm.rank :]
        if turn % 50 == 49:
            assert_contract(A, tcsolve.solve(matrix, B, device=device), B)
            assert_contract(A, solver.solve(B), B)
    assert spare_communicators(comm) > before - 40
    gc.enable()


def no_memory_leaks(comm, device):
    gc.disable()
    for side in (B, B + comm.rank):
        matrix = mpi.distribute(A, comm, block=2)
        share = weakref.ref(matrix.local)
        try:
            tcsolve.solve(matrix, side, precision="fp16", device=device)
        except ValueError as error:
            assert "disagree on b" in str(error)
        del matrix
        assert share() is None
    gc.enable()


def a_dropped_matrix(comm, device):
    copy = comm.Dup()
    matrix = mpi.distribute(A, copy, block=2)
    copy.Free()
    if comm.rank == 1:
        del matrix
    copy = comm.Dup()
    mpi.distribute(A, copy)
    if comm.rank != 1:
        with pytest.raises(RuntimeError, match="rank 1 will not make this call"):
            tcsolve.solve(matrix, B, device=device)
    copy.Free()


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
