"""Solve a boundary-element system from its formula, at any order, and check the answer.

"scattering" is the demo's complex matrix. "potential" is a real one, which fits at √2 times the order.
"""

import argparse
import math
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import output
from harness.arguments import add_device, parser_for, positive
from harness.cases import right_hand_side
from harness.reports import summary
from harness.residuals import componentwise, products

import tcsolve
from tcsolve.api.solving import _solve
from tcsolve.cli.tune.timing import timed
from tcsolve.device import CPU, Device, load_cupy
from tcsolve.device.layout import spans
from tcsolve.precision import U
from tcsolve.studies.boundary_elements import default_wavenumber, scattering, sphere, squared_distances

_COLUMNS = [
    ("n", "n", ""),
    ("factors", "precision", ""),
    ("method", "method", ""),
    output.TIME[0],
    *output.PHASES,
    *output.ACCURACY,
    ("evaluations of an entry", "evaluations", ".2f"),
    ("bytes / n²", "memory", ".2f"),
]
_WARM_UP = 4096  # an order at which every kernel of a large solve is compiled
_CHECKED_AT_ONCE = 2**24  # entries


def potential(points: Any) -> Callable[[Any, Any], Any]:
    """Return I/2 + S W for Laplace's single layer S on the unit sphere, and a weight W that varies."""
    n, weights = points.shape[1], 1 + points[2] / 2

    def f(rows: Any, columns: Any) -> Any:
        r = np.sqrt(squared_distances(points[:, rows], points[:, columns]))
        return np.where(rows[:, None] == columns, 0.5, weights[columns] / (n * r))

    return f


def formula(name: str, n: int, device: Device) -> Callable[[Any, Any], Any]:
    points = device.to_device(sphere(n))
    return scattering(points, default_wavenumber(n)) if name == "scattering" else potential(points)


def solve(n: int, arguments: argparse.Namespace) -> output.Row:
    device, entries = arguments.device, []
    f, b = formula(arguments.matrix, n, device), right_hand_side(n, CPU)
    a = tcsolve.from_function(lambda i, j: entries.append(len(i) * len(j)) or f(i, j), (n, n))
    options = {"device": device.name, "precision": arguments.precision, "progress": arguments.progress}
    seconds, (x, report) = timed(lambda: without_estimates(a, b, options), device.wait)
    # CuPy's pool keeps all that it has held.
    peak = (
        load_cupy().get_default_memory_pool().total_bytes()
        if device.is_gpu
        else tracemalloc.get_traced_memory()[1]
    )

    steps, x = device.xp.arange(n), device.to_device(x)
    with np.errstate(divide="ignore"):
        strips = [products(f(steps[rows], steps), x) for rows in spans(0, n, _CHECKED_AT_ONCE // n + 1)]
    row = {"n": n, "matrix": arguments.matrix, "method": report.method, "seconds": seconds}
    row |= {"evaluations": sum(entries) / n**2, "memory": peak / n**2}
    return row | {"backward_error": componentwise(*np.hstack(strips), b)} | summary(report)


def without_estimates(a: Any, b: Any, options: dict[str, Any]) -> tuple[Any, tcsolve.Report]:
    """Do the work of `solve`, and return its attempts too. A report's estimates would take more passes."""
    return _solve(a, b, False, True, None, False, options, report=True, estimates=False)[:2]


def main() -> None:
    parser = parser_for(__doc__, repeats=None)
    add_device(parser)
    parser.add_argument("--size", type=positive, help="the order (49152 on a GPU, and 8000 on a CPU)")
    parser.add_argument("--matrix", choices=["scattering", "potential"], default="scattering")
    parser.add_argument("--precision", default="auto", help="as in solve (%(default)s)")
    parser.add_argument("--progress", action="store_true", help="show the passes")
    arguments = parser.parse_args()
    device = arguments.device
    n = arguments.size or (49152 if device.is_gpu else 8000)
    with device.active():
        if device.is_gpu and n > _WARM_UP:
            solve(_WARM_UP, argparse.Namespace(**vars(arguments) | {"precision": "fp16"}))
            load_cupy().get_default_memory_pool().free_all_blocks()
        elif not device.is_gpu:
            tracemalloc.start()
        try:
            row = solve(n, arguments)
        except (MemoryError, ValueError) as error:
            raise SystemExit(error) from None
    output.print_table(f"{arguments.matrix}, on {device.label}", _COLUMNS, [row])
    output.save(arguments.json, output.machine(device), results=[row])
    # The residual here is in FP64 too, so it gets the contract's allowance for rounding once more.
    if not row["backward_error"] <= 2 * max(16, math.sqrt(n)) * U:
        raise SystemExit("the answer is wrong")


if __name__ == "__main__":
    main()
