"""Time `solve` beside the plain FP64 solve, and find the order from which it pays."""

import time
from typing import NamedTuple

import scipy.linalg

from tcsolve.api.solving import solve, solve_with_report
from tcsolve.cli.tune.systems import gaussian_system, make_room
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import Device

_REPEATS = 3
_FIRST_ORDER = 256
_PAYS = 1.05  # a smaller ratio may be noise


class Comparison(NamedTuple):
    """Median seconds for a Gaussian system that is on the device already, and the formats of "auto"."""

    order: int
    formats: list[str]
    seconds: float
    fp64_seconds: float
    spread: float = 0.0  # the larger of the two ranges, over its median

    @property
    def speedup(self) -> float:
        return self.fp64_seconds / self.seconds


def peer_name(device: Device) -> str:
    return "cupy.linalg.solve" if device.is_gpu else "scipy.linalg.solve"


def _compare(device: Device, n: int) -> Comparison:
    a, b = gaussian_system(device, n)
    peer = device.xp.linalg.solve if device.is_gpu else scipy.linalg.solve
    contenders = {"ours": plain(solve, a, b, device=device.name), "peer": plain(peer, a, b)}
    timings = race(contenders, _REPEATS, device.wait)
    formats = [attempt.precision for attempt in solve_with_report(a, b, device=device.name)[1].attempts]
    spread = max(timing.figures()["spread"] for timing in timings.values())
    return Comparison(n, formats, timings["ours"].median, timings["peer"].median, spread)


def comparisons(device: Device, deadline: float) -> list[Comparison]:
    """Double the order for as long as time and memory last."""
    found = [_compare(device, _FIRST_ORDER)]
    while True:
        last = found[-1]
        # Twice the order takes 2³ times as long, in the rounds, the warm-up and the call for a report.
        predicted = 2**3 * (2 + _REPEATS) * (last.seconds + last.fp64_seconds)
        if time.monotonic() + predicted > deadline or not make_room(device, 2 * last.order):
            return found
        found.append(_compare(device, 2 * last.order))


def pays_from(found: list[Comparison]) -> int | None:
    """Return the order from which lower precision was faster at every order that was timed, or None."""
    order = None
    for comparison in reversed(found):
        if comparison.speedup < _PAYS or comparison.formats == ["fp64"]:
            break
        order = comparison.order
    return order
