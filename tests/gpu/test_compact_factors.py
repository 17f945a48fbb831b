"""Factors that exist only in FP16."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from support import LADDER, Tabulated, assert_contract, geometric, normal, omega

import tcsolve
from tcsolve.device import gpu
from tcsolve.driver.capacity import survey
from tcsolve.factors.crout import CompactFactors

pytestmark = pytest.mark.gpu


def is_compact(solver):
    return isinstance(solver._factorization.factors, CompactFactors)


@pytest.fixture
def formula(cupy):
    return lambda a: tcsolve.from_function(Tabulated(a, cupy), a.shape)


def make(kind, n, dtype):
    if kind == "definite":
        return geometric(n, 100, dtype=dtype, hermitian=True)
    return normal(n, n, dtype=dtype) + 2 * n * np.eye(n) * (kind == "dominant")


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("kind", ["gaussian", "dominant", "definite"])
@pytest.mark.parametrize(("n", "blocks"), [(30, 1), (389, 4), (321, 32)])
def test_they_are_as_good_as_those_of_a_work_matrix(cupy, formula, monkeypatch, dtype, kind, n, blocks):
    monkeypatch.setattr("tcsolve.driver.strategy._COMPACT_BLOCKS", blocks)
    monkeypatch.setattr("tcsolve.factors.crout._DEPTH", 160)
    a, b = make(kind, n, dtype), normal(n, dtype=dtype)
    ours, theirs = (tcsolve.factorize(m, precision="fp16", leaf=32) for m in (formula(a), cupy.asarray(a)))
    assert is_compact(ours) and not is_compact(theirs)
    for trans, matrix in ("N", a), ("C", a.conj().T):
        unrefined = [omega(matrix, each.solve(b, trans, refine="none"), b) for each in (ours, theirs)]
        assert unrefined[0] <= 3 * unrefined[1]
    assert_contract(a, ours.solve(b), b)
    if kind != "gaussian":
        assert ours.slogdet(atol=0.1) == pytest.approx(np.linalg.slogdet(a), abs=0.1) and is_compact(ours)


def test_the_sign_of_their_determinant_counts_the_swaps(formula):
    a = make("dominant", 66, complex)[::-1]
    solver = tcsolve.factorize(formula(a), precision="fp16", leaf=32)
    assert solver.slogdet(atol=0.1) == pytest.approx(np.linalg.slogdet(a), abs=0.1) and is_compact(solver)


def test_many_columns(formula):
    a, b = make("dominant", 200, float), normal(200, 11)
    solver = tcsolve.factorize(formula(a), precision="fp16", leaf=32)
    assert_contract(a, solver.solve(b), b)
    assert is_compact(solver)


N = 1024


@pytest.mark.parametrize(
    ("order", "dtype", "assume_a"), [("C", float, "gen"), ("F", complex, "gen"), ("C", complex, "pos")]
)
def test_a_host_matrix_takes_them_when_nothing_else_fits(limit, caplog, tmp_path, order, dtype, assume_a):
    a = np.asarray(make("definite" if assume_a == "pos" else "gaussian", N, dtype), order=order)
    b, scale = normal(N, dtype=dtype), a.itemsize // 8
    written = np.triu(a) if assume_a == "pos" else a
    limit(7 * scale * N * N)
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        solver = tcsolve.factorize(written, assume_a=assume_a, device="cuda", leaf=32)
    assert_contract(a, solver.solve(b), b)
    assert is_compact(solver) and "streamed" in caplog.text
    solver.save(tmp_path / "solver.tcs")
    solver.close()
    assert_contract(a, tcsolve.load(tmp_path / "solver.tcs").solve(b), b)


def test_a_matrix_on_the_gpu_takes_them_too(cupy, limit):
    a, b = make("gaussian", N, float), normal(N)
    there = cupy.asarray(a)
    limit(7 * N * N)
    solver = tcsolve.factorize(there, overwrite_a=True, leaf=32)
    assert_contract(a, solver.solve(b), b)
    assert is_compact(solver)


def test_the_error_gives_the_memory_that_better_factors_need(formula, limit):
    a = formula(geometric(N, 1e8))
    limit(11 * N * N)
    with pytest.raises(
        MemoryError, match=r"(?s)factors of a 1024 x 1024 matrix need .* GiB.*not good enough"
    ):
        tcsolve.solve(a, normal(N), leaf=32, maxiter=12)


def test_a_climb_that_does_not_fit_keeps_the_factors(formula, limit):
    a, b = make("gaussian", N, float), normal(N)
    there = formula(a)
    limit(11 * N * N)
    solver = tcsolve.factorize(there, leaf=32)
    for call in solver.slogdet, lambda: solver.solve(b, maxiter=2):
        with pytest.raises(MemoryError, match=r"factors of a 1024 x 1024 matrix need .* GiB"):
            call()
        assert is_compact(solver)
    assert omega(a, solver.solve(b, tol=1e-5), b) <= 1e-5


def test_pivots_from_afar_need_a_work_matrix(cupy, formula, limit):
    a, b = normal(N, N) * 1e-6 + np.eye(N)[::-1], normal(N)
    there = formula(a)
    solver = tcsolve.factorize(there, precision="fp16")
    assert_contract(a, solver.solve(b), b)
    assert not is_compact(solver)
    solver.close()
    cupy.get_default_memory_pool().free_all_blocks()
    limit(11 * N * N)
    with pytest.raises(MemoryError, match=r"(?s)need .* GiB.*a search of all rows"):
        tcsolve.solve(there, b, leaf=32)


def test_an_indefinite_formula_goes_on_to_lu(formula):
    a, b = normal(200, 200), normal(200)
    a = a + a.T + np.diag(abs(2 * a.diagonal()) + 1)
    x, report = tcsolve.solve_with_report(formula(a), b, precision=LADDER, leaf=32)
    assert_contract(a, x, b)
    assert [attempt.method for attempt in report.attempts[:2]] == ["cholesky", "lu"]


def test_the_largest_order_of_a_formula(monkeypatch):
    monkeypatch.setattr(gpu(), "reclaim", lambda wanted: 79_000_000_000)
    assert 185_000 <= next(each for each in survey() if each.name == gpu().name).largest_formula < 198_000


# ---- Memory, as the simulator counts it


def banded_formula(i, j):
    return 1 / (1 + (i[:, None] - j - 0.25) ** 2) + 3 * (i[:, None] == j)


@pytest.mark.slow
def test_the_peak_at_order_4096(cupy):
    gpusim, n = pytest.importorskip("gpusim"), 4096
    a, b = tcsolve.from_function(banded_formula, (n, n)), normal(n)
    with gpusim.ledger() as ledger:
        x = tcsolve.solve(a, b, precision="fp16")
    assert ledger.peak_bytes <= 2.6 * n * n and ledger.device_to_host <= 0.1 * n * n
    assert abs(banded_formula(np.arange(n), np.arange(n)) @ x - b).max() <= 1e-14


@pytest.mark.slow
@pytest.mark.parametrize(("n", "memory"), [(185_000, 80e9), (130_000, 40e9)])
def test_a_dry_trace_of_the_largest_orders(n, memory):
    pytest.importorskip("gpusim")
    environment = os.environ | {"GPUSIM_MEMORY": str(memory / 2**30), "GPUSIM_DEVICES": "1"}
    run = subprocess.run([sys.executable, __file__, str(n)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 2 * n * n <= int(run.stdout) <= memory - 2**30


def trace(n):
    """Print the peak of the factors that "auto" takes, and of an iteration with them."""
    import gpusim

    def feed(call, data):
        """Make every figure a small positive number, and the diagonal too small to dominate."""
        sites = {code.co_name for code in call.stack}
        if not sites & {"_form", "fetch_peaks"}:
            data.fill(0x3E if "read_edges" in sites else 0x3F)

    gpu()
    a = tcsolve.from_function(banded_formula, (n, n))
    with gpusim.ledger(dry=True, reads=feed) as ledger:
        solver = tcsolve.factorize(a, assume_a="gen")
        system = solver._factorization.system
        basis = system.xp.empty((200, 2, n))
        system.multiply(system.precondition(basis[0]))
    assert is_compact(solver)
    print(ledger.peak_bytes)


if __name__ == "__main__":
    trace(int(sys.argv[1]))
