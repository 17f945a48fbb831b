"""A whole program, timed on the CPU with SciPy and with tcsolve."""

import argparse
from collections.abc import Callable, Mapping

import numpy as np

from harness import output
from harness.arguments import parser_for, positive
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU

_COLUMNS = [
    ("written with", "solver", ""),
    *output.TIME,
    ("speedup", "speedup", ".2f"),
    ("difference from SciPy's result", "difference", ".1e"),
]


def parse(description: str, size: int) -> argparse.Namespace:
    parser = parser_for(description, repeats=3)
    parser.add_argument("--size", type=positive, default=size, help="the number of unknowns (%(default)s)")
    return parser.parse_args()


def compare(
    title: str, versions: Mapping[str, Callable[[], np.ndarray]], arguments: argparse.Namespace
) -> None:
    """Race the versions of a program, of which the first is SciPy's, and compare what they return."""
    timings = race({name: plain(version) for name, version in versions.items()}, arguments.repeats, CPU.wait)
    baseline = next(iter(timings.values()))
    rows = [
        {
            "solver": name,
            "n": arguments.size,
            "speedup": baseline.median / timing.median,
            "difference": abs(timing.result - baseline.result).max() / abs(baseline.result).max(),
        }
        | timing.figures()
        for name, timing in timings.items()
    ]
    output.print_table(title, _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)
