"""Panels that are spread over a process column: `panel_scenarios.py DEVICE SCENARIO...`."""

import itertools
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from scenarios import grids, main, same_everywhere
from support import assert_contract, collection, geometric, normal, read_matrix

import tcsolve
from tcsolve import mpi
from tcsolve.factors import lu
from tcsolve.matrix.triangular import Triangle
from tcsolve.mpi.grid import Grid

LADDER = "fp16", "fp16x3", "fp64"


def tall_grids(comm):
    return {4: [(4, 1), (2, 2)], 6: [(3, 2)]}.get(comm.size, [(comm.size, 1)])


def hard_matrices(n):
    """In each of these, some rank's rows of a panel hold no good pivots."""
    i, c = np.arange(1, n + 1), normal(n // 2, n // 2)
    return {
        "sines": np.sin(np.outer(i, i) * np.pi / (n + 1)),
        "fourier": np.exp(2j * np.pi * np.outer(i - 1, i - 1) / n),
        "shuffled": (normal(n, n) + n * np.eye(n))[np.argsort(normal(n))],
        "reversed": np.eye(n)[::-1] + np.eye(n, k=1) / 1000,
        "saddle point": np.block([[np.zeros_like(c), c.T], [c, np.eye(n // 2)]]),
    }


@contextmanager
def searches():
    """Count the panels whose pivots were searched for locally, and by tournament."""
    with (
        mock.patch.object(lu, "search_locally", wraps=lu.search_locally) as local,
        mock.patch.object(lu, "play_tournament", wraps=lu.play_tournament) as tournament,
    ):
        yield local, tournament


def assert_as_on_one_process(comm, a, grid, block, device, name):
    """One process factors A or its adjoint, by the order in memory. Either may take fewer applications."""
    b = normal(len(a))
    options = {"precision": LADDER, "device": device}
    x, report = tcsolve.solve_with_report(mpi.distribute(a, comm, grid, block), b, **options)
    same_everywhere(comm, x)
    if comm.rank == 0:
        assert_contract(a, x, b)
        alone = [tcsolve.solve_with_report(np.array(a, order=order), b, **options)[1] for order in "CF"]
        assert report.precision == alone[0].precision, (name, grid)
        most = max(each.attempts[-1].iterations for each in alone) + 2
        assert report.attempts[-1].iterations <= most, (name, grid, report, alone)


def hard_pivots(comm, device):
    for grid, (name, a) in itertools.product(tall_grids(comm), hard_matrices(256).items()):
        with searches() as (local, tournament):
            assert_as_on_one_process(comm, a, grid, 16, device, name)
        assert local.call_count + tournament.call_count > 16, name  # so a local search has failed


def compounding_multipliers(comm, device):
    """In a periodic band every local search passes, and yet the entries would grow exponentially."""
    n, b = 384, normal(384, dtype="f")
    for factor in (1.5, 2.5):
        a = (np.eye(n) - factor * np.roll(np.eye(n), 16, axis=0)).astype("f")
        x = tcsolve.solve(mpi.distribute(a, comm, (2, comm.size // 2), 16), b, refine="none", device=device)
        assert abs(b - a @ x).max() < 1e-5
        assert_as_on_one_process(comm, a.astype(float), (2, comm.size // 2), 16, device, factor)


def easy_pivots(comm, device):
    """Most local searches in a Gaussian matrix pass, and FP64 always plays the tournament."""
    n, grid = 512, (2, comm.size // 2)
    a, b = mpi.distribute(normal(n, n), comm, grid, 8), normal(n)
    with searches() as (local, tournament):
        assert_contract(normal(n, n), tcsolve.solve(a, b, precision="fp32", device=device), b)
    assert local.call_count == 60 and 4 <= tournament.call_count < 16
    with searches() as (local, tournament):
        assert_contract(normal(n, n), tcsolve.solve(a, b, precision="fp64", device=device), b)
    assert (local.call_count, tournament.call_count) == (0, 64)


def no_pivots(comm, device):
    """A GPU spares a diagonally dominant matrix the search."""
    for dtype, grid in zip((float, complex), tall_grids(comm), strict=True):
        a, b = normal(70, 70, dtype=dtype) + 200 * np.eye(70), normal(70)
        with searches() as (local, tournament):
            assert_contract(
                a, tcsolve.solve(mpi.distribute(a, comm, grid, 8), b, precision="fp16", device=device), b
            )
        assert (local.call_count, tournament.call_count) == (0, 0)


def windows(comm, device):
    """On GPUs a local search takes its pivots from windows, on one row of ranks too, and is checked."""
    n, b = 640, normal(640)
    for grid, dtype in zip([(1, comm.size), (2, comm.size // 2)], (complex, float), strict=True):
        gaussian = normal(n, n, dtype=dtype)
        for a, passes in (gaussian, True), ((gaussian + 2 * n * np.eye(n))[::-1], False):
            with (
                searches() as (local, _),
                mock.patch.object(lu, "factor_window", wraps=lu.factor_window) as window,
            ):
                x = tcsolve.solve(
                    mpi.distribute(a, comm, grid, 64), b, precision="fp16", device=device, leaf=32
                )
            assert_contract(a, same_everywhere(comm, x), b)
            # Three misses in a row end the searches. Each search has two leaves.
            assert (local.call_count > 3) == passes and comm.allreduce(
                window.call_count
            ) == 2 * local.call_count


def public_pivots(comm, device):
    """Those that one process solves from FP16 factors, up to order 500."""
    for row in collection("nonsingular"):
        if int(row["rows"]) <= 500 and float(row["cond2_equilibrated"]) < 1e5 and float(row["cond2"]) < 1e15:
            for grid in tall_grids(comm):
                assert_as_on_one_process(comm, read_matrix(row["name"]), grid, None, device, row["name"])


def nothing_is_gathered(comm, device):
    """No rank factors more than its own rows of a panel, or two ranks' winners."""
    n, block = 256, 8
    cases = [
        (normal(n, n), "fp16"),
        (normal(n, n), "fp64"),
        (geometric(n, 9, dtype=complex, hermitian=True), "fp32"),
    ]
    for a, precision in cases:
        spread, post, sizes = mpi.distribute(a, comm, (comm.size, 1), block), Grid.post, [0]

        def watched(self, exchange, sizes=sizes, post=post):
            sizes.append(sum(len(array) for _, array in exchange.receives if array.shape[1:] == (block,)))
            post(self, exchange)

        with mock.patch.object(Grid, "post", watched):
            tcsolve.factorize(spread, precision=precision, device=device)
        assert max(sizes) <= block


def a_failure_in_a_substitution(comm, device):
    """Ranks pass pieces there without a vote, so one that fails has to go on passing them."""
    a, b, divide = normal(48, 48), normal(48), Triangle._divide
    for grid, fatal in itertools.product(grids(comm), (0, 3)):
        solver, calls = tcsolve.factorize(mpi.distribute(a, comm, grid, 4), device=device), itertools.count()

        def fails(*arguments, calls=calls, fatal=fatal):
            if comm.rank == 0 and next(calls) == fatal:
                raise MemoryError("no room")
            divide(*arguments)

        with (
            mock.patch.object(Triangle, "_divide", fails),
            pytest.raises(MemoryError, match="rank 0: no room"),
        ):
            solver.solve(b)
        assert_contract(a, same_everywhere(comm, solver.solve(b)), b)


def sent_bytes(comm, device):
    import cupy  # noqa: F401  the ledger reads its memory pool
    import gpusim

    n = 1024
    a = mpi.distribute(normal(n, n), comm, (2, 2), 32)
    with gpusim.ledger() as ledger:
        solver = tcsolve.factorize(a, precision="fp16", device=device)
    assert "fp16 lu on cuda" in repr(solver)
    assert 2 * n**2 < comm.allreduce(ledger.sent_bytes) < 3.5 * n**2


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
