"""Solvers that are reused, updated and saved on a grid: `reuse_scenarios.py DEVICE SCENARIO...`."""

import contextlib
import pickle
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from scenarios import grids, main, same_everywhere
from support import LADDER, Tabulated, assert_contract, geometric, host, normal, relative_error, wilkinson

import tcsolve
from tcsolve import mpi
from tcsolve.device import named


@contextlib.contextmanager
def shared_path(comm):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(comm.bcast(folder)) / "solver.tcs"
        comm.barrier()


def tuned(device, **settings):
    return named(device).tuned(replace(named(device).profile, **settings))


def has_factored(report):
    return any("factor" in attempt.seconds for attempt in report.attempts)


def reuse(comm, device):
    a, sides = normal(60, 60) + 20 * np.eye(60), normal(1, 60)
    with tuned(device, fp64=1e-5, latency=0.0):
        solver = tcsolve.factorize(mpi.distribute(a, comm, block=8), device=device, precision="fp16")
        x = solver.solve(sides[0], tol=1e-6)
        assert_contract(a, solver.solve(sides[0], x0=x), sides[0])
        with pytest.raises(ValueError, match="disagree on tol"):
            solver.solve(sides[0], tol=1e-6 * (1 + comm.rank))
    a = normal(240, 240) + 40 * np.eye(240)
    with tuned(device, fp64=1e-5, latency=0.0):
        solver = tcsolve.factorize(mpi.distribute(a, comm, block=60), device=device)
        assert "fp64" not in repr(solver)
        for b in normal(8, 240):
            assert_contract(a, same_everywhere(comm, solver.solve(b)), b)
        assert "fp64" in repr(solver)
    factors = tcsolve.lu_factor(mpi.distribute(a, comm), device=device)
    assert_contract(a.T, tcsolve.lu_solve(factors, b, trans=1), b)
    with pytest.raises(ValueError, match="trans must be"):
        tcsolve.lu_solve(factors, b, trans=5 * comm.rank)


def formulas(comm, device):
    xp, b = named(device).xp, normal(45)
    general, definite = normal(45, 45, dtype=complex), geometric(45, 30, dtype=complex, hermitian=True)

    def formula(a, grid=None, block=8, f=None):
        return mpi.from_function(f or Tabulated(a, xp), a.shape, comm, a.dtype, grid, block, store=False)

    for grid in grids(comm):
        x = tcsolve.solve(spread := formula(general, grid), b, precision="fp16", device=device)
        assert_contract(general, same_everywhere(comm, x), b)
        assert relative_error(spread @ b, general @ b) < 1e-14
        upper = np.where(np.triu(np.ones((45, 45))), definite, np.nan)
        solver = tcsolve.factorize(formula(upper, grid), assume_a="pos", precision=LADDER, device=device)
        assert_contract(definite, solver.solve(b), b)
    solver.update(formula(2 * upper, block=64))  # one rank has all of it
    assert_contract(2 * definite, solver.solve(b), b)

    on_host = formula(general, f=Tabulated(general))
    tcsolve.factorize(on_host, device="cpu").update(on_host)

    with shared_path(comm) as path:
        calls = [
            lambda: solver.save(path),
            lambda: mpi.save(path.with_suffix(".npy"), spread),
            lambda: tcsolve.solve(spread, spread),
            lambda: spread.local,
        ]
        for call in calls:
            with pytest.raises(TypeError, match="never stored"):
                call()
    f = Tabulated(general, xp)
    solver = tcsolve.factorize(formula(general, f=f), device=device)
    f.a = f.a * (1 + (comm.rank == 1))
    with pytest.raises(ValueError, match="different values the second time"):
        solver.solve(b)
    with pytest.raises(ZeroDivisionError):
        tcsolve.solve(formula(general, f=lambda i, j: f(i, j) * (1 / (comm.rank - 1))), b, device=device)


def updates(comm, device):
    a, b = geometric(40, 30, dtype=complex), normal(40)
    near, far = a * (1 + 1e-5 * normal(40, 40)), normal(40, 40, dtype=complex)
    with tuned(device, column=1e4, own_column=1e4):
        solver = tcsolve.factorize(
            mpi.distribute(a, comm, block=8), precision=LADDER, device=device, maxiter=20
        )
        for new, grid, is_far in ((near, grids(comm)[-1], False), (far, None, True)):
            solver.update(mpi.distribute(new, comm, grid, block=6))
            x, report = solver.solve_with_report(b)
            assert_contract(new, same_everywhere(comm, x), b)
            assert report.attempts[0].seconds.get("factor") is None and has_factored(report) == is_far
    bad = far.copy()
    bad[-1, -1] = np.nan
    for new, message in ((mpi.distribute(bad, comm), "but a does"), (far, "on the same communicator")):
        with pytest.raises(ValueError, match=message):
            solver.update(new)
    assert_contract(far, solver.solve(b), b)


def determinants(comm, device):
    matrices = [normal(30, 30, dtype=complex), geometric(30, 10, hermitian=True), wilkinson(70)]
    for grid, a in zip(grids(comm) * 3, matrices, strict=False):
        solver = tcsolve.factorize(
            mpi.distribute(a, comm, grid, 8), precision=("fp32", "fp64"), device=device
        )
        for atol in (0.1, None):
            found = same_everywhere(comm, np.array(solver.slogdet(atol)))
            assert abs(found - np.linalg.slogdet(a)).max() <= (atol or 1e-11)


def saving(comm, device):
    cases = [
        (normal(37, 37, dtype=complex), {"precision": "fp16x3"}),
        (geometric(40, 30, hermitian=True), {"assume_a": "pos", "precision": "fp16"}),
        (normal(20, 45), {"precision": "fp32"}),
        (normal(5, 3), {}),
    ]
    for grid, (a, options) in zip(grids(comm)[::-1] * 4, cases, strict=False):
        b = normal(len(a), 2)
        exact = scipy.linalg.lstsq(a, b)[0]
        with shared_path(comm) as path:
            solver = tcsolve.factorize(mpi.distribute(a, comm, grid, 8), device=device, **options)
            solver.save(path)
            assert np.array_equal(host(tcsolve.load(path, comm).solve(b)), host(solver.solve(b)))
            if device != "cpu":
                continue
            # From the grid to one process, and back
            alone = tcsolve.load(path)
            comm.barrier()
            if comm.rank == 0:
                tcsolve.factorize(a, **options).save(path)
            for other in (alone, tcsolve.load(path, comm)):
                x, report = other.solve_with_report(b)
                assert relative_error(x, exact) < 1e-12 and not has_factored(report)


def saving_fails_on_every_rank(comm, device):
    solver = tcsolve.factorize(mpi.distribute(normal(40, 40), comm, block=8), device=device)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(solver)
    with shared_path(comm) as path:
        with pytest.raises(OSError, match="does not exist"):
            solver.save(path / "deeper")
        with pytest.raises(FileNotFoundError):
            tcsolve.load(path, comm)
        solver.save(path)
        if comm.rank == 0:
            data = bytearray(path.read_bytes())
            data[20000] ^= 1
            path.write_bytes(data)
        with pytest.raises(ValueError, match=r"solver\.tcs is damaged"):
            tcsolve.load(path, comm)


def no_rank_holds_more_than_its_share(comm, device):
    n = 1200
    a = mpi.from_function(lambda i, j: np.cos(np.outer(i, j)) + n * (i[:, None] == j), (n, n), comm, block=50)
    solver = tcsolve.factorize(a, precision="fp32", assume_a="gen", device=device)
    with shared_path(comm) as path:
        tracemalloc.start()
        solver.save(path)
        assert tracemalloc.get_traced_memory()[1] < 0.6 * a.local.nbytes
        loaded = tcsolve.load(path, comm)
        assert tracemalloc.get_traced_memory()[1] < loaded.nbytes + 0.6 * a.local.nbytes
        tracemalloc.stop()
    assert loaded.nbytes == solver.nbytes < 1.6 * a.local.nbytes


def no_pickle_grows_with_the_matrix(comm, device):
    """Open MPI refuses a pickle of 2 GiB."""
    sizes = []

    def measured(value):
        sizes.append(len(pickle.dumps(value)))
        return value

    class Watched(type(comm)):
        def bcast(self, value, root=0):
            return super().bcast(measured(value), root)

        def allgather(self, value):
            return super().allgather(measured(value))

    watched, b = Watched(comm).Dup(), normal(300)
    cases = [(normal(300, 30), {}), (geometric(300, 10, hermitian=True), {"assume_a": "pos"})]
    with mock.patch("tcsolve.mpi.grid._SMALL_BYTES", 500), shared_path(comm) as path:
        for a, options in cases:
            spread = mpi.distribute(a, watched, block=30)
            tcsolve.factorize(spread, precision="fp32", device=device, **options).save(path)
            x, report = tcsolve.load(path, watched).solve_with_report(b)
            assert relative_error(same_everywhere(comm, x), scipy.linalg.lstsq(a, b)[0]) < 1e-12
            assert not has_factored(report)
    watched.Free()
    assert max(sizes) < 2048


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
