"""Show how the time and the peak extra memory of a CPU solve grow with n, for a Gaussian matrix."""

import math

import numpy as np
from harness import memory, output
from harness.arguments import parser_for, positive
from harness.cases import Case
from harness.output import Row
from harness.reports import summary
from harness.residuals import backward_error

import tcsolve
from tcsolve.cli.tune.timing import Timing, timed
from tcsolve.device import CPU

_COLUMNS = [
    ("n", "n", ""),
    *output.TIME,
    ("GFLOP/s", "gflops", ".1f"),
    ("extra bytes / n²", "bytes_per_entry", ".2f"),
    *output.ACCURACY,
    ("factors", "precision", ""),
]


def measure(n: int, repeats: int) -> Row:
    a, b = Case("solve", "gaussian", n).build(CPU, "C")
    x, report = tcsolve.solve_with_report(a, b, device="cpu")  # this is the warm-up too
    timing, peaks = Timing(), []
    for _ in range(repeats):
        peak = memory.watch(CPU)
        timing.samples.append(timed(lambda: tcsolve.solve(a, b, device="cpu"), CPU.wait)[0])
        peaks.append(peak())
    return {
        "n": n,
        **timing.figures(),
        "gflops": 2 / 3 * n**3 / timing.median / 1e9,
        "peak_bytes": max(peaks),
        "bytes_per_entry": max(peaks) / n**2,
        "backward_error": backward_error(a, b, x),
        **summary(report),
    }


def exponent(rows: list[Row], key: str) -> float:
    """Fit p in figure = c nᵖ by least squares on the logarithms."""
    points = [(row["n"], row[key]) for row in rows if row[key] > 0]
    return float(np.polyfit(*np.log(points).T, 1)[0]) if len(points) > 1 else math.nan


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument(
        "--sizes", type=positive, nargs="+", default=[2500, 5000, 10000, 14000, 20000], metavar="N",
        help="orders (%(default)s)",
    )  # fmt: skip
    arguments = parser.parse_args()
    rows: list[Row] = []
    for n in sorted(set(arguments.sizes)):
        print(f"n = {n} ...", flush=True)
        rows.append(measure(n, arguments.repeats))
        fits = [
            {"first": part[0]["n"], "time": exponent(part, "seconds"), "memory": exponent(part, "peak_bytes")}
            for part in (rows[start:] for start in range(len(rows) - 1))
        ]
        output.save(arguments.json, output.machine(CPU), results=rows, exponents=fits)
    output.print_table(f"tcsolve.solve on {CPU.label}", _COLUMNS, rows)
    columns = [("from n", "first", ""), ("time", "time", ".2f"), ("memory", "memory", ".2f")]
    output.print_table(f"Exponents of n, fitted up to n = {rows[-1]['n']}", columns, fits)


if __name__ == "__main__":
    main()
