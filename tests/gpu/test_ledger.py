"""The work that a solve asks of a GPU, as the simulator counts it."""

import gc
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from support import assert_contract, geometric, normal

import tcsolve
from tcsolve.device import gpu
from tcsolve.driver.strategy import choose_blocking
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, UnpivotedLU
from tcsolve.factors.method import PhaseTimer
from tcsolve.factors.qr import QR
from tcsolve.matrix.dense import Matrix
from tcsolve.options import Settings
from tcsolve.precision import FP16, FP16X3, PRECISIONS
from tcsolve.refinement.systems import System

gpusim = pytest.importorskip("gpusim")
pytestmark = pytest.mark.gpu


def count_applications(monkeypatch):
    counted, precondition = [], System.precondition
    monkeypatch.setattr(System, "precondition", lambda *_: counted.append(1) or precondition(*_))
    return counted


def test_a_solve_of_order_4096(cupy, monkeypatch):
    n = 4096
    a, b = normal(n, n) + 90 * np.eye(n)[::-1], normal(n)
    there = cupy.asarray(a)
    with gpusim.ledger() as whole:
        b = cupy.asarray(b)
        with gpusim.ledger() as factoring:
            solver = tcsolve.factorize(there, overwrite_a=True, precision="fp16")
        solver.solve(b)
    counted = count_applications(monkeypatch)
    with gpusim.ledger() as reuse:
        x = solver.solve(b)
    assert_contract(a, x, b)
    assert factoring.flops["fp16"] >= 0.85 * 2 / 3 * n**3
    assert factoring.host_syncs <= 8
    assert whole.peak_bytes < 9 * n * n
    assert whole.device_to_host < 100 * n
    applications = len(counted)
    assert reuse.host_syncs <= 1.5 * applications
    assert reuse.launches <= 20 * applications
    assert reuse.kernel_bytes + reuse.library_bytes <= 15 * n * n * applications


@pytest.mark.parametrize("name", ["fp16", "fp16x3"])
def test_few_launches_at_order_4096(name):
    assert dry_factors(LU, PRECISIONS[name], 4096).launches <= 320  # reading and scaling A take 30 more


@pytest.mark.slow
def test_a_gaussian_matrix_of_order_4096_in_fp16(cupy, monkeypatch):
    n = 4096
    a, b = normal(n, n), normal(n)
    there, counted = cupy.asarray(a), count_applications(monkeypatch)
    with gpusim.ledger() as factoring:
        solver = tcsolve.factorize(there, overwrite_a=True, precision="fp16")
    with gpusim.ledger() as solving:
        assert_contract(a, solver.solve(b), b)
    assert factoring.launches <= 350
    assert len(counted) <= 20
    assert solving.kernel_bytes + solving.library_bytes <= 12 * n * n * len(counted)


@pytest.mark.slow
def test_a_host_matrix_on_a_device_of_nine_bytes_an_entry():
    code = """import numpy as np, tcsolve
a, b = tcsolve.gallery.dominant(4096, device="cpu"), np.ones(4096)
x, report = tcsolve.solve_with_report(a, b, precision="fp16")
print(report.device, (abs(b - a @ x) <= 2.0**-47 * (abs(a) @ abs(x) + b)).all())"""
    environment = os.environ | {"GPUSIM_MEMORY": str(9 * 4096**2 / 2**30)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["cuda:0", "True"], result.stderr


def dry_factors(method, precision, n, **settings):
    """Return the ledger of a factorization with the defaults, from the work matrix to usable factors."""
    device = gpu()
    if device.reclaim(sys.maxsize) < 4.7 * n * n:
        pytest.skip("needs GPUSIM_MEMORY=12 or more")
    with gpusim.ledger(dry=True) as ledger:
        work = Matrix.single(device.empty((n, n), np.float32, 64), device)
        profile = replace(device.profile, **settings)
        chosen = choose_blocking(method, work, precision, Settings(), profile, may_compact=False)
        work = Matrix.single(work.local, device, chosen.blocking.block)
        given = Mock(return_value=work)
        chosen.factor(Mock(matrix=work, take_draft=given, rounded=given), PhaseTimer())
    del work, given
    gc.collect()  # a mock is a cycle
    device.xp.get_default_memory_pool().free_all_blocks()
    return ledger


@pytest.mark.parametrize("method", [LU, UnpivotedLU, Cholesky])
@pytest.mark.parametrize(("n", "most"), [(4096, 500), (32768, 3000)])
def test_few_calls_and_few_flops_in_fp32(method, n, most):
    ledger = dry_factors(method, FP16X3, n)
    assert ledger.host_calls <= most - 50  # reading and scaling A take the rest
    assert not any("getrf" in name or "trsm" in name for name in ledger.calls)
    assert ledger.flops["fp32"] < 0.05 * 2 / 3 * n**3


def test_the_vendors_leaf_is_an_alternative_and_serves_fp64():
    assert dry_factors(LU, FP16X3, 4096, own_leaf=False).calls["cusolverDnSgetrf"] == 32
    with gpusim.ledger() as ledger:
        tcsolve.factorize(normal(70, 70), precision="fp64", leaf=16, device="cuda")
    assert not any("play_" in name or "invert" in name for name in ledger.calls)


@pytest.mark.parametrize(("shift", "dtype"), [(0, float), (600, float), (0, complex)])
def test_a_reused_solver_takes_few_calls_for_each_application(cupy, monkeypatch, shift, dtype):
    """The count is the same at any order, since one launch applies the factors."""
    a, b = normal(300, 300, dtype=dtype) + shift * np.eye(300), cupy.asarray(normal(300, dtype=dtype))
    solver = tcsolve.factorize(cupy.asarray(a), precision="fp16x3")
    for _ in range(3):
        solver.solve(b)
    counted = count_applications(monkeypatch)
    with gpusim.ledger() as ledger:
        x = solver.solve(b)
    assert_contract(a, x, b)
    assert ledger.host_calls <= 20 * len(counted)


@pytest.mark.parametrize(("method", "flops"), [(LU, 2 / 3), (Cholesky, 1 / 3)])
def test_the_driver_at_order_32768(method, flops):
    n = 32768
    ledger = dry_factors(method, FP16, n, lookahead=True)
    assert 0.98 <= ledger.flops["fp16"] / (flops * n**3) <= 1.1
    assert (ledger.launches < 3000, ledger.peak_bytes < 5.5 * n * n) == (True, True)
    assert ledger.host_syncs <= 16 * (method is LU)  # for the peaks of each block
    assert len({stream for name, stream, _ in ledger.log if "GemmEx" in name}) == 2  # look-ahead


@pytest.mark.parametrize(("method", "own"), [(LU, True), (LU, False), (Cholesky, True), (QR, False)])
def test_no_library_call_spans_2_to_the_31_at_order_49152(method, own):
    ledger = dry_factors(method, FP16, 49152, block=1024, lookahead=False, own_leaf=own)
    assert any("GemmEx" in name for name in ledger.spans)
    assert 2**30 < max(ledger.spans.values()) < 2**31


@pytest.mark.parametrize("n", [257, pytest.param(1001, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "dtype"), [("fp16", float), ("tf32", float), ("fp16x3", complex)])
def test_products_are_aligned(cupy, monkeypatch, n, name, dtype):
    monkeypatch.setattr(gpu(), "profile", replace(gpu().profile, block=256))
    general, positive = normal(n, n, dtype=dtype), geometric(n, 10, dtype=dtype, hermitian=True)
    for a in (general, positive, general[:, : n // 2 + 1]):
        with gpusim.ledger() as ledger:
            tcsolve.factorize(cupy.asarray(a), precision=name)
        assert {format for format in ledger.flops if format != "fp32"} == {name[:4]}


@pytest.mark.parametrize(("shift", "searched"), [(1.0, False), (0.9, True)])
def test_dominance_spares_the_pivot_search(cupy, shift, searched):
    a, b = normal(200, 200), normal(200)
    np.fill_diagonal(a, 0)
    np.fill_diagonal(a, shift * abs(a).sum(axis=1))
    with gpusim.ledger() as ledger:
        assert_contract(a, tcsolve.solve(cupy.asarray(a), b, precision="fp16"), b)
    assert any("swap_rows" in name for name in ledger.calls) == searched


def test_structures_and_batches_take_the_cheap_route(cupy):
    a = normal(300, 300) / 30 + np.eye(300)
    for structured in (np.diag(a.diagonal()), np.triu(a), np.triu(np.tril(a, 2), -3)):
        there = cupy.asarray(structured)
        with gpusim.ledger() as ledger:
            tcsolve.solve(there, a[0])
        assert sum(ledger.flops.values()) < 20 * a.size
        assert ledger.device_to_host < a.nbytes / 10
    with gpusim.ledger() as ledger:
        tcsolve.solve(cupy.asarray(normal(500, 4, 4)), a[0, :4])
    assert ledger.calls["cublasDgetrfBatched"] <= 3 < ledger.launches < 200
