"""Time a reused solver on the CPU beside SciPy, against its budgets: solves, and updates near and far."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.linalg
from harness import output
from harness.arguments import parser_for, positive
from harness.output import Row
from harness.residuals import backward_error

import tcsolve
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU

_COLUMNS = [
    ("case", "case", ""),
    ("n", "n", ""),
    ("peer ms", "peer_ms", ".3f"),
    ("tcsolve ms", "ms", ".3f"),
    ("ratio", "ratio", ".2f"),
    ("budget ms", "budget_ms", ".3f"),
    ("met", "met", ""),
    output.ACCURACY[0],
]
_SIDES, _MATRICES = 100, 20
_DISTANCES = 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1
rng = np.random.default_rng(0)
factorize = partial(tcsolve.factorize, device="cpu")


def row(case: str, n: int, peer: float, ours: float, times: float, plus_ms: float, error: float) -> Row:
    budget = 1e3 * times * peer + plus_ms
    figures = {"peer_ms": 1e3 * peer, "ms": 1e3 * ours, "ratio": ours / peer, "budget_ms": budget}
    return {"case": case, "n": n, **figures, "met": bool(1e3 * ours <= budget), "backward_error": error}


def median_call(solve: Callable[[np.ndarray], np.ndarray], sides: np.ndarray) -> float:
    marks = [time.perf_counter()]
    for b in sides:
        solve(b)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def reused(n: int, repeats: int) -> Iterator[Row]:
    """A solve once "auto" has settled. The contenders take turns, each with all the right-hand sides."""
    a, sides = rng.standard_normal((n, n)), rng.standard_normal((_SIDES, n))
    solvers = (
        partial(scipy.linalg.lu_solve, scipy.linalg.lu_factor(a)),
        factorize(a).solve,
        partial(factorize(a, precision="fp64").solve, refine="none"),
    )
    rounds = [[median_call(solve, sides) for solve in solvers] for _ in range(1 + repeats)]
    peer, checked, unchecked = np.median(rounds[1:], axis=0)
    errors = [backward_error(a, sides[0], solve(sides[0])) for solve in solvers]
    yield row("a checked solve / lu_solve", n, peer, checked, 3, 0.1, errors[1])
    yield row('refine="none" in fp64 / lu_solve', n, peer, unchecked, 1.3, 0.05, errors[2])


def many_solves(n: int, repeats: int) -> Iterator[Row]:
    a, sides = rng.standard_normal((n, n)), rng.standard_normal((_SIDES, n))

    def run(factor, solve) -> np.ndarray:
        factors = factor(a)
        return [solve(factors, b) for b in sides][-1]

    contenders = {
        "peer": plain(run, scipy.linalg.lu_factor, scipy.linalg.lu_solve),
        f"factors and {_SIDES} solves / SciPy's": plain(run, factorize, tcsolve.Solver.solve),
        f"the same with solves={_SIDES}": plain(run, partial(factorize, solves=_SIDES), tcsolve.Solver.solve),
    }
    timings = race(contenders, repeats, CPU.wait)
    peer = timings.pop("peer")
    for case, ours in timings.items():
        yield row(case, n, peer.median, ours.median, 3, 0, backward_error(a, sides[-1], ours.result))


def moved(a: np.ndarray, distance: float) -> np.ndarray:
    return a * (1 + distance * rng.standard_normal(a.shape))


def nearby(n: int, repeats: int) -> Row:
    a, b = rng.standard_normal((n, n)), rng.standard_normal(n)
    matrices = [moved(a, 1e-6) for _ in range(_MATRICES)]

    def afresh() -> np.ndarray:
        return [scipy.linalg.solve(a, b) for a in matrices][-1]

    def updating() -> np.ndarray:
        solver = factorize(matrices[0])
        x = solver.solve(b)
        for a in matrices[1:]:
            solver.update(a)
            x = solver.solve(b)
        return x

    peer, ours = race({"peer": plain(afresh), "ours": plain(updating)}, repeats, CPU.wait).values()
    error = backward_error(matrices[-1], b, ours.result)
    return row(f"{_MATRICES} nearby matrices / solve", n, peer.median, ours.median, 1 / 3, 0, error)


def updates(n: int, repeats: int) -> Iterator[Row]:
    """An update and a solve, beside a new solver's factors and solve."""
    a, b = rng.standard_normal((n, n)), rng.standard_normal(n)
    matrices = {distance: moved(a, distance) for distance in _DISTANCES}

    def prepare(distance: float) -> Callable[[], np.ndarray]:
        solver = factorize(a)
        solver.solve(b)
        return lambda: solver.update(matrices[distance]) or solver.solve(b)

    contenders = {distance: partial(prepare, distance) for distance in _DISTANCES}
    timings = race({0: plain(lambda: factorize(a).solve(b)), **contenders}, repeats, CPU.wait)
    for distance, matrix in matrices.items():
        ours, error = timings[distance].median, backward_error(matrix, b, timings[distance].result)
        yield row(f"update by {distance:g} / a new solver", n, timings[0].median, ours, 2, 0, error)


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument("--parts", nargs="+", default=[], choices=["reused", "many", "nearby", "updates"])
    parser.add_argument("--size", type=positive, help="one order for every part, in place of its own")
    arguments = parser.parse_args()
    parts = {
        "reused": (reused, (100, 1000, 3000)),
        "many": (many_solves, (1500,)),
        "nearby": (lambda *given: [nearby(*given)], (4000,)),
        "updates": (updates, (100, 1000, 2000, 4000)),
    }
    rows: list[Row] = []
    for name in arguments.parts or parts:
        measure, orders = parts[name]
        for n in [arguments.size] if arguments.size else orders:
            rows += measure(n, arguments.repeats)
    output.print_table("Medians, beside the peer that each case names", _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)


if __name__ == "__main__":
    main()
