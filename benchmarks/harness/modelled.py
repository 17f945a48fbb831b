"""The systems that the yardstick is applied to, and the modelled time of solving each."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import cupy
import cupyx.lapack
import gpusim
import numpy as np

import tcsolve
from harness.cases import MATRICES
from harness.launches import Call
from harness.output import Row
from harness.phases import PHASES, REFINE, is_within, phases
from harness.rehearsal import Run, blank_system, rehearse
from harness.targets import OVER_FP64
from harness.timeline import Timeline, lay_out
from harness.yardstick import CARDS, Price, prices
from tcsolve.device.profile import Profile
from tcsolve.driver import planner

_MS = 1e3


def _cholesky(a: Any, b: Any) -> Any:
    return cupyx.lapack.posv(a.T, b)  # the transpose spares CuPy a change of memory order


class System(NamedTuple):
    build: Callable[[int], np.ndarray]
    targets: dict[tuple[str, int], float]  # speed over the FP64 solve, by GPU and order
    further: int  # iterations beyond the rehearsal's, since counts grow with the order
    peer: Callable[[Any, Any], Any]


SYSTEMS = {
    matrix: System(
        partial(MATRICES[problem][matrix], device="cpu"),
        targets,
        further=2 if matrix == "gaussian" else 1,
        peer=_cholesky if problem == "pos" else cupy.linalg.solve,
    )
    for (problem, matrix), targets in OVER_FP64.items()
}


def _peer_seconds(system: System, n: int, dtype: Any, card: str) -> float:
    a, b = blank_system(n, dtype)
    for _ in range(2):  # the first fills the memory pool
        with gpusim.ledger(dry=True) as ledger:
            system.peer(a, b)
    return lay_out(ledger.trace, prices(ledger.trace, CARDS[card], {})).seconds


def _step_seconds(run: Run, priced: dict[Call, Price], timeline: Timeline, refinement: float) -> float:
    """Return the mean time of a GMRES step, or of a preconditioner solve if GMRES took no step."""
    steps = sum(call.kind == "host wait" and is_within(call, r"/gmres\.py:") for call in run.ledger.trace)
    if not steps:
        return refinement / max(1, sum(attempt.iterations for attempt in run.attempts))
    return sum(timeline.charged(call) for call in priced if is_within(call, r"/gmres\.py:")) / steps


def _by_kernel(priced: dict[Call, Price], timeline: Timeline, phase: dict[Call, str]) -> list[Row]:
    sums: dict[tuple[str, str], Counter[str]] = {}
    for call, price in priced.items():
        seconds = {"alone": price.alone, "idle": timeline.idle[call], "charged": timeline.charged(call)}
        total = sums.setdefault((phase[call], price.label), Counter())
        total.update({name: _MS * value for name, value in seconds.items()}, runs=1)
    rows = [{"phase": phase, "kernel": label, **total} for (phase, label), total in sums.items()]
    return sorted(rows, key=lambda row: (PHASES.index(row["phase"]), -row["charged"]))


def model(name: str, matrix: np.ndarray, n: int, card: str, profile: Profile, **options: Any) -> Row:
    """Return the modelled milliseconds of `solve` with these `options`, on a system like `matrix`."""
    system = SYSTEMS[name]

    def solve(a: Any, b: Any, _: Any) -> None:
        tcsolve.solve(a, b, **options)

    # The weight of L's columns, by which "auto" chooses its format, is in proportion to a Gaussian's order.
    growth, weigh = n / len(matrix) if name == "gaussian" else 1, planner.measure_weight
    with mock.patch.object(planner, "measure_weight", lambda *given: growth * weigh(*given)):
        run = rehearse(solve, matrix, n, profile)
    priced = prices(run.ledger.trace, CARDS[card], run.shares)
    timeline, phase = lay_out(run.ledger.trace, priced), phases(priced)
    seconds = dict.fromkeys(PHASES, 0.0)
    for call in priced:
        seconds[phase[call]] += timeline.charged(call)
    further = system.further * _step_seconds(run, priced, timeline, seconds[REFINE])
    total, peer = timeline.seconds + further, _peer_seconds(system, n, matrix.dtype, card)
    target = system.targets.get((card, n))
    return {
        "matrix": name,
        "card": card,
        "n": n,
        "precision": ">".join(attempt.precision for attempt in run.attempts),
        "applications": f"{sum(attempt.iterations for attempt in run.attempts)}+{system.further}",
        "phases": {phase: _MS * value for phase, value in seconds.items()},
        "further": _MS * further,
        "total": _MS * total,
        "idle": _MS * timeline.idle.total(),
        "calls": run.ledger.host_calls,
        "fp64": _MS * peer,
        "speedup": peer / total,
        "target": target,
        "met": target and peer / total >= target,
        "kernels": _by_kernel(priced, timeline, phase),
    }
