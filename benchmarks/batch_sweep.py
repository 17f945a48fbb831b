"""Time `tcsolve batch` on nearby boundary-element matrices in one HDF5 file, with and without `sweep`."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from harness import output
from harness.arguments import parser_for, positive
from harness.cases import right_hand_side
from harness.residuals import backward_error

from tcsolve import gallery
from tcsolve.cli.tune.timing import Call, race
from tcsolve.device import CPU
from tcsolve.studies.boundary_elements import default_wavenumber

_COLUMNS = [("batch", "case", ""), *output.TIME, ("time over the first", "ratio", ".2f"), output.ACCURACY[0]]
_JOB = '[[job]]\na = "in.h5:K/*"\nb = "in.h5:f"\noutput = "{case}.h5:*"\ndevice = "cpu"\nsweep = {sweep}\n'


def prepare(folder: Path, case: str) -> Call:
    (folder / "jobs.toml").write_text(_JOB.format(case=case, sweep=str(case == "sweep").lower()))
    (folder / "results.jsonl").unlink(missing_ok=True)
    command = [sys.executable, "-m", "tcsolve", "batch", "jobs.toml", "--results", "results.jsonl"]
    return partial(subprocess.run, command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = parser_for(__doc__, repeats=3)
    parser.add_argument("--size", type=positive, default=3000, help="the order (%(default)s)")
    parser.add_argument("--count", type=positive, default=12, help="of matrices (%(default)s)")
    parser.add_argument("--step", type=float, default=1e-3, help="relative, of the wavenumber (%(default)s)")
    arguments = parser.parse_args()
    n, rows = arguments.size, []
    with tempfile.TemporaryDirectory() as name, h5py.File(Path(name, "in.h5"), "w", locking=False) as given:
        given["f"] = b = right_hand_side(n, CPU)
        for i in range(arguments.count):
            given[f"K/{i}"] = gallery.helmholtz(
                n, wavenumber=default_wavenumber(n) * (1 + i * arguments.step)
            )
        given.flush()
        contenders = {case: partial(prepare, Path(name), case) for case in ("plain", "sweep")}
        timings = race(contenders, arguments.repeats, CPU.wait)
        for case, timing in timings.items():
            with h5py.File(Path(name, f"{case}.h5")) as found:
                error = np.max([backward_error(a[()], b, found[i][()]) for i, a in given["K"].items()])
            ratio = timing.median / timings["plain"].median
            rows.append({"case": case, "ratio": ratio, "backward_error": error} | timing.figures())
    output.print_table(f"{arguments.count} matrices of order {n}", _COLUMNS, rows)
    output.save(arguments.json, output.machine(CPU), results=rows)


if __name__ == "__main__":
    main()
