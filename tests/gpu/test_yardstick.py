"""The yardstick of benchmarks/ledger.py: its table of kernels, its prices, its schedule and its dry runs."""

import importlib
import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tcsolve
from tcsolve import gallery
from tcsolve.device import gpu
from tcsolve.device.cuda import leaf
from tcsolve.device.profile import TABLE
from tcsolve.driver.strategy import choose_blocking
from tcsolve.factors.lu import LU
from tcsolve.factors.method import PhaseTimer
from tcsolve.factors.pivoting import LocalSearches
from tcsolve.factors.scaling import Scaled, Scales
from tcsolve.matrix.dense import Matrix
from tcsolve.options import Settings
from tcsolve.precision import FP16X3

gpusim = pytest.importorskip("gpusim")
cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
US = 1e-6


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = "kernel_work", "launches", "phases", "rehearsal", "stages", "timeline", "yardstick"
    return SimpleNamespace(**{name: importlib.import_module(f"harness.{name}") for name in names})


def traced(action, dry=True):
    with gpusim.ledger(dry=dry) as ledger:
        action()
    return ledger.trace


def compare_bytes(harness, trace):
    """Hold each of our kernels to its row. Return the estimated and measured bytes of CuPy's."""
    generated = Counter()
    for call, launch in harness.launches.operations(trace):
        if call.parameters is not None:
            work, measured = harness.kernel_work.work_of(call, launch), call.counts["kernel_bytes"]
            if launch is None:
                generated.update(estimated=work.bytes, measured=measured)
            else:
                assert (
                    0.95 * (work.bytes - work.again) - 64
                    <= measured
                    <= 1.02 * (work.bytes + work.if_swapped) + 64
                ), launch
    return generated


# ---- The table of kernels


def test_every_kernel_has_a_row(harness):
    assert set(harness.stages.our_kernels()) == set(harness.kernel_work.ROWS)


@pytest.mark.parametrize(
    ("name", "precision"),
    [("gaussian", "fp16x3"), ("dominant", "tf32"), ("helmholtz", "fp16"), ("gaussian_process", "fp16")],
)
def test_rows_give_the_bytes_that_a_solve_moves(harness, name, precision):
    a = cp.asarray(getattr(gallery, name)(512))
    trace = traced(lambda: tcsolve.solve(a, a[0], precision=precision), dry=False)
    generated = compare_bytes(harness, trace)
    assert generated["estimated"] == pytest.approx(generated["measured"], rel=0.1)


def test_rows_give_the_bytes_of_a_tournament(harness):
    a = cp.asarray(np.random.default_rng(0).standard_normal((1100, 40)), "f")
    compare_bytes(harness, traced(lambda: gpu().getrf(a, own=True), dry=False))


def test_rows_give_the_bytes_of_a_reduction_in_parts(harness):
    a, x, y = cp.ones((8, 16384)), cp.ones((2, 16384)), cp.ones((2, 8))
    trace = traced(lambda: gpu().multiply(a, x, y, -1, magnitude=y.copy()), dry=False)
    assert any("merge_parts" in call.name for call in trace)
    compare_bytes(harness, trace)


@pytest.mark.parametrize(("moved", "share"), [(0, 0), (16, 0.5), (32, 1)])
def test_only_rows_whose_pivot_differs_are_paid_for(harness, moved, share):
    a, rows = cp.ones((128, 64), "f"), np.arange(32, dtype=np.int32)
    pivots = cp.asarray(rows + np.int32(64) * (rows < moved))
    trace = traced(lambda: gpu().swap_rows(a, pivots), dry=False)
    assert harness.kernel_work.measure_shares(trace) == {"swap_rows": share}


@pytest.mark.parametrize(("diagonal", "share"), [(0, 1), (100, 0)])
def test_only_contested_rounds_are_paid_for(harness, diagonal, share):
    a = cp.asarray(np.random.default_rng(0).standard_normal((1100, 32)) + diagonal * np.eye(1100, 32), "f")
    trace = traced(lambda: gpu().getrf(a, own=True), dry=False)
    assert harness.kernel_work.measure_shares(trace)["play_round"] == share


@pytest.mark.parametrize(("linkage", "symbol"), [("", "_Z7unknownPd"), ('extern "C"', "unknown")])
def test_an_unknown_kernel_is_an_error(harness, linkage, symbol):
    kernel, x = cp.RawKernel(f"{linkage} __global__ void unknown(double *x) {{}}", symbol), cp.zeros(1)
    trace = traced(lambda: kernel((1,), (1,), (x,)))
    with pytest.raises(LookupError, match="unknown"):
        harness.yardstick.prices(trace, harness.yardstick.CARDS["h100"], {})


# ---- Prices


def divide(x, t):
    gpu().divide_rows(x, t[: x.shape[1], : x.shape[1]], False, False, 0, own=True)


@pytest.mark.parametrize(
    ("action", "label", "seconds"),
    [
        (lambda a, b: gpu().gemm(b, a, a), "Sgemm fp32", 2 * 2048**3 / 45e12 + 8 * 2048**2 / 2.5e12),
        (lambda a, b: gpu().gemm(b[:, :1], a, a[:, :1]), "Sgemm fp32", 4 * 2048 * 2050 / 2.5e12),
        (lambda a, b: gpu().trsm(a[:256, :256], b[:256], True), "Strsm", 256 * 0.85 * US + 2**27 / 8e12),
        (lambda a, b: gpu().getrf(a.T), "Sgetrf", 2048 * 4 * US + 2 / 3 * 2048**3 / 45e12),
        (lambda a, b: gpu().potrf(a), "Spotrf", 2048 * 0.4 * US + 2048**3 / 3 / 45e12),
        (lambda a, b: cp.linalg.solve(a, b[0]), "Sgetrs", 2 * (2048 * 0.85 * US + 2048**2 / 8e12)),
        (
            lambda a, b: leaf.factor_window(a, "UNPIVOTED", slice(0, 128)),
            "factor_window",
            128 * 0.35 * US + 2**17 / 2.5e12,
        ),
        (lambda a, b: divide(b[:64, :128], a), "divide", 128 * 0.1 * US),
        (lambda a, b: divide(b.reshape(-1, 128), a), "divide", 2048**2 * 128 / 15e12),
        (lambda a, b: divide(b.reshape(-1, 16), a), "divide", (8 * 2048**2 + 4 * 136) / 2.5e12),
        (lambda a, b: cp.add(a, a[0], b), "cupy_add", 4 * 2048 * 4097 / 2.5e12),
    ],
)
def test_prices_on_an_h100(harness, action, label, seconds):
    trace = traced(lambda: action(*cp.empty((2, 2048, 2048), "f")))
    prices = harness.yardstick.prices(trace, harness.yardstick.CARDS["h100"], {})
    assert [price.alone for price in prices.values() if price.label == label] == [pytest.approx(seconds)]


# ---- The schedule


def microseconds(harness, *operations):
    """Each operation is "wait", or (stream, latency, work, what it follows). Stream 1 has the priority."""
    from gpusim.trace import Call

    trace, prices = [], {}
    for tick, operation in enumerate(operations):
        if operation == "wait":
            trace.append(Call("host wait", ""))
            continue
        stream, latency, work, after = operation
        trace.append(Call("work", "", stream, -stream, tick=tick, after=after))
        prices[trace[-1]] = harness.yardstick.Price("", latency * US, work * US)
    timeline = harness.timeline.lay_out(trace, prices)
    assert sum(map(timeline.charged, prices)) == pytest.approx(timeline.seconds)
    return timeline.seconds / US


@pytest.mark.parametrize(
    ("operations", "expected"),
    [
        ([(0, 0, 0, {})] * 5, 53),  # the host is the limit
        ([(0, 0, 100, {})] * 5, 510),  # it runs ahead
        ([(0, 0, 100, {}), "wait", (0, 0, 100, {})], 220),
        ([(0, 0, 100, {}), (1, 0, 100, {0: 0})], 210),  # an event orders the streams
        ([(0, 0, 1000, {}), (1, 100, 10, {})], 1030),  # the panel takes 200, and a tenth of that
        ([(0, 0, 100, {}), (1, 500, 10, {})], 530),  # the product is over within the panel's latency
    ],
)
def test_the_schedule(harness, operations, expected):
    assert microseconds(harness, *operations) == pytest.approx(expected)


# ---- Dry runs


def test_a_dry_run_fed_its_own_reads_makes_the_same_calls(harness):
    executed = []

    def solve(a, b, ledger):
        with ledger() as counts:
            tcsolve.solve(a, b, precision="fp16")
        executed.append(counts)

    profile = replace(TABLE["a100"], block=64, leaf=32)
    run = harness.rehearsal.rehearse(solve, gallery.gaussian(256), 256, profile)
    assert run.attempts[0].iterations > 3 and run.ledger.host_syncs > 3
    real, dry = (
        {name: n for name, n in counts.calls.items() if "cublas" in name} for counts in executed[::2]
    )
    assert real == dry
    assert set(harness.phases.phases(run.ledger.trace).values()) == set(harness.phases.PHASES)


@pytest.mark.parametrize("count", [lambda n: n // 16, lambda n: 32 // n], ids=["more", "fewer"])
def test_a_dry_run_that_leaves_the_path_is_an_error(harness, count):
    def program(a, b, ledger):
        for _ in range(count(len(b))):
            b.get()

    with pytest.raises(harness.rehearsal.MismatchError):
        harness.rehearsal.rehearse(program, np.eye(16), 32, TABLE["h100"])


@pytest.mark.parametrize("n", [4096, 16384])
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_a_window_that_fails_in_the_first_block_costs_under_a_tenth(harness, card, n):
    """That includes rounding A again."""
    if gpu().reclaim(sys.maxsize) < 24 * n * n:
        pytest.skip("needs GPUSIM_MEMORY=12 or more")
    with gpusim.ledger(dry=True):
        a = Matrix.single(cp.empty((n, n)), gpu())
        ones = Scales(gpu(), np.zeros(n, int), np.ones(n))
    method, seconds = choose_blocking(LU, a, FP16X3, Settings(), TABLE[card]), []
    for are_open in True, False:
        with gpusim.ledger(dry=True, reads=lambda call, data: data.fill(255)) as ledger:  # the peaks are NaN
            replace(method, _local=LocalSearches(are_open)).factor(Scaled(a, ones, ones), PhaseTimer(gpu()))
        prices = harness.yardstick.prices(ledger.trace, harness.yardstick.CARDS[card], {})
        seconds.append(harness.timeline.lay_out(ledger.trace, prices).seconds)
    assert 1.01 < seconds[0] / seconds[1] < 1.1


def test_the_script_models_the_full_order(tmp_path):
    options = "--parts model --cases dominant --cards h100 --small 512 --set lookahead=true --kernels"
    command = [sys.executable, ROOT / "benchmarks/ledger.py", *options.split(), "--json", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GPUSIM_MEMORY": "80"})
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "out").read_text())["results"]
    n = 32768
    fp64 = 2 / 3 * n**3 / 55e12 + n * (4 + 2 * 0.85) * US + 16 * n**2 / 2.5e12  # getrf, getrs and a copy
    assert row["fp64"] == pytest.approx(1e3 * fp64, rel=0.01)
    assert row["precision"] == "fp16" and row["total"] > 1e3 * 2 / 3 * n**3 / 600e12
    assert sum(row["phases"].values()) + row["further"] == pytest.approx(row["total"], rel=0.01)
