"""Distributed right-hand sides, products and files: `side_scenarios.py DEVICE SCENARIO...`."""

import itertools
import sys
import tempfile
import tracemalloc
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from scenarios import grids, main, same_everywhere
from support import assert_contract, geometric, host, normal, relative_error

import tcsolve
from tcsolve import mpi


def whole(comm, a):
    """Put the shares together by ScaLAPACK's rule."""
    out = np.empty(a.shape, a.dtype)
    for rank, share in enumerate(comm.allgather(host(a.local))):
        places = zip(a.shape, a.grid, divmod(rank, a.grid[1]), strict=True)
        out[np.ix_(*(np.arange(n) // a.block % ranks == own for n, ranks, own in places))] = share
    return out


@contextmanager
def shared_folder(comm):
    with tempfile.TemporaryDirectory() as own:
        yield Path(comm.bcast(own))
        comm.barrier()


def sides(comm, device):
    """b has a grid and blocks of its own, and three groups of columns."""
    types = [("d", "d", "fp16"), ("D", "d", "fp64"), ("d", "D", "fp32"), ("f", "f", "auto")]
    for (of_a, of_b, precision), i in zip(types, itertools.cycle(range(len(grids(comm))))):
        a, b = normal(29, 29, dtype=of_a), normal(29, 17, dtype=of_b, seed=1)
        spread_a = mpi.distribute(a, comm, grids(comm)[i], 8)
        spread_b = mpi.distribute(b, comm, grids(comm)[-1 - i], 3)
        options = {"precision": precision, "device": device}
        x, report = tcsolve.solve_with_report(spread_a, spread_b, **options)
        assert (x.shape, x.grid, x.block, x.dtype) == (b.shape, spread_b.grid, 3, np.result_type(a, b))
        assert_contract(a, whole(comm, x), b)
        assert report.converged and 0.5 < report.rcond * np.linalg.cond(a, 1) < 5
        assert precision == "auto" or [attempt.precision for attempt in report.attempts] == [precision]
        exact = np.linalg.solve(a.astype(complex), b)
        errors = abs(whole(comm, x) - exact).max(axis=0) / abs(exact).max(axis=0)
        assert (errors <= 2 * report.forward_errors).all() and report.forward_error < 1e-5
        residual = spread_b.local - (spread_a @ x).local
        assert abs(residual).max(initial=0) < 1e3 * np.finfo(x.dtype).eps
        assert np.array_equal(whole(comm, spread_b), b)

        solver = tcsolve.factorize(spread_a, **options)
        assert_contract(a.T, whole(comm, solver.solve(spread_b, "T")), b)
        assert_contract(a.conj().T, whole(comm, solver.solve(spread_b, "C")), b)
        assert_contract(a, whole(comm, solver.solve(spread_b, x0=x)), b)
    assert_contract(a, whole(comm, tcsolve.lu_solve(tcsolve.lu_factor(spread_a), spread_b)), b)


def fits(comm, device):
    for m, n, k in [(31, 12, 16), (12, 31, 9), (5, 0, 9), (0, 5, 9), (5, 3, 0)]:
        a, b = normal(m, n), normal(m, k, seed=1)
        spread = [mpi.distribute(each, comm, grids(comm)[len(grids(comm)) // 2], 4) for each in (a, b)]
        x, residues, rank, _ = tcsolve.lstsq(*spread, device=device)
        expected = np.linalg.lstsq(a, b)[0]
        assert (x.shape, rank) == ((n, k), min(m, n))
        assert np.allclose(whole(comm, x), expected, rtol=0, atol=1e-12)
        assert np.allclose(residues, ((b - a @ expected) ** 2).sum(axis=0) if m > n else [])


def verdicts(comm, device):
    """Whatever befalls one group of columns shows in the report, the warning or the error."""

    def spread(a):
        return mpi.distribute(a, comm, block=4)

    a, b = normal(24, 24), normal(24, 20, seed=1)
    for column in (0, 10, 19):
        spoilt = np.where(np.arange(20) == column, np.nan, b)
        with pytest.raises(ValueError, match="NaNs, but b does"):
            tcsolve.solve(spread(a), spread(spoilt), device=device)
        with pytest.warns(scipy.linalg.LinAlgWarning):
            x, report = tcsolve.solve_with_report(
                spread(a), spread(spoilt), check_finite=False, device=device
            )
        assert not report.converged
        assert np.flatnonzero(report.backward_errors > 1e-14).tolist() == [column]
        assert_contract(a, np.delete(whole(comm, x), column, 1), np.delete(b, column, 1))
        with pytest.warns(scipy.linalg.LinAlgWarning, match="NaN"):
            options = {"check_finite": False, "refine": "none", "device": device}
            report = tcsolve.solve_with_report(spread(a), spread(spoilt), **options)[1]
        assert report.attempts[-1].status == "not-finite"

    with pytest.raises(tcsolve.ConvergenceError, match="after 3") as caught:
        tcsolve.solve(spread(geometric(24, 1e9)), spread(b), precision="fp16", maxiter=3, device=device)
    assert np.isfinite(whole(comm, caught.value.x)).all() and len(caught.value.report.backward_errors) == 20
    with pytest.raises(tcsolve.ConvergenceError, match="breakdown") as caught:
        tcsolve.solve(spread(np.ones((24, 24))), spread(b), precision="fp32", assume_a="gen", device=device)
    assert np.isnan(whole(comm, caught.value.x)).all() and len(caught.value.report.backward_errors) == 20
    with pytest.raises(tcsolve.SingularMatrixError):
        tcsolve.solve(spread(np.ones((24, 24))), spread(b), device=device)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="ill-conditioned"):
        tcsolve.solve(spread(scipy.linalg.hilbert(24)), spread(b), device=device)


def refusals(comm, device):
    a, b, twin = (mpi.distribute(normal(12, k), comm, block=2) for k in (12, 9, 9))
    solver, other = tcsolve.factorize(a, device=device), comm.Dup()
    calls = [
        (lambda: tcsolve.solve(normal(12, 12), b), "b is distributed, so a must be"),
        (lambda: tcsolve.lu_solve(tcsolve.lu_factor(normal(12, 12)), b), "b is distributed, so a must be"),
        (lambda: tcsolve.solve(a, mpi.distribute(normal(11, 2), comm)), "b needs 12 rows"),
        (lambda: solver.solve(b, x0=normal(12, 9)), "both be distributed"),
        (lambda: solver.solve(normal(12, 9), x0=b), "both be distributed"),
        (lambda: solver.solve(b, x0=a), "x0 must have the shape"),
        (lambda: b @ b, "with 9 rows"),
        (lambda: a @ np.ones((12, 12, 1)), "a vector or a matrix"),
    ]
    if comm.size > 1:
        elsewhere, mixed = mpi.distribute(normal(12, 9), other), twin if comm.rank else b
        calls += [
            (lambda: solver.solve(elsewhere), "same communicator"),
            (lambda: a @ elsewhere, "same communicator"),
            (lambda: tcsolve.solve(a, mixed, device=device), "disagree on b"),
            (lambda: solver.solve(b if comm.rank else normal(12, 9)), "disagree on b"),
            (lambda: a @ mixed, "disagree on x"),
            (lambda: a @ np.full(12, comm.rank), "disagree on x"),
            (lambda: mpi.save("never.npy", mixed), "disagree on matrix"),
        ]
    for call, words in calls:
        with pytest.raises(ValueError, match=words):
            call()
    assert_contract(normal(12, 12), whole(comm, solver.solve(b)), normal(12, 9))


def products(comm, device):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    for grid, (of_a, of_x) in zip(itertools.cycle(grids(comm)), ["dd", "dD", "Dd", "ff", "Ff"]):
        a, x = normal(23, 14, dtype=of_a), normal(14, 17, dtype=of_x, seed=1)
        spread, expected = mpi.distribute(xp.asarray(a), comm, grid, 4), a @ x
        limit = 20 * np.finfo(expected.dtype).eps
        y = spread @ mpi.distribute(x, comm, grid[::-1], 5)
        assert (y.grid, y.block, y.dtype, type(y.local)) == (grid[::-1], 5, expected.dtype, xp.ndarray)
        assert relative_error(whole(comm, y), expected) < limit
        for some in (0, slice(3)):
            y = same_everywhere(comm, spread @ x[:, some])
            assert (y.shape, y.dtype, type(y)) == (expected[:, some].shape, expected.dtype, xp.ndarray)
            assert relative_error(y, expected[:, some]) < limit
    assert np.array_equal(mpi.distribute(np.ones((3, 2), int), comm) @ [1, 2], [3, 3, 3])
    assert np.array_equal(mpi.distribute(np.ones((3, 0)), comm) @ [], [0, 0, 0])


def files(comm, device):
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    names = ["a.npy", *["a.h5"] * bool(find_spec("h5py"))]
    cases = [normal(37, 21), normal(5, 40, dtype="F"), np.empty((0, 3)), np.empty((3, 0))]
    with shared_folder(comm) as folder:
        for name, (a, grid) in itertools.product(names, zip(cases, itertools.cycle(grids(comm)))):
            mpi.save(folder / name, mpi.distribute(xp.asarray(a), comm, grid, 4))
            loaded = mpi.load(folder / name, comm, grid[::-1], 3)
            assert loaded.dtype == a.dtype and np.array_equal(whole(comm, loaded), a)
            assert name != "a.npy" or np.array_equal(np.load(folder / name), a)
            comm.barrier()

        spread = mpi.distribute(cases[0], comm, block=4)
        with pytest.raises(ValueError, match=r"end its name in \.npy"):
            mpi.save(folder / "a.csv", spread)
        with pytest.raises(OSError, match="does not exist"):
            mpi.save(folder / "none" / "a.npy", spread)
        with pytest.raises(TypeError, match="must be a DistributedMatrix"):
            mpi.save(folder / "a.npy", cases[0])
        # One rank fails at its third strip.
        outcomes = [mock.DEFAULT] * 2 + [MemoryError("no room")]
        fails = mock.Mock(wraps=host, side_effect=outcomes if comm.rank == comm.size - 1 else None)
        with (
            mock.patch("tcsolve.matrix.strips.to_host", fails),
            mock.patch("tcsolve.matrix.strips._STRIP_BYTES", 1),
            pytest.raises(MemoryError),
        ):
            mpi.save(folder / "a.npy", spread)
        assert np.load(folder / "a.npy").shape == (3, 0)
        assert sorted(path.name for path in folder.iterdir()) == sorted(names)
        if "a.h5" in names:
            comm.barrier()
            if comm.rank == 0:
                with pytest.importorskip("h5py").File(folder / "a.h5", "a") as file:
                    file["run/K"] = cases[0]
            with pytest.raises(OSError, match=r"will not overwrite .*a\.h5"):
                mpi.save(folder / "a.h5", spread)
            assert np.array_equal(whole(comm, mpi.load(folder / "a.h5", comm, dataset="run/K")), cases[0])


def memory(comm, device):
    """With as many columns as unknowns, a rank stays under twice its shares of A, b and x."""
    n = 896

    def entries(rows, columns):
        return np.sin(np.outer(rows + 1.0, columns + 0.5)) / n + (rows[:, None] == columns)

    small = mpi.from_function(entries, (40, 40), comm)
    tcsolve.solve_with_report(small, small)  # for the imports
    calls = {
        "one solve": tcsolve.solve,
        "a report": lambda a, b: tcsolve.solve_with_report(a, b)[0],
        "a solver": lambda a, b: tcsolve.factorize(a).solve(b),
    }
    for (name, call), grid in zip(calls.items(), [(1, 4), (1, 4), (2, 2)], strict=True):
        tracemalloc.start()
        a, b = (mpi.from_function(entries, (n, n), comm, grid=grid, block=32) for _ in "ab")
        shares = 3 * a.local.nbytes
        tracemalloc.reset_peak()  # at this order, a tile of `entries` is a whole share
        x = call(a, b)
        with shared_folder(comm) as folder:
            mpi.save(folder / "x.npy", a @ x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert abs(x.local - (x.local > 0.5)).max() < 1e-13
        assert peak < 2 * shares, (name, peak / shares)
        del a, b, x


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
