"""Choose the settings of the factorization by racing whole solves, one setting after another.

Whole solves, because a setting such as the leaf changes the number of iterations too.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tcsolve.api.solving import solve
from tcsolve.cli.tune.systems import System, make_room, typical_systems
from tcsolve.cli.tune.timing import measure, plain, race
from tcsolve.device import Device
from tcsolve.device.profile import Profile

_REPEATS = 3
_CLEAR_WIN = 1.03  # a smaller gain may be noise, and leaves the present value in place
_ORDERS = [factor << power for power in range(6, 15) for factor in (2, 3)]  # 128, 192, 256, ...
_CALLS_TO_FIND_ORDER = 8  # about, in calls at the order that is found


class Alternative(NamedTuple):
    """A field of `Profile` that could win or lose on some device. A new one needs only a row below."""

    setting: str
    values: Callable[[Device], Sequence[Any]]
    shows: Callable[[Profile, int], bool]  # whether a solve of this order can tell how good it is


def _on_a_gpu(*values: Any) -> Callable[[Device], Sequence[Any]]:
    return lambda device: values if device.is_gpu else ()


ALTERNATIVES = (
    Alternative("own_leaf", _on_a_gpu(False, True), lambda profile, n: 4 * profile.leaf <= n),
    Alternative(
        "leaf",
        # Our kernels take at most 128 columns of a wider leaf.
        lambda device: (64, 256) if device.is_gpu else (32, 64, 128, 256),
        lambda profile, n: profile.leaf <= profile.block and 4 * profile.leaf <= n,
    ),
    Alternative(
        "block",
        lambda device: (512, 1024, 2048, 4096) if device.is_gpu else (128, 256, 512, 1024),
        # With fewer steps than these a narrow block wins, which would lose at a larger order.
        lambda profile, n: profile.leaf <= profile.block and 8 * profile.block <= n,
    ),
    Alternative(
        "lookahead",
        # One CPU process has nothing to run it beside.
        lambda device: (False, True) if device.is_gpu and device.can_overlap else (),
        lambda profile, n: 4 * profile.block <= n,
    ),
    Alternative(
        "room", _on_a_gpu(0.0, 0.1, 0.25), lambda profile, n: profile.lookahead and 4 * profile.block <= n
    ),
)


class Race(NamedTuple):
    """The median seconds for each value of a setting that finished, and what befell the others."""

    setting: str
    seconds: dict[Any, float]
    failures: dict[Any, str]


def _solve_with(device: Device, profile: Profile, systems: list[System]) -> None:
    with device.tuned(profile):
        for a, b, ladder in systems:
            # Naming the leaf keeps a small matrix on the route of a large one.
            solve(a, b, assume_a="gen", device=device.name, precision=ladder, leaf=profile.leaf)


def affordable_order(device: Device, profile: Profile, seconds: float) -> int:
    """Return the largest order at which all the races are likely to end in so many seconds."""
    calls = (1 + _REPEATS) * sum(len(alternative.values(device)) for alternative in ALTERNATIVES)
    allowance = seconds / (calls + _CALLS_TO_FIND_ORDER)
    n = _ORDERS[0]
    for following in _ORDERS[1:]:
        call = plain(_solve_with, device, profile, typical_systems(device, n))
        predicted = measure(call, 1, device.wait).median * (following / n) ** 3
        del call  # its matrices make room for the next
        if predicted > allowance or not make_room(device, following):
            break
        n = following
    return n


def best_settings(device: Device, profile: Profile, n: int, deadline: float) -> tuple[Profile, list[Race]]:
    """Return `profile` with the winner of each race at order n, and the races that were run."""
    systems = typical_systems(device, n)
    races = []
    for setting, values, shows in ALTERNATIVES:
        holder = getattr(profile, setting)
        variants = {value: replace(profile, **{setting: value}) for value in (holder, *values(device))}
        variants = {value: variant for value, variant in variants.items() if shows(variant, n)}
        if holder not in variants or len(variants) < 2 or time.monotonic() > deadline:
            continue
        contenders = {value: plain(_solve_with, device, v, systems) for value, v in variants.items()}
        timings = race(contenders, _REPEATS, device.wait, deadline, tolerant=True)
        seconds = {value: timing.median for value, timing in timings.items() if not timing.failure}
        failures = {value: timing.failure for value, timing in timings.items() if timing.failure}
        profile = variants[winner(seconds, holder)]
        races.append(Race(setting, seconds, failures))
    return profile, races


def winner(seconds: dict[Any, float], holder: Any) -> Any:
    """Return the fastest value if it clearly beats the `holder`."""
    if holder not in seconds:
        return holder
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest if _CLEAR_WIN * seconds[fastest] < seconds[holder] else holder
