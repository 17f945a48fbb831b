"""Solve one Gaussian system on a GPU whose matrix has more than 2³¹ entries, and check the answer.

The format is pinned, since a climb to FP64 would hide a wrong offset in a product.
"""

import math
import sys
from functools import partial

from harness import output
from harness.arguments import parser_for, positive
from harness.cases import right_hand_side
from harness.reports import summary
from harness.residuals import backward_error
from harness.stages import SKIPPED

import tcsolve
from tcsolve.cli.tune.systems import low_ladder
from tcsolve.cli.tune.timing import timed
from tcsolve.device import CPU, gpu
from tcsolve.driver.capacity import survey
from tcsolve.precision import U

_COLUMNS = [
    ("n", "n", ""),
    ("A on", "input", ""),
    ("factors", "precision", ""),
    output.TIME[0],
    *output.ACCURACY,
]


def main() -> None:
    parser = parser_for(__doc__, repeats=None)
    parser.add_argument("--size", type=positive, default=49152, help="the order (%(default)s)")
    arguments = parser.parse_args()
    try:
        n, device = arguments.size, gpu()
    except tcsolve.DeviceUnavailableError as error:
        parser.error(str(error))
    room = next(capacity for capacity in survey() if capacity.name == device.name)
    if n > max(room.largest_resident, room.largest_streamed):
        print(f"order {n} fits neither on {device.label} nor streamed from the host")
        sys.exit(SKIPPED)
    home = device if n <= 0.95 * room.largest_resident else CPU  # building A leaves gaps in the pool
    a, b = tcsolve.gallery.gaussian(n, device=home.name), right_hand_side(n, home)
    options = {"device": device.name, "precision": low_ladder(device)[0], "leaf": device.profile.leaf}
    x, report = tcsolve.solve_with_report(a, b, **options)  # this also compiles the kernels
    seconds, _ = timed(partial(tcsolve.solve, a, b, **options), device.wait)
    row = {"n": n, "input": home.name, "seconds": seconds, "backward_error": backward_error(a, b, x)}
    row |= summary(report)
    output.print_table(device.label, _COLUMNS, [row])
    output.save(arguments.json, output.machine(device), results=[row], report=report.to_dict())
    # The residual here is in FP64 too, so it gets the contract's allowance for rounding once more.
    if not (row["backward_error"] <= 2 * max(16, math.sqrt(n)) * U and report.device == device.name):
        raise SystemExit(f"the answer is wrong, or did not come from the GPU:\n{report}")


if __name__ == "__main__":
    main()
