"""Wide blocks, room for the panel, INT8, and one product or three: none may change an answer."""

import gc
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import scipy.linalg
from support import assert_contract, geometric, host, normal

import tcsolve
from tcsolve.device import CPU, gpu
from tcsolve.device.profile import TABLE
from tcsolve.driver import planner
from tcsolve.factors.trial import measure_weight

pytestmark = pytest.mark.gpu


@pytest.fixture
def tune(monkeypatch):
    return lambda **settings: monkeypatch.setattr(gpu(), "profile", replace(gpu().profile, **settings))


def matrices(dtype):
    general = geometric(70, 10, dtype=dtype)
    return {"lu": general, "cholesky": geometric(70, 10, dtype=dtype, hermitian=True), "qr": general[:, :41]}


@pytest.mark.parametrize(("n", "room", "block"), [(127, True, 8), (128, True, 16), (128, False, 8)])
def test_many_blocks_are_widened_if_there_is_room(cupy, tune, monkeypatch, caplog, n, room, block):
    tune(block=8)
    if not room:
        monkeypatch.setattr("tcsolve.driver.strategy._has_ample_room", lambda *_: False)
    a, b = normal(n, n), normal(n)
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        assert_contract(a, tcsolve.solve(cupy.asarray(a), b, precision="fp16x3", leaf=8), b)
    assert f"block={block}," in caplog.text


def test_a_result_is_not_overwritten_by_the_next(cupy):
    a = geometric(40, 10)
    inverse = tcsolve.factorize(cupy.asarray(a), precision="fp16x3").aspreconditioner()
    sides = normal(4, 40)
    results = [inverse.matvec(cupy.asarray(b)) for b in sides]
    np.testing.assert_allclose([a @ host(x) for x in results], sides, atol=1e-3)


def test_streams_and_threads_share_a_solver(cupy):
    a, sides = geometric(40, 10), normal(9, 40)
    solver = tcsolve.factorize(cupy.asarray(a), precision="fp16x3")
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def solve(i):
        with streams[i % 2]:
            return host(solver.solve(sides[i]))

    with ThreadPoolExecutor(3) as pool:
        assert_contract(a, np.transpose(list(pool.map(solve, range(9)))), sides.T)


@pytest.mark.parametrize("method", ["lu", "cholesky", "qr"])
def test_a_closed_solver_leaves_nothing_in_the_pool_without_the_collector(cupy, method):
    pool, a = cupy.get_default_memory_pool(), cupy.asarray(matrices(float)[method])
    gc.collect()
    before = pool.used_bytes()
    gc.disable()
    try:
        with tcsolve.factorize(a, precision="fp16") as solver:
            for trans in "NNNCCC":
                solver.solve(normal(a.shape[trans != "N"]), trans)
        assert pool.used_bytes() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("count", "n"), [(1, 5), (4, 300), (7, 8300), (130, 140)])
def test_orthonormalize(cupy, dtype, count, n):
    vectors = [np.linalg.qr(normal(n, count, dtype=dtype, seed=c))[0].T for c in range(2)]
    basis, w = np.stack(vectors, axis=1).copy(), normal(2, n, dtype=dtype)
    w += 1e6 * basis[0]  # one pass would leave some of this
    there, image = cupy.asarray(basis), cupy.asarray(w)
    h = host(gpu().orthonormalize(there, image))
    np.testing.assert_allclose(h, CPU.orthonormalize(basis, w), atol=1e-8)
    np.testing.assert_allclose(np.einsum("cj,jcn->cn", h, host(there)), host(image), atol=1e-8)
    gram = np.einsum("icn,jcn->cij", host(there).conj(), host(there))
    assert abs(gram - np.eye(count)).max() < 1e-14


@pytest.mark.parametrize(("room", "share"), [(0.0, 1), (0.25, 0.75)])
def test_an_update_beside_a_panel_leaves_it_room(cupy, tune, room, share):
    gpusim = pytest.importorskip("gpusim")
    tune(block=16, lookahead=True, room=room)
    a, b = normal(70, 70), normal(70)
    with gpusim.ledger() as ledger:
        assert_contract(a, tcsolve.solve(cupy.asarray(a), b, precision="fp16", leaf=8), b)
    targets = [call.sm_target for call in ledger.trace if call.name == "cublasGemmEx"]
    assert set(targets) == {0, share * cupy.cuda.Device().attributes["MultiProcessorCount"]}
    assert targets[-1] == 0


@pytest.mark.parametrize(
    ("cublas", "int8", "emulates"), [("13.1.0", 20, True), ("13.1.0", 0, False), ("13.0.2", 20, False)]
)
def test_the_last_rung_goes_by_int8_where_that_was_seen_to_pay(cublas, int8, emulates):
    pytest.importorskip("gpusim")
    code = f"""import dataclasses, cupy, gpusim, tcsolve
from support import assert_contract, geometric, normal
device = tcsolve.device.gpu()
device.profile = dataclasses.replace(device.profile, fp64=1, int8={int8}, block=32, leaf=16)
for a in geometric(100, 1e13), geometric(100, 1e13, dtype=complex, hermitian=True):
    with gpusim.ledger() as factoring:
        solver = tcsolve.factorize(cupy.asarray(a), precision="fp64")
    with gpusim.ledger() as solving:
        assert_contract(a, solver.solve(b := normal(100, 9)), b)
    print(factoring.flops["fp64-int8"] > factoring.flops["fp64"], solving.flops["fp64-int8"])"""
    environment = os.environ | {"GPUSIM_CUBLAS": cublas}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [str(emulates), "0"] * 2, result.stderr


@pytest.fixture
def as_if_large(tune, monkeypatch):
    """Have "auto" weigh its formats as on an H100 at order 16384, and factor order 256 in eight panels."""
    tune(**asdict(TABLE["h100"]) | {"block": 32, "leaf": 16})
    host_cost = planner.host_cost
    monkeypatch.setattr(planner, "host_cost", lambda *_: host_cost(*_)._replace(shape=(16384, 16384)))


def formats(cupy, a, **options):
    b = normal(len(a))
    with tcsolve.factorize(cupy.asarray(a), **options) as solver:  # which takes no short route
        x, report = solver.solve_with_report(b)
    assert_contract(a, x, b)
    return [(attempt.precision, attempt.method) for attempt in report.attempts]


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_first_columns_choose_between_one_product_and_three(cupy, as_if_large, monkeypatch, dtype):
    gaussian = normal(256, 256, dtype=dtype)
    easy = np.eye(256) + gaussian / 50
    with monkeypatch.context() as patch:  # its weight is in proportion to its order
        patch.setattr(planner, "measure_weight", lambda *_: 16384 / 256 * measure_weight(*_))
        assert formats(cupy, gaussian) == [("fp16x3", "lu")]
    assert formats(cupy, easy) == formats(cupy, np.asfortranarray(easy[::-1])) == [("fp16", "lu")]
    assert formats(cupy, geometric(256, 30, dtype=dtype, hermitian=True)) == [("fp16", "cholesky")]
    assert formats(cupy, easy, precision="fp16x3") == [("fp16x3", "lu")]


@pytest.mark.parametrize(("assume_a", "lower"), [(None, False), ("her", False), ("pos", True)])
def test_the_weight_is_that_of_the_stored_triangle(cupy, as_if_large, monkeypatch, assume_a, lower):
    a, weights = geometric(256, 30, dtype=complex, hermitian=True), []
    monkeypatch.setattr(planner, "measure_weight", lambda *_: weights.append(measure_weight(*_)) or 0)
    junk = 9 * np.tri(256, k=-1) * (assume_a is not None)
    tcsolve.factorize(cupy.asarray(a + (junk.T if lower else junk)), assume_a=assume_a, lower=lower)
    scales = 2.0 ** (-np.frexp(a.diagonal().real)[1] // 2)
    multipliers = scipy.linalg.lu(scales[:, None] * a[:, :16], p_indices=True)[1][16:, 8:]
    assert weights == [pytest.approx((abs(multipliers) ** 2).sum() / 8, rel=1e-4)]


@pytest.mark.parametrize("method", ["lu", "cholesky"])
def test_ill_conditioning_that_the_first_columns_hide_climbs_to_three_products(cupy, as_if_large, method):
    a = np.eye(256)
    a[32:, 32:] = geometric(224, 1e6, hermitian=method == "cholesky")
    assert formats(cupy, a)[:2] == [("fp16", method), ("fp16x3", method)]
