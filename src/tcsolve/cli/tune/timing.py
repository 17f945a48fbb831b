"""Warmed-up, interleaved timing of several contenders."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tcsolve.arrays import T

Call = Callable[[], Any]
Contender = Callable[[], Call]  # does what is off the clock, and returns the call that is timed
Wait = Callable[[], None]

# OpenBLAS's threads spin for a while after a call, and NumPy's would take cores from SciPy's.
_SETTLE = 0.15


@dataclass
class Timing:
    """A contender's times and its last result, or why it has none."""

    samples: list[float] = field(default_factory=list)
    result: Any = None
    failure: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def figures(self) -> dict[str, Any]:
        spread = (max(self.samples) - min(self.samples)) / self.median
        return {"seconds": self.median, "spread": spread, "samples": self.samples}


def plain(function: Callable[..., Any], *arguments: Any, **options: Any) -> Contender:
    """Make a contender of a call that needs no preparation."""
    return lambda: partial(function, *arguments, **options)


def timed(call: Call, wait: Wait) -> tuple[float, Any]:
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return time.perf_counter() - start, result


def race(
    contenders: Mapping[T, Contender],
    repeats: int,
    wait: Wait,
    deadline: float = math.inf,
    *,
    tolerant: bool = False,
) -> dict[T, Timing]:
    """Call each contender once to warm up and then once a round, in an order that changes each round.

    No call starts after `deadline`, a time on `time.monotonic`'s clock. If `tolerant`, a contender that
    raises drops out; that does not suit MPI ranks, which have to stay in step.
    """
    timings = {name: Timing() for name in contenders}
    order = list(contenders)
    shuffle = random.Random(0).shuffle
    for turn in range(1 + repeats):
        for name in order:
            timing = timings[name]
            if timing.failure or time.monotonic() > deadline:
                continue
            try:
                seconds, timing.result = timed(contenders[name](), wait)
            except Exception as error:
                if not tolerant:
                    raise
                timing.failure = f"{type(error).__name__}: {error}"
                continue
            if turn > 0:
                timing.samples.append(seconds)
            time.sleep(min(_SETTLE, seconds))
        shuffle(order)
    for timing in timings.values():
        if not (timing.samples or timing.failure):
            timing.failure = "the time budget ran out"
    return timings


def measure(contender: Contender, repeats: int, wait: Wait) -> Timing:
    """Time a single contender after a warm-up, with no pause between its calls."""
    timing = Timing(result=timed(contender(), wait)[1])
    timing.samples = [timed(contender(), wait)[0] for _ in range(repeats)]
    return timing
