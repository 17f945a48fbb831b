"""Show where a solve on a GPU spends its time, by kernel and by library routine.

Each call is put between two events, with look-ahead off so that the times add up. A short
kernel's time includes the gap in which the card waits for Python. CuPy's own kernels are in the last row.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from harness import output
from harness.arguments import parser_for, positive
from harness.cases import MATRICES, Case
from harness.output import Row

import tcsolve
from tcsolve.cli.tune.systems import LARGEST_ORDER, low_ladder, make_room
from tcsolve.device import Device, gpu
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.libraries import Handles

Marks = dict[str, list[tuple[Any, Any]]]
_COLUMNS = [("kernel", "kernel", ""), ("calls", "calls", ""), output.TIME[0], ("share", "share", ".1%")]
_REST = "CuPy's kernels, copies and waits"


@contextmanager
def marking(device: Device) -> Iterator[Marks]:
    """Yield the events before and after every call of one of our kernels or of a library."""
    marks: Marks = defaultdict(list)

    def between_events(name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start, result = device.mark(), call(*arguments)
        marks[name].append((start, device.mark()))
        return result

    def kernel(file: str, name: str, index: int, compiled: Any = launch.kernel) -> Any:
        return partial(between_events, name, compiled(file, name, index))

    def routine(library: str, method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda handles, name, *rest: between_events(f"{library} {name}", method, handles, name, *rest)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(launch, "kernel", kernel))
        for name, library in {"blas": "cuBLAS", "solver": "cuSOLVER", "tensor_gemm": "cuBLAS gemmEx"}.items():
            patches.enter_context(mock.patch.object(Handles, name, routine(library, getattr(Handles, name))))
        yield marks


def one_solve(device: Device, solve: Callable[[], Any]) -> dict[str, tuple[int, float]]:
    """Return the calls and the seconds of each kernel."""
    with marking(device) as marks:
        start, _, end = device.mark(), solve(), device.mark()
    device.wait()
    times = {name: (len(pairs), sum(device.seconds(*p) for p in pairs)) for name, pairs in marks.items()}
    return times | {_REST: (0, device.seconds(start, end) - sum(seconds for _, seconds in times.values()))}


def by_kernel(device: Device, case: Case, precision: Any, repeats: int) -> list[Row]:
    solve = partial(tcsolve.solve, *case.build(device, "C"), precision=precision, leaf=device.profile.leaf)
    with device.tuned(replace(device.profile, lookahead=False)):
        solve()  # it compiles the kernels
        runs = [one_solve(device, solve) for _ in range(repeats)]
    medians = {name: statistics.median(run[name][1] for run in runs) for name in runs[0]}
    system = {"matrix": case.matrix, "n": case.size, "precision": precision[0]}
    return [
        system
        | {"kernel": name, "calls": runs[0][name][0] or None}
        | {"seconds": medians[name], "share": medians[name] / sum(medians.values())}
        for name in sorted(medians, key=medians.__getitem__, reverse=True)
    ]


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument("--size", type=positive, help=f"the order ({LARGEST_ORDER}, or less to fit)")
    parser.add_argument("--matrices", nargs="+", choices=MATRICES["solve"], default=["gaussian", "dominant"])
    arguments = parser.parse_args()
    try:
        device = gpu()
    except tcsolve.DeviceUnavailableError as error:
        parser.error(str(error))
    n = arguments.size or next(n for n in (LARGEST_ORDER >> i for i in range(16)) if make_room(device, n))
    results = []
    for matrix in arguments.matrices:
        ladder = low_ladder(device)
        if matrix == "dominant" and ladder[0] == "fp16x3":  # as "auto" chooses
            ladder = "fp16", *ladder
        rows = by_kernel(device, Case("solve", matrix, n), ladder, arguments.repeats)
        output.print_table(f"{matrix}, n = {n}, {ladder[0]}, on {device.label}", _COLUMNS, rows)
        results += rows
        output.save(arguments.json, output.machine(device), results=results)


if __name__ == "__main__":
    main()
