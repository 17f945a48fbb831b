"""Threads that share a solver, or the result of `lu_factor`."""

import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import LADDER, assert_contract, geometric, host, normal, omega

import tcsolve

pytestmark = pytest.mark.usefixtures("either_solver")


class Turnstile:
    """Stands for a solver's lock, and lets `intrude` go first each time that the lock is taken afresh."""

    def __init__(self, intrude=lambda: None):
        self.depth, self._intrude = 0, intrude

    def __enter__(self):
        self.depth += 1
        if self.depth == 1:
            self._intrude()

    def __exit__(self, *exception):
        self.depth -= 1


def test_threads_share_a_solver_while_it_climbs(put):
    a = geometric(80, 1e9)
    solver, sides = tcsolve.factorize(put(a), precision=LADDER), [normal(80, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for x, b in zip(pool.map(solver.solve, sides), sides, strict=True):
            assert_contract(a, x, b)


@pytest.mark.parametrize("order", ["dD", "Dd", "fd"])
def test_a_call_sees_one_matrix_though_an_update_wins_every_race(put, order):
    matrices = {np.dtype(char): normal(12, 12, dtype=char) for char in order}
    successors, b = itertools.cycle(matrices.values()), normal(12, dtype="f")
    solver = tcsolve.factorize(put(next(successors)))
    solver._lock = Turnstile(lambda: solver.update(put(next(successors))))
    for solve in [
        solver.solve,
        lambda b: solver.solve_with_report(b)[0],
        partial(tcsolve.lu_solve, solver),
    ] * 2:
        x = solve(b)
        assert x.dtype == solver.dtype
        assert_contract(matrices[solver.dtype], x, b)


def test_what_an_update_changes_is_read_under_the_lock(put, tmp_path):
    a, b = normal(12, 12), normal(12)
    solver, lock, unlocked = tcsolve.factorize(put(a)), Turnstile(), set()
    changing = set(vars(solver)) - {"shape", "_comm", "_may_borrow", "_lock", "_name"}

    class Watched(tcsolve.Solver):
        def __getattribute__(self, name):
            if name in changing and not lock.depth:
                unlocked.add(name)
            return super().__getattribute__(name)

    solver._lock, solver.__class__ = lock, Watched
    with solver:
        for options in {}, {}, {"refine": "none"}, {"x0": b}, {"tol": 1e-6}:
            assert omega(a, solver.solve(b, **options), b) < 1e-6
        assert omega(a, solver.aspreconditioner() @ put(b), b) < 1e-2
        solver.update(put(1j * a))
        assert solver.slogdet().logabsdet == pytest.approx(np.linalg.slogdet(a)[1])
        solver.save(tmp_path / "a.tcs")
        assert solver.__getstate__()[0] and solver.nbytes and "complex" in repr(solver)
    assert not unlocked


@pytest.mark.parametrize("width", [200, 3], ids=["dense", "banded"])
def test_threads_share_small_factors(width):
    a, b = np.triu(np.tril(normal(200, 200), width), -width), normal(200, 8)
    factors, start = pickle.loads(pickle.dumps(tcsolve.lu_factor(a))), threading.Barrier(4)
    assert_contract(a, expected := tcsolve.lu_solve(factors, b), b)

    def count_wrong(_):
        start.wait()
        return sum(not np.array_equal(tcsolve.lu_solve(factors, b), expected) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_wrong, range(4))) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda:0"])
def test_calls_on_different_streams_take_turns(cupy, dear_factors):
    a, b = geometric(60, 10), normal(60)
    fresh_stream = partial(cupy.cuda.Stream, non_blocking=True)
    with (first := fresh_stream()):
        solver = tcsolve.factorize(cupy.asarray(a), precision="fp16")
    with fresh_stream():
        solver.update(cupy.asarray(a * 1.0001))
    with (second := fresh_stream()):
        x = solver.solve(b)
        rough = solver.aspreconditioner() @ cupy.asarray(b)
    solver.close()
    with first:  # the factors' memory is handed out again
        assert not any(host(array).any() for array in [cupy.zeros(60 * k) for k in (64, 60, 32, 1, 1, 1, 1)])
    with second:
        assert_contract(a * 1.0001, x, b)
        assert omega(a, rough, b) < 1e-2


def test_a_lazy_operand_is_evaluated_outside_the_lock():
    solver = tcsolve.factorize(2 * np.eye(3))
    solver._lock = lock = Turnstile()

    class Lazy:
        def __array__(self, dtype=None, copy=None):
            assert lock.depth == 0  # or a thread that computes this array could not use the solver
            return 4 * np.eye(3)

    assert np.array_equal(solver.solve(Lazy(), x0=Lazy()), 2 * np.eye(3))
    solver.update(Lazy())
    assert np.array_equal(solver.solve(Lazy()), np.eye(3))
