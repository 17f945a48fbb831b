"""One system, solved by tcsolve and by its peers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import tcsolve
from harness import cpu_peers, gpu_peers
from harness.answer import Answer
from harness.cases import Case
from harness.output import Row
from harness.reports import summary
from harness.residuals import backward_error
from harness.usual_calls import USUAL_CALLS, fastest
from tcsolve.cli.tune.timing import Timing, plain, race
from tcsolve.device import Device

AUTO = "tcsolve"
_ENTRIES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "solve": (tcsolve.solve, tcsolve.solve_with_report),
    "pos": (partial(tcsolve.solve, assume_a="pos"), partial(tcsolve.solve_with_report, assume_a="pos")),
    "lstsq": (lambda a, b, **options: tcsolve.lstsq(a, b, **options)[0], tcsolve.lstsq_with_report),
}


def _variants(device: Device) -> dict[str, Row]:
    pinned = {f"{AUTO} {name}": {"precision": name} for name in ("fp16", "fp16x3") if device.is_gpu}
    variants = {AUTO: {}, **pinned, f"{AUTO} extended": {"residual": "extended"}}
    return {name: {"device": device.name, **options} for name, options in variants.items()}


def identity(case: Case) -> Row:
    return {"problem": case.problem, "matrix": case.matrix, "m": case.shape[0], "n": case.shape[1]}


def _figures(timing: Timing, a: Any, b: Any) -> Row:
    x, count = timing.result if isinstance(timing.result, Answer) else Answer(timing.result)
    return timing.figures() | {
        "phases": {},
        "backward_error": None if x is None else backward_error(a, b, x),
        "iterations": count if count is None or count >= 0 else None,
        "fallback": None if count is None else count < 0,
        "returned_count": count,
    }


def compare(
    case: Case, device: Device, order: str, repeats: int, deadline: float
) -> tuple[list[Row], list[Row]]:
    """Return a row for each solver that finished, and one for each that did not."""
    a, b = case.build(device, order)
    (solve, solve_with_report), variants = _ENTRIES[case.problem], _variants(device)
    peers = (gpu_peers if device.is_gpu else cpu_peers).peers(case.problem, a, b)
    ours = {name: plain(solve, a, b, **options) for name, options in variants.items()}
    timings = race(ours | peers, repeats, device.wait, deadline, tolerant=True)
    baseline = next(iter(peers))
    # On a GPU the baseline is already the usual call: CuPy's solve, or cuSOLVER's Cholesky or QR.
    usual = fastest(timings, [baseline] if device.is_gpu else USUAL_CALLS[case.problem])
    results, failures = [], []
    for name, timing in timings.items():
        row = identity(case) | {"solver": name}
        if timing.failure:
            failures.append(row | {"error": timing.failure})
            continue
        ratio = None if timings[baseline].failure else timings[baseline].median / timing.median
        row |= _figures(timing, a, b) | {"baseline": baseline, "speedup": ratio}
        row["fastest_usual"] = usual
        row["speedup_over_usual"] = timings[usual].median / timing.median if usual else None
        if name in variants and time.monotonic() < deadline:
            row |= summary(solve_with_report(a, b, **variants[name])[1])
        results.append(row)
    return results, failures
