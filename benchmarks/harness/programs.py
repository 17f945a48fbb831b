"""A whole program, timed on the CPU with the usual calls and with tcsolve."""

import argparse
from collections.abc import Callable, Mapping

import numpy as np

from harness import output
from harness.arguments import parser_for, positive
from harness.usual_calls import fastest
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU

Versions = Mapping[str, Callable[[], np.ndarray]]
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


def compare(title: str, peers: Versions, ours: Versions, arguments: argparse.Namespace) -> None:
    """Time each version of a program against the fastest of the `peers`.

    The first of the `peers` is SciPy's version, with whose result the others are compared.
    """
    contenders = {name: plain(version) for name, version in {**peers, **ours}.items()}
    timings = race(contenders, arguments.repeats, CPU.wait)
    baseline, expected = fastest(timings, peers), timings[next(iter(peers))].result
    rows = [
        {
            "solver": name,
            "n": arguments.size,
            "baseline": baseline,
            "speedup": timings[baseline].median / timing.median,
            "difference": abs(timing.result - expected).max() / abs(expected).max(),
        }
        | timing.figures()
        for name, timing in timings.items()
    ]
    output.print_table(f"{title}; speedup over {baseline}", _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)
