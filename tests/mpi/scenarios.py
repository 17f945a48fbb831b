"""What every rank of a test job runs: `scenarios.py DEVICE SCENARIO...`."""

import itertools
import os
import sys
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from support import LADDER, assert_contract, collection, geometric, host, normal, read_matrix, relative_error

import tcsolve
from tcsolve import mpi
from tcsolve.driver.strategy import Strategy
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU
from tcsolve.mpi.runtime import load_mpi
from tcsolve.precision import FP16X3, FP64


def grids(comm):
    return [(p, comm.size // p) for p in range(1, comm.size + 1) if comm.size % p == 0]


def same_everywhere(comm, x):
    assert len(set(comm.allgather(host(x).tobytes()))) == 1
    return x


def factorizations(comm, device):
    # The third has fewer blocks than ranks.
    cases = [
        (float, "fp16", 75, 16),
        (complex, "fp16x3", 53, 12),
        (complex, "fp64", 9, 8),
        (float, "tf32", 30, 4),
    ]
    pairs = list(itertools.product(grids(comm), cases))
    for grid, (dtype, precision, n, block) in pairs if device == "cpu" and comm.size < 6 else pairs[1::3]:
        options = {"precision": precision, "device": device}
        a, b = normal(n, n, dtype=dtype), normal(n, 2, dtype=dtype)
        solver = tcsolve.factorize(mpi.distribute(a, comm, grid, block), **options)
        x, report = solver.solve_with_report(b)
        assert_contract(a, same_everywhere(comm, x), b)
        assert (report.transport, report.precision) == (
            os.environ.get("EXPECTED_TRANSPORT", "mpi"),
            precision,
        )
        assert 0.5 < report.rcond * np.linalg.cond(a, 1) < 5
        assert_contract(a.T, solver.solve(b, "T"), b)

        positive = geometric(n, 30, dtype=dtype, hermitian=True)
        upper = mpi.distribute(positive + np.tri(n, k=-1), comm, grid, block)
        assert_contract(positive, tcsolve.solve(upper, b, assume_a="pos", **options), b)

        for matrix in (a[:, : n // 2], a[: n // 2]):
            side = b[: len(matrix)]
            x = tcsolve.lstsq(mpi.distribute(matrix, comm, grid, block), side, **options)[0]
            assert relative_error(same_everywhere(comm, x), scipy.linalg.lstsq(matrix, side)[0]) < 1e-13


def narrowing(comm, device):
    """Every rank draws the same conclusion from the first panel, with "auto" made to start in fp16x3."""
    gaussian, b = normal(64, 64), normal(64)
    cases = [
        (gaussian, LU, "fp16x3"),
        ((np.eye(64) + gaussian / 30)[::-1], LU, "fp16"),
        (geometric(64, 3, dtype=complex, hermitian=True), Cholesky, "fp16"),
    ]
    for grid, (a, method, precision) in itertools.product(grids(comm), cases):
        strategy = Strategy((FP16X3, FP64), (method,), "open")
        with (
            mock.patch("tcsolve.driver.planner.first_strategies", return_value=[strategy]),
            mock.patch("tcsolve.driver.cost.Cost.most_weight", return_value=2),
            mock.patch("tcsolve.driver.cost.Cost.break_even", return_value=100),
        ):
            x, report = tcsolve.solve_with_report(mpi.distribute(a, comm, grid, 16), b, device=device)
        assert_contract(a, same_everywhere(comm, x), b)
        assert [attempt.precision for attempt in report.attempts] == [precision]


def options(comm, device):
    def spread(a):
        return mpi.distribute(a, comm, grids(comm)[len(grids(comm)) // 2], 7)

    a, b = geometric(40, 30, dtype=complex), normal(40, 20, dtype=complex)
    for refine, precision in [
        ("classical", "bf16"),
        ("gmres-ir", "fp16"),
        ("gmres", "fp32"),
        ("auto", "auto"),
    ]:
        assert_contract(a, tcsolve.solve(spread(a), b, refine=refine, precision=precision, device=device), b)
    hard = geometric(40, 1e12, dtype=complex)
    x, report = tcsolve.solve_with_report(
        spread(hard), b[:, 0], residual="extended", precision=LADDER, maxiter=20, device=device
    )
    assert report.precision == "fp64"
    assert relative_error(x, tcsolve.solve(hard, b[:, 0], residual="extended", device="cpu")) < 4e-16
    for assume_a, whole in [
        ("lower triangular", np.tril(a + np.eye(40))),
        ("sym", np.tril(a) + np.tril(a + np.eye(40), -1).T + np.eye(40)),
    ]:
        assert_contract(
            whole, tcsolve.solve(spread(a + np.eye(40)), b, True, assume_a=assume_a, device=device), b
        )
    hermitian = geometric(40, 30, hermitian=True).astype("f")
    x, report = tcsolve.solve_with_report(
        spread(hermitian), b.real.astype("f"), precision="fp16", device=device
    )
    assert (report.method, x.dtype) == ("cholesky", "f")
    assert_contract(hermitian, x, b.real.astype("f"))
    with pytest.warns(tcsolve.ScalingWarning):
        tcsolve.solve(spread(a * np.geomspace(1, 1e30, 40)), b, precision=LADDER, device=device)


def verdicts(comm, device):
    """What one process warns of or refuses, a grid does too."""

    def spread(a):
        return mpi.distribute(a, comm, grids(comm)[len(grids(comm)) // 2], 8)

    for precision in ("auto", LADDER):
        options = {"precision": precision, "device": device}
        with pytest.warns(tcsolve.ScalingWarning, match="full rank 2 only once"):
            tcsolve.lstsq(spread(np.array([[1, 1e-17], [2, -1e-17], [3, 2e-17]])), [1.1, 1.9, 3.2], **options)

        a = (1e8 * (normal(100, 100) + 30 * np.eye(100))).astype("f")
        b = (normal(100, 50) * np.where(np.arange(50) == 17, 1e-38, 1)).astype("f")
        with pytest.warns(scipy.linalg.LinAlgWarning, match="range"):
            report = tcsolve.solve_with_report(spread(a), b * (np.arange(50, dtype="f") > 0), **options)[1]
        assert (report.converged, report.backward_errors[0]) == (False, 0)
        assert not np.isnan(report.forward_errors).any()

        a = tcsolve.gallery.pivot_growth(90)
        report = tcsolve.solve_with_report(spread(a), a @ np.ones(90), **options)[1]
        assert report.converged and 0.9 < report.rcond * 90 < 4

        v = normal(40) / np.linalg.norm(normal(40))
        with pytest.raises(tcsolve.NotPositiveDefiniteError):
            tcsolve.factorize(spread(np.eye(40) - (1 + 1e-9) * np.outer(v, v)), assume_a="pos", **options)


def constructors(comm, device):
    names = ["c.npy", "f.npy", *["a.h5"] * bool(find_spec("h5py"))]
    a, grid = normal(23, 17), grids(comm)[len(grids(comm)) // 2]
    rows, columns = (
        np.arange(n) // 3 % ranks == mine
        for n, ranks, mine in zip(a.shape, grid, divmod(comm.rank, grid[1]), strict=True)
    )
    share = a[rows][:, columns]
    with tempfile.TemporaryDirectory() as own:
        folder = Path(comm.bcast(own))
        if comm.rank == 0:
            np.save(folder / "c.npy", a)
            np.save(folder / "f.npy", np.asfortranarray(a).astype(">f8"))
            if "a.h5" in names:
                import h5py

                with h5py.File(folder / "a.h5", "w") as file:
                    file["group/a"], file["b"] = a, a[0]
        comm.barrier()
        made = [mpi.load(folder / name, comm, grid, 3) for name in names]
        with pytest.raises(FileNotFoundError):
            mpi.load(folder / "missing.npy", comm)
    last = comm.size - 1
    made += [
        mpi.distribute(a if comm.rank == last else None, comm, grid, 3, root=last),
        mpi.from_function(lambda i, j: a[i[:, None], j], a.shape, comm, grid=grid, block=3),
        mpi.from_local(np.asfortranarray(share), a.shape, comm, grid, 3),
    ]
    for matrix in made:
        assert (matrix.shape, matrix.grid, matrix.block) == (a.shape, grid, 3)
        assert np.array_equal(matrix.local, share)
    assert relative_error(tcsolve.lstsq(made[-1], a[:, 0], device=device)[0], np.eye(17)[0]) < 1e-14


def failures(comm, device):
    a, b, last = normal(24, 24), normal(24), comm.size - 1
    good = mpi.distribute(a, comm, block=2)
    is_last, at_last = comm.rank == last, f"rank {last}" if last else ""

    class Unpicklable(KeyError):
        pass

    def fails(rows, columns):
        if is_last:
            raise Unpicklable("no such tile")
        return a[rows[:, None], columns]

    def solve(matrix, side=b, call=tcsolve.solve, **options):
        return call(mpi.distribute(matrix, comm, block=2), side, device=device, **options)

    column = np.arange(24) == 2 * last
    calls = [
        (lambda: solve(np.where(column, np.nan, a)), ValueError, f"{at_last}.*NaN"),
        (lambda: solve(a * ~column, precision=LADDER), tcsolve.SingularMatrixError, f"singular.*{at_last}"),
        (lambda: solve(a + a.T + 6 * np.eye(24), assume_a="pos"), tcsolve.NotPositiveDefiniteError, "pivot"),
        (lambda: solve(geometric(24, 1e9), precision="fp16", maxiter=5), tcsolve.ConvergenceError, "after 5"),
        (lambda: mpi.from_function(fails, (24, 24), comm, block=2), KeyError, f"{at_last}.*no such tile"),
        (lambda: solve(a, precision="fp17" if is_last else "fp16"), ValueError, f"{at_last}.*fp17"),
        (lambda: mpi.from_local(a[:1], (24, 24), comm, (1, comm.size), 2), ValueError, "share"),
        (lambda: mpi.distribute(a, comm, grid=(5, 5)), ValueError, "does not match"),
    ]
    if last:
        calls += [
            (lambda: solve(a, b + is_last), ValueError, f"disagree on b.*{at_last}"),
            (lambda: solve(a, maxiter=50 + is_last), ValueError, f"disagree on maxiter.*{at_last}"),
            (lambda: solve(a, transposed=is_last), ValueError, "disagree on trans"),
            (lambda: mpi.distribute(a, comm, block=2 + is_last), ValueError, "disagree on block"),
            (
                lambda: solve(a[:, [0, 1, 1]], call=tcsolve.lstsq),
                tcsolve.SingularMatrixError,
                "rank deficient",
            ),
        ]
    for call, error, words in calls:
        with pytest.raises(error, match=words):
            call()
        assert_contract(a, tcsolve.solve(good, b, device=device), b)


def failures_everywhere(comm, device):
    """Let one rank run out of memory at its first allocation, then at its third, and so on to the end."""
    a, b, allocate = normal(20, 20), normal(20), np.empty
    for grid in grids(comm)[:2]:
        matrix = mpi.distribute(a, comm, grid, 4)
        for fatal in itertools.count(0, 3):
            calls, victim = itertools.count(), fatal % comm.size

            def empty(*args, calls=calls, fatal=fatal if comm.rank == victim else -1, **kwargs):
                if next(calls) == fatal:
                    raise MemoryError("no room")
                return allocate(*args, **kwargs)

            try:
                with mock.patch("numpy.empty", empty):
                    x = tcsolve.solve(matrix, b, precision="fp16", device=device)
            except MemoryError as error:
                assert str(error) == f"on rank {victim}: no room"
            else:
                break
        assert fatal > 30
        assert_contract(a, x, b)


def a_broken_library(comm, device):
    """One rank's MPI fails inside an exchange that the others have entered."""
    matrix = mpi.distribute(normal(20, 20), comm, block=4)
    if comm.rank == 1:
        mock.patch("tcsolve.mpi.guard.votes._LIBRARY_FAILURE_SECONDS", 0.5).start()
        mock.patch(
            "tcsolve.mpi.transports.Transport.allreduce_sum", side_effect=load_mpi().Exception(1)
        ).start()
    tcsolve.solve(matrix, np.ones(20), device=device)


def part_of_the_world(comm, device):
    part = comm.Split(comm.rank % 2, -comm.rank)
    a, b = normal(30, 30, seed=comm.rank % 2), normal(30)
    assert_contract(a, tcsolve.solve(mpi.distribute(a, part, block=4), b, precision="fp16", device=device), b)
    part.Free()


def public_matrices(comm, device):
    ladder = "fp16", "fp16x3", "fp64"
    for row in (row for row in collection("nonsingular") if row["spd"] == "yes"):
        a = read_matrix(row["name"])
        solver = tcsolve.factorize(
            mpi.distribute(a, comm, (2, 2)), assume_a="pos", precision=ladder, device=device
        )
        x = solver.solve(b := normal(len(a)))
        if comm.rank == 0:
            assert_contract(a, x, b)
        assert "fp16" in repr(solver) or row["name"] == "plat362"
    for row in collection("lstsq"):
        a, b = read_matrix(row["name"]), read_matrix(row["name"] + "_b")
        x = tcsolve.lstsq(mpi.distribute(a, comm, (2, 2)), b, precision=ladder[:2], device=device)[0]
        if comm.rank == 0:
            assert np.linalg.norm(b - a @ x) <= np.linalg.norm(b - a @ scipy.linalg.lstsq(a, b)[0]) * (
                1 + 1e-11
            )


def gpu_arrays(comm, device):
    import cupy

    a, b = normal(40, 40, dtype=complex), normal(40)
    made = mpi.from_function(lambda i, j: cupy.asarray(a[i[:, None], j]), a.shape, comm, complex, block=16)
    for matrix in (made, mpi.distribute(cupy.asarray(a), comm, grids(comm)[1], 8)):
        x = tcsolve.solve(matrix, b, precision="fp16", residual="extended")
        assert x.device.id == matrix.local.device.id == comm.rank % cupy.cuda.runtime.getDeviceCount()
        assert_contract(a, same_everywhere(comm, x), b)
    with cupy.cuda.Device(0):
        assert_contract(np.triu(a) + np.triu(a, 1).T, tcsolve.solve(matrix, b, assume_a="sym"), b)


def through_cuda_aware_mpi(comm, device):
    import gpusim

    with mock.patch("tcsolve.mpi.transports.is_cuda_aware", lambda: True):
        factorizations(gpusim.cuda_aware(comm), device)


def main(scenarios, device, *names):
    warnings.simplefilter("error")
    world = load_mpi().COMM_WORLD
    for name in names:
        scenarios[name](world, device)
        world.barrier()
        if world.rank == 0:
            print(name, flush=True)


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
