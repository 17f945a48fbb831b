"""Time tcsolve beside its peers, with every solver's backward error and tcsolve's time per phase."""

import argparse
import math
import sys
import time

from harness import memory, output, targets
from harness.arguments import add_device, parser_for, positive
from harness.cases import MATRICES, Case
from harness.comparison import compare, identity
from harness.output import Row, print_table
from harness.stages import SKIPPED

from tcsolve.device import Device

_CPU_SIZES = (4000,)
_GPU_SIZES = (1024, 4096, 8192, 16384, targets.ORDER)
_GPU_BYTES_PER_ENTRY = 32  # A, a peer's copy of it, and that peer's factors and workspace
_GPU_BUDGET = 420.0
_COLUMNS = [
    ("solver", "solver", ""),
    *output.TIME,
    ("over baseline", "speedup", ".2f"),
    ("over fastest", "speedup_over_usual", ".2f"),
    *output.ACCURACY,
    ("fallback", "fallback", ""),
    ("factors", "precision", ""),
    *output.PHASES,
    *output.FACTOR_PHASES[:2],
]
_TARGET_COLUMNS = [
    ("over", "name", ""),
    ("n", "n", ""),
    ("ratio", "ratio", ".2f"),
    ("target", "target", ".2f"),
    ("met", "met", ""),
]


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__, repeats=3, output="benchmark.json")
    add_device(parser)
    names = list(dict.fromkeys(name for matrices in MATRICES.values() for name in matrices))
    parser.add_argument(
        "--sizes", type=positive, nargs="+", metavar="N",
        help="orders; lstsq is 2N × N/2 (4000 on a CPU; on a GPU 1024 to 32768, and only those that fit)",
    )  # fmt: skip
    parser.add_argument("--problems", nargs="+", choices=list(MATRICES), default=list(MATRICES))
    parser.add_argument("--matrices", nargs="+", choices=names, default=names)
    parser.add_argument("--order", choices=["C", "F"], default="C", help="the memory order of A (C)")
    parser.add_argument(
        "--budget", type=float, help=f"seconds after which no call starts ({_GPU_BUDGET:.0f} on a GPU)"
    )
    arguments = parser.parse_args()
    if not any(name in MATRICES[problem] for problem in arguments.problems for name in arguments.matrices):
        parser.error("none of these matrices belongs to one of these problems")
    return arguments


def sizes_for(device: Device, wanted: list[int] | None) -> list[int]:
    if not device.is_gpu:
        return wanted or list(_CPU_SIZES)
    largest, sizes = math.isqrt(device.reclaim(sys.maxsize) // _GPU_BYTES_PER_ENTRY), wanted or _GPU_SIZES
    if max(sizes) > largest:
        print(f"Orders above {largest} are left out, since the peers would not fit on {device.label}.")
    return [n for n in sizes if n <= largest] or sys.exit(SKIPPED)


def schedule(sizes: list[int], problems: list[str], matrices: list[str]) -> list[Case]:
    """The cases that have targets come first, so that a spent budget costs the others.

    The complex matrix is the last of them, since it takes as long as four real ones.
    """
    cases = [
        Case(problem, matrix, size)
        for size in sorted(set(sizes))
        for problem in problems
        for matrix in MATRICES[problem]
        if matrix in matrices
    ]
    judged = *targets.OVER_FP64, *(("solve", matrix) for matrix in targets.MATRICES)
    first = [Case(problem, matrix, max(sizes)) for problem, matrix in judged]
    return sorted(cases, key=lambda case: (case not in first, case in first and case.matrix == "helmholtz"))


def attempt(case: Case, arguments: argparse.Namespace, deadline: float) -> tuple[list[Row], list[Row]]:
    reason = "the time budget ran out"
    if time.monotonic() < deadline:
        try:
            return compare(case, arguments.device, arguments.order, arguments.repeats, deadline)
        except Exception as error:  # a matrix that does not fit must not cost the other cases
            reason = f"{type(error).__name__}: {error}"
    return [], [identity(case) | {"solver": "all", "error": reason}]


def run(arguments: argparse.Namespace, deadline: float) -> None:
    device, facts = arguments.device, output.machine(arguments.device)
    data: dict[str, list[Row]] = {"results": [], "failures": []}
    print(f"{device.name}: {device.label}. Medians of {arguments.repeats} interleaved calls.", flush=True)
    for case in schedule(sizes_for(device, arguments.sizes), arguments.problems, arguments.matrices):
        results, failures = attempt(case, arguments, deadline)
        memory.release(device)
        title = f"{case.problem}, {case.matrix}, {case.shape[0]} × {case.shape[1]}"
        if results:
            title += ". Baseline: {baseline}. Fastest usual call: {fastest_usual}".format_map(results[0])
        print_table(title, _COLUMNS, results)
        for row in failures:
            print(f"{row['solver']} failed: {row['error']}", flush=True)
        data["results"] += results
        data["failures"] += failures
        if device.is_gpu:
            data["targets"] = targets.targets(data["results"], device.label)
        output.save(arguments.json, facts, order=arguments.order, **data)
    if data.get("targets"):
        print_table('The speed of "auto" against its targets', _TARGET_COLUMNS, data["targets"])
    print(f"\nWrote {arguments.json}.")
    if not data["results"]:
        raise SystemExit("no solver finished")


def main() -> None:
    began, arguments = time.monotonic(), parse()
    budget = arguments.budget
    if budget is None:
        budget = _GPU_BUDGET if arguments.device.is_gpu else math.inf
    with arguments.device.active():
        run(arguments, began + budget)


if __name__ == "__main__":
    main()
