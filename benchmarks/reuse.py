"""Time a reused solver on the CPU beside the fastest usual call: solves, and updates of the matrix."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.linalg
from harness import output, usual_calls
from harness.arguments import parser_for, positive
from harness.output import Row
from harness.residuals import backward_error

import tcsolve
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU

_COLUMNS = [
    ("case", "case", ""),
    ("n", "n", ""),
    ("peer", "peer", ""),
    ("peer ms", "peer_ms", ".3f"),
    ("tcsolve ms", "ms", ".3f"),
    ("ratio", "ratio", ".2f"),
    output.ACCURACY[0],
]
_SIDES, _FEW = 100, 7
_DISTANCES = 1e-6, 1e-4, 1e-2, 1
rng = np.random.default_rng(0)
factorize = partial(tcsolve.factorize, device="cpu")


def row(case: str, n: int, peer: str, theirs: float, ours: float, error: float) -> Row:
    figures = {"peer_ms": 1e3 * theirs, "ms": 1e3 * ours, "ratio": ours / theirs}
    return {"case": case, "n": n, "peer": peer, **figures, "backward_error": error}


def median_call(solve: Callable[[np.ndarray], np.ndarray], sides: np.ndarray) -> float:
    marks = [time.perf_counter()]
    for b in sides:
        solve(b)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def reused(n: int, repeats: int) -> Iterator[Row]:
    """Time one solve with FP64 factors, to which "auto" moves during the first, untimed round."""
    a, sides = rng.standard_normal((n, n)), rng.standard_normal((_SIDES, n))
    solvers = (
        partial(scipy.linalg.lu_solve, scipy.linalg.lu_factor(a)),
        factorize(a).solve,
        partial(factorize(a, precision="fp64").solve, refine="none"),
    )
    rounds = [[median_call(solve, sides) for solve in solvers] for _ in range(1 + repeats)]
    peer, checked, unchecked = np.median(rounds[1:], axis=0)
    errors = [backward_error(a, sides[0], solve(sides[0])) for solve in solvers]
    yield row("a checked solve", n, "lu_solve", peer, checked, errors[1])
    yield row('a solve with refine="none"', n, "lu_solve", peer, unchecked, errors[2])


def many_solves(n: int, repeats: int) -> Iterator[Row]:
    """Time a factorization together with the solves that follow it."""
    a, sides = rng.standard_normal((n, n)), rng.standard_normal((_SIDES, n))

    def run(factor, solve, count=_SIDES) -> np.ndarray:
        factors = factor(a)
        return [solve(factors, b) for b in sides[-count:]][-1]

    contenders = {
        f"factorize and {_SIDES} solves": (factorize, tcsolve.Solver.solve, _SIDES),
        f"the same with solves={_SIDES}": (partial(factorize, solves=_SIDES), tcsolve.Solver.solve, _SIDES),
        f"lu_factor and {_FEW} solves": (partial(tcsolve.lu_factor, device="cpu"), tcsolve.lu_solve, _FEW),
    }
    peers = {count: (scipy.linalg.lu_factor, scipy.linalg.lu_solve, count) for count in (_SIDES, _FEW)}
    timings = race(
        {name: plain(run, *each) for name, each in (contenders | peers).items()}, repeats, CPU.wait
    )
    for case, (*_, count) in contenders.items():
        error = backward_error(a, sides[-1], timings[case].result)
        yield row(case, n, "lu_factor, lu_solve", timings[count].median, timings[case].median, error)


def updates(n: int, repeats: int) -> Iterator[Row]:
    """Time an update and one solve, after each entry of A has changed by a given relative amount."""
    a, b = rng.standard_normal((n, n)), rng.standard_normal(n)
    matrices = {f"update by {d:g}": a * (1 + d * rng.standard_normal(a.shape)) for d in _DISTANCES}

    def prepare(matrix: np.ndarray) -> Callable[[], np.ndarray]:
        solver = factorize(a)
        solver.solve(b)
        return lambda: solver.update(matrix) or solver.solve(b)

    peers = usual_calls.contenders("solve", a, b)
    ours = {case: partial(prepare, matrix) for case, matrix in matrices.items()}
    timings = race(peers | ours, repeats, CPU.wait)
    peer = usual_calls.fastest(timings, peers)
    for case, matrix in matrices.items():
        error = backward_error(matrix, b, timings[case].result)
        yield row(case, n, peer, timings[peer].median, timings[case].median, error)


def main() -> None:
    parts = {"reused": reused, "many": many_solves, "updates": updates}
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument(
        "--size", type=positive, nargs="+", default=[100, 1000, 3000], help="orders (%(default)s)"
    )
    arguments = parser.parse_args()
    rows: list[Row] = []
    for name in arguments.parts:
        for n in arguments.size:
            rows += parts[name](n, arguments.repeats)
    output.print_table("Median times, and tcsolve's time over the peer's", _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)


if __name__ == "__main__":
    main()
