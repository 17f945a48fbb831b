"""Time "auto" on the CPU where mixed precision has nothing to offer, so that its checks are pure cost.

Each case is set beside SciPy's `solve` or `lstsq` with the same arguments, and beside the fastest usual call.
"""

import time
import warnings
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.linalg
from harness import output
from harness.arguments import parser_for
from harness.output import Row
from harness.usual_calls import QR_PAIR, USUAL_CALLS, Solve

import tcsolve
from tcsolve import gallery
from tcsolve.device import CPU

_COLUMNS = [
    ("case", "case", ""),
    ("tcsolve ms", "ms", ".3f"),
    ("over SciPy's", "over_scipy", ".2f"),
    ("over the fastest", "over_fastest", ".2f"),
    ("fastest usual call", "fastest_usual", ""),
]
_PAUSE = 0.15  # seconds for the threads of NumPy's BLAS or of SciPy's to stop spinning
Case = tuple[str, np.ndarray, np.ndarray, dict[str, Any]]
rng = np.random.default_rng(0)


def structured(g: np.ndarray) -> dict[str, np.ndarray]:
    n = g.shape[-1]
    strong = g / (4 * n) + np.eye(n)
    return {
        "diagonal": strong * np.eye(n),
        "tridiagonal": np.triu(np.tril(strong, 1), -1),
        "upper triangular": np.triu(strong),
        "sym": g + g.swapaxes(-1, -2),
        "pos": strong + strong.swapaxes(-1, -2),
    }


def cases() -> Iterator[Case]:
    for n in (1, 3, 30, 100, 300, 600, 1000, 1500, 2500):
        g, b = rng.standard_normal((n, n)), rng.standard_normal(n)
        yield f"general {n}", g, b, {}
        if n in (3, 100, 300, 1000, 2500):
            yield f"general {n}, float32", g.astype("f"), b.astype("f"), {}
            yield f"general {n}, complex", g + 1j * g[::-1], b, {}
            yield f"general {n}, B = I", g, np.eye(n), {}
            yield f"climbs {n}", gallery.spectrum(n, "geometric", 1e11), b, {}
            for name, a in structured(g).items():
                yield f"{name} {n}, named", a, b, {"assume_a": name}
                yield f"{name} {n}, detected", a, b, {}
    for count, n in ((70_000, 3), (5000, 16), (300, 64), (100, 128), (20, 300)):
        g, b = rng.standard_normal((count, n, n)), rng.standard_normal((count, n, 1))
        yield f"batch {count} × {n}", g, b, {}
        yield f"batch {count} × {n}, float32", g.astype("f"), b.astype("f"), {}
        for name, a in structured(g).items():
            yield f"batch {count} × {n}, {name}", a, b, {"assume_a": name}


def fits() -> Iterator[Case]:
    shapes = (5, 2), (100, 3), (100, 100), (300, 30), (1000, 200), (1000, 600), (10_000, 10), (10_000, 100)
    for m, n in (*shapes, (100_000, 3), (100_000, 30), (1_000_000, 2), (3, 100), (30, 3000)):
        g, b = rng.standard_normal((m, n)), rng.standard_normal(m)
        yield f"lstsq {m} × {n}", g, b, {}
        if (m, n) in ((100, 3), (300, 30), (10_000, 10), (100_000, 3)):
            yield f"lstsq {m} × {n}, column-major", np.asfortranarray(g), b, {}
            yield f"lstsq {m} × {n}, float32", g.astype("f"), b.astype("f"), {}
            yield f"lstsq {m} × {n}, complex", g + 1j * g[::-1], b, {}
            yield f"lstsq {m} × {n}, 20 columns", g, rng.standard_normal((m, 20)), {}
            yield f"lstsq {m} × {n}, κ = 1e8", g @ gallery.spectrum(n, "geometric", 1e8), b, {}
            yield f"lstsq {m} × {n}, deficient", g[:, [*range(n - 1), 0]], b, {}


def peers(name: str, a: np.ndarray, options: dict[str, Any]) -> dict[str, Solve]:
    """Return the calls that can solve this case. The first is the one that tcsolve replaces."""
    if name.startswith("lstsq"):
        calls = USUAL_CALLS["lstsq"] | {
            "lstsq with gelsy": partial(scipy.linalg.lstsq, lapack_driver="gelsy")
        }
        if "deficient" in name or a.shape[0] < a.shape[1]:
            del calls[QR_PAIR]
        return calls
    calls = USUAL_CALLS["pos" if "pos" in name else "solve"]
    calls = calls | {"scipy.linalg.solve": partial(scipy.linalg.solve, **options)}
    if "triangular" in name:
        calls["solve_triangular"] = scipy.linalg.solve_triangular
    return calls


def median_time(solve: Solve, a: np.ndarray, b: np.ndarray, seconds: float) -> float:
    """Call `solve` once to warm up, and then for `seconds` and at least three times.

    The calls are not interleaved with the peers', since a pause before each would leave the caches cold.
    """
    time.sleep(_PAUSE)
    solve(a, b)
    marks = [time.perf_counter()]
    while len(marks) <= 3 or marks[-1] - marks[0] < seconds:
        solve(a, b)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def measure(case: Case, seconds: float) -> Row:
    name, a, b, options = case
    function = tcsolve.lstsq if name.startswith("lstsq") else tcsolve.solve
    ours = median_time(partial(function, device="cpu", **options), a, b, seconds)
    theirs = {peer: median_time(solve, a, b, seconds) for peer, solve in peers(name, a, options).items()}
    fastest = min(theirs, key=theirs.get)
    return {
        "case": name,
        "ms": 1e3 * ours,
        "over_scipy": ours / next(iter(theirs.values())),
        "over_fastest": ours / theirs[fastest],
        "fastest_usual": fastest,
    }


def main() -> None:
    parser = parser_for(__doc__, repeats=None)
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="NAME", help="the cases to run; * matches any text"
    )
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each call (%(default)s)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", scipy.linalg.LinAlgWarning)
    rows = []
    for case in chain(cases(), fits()):
        if any(fnmatchcase(case[0], pattern) for pattern in arguments.only):
            print(f"{case[0]} ...", flush=True)
            rows.append(measure(case, arguments.seconds))
    if not rows:
        parser.error("no case has such a name")
    output.print_table("Median times, and tcsolve's time over the peers'", _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)


if __name__ == "__main__":
    main()
