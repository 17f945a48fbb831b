"""Counts of the work that solves ask of a GPU: flops by format, calls, waits, bytes and peak memory."""

from collections.abc import Callable
from typing import Any

import cupy
import gpusim
import numpy as np

import tcsolve
from harness.rehearsal import rehearse
from tcsolve import gallery
from tcsolve.device import gpu
from tcsolve.device.profile import Profile
from tcsolve.driver.strategy import choose_blocking
from tcsolve.factors.lu import LU
from tcsolve.factors.method import PhaseTimer
from tcsolve.factors.right_looking import factor_in_windows
from tcsolve.matrix.dense import Matrix
from tcsolve.options import Settings
from tcsolve.precision import FP16


def _system(name: str, n: int) -> tuple[Any, Any]:
    return cupy.asarray(getattr(gallery, name)(n)), cupy.asarray(np.random.default_rng(0).standard_normal(n))


def solves(name: str, n: int = 4096) -> None:
    a, b = _system(name, n)
    with gpusim.ledger() as factoring:
        solver = tcsolve.factorize(a, precision="fp16")
    solver.solve(b)
    with gpusim.ledger() as reuse:
        solver.solve(b)
    applications = solver.solve_with_report(b)[1].iterations
    solver.close()
    with gpusim.ledger() as whole:
        tcsolve.solve(a, b, precision="fp16")
    moved = reuse.kernel_bytes + reuse.library_bytes
    share, waits = factoring.flops["fp16"] / (2 / 3 * n**3), reuse.host_syncs / applications
    print(f"{name}, n = {n}, fp16")
    print(f"  factorize: {share:.1%} of ⅔n³ on Tensor Cores, {factoring.host_syncs} waits")
    print(f"  solve: peak {whole.peak_bytes / n**2:.2f} n² bytes, {whole.device_to_host / n:.0f} n fetched")
    print(
        f"  each of a reused solver's {applications} applications: {waits:.2f} waits, "
        f"{reuse.host_calls / applications:.1f} calls, {moved / applications / n**2:.1f} n² bytes"
    )


def driver(n: int = 32768) -> None:
    device = gpu()
    with gpusim.ledger(dry=True) as ledger:
        work = Matrix.single(device.empty((n, n), np.float32, 64), device)
        lu = choose_blocking(LU, work, FP16, Settings(), device.profile)
        factor_in_windows(lu, work, "PIVOTED", PhaseTimer())
    print(
        f"LU driver, dry, n = {n}: {ledger.flops['fp16'] / (2 / 3 * n**3):.1%} of ⅔n³ on Tensor Cores, "
        f"{ledger.host_calls} calls, {ledger.host_syncs} waits, peak {ledger.peak_bytes / n**2:.2f} n² bytes"
    )


def _factor_and_reuse(a: Any, b: Any, ledger: Callable[[], Any]) -> tuple[Any, Any]:
    with ledger() as factoring:
        solver = tcsolve.factorize(a, precision="fp16x3")
    for _ in range(2):  # the first solve also runs the probe
        with ledger() as reuse:
            solver.solve(b)
    solver.close()
    return factoring, reuse


def calls(n: int, small: int, profile: Profile) -> None:
    run = rehearse(_factor_and_reuse, gallery.gaussian(min(small, n)), n, profile)
    (factoring, reuse), applications = run.result, run.attempts[-1].iterations
    getrf = sum(count for name, count in factoring.calls.items() if "getrf" in name)
    events = sum(call.kind in ("record", "stream wait") for call in factoring.trace)
    print(f"gaussian, dry, n = {n}, fp16x3")
    print(
        f"  factorize: {getrf} calls of getrf, FP32 library flops "
        f"{factoring.flops['fp32'] / (2 / 3 * n**3):.1%} of ⅔n³, {factoring.host_calls} calls "
        f"and {events} of events, {factoring.host_syncs} waits"
    )
    each = reuse.host_calls / applications
    print(f"  each of a reused solver's {applications} applications: {each:.1f} calls")


def small_system(n: int = 100) -> None:
    a, b = _system("gaussian", n)
    for _ in range(2):
        with gpusim.ledger() as ledger:
            tcsolve.solve(a, b)
    print(f"gaussian, n = {n}: {ledger.host_calls} calls, {ledger.host_syncs} waits")
