"""Measure the constants that the cost model reads."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tcsolve.api.reuse import factorize
from tcsolve.arrays import Array
from tcsolve.cli.tune.systems import gaussian_system, low_ladder, make_room
from tcsolve.cli.tune.timing import Contender, measure, plain
from tcsolve.device import Device
from tcsolve.device.cuda.leaf import widest
from tcsolve.device.layout import ceil_div
from tcsolve.device.profile import Profile
from tcsolve.factors.lu import LU
from tcsolve.factors.method import Blocking, PhaseTimer
from tcsolve.factors.right_looking import factor_in_windows
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import FP32, FP64, PRECISIONS, Precision

_REPEATS = 5
_LONG_ENOUGH = 0.02  # seconds; a shorter call shows launches and caches, and not the rate
_TILE = 256  # the smallest order that is timed
_CHAIN = 512  # the order at which the windows are timed
_LARGEST = 16384
_BYTES_PER_ITERATION = 12  # for each entry: A in FP64, and its factors in FP32


def measured(device: Device) -> Profile:
    """Return the device's settings with measured constants. A format that it lacks gets FP32's rate."""
    formats = [PRECISIONS[name] for name in ("fp16", "tf32", "fp32", "fp64")]
    with device.tuned(replace(device.profile, int8=0.0)):
        rates = {p.name: _rate(device, p) for p in formats if device.has_format(p)}
    found: dict[str, Any] = {p.name: rates.get(p.name, rates["fp32"]) for p in formats}
    with device.tuned(replace(device.profile, int8=math.inf)):
        found["int8"] = _rate(device, FP64) if device.has_int8_fp64 else 0.0
    # A CPU has no launches.
    found["column"] = _column(device, rates["fp32"]) if device.is_gpu else 0.0
    found["own_column"] = _own_column(device) if device.is_gpu else 0.0
    bandwidth = _bandwidth(device)
    return replace(device.profile, **found, bandwidth=bandwidth, latency=_latency(device, bandwidth))


def _saturated(device: Device, of_order: Callable[[int], Contender]) -> tuple[int, float]:
    """Double the order until a call takes long enough, and return that order and the call's seconds.

    Other work on the device can only slow a call, so the fastest one counts.
    """
    n = _TILE
    while True:
        contender = of_order(n)
        is_last = n == _LARGEST or not make_room(device, 2 * n)
        seconds = min(measure(contender, _REPEATS, device.wait).samples)
        if is_last or seconds >= _LONG_ENOUGH:
            return n, seconds
        n *= 2
        del contender  # its arrays make room for the next


def _random(device: Device, m: int, n: int, dtype: DTypeLike) -> Array:
    """Return entries in (−1, 1). Constant ones would draw less power, and so run faster."""
    tile = np.random.default_rng(0).uniform(-1, 1, (_TILE, _TILE)).astype(dtype)
    return device.xp.tile(device.to_device(tile), (ceil_div(m, _TILE), ceil_div(n, _TILE)))[:m, :n]


def _rate(device: Device, precision: Precision) -> float:
    """Return the TFLOP/s of the update that follows a panel."""
    dtype = precision.work_dtype(np.dtype(float))
    block = device.defaults.block

    def update(n: int) -> Contender:
        k = min(n, block)
        a = device.pack_a(_random(device, n, k, dtype), precision)
        b = device.pack_b(_random(device, k, n, dtype), precision)
        return plain(device.update, _random(device, n, n, dtype), a, b, precision)

    n, seconds = _saturated(device, update)
    return 2 * n * n * min(n, block) / seconds / 1e12


def _bandwidth(device: Device) -> float:
    """Return the GB/s at which a product with one vector reads a matrix."""

    def product(n: int) -> Contender:
        x, y = device.xp.ones((2, 1, n))
        return plain(device.multiply, _random(device, n, n, float), x, y)

    n, seconds = _saturated(device, product)
    return 8 * n * n / seconds / 1e9


def _column(device: Device, fp32: float) -> float:
    """Return the microseconds for each column of cuSOLVER's pivoted leaf, beyond its arithmetic."""
    width = device.defaults.leaf

    def leaf(m: int) -> Contender:
        drawn = np.random.default_rng(0).standard_normal((max(m, width), width), np.float32)
        entries = device.to_device(drawn)
        return lambda: partial(device.getrf, entries.copy())

    m, seconds = _saturated(device, leaf)
    return max(0.0, seconds / width - m * width / (fp32 * 1e12)) * 1e6


def _own_column(device: Device) -> float:
    """Return the microseconds for each column of a small matrix, whose time is all in its windows."""
    entries = device.to_device(np.random.default_rng(0).standard_normal((_CHAIN, _CHAIN), np.float32))
    method = LU(device, FP32, Blocking(_CHAIN, widest(entries.dtype), own_leaf=True))

    def chain() -> Callable[[], object]:
        return partial(
            factor_in_windows, method, Matrix.single(entries.copy(), device), "PIVOTED", PhaseTimer()
        )

    return min(measure(chain, _REPEATS, device.wait).samples) / _CHAIN * 1e6


def _latency(device: Device, bandwidth: float) -> float:
    """Return the microseconds of an iteration at an order so small that nearly all of it is fixed."""
    a, b = gaussian_system(device, _TILE)
    with factorize(a, device=device.name, precision=low_ladder(device)) as solver:
        iterations = solver.solve_with_report(b)[1].iterations
        seconds = min(measure(plain(solver.solve, b), _REPEATS, device.wait).samples) / iterations
    return max(0.0, seconds - _BYTES_PER_ITERATION * _TILE**2 / (bandwidth * 1e9)) * 1e6
