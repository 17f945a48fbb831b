"""A run in the style of HPL-MxP: its rate, and its scaled residual. Run it under mpiexec or srun.

The matrix is diagonally dominant, as in that benchmark, but the generator is not the official one.
"""

import argparse
from typing import Any

import numpy as np
from harness import output, ranks
from harness.arguments import parser_for, positive
from harness.cases import right_hand_side
from harness.output import Row
from threadpoolctl import threadpool_limits

import tcsolve
from tcsolve import mpi
from tcsolve.cli.tune.timing import measure, plain
from tcsolve.device import CPU, Device, to_host

LIMIT = 16  # of the scaled residual
MOST_ITERATIONS = 50
_COLUMNS = [
    ("n", "n", ""),
    ("grid", "grid", ""),
    ("block", "block", ""),
    ("factors", "precision", ""),
    ("iterations", "iterations", ""),
    *output.TIME,
    ("GFLOP/s", "gflops", ".1f"),
    ("scaled residual", "scaled_residual", ".2e"),
    (f"under {LIMIT}", "passed", ""),
]


def scaled_residual(a: mpi.DistributedMatrix, b: np.ndarray, x: np.ndarray, comm: Any) -> float:
    """‖A x − b‖∞ / ((‖A‖∞ ‖x‖∞ + ‖b‖∞) n u), with u = 2⁻⁵³."""
    residual = ranks.whole_products(a, x, comm)[0] - b
    norm = ranks.whole_products(a, np.ones(len(b)), comm)[1].max()
    return float(abs(residual).max() / ((norm * abs(x).max() + abs(b).max()) * len(b) * 2.0**-53))


def run(world: Any, device: Device, arguments: argparse.Namespace) -> Row:
    n = arguments.size or (32768 if device.is_gpu else 6000)
    f, b = ranks.entries(n, device, dominant=True), right_hand_side(n, CPU)
    a = mpi.from_function(f, (n, n), world, grid=arguments.grid, block=arguments.block)
    options = {"device": device.name, "precision": arguments.precision, "maxiter": MOST_ITERATIONS}
    timing = measure(plain(tcsolve.solve, a, b, **options), arguments.repeats, ranks.barrier(world, device))
    residual = scaled_residual(a, b, to_host(timing.result), world)
    return {
        "n": n,
        "ranks": world.size,
        "grid": f"{a.grid[0]}x{a.grid[1]}",
        "block": a.block,
        **timing.figures(),
        "gflops": (2 / 3 * n**3 + 1.5 * n**2) / timing.median / 1e9,
        "scaled_residual": residual,
        "passed": residual < LIMIT,
        **ranks.mean_summary(tcsolve.solve_with_report(a, b, **options)[1], world),
    }


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    ranks.add_options(parser)
    parser.add_argument("--size", type=positive, help="the order (6000; 32768 on GPUs)")
    parser.add_argument("--grid", type=positive, nargs=2, metavar=("P", "Q"), help="the process grid")
    arguments = parser.parse_args()
    with ranks.job(arguments.device) as (world, device), threadpool_limits(arguments.threads):
        row = run(world, device, arguments)
        if world.rank == 0:
            output.print_table(f"HPL-MxP style, {world.size} rank(s) on {device.label}", _COLUMNS, [row])
            output.save(arguments.json, output.machine(device), results=[row])
    raise SystemExit(0 if row["passed"] else 1)


if __name__ == "__main__":
    main()
