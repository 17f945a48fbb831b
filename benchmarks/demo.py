"""Solve a boundary-element system for the scattering of sound, and time it beside NumPy and SciPy."""

import numpy as np
from harness import output, usual_calls
from harness.arguments import add_device, parser_for, positive
from harness.cases import right_hand_side
from harness.output import Row
from harness.residuals import backward_error

import tcsolve
from tcsolve import gallery
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU, Device

_COLUMNS = [("call", "solver", ""), *output.TIME, ("speedup", "speedup", ".2f"), output.ACCURACY[0]]


def mixed_options(a: np.ndarray, b: np.ndarray, device: Device) -> Row:
    """Return the options that make tcsolve start below FP64 on this device."""
    if tcsolve.solve_with_report(a, b, device=device.name)[1].attempts[0].precision != "fp64":
        return {"device": device.name}
    ladder = ("fp16" if device.is_gpu and device.capability >= 70 else "fp32", "fp64")
    print(f'At this size "auto" expects FP64 to be faster, so the demo passes precision={ladder}.')
    return {"device": device.name, "precision": ladder}


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    add_device(parser)
    parser.add_argument("--size", type=positive, default=3000, help="the number of unknowns (%(default)s)")
    arguments = parser.parse_args()
    n, device = arguments.size, arguments.device

    print(
        f"Sound scattered by a sphere: {n} complex unknowns, on {device.name} ({device.label}).", flush=True
    )
    a, b = gallery.helmholtz(n), right_hand_side(n, CPU).astype(complex)
    options = mixed_options(a, b, device)
    report = tcsolve.solve_with_report(a, b, **options)[1]
    print(f"\n{report}", flush=True)

    peers = usual_calls.contenders("solve", a, b)
    contenders = {"tcsolve.solve": plain(tcsolve.solve, a, b, **options), **peers}
    with device.active():
        timings = race(contenders, arguments.repeats, device.wait)
    fastest = usual_calls.fastest(timings, peers)
    rows = [
        {
            "solver": name,
            "speedup": timings[fastest].median / timing.median,
            "backward_error": backward_error(a, b, timing.result),
        }
        | timing.figures()
        for name, timing in timings.items()
    ]
    title = f"From host arrays to a host array; speedup over the fastest usual call ({fastest})"
    output.print_table(title, _COLUMNS, rows)
    output.save(arguments.json, output.machine(device), results=rows, report=report.to_dict())


if __name__ == "__main__":
    main()
