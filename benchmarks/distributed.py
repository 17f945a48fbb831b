"""Strong and weak scaling over MPI, beside ScaLAPACK's pdgesv. Run it under mpiexec or srun.

Each smaller count uses the first ranks of the job, while the others sleep.
"""

import argparse
import contextlib
import ctypes.util
import math
from typing import Any

from harness import memory, output, ranks, scalapack
from harness.arguments import parser_for, positive
from harness.cases import right_hand_side
from harness.output import Row
from harness.residuals import componentwise
from threadpoolctl import threadpool_limits

import tcsolve
from tcsolve import mpi
from tcsolve.cli.tune.timing import plain, race
from tcsolve.device import CPU, Device

_COLUMNS = [
    ("solver", "solver", ""),
    ("ranks", "ranks", ""),
    ("n", "n", ""),
    ("grid", "grid", ""),
    ("block", "block", ""),
    *output.TIME,
    ("efficiency", "efficiency", ".0%"),
    ("over pdgesv", "speedup", ".2f"),
    *output.ACCURACY,
    ("factors", "precision", ""),
    *output.FACTOR_PHASES,
    output.PHASES[-1],
    ("peak / share", "memory_over_share", ".2f"),
]


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__, repeats=3)
    ranks.add_options(parser)
    parser.add_argument(
        "--size", type=positive, help="the order on the most ranks (6000; 32768 on GPUs); "
        "weak scaling keeps the memory per rank as it is there",
    )  # fmt: skip
    parser.add_argument("--ranks", type=positive, nargs="+", help="the counts (powers of two, and all)")
    parser.add_argument(
        "--rows", type=positive, nargs="+", default=[], metavar="P",
        help="time tcsolve on grids with so many process rows too, where they divide the ranks",
    )  # fmt: skip
    parser.add_argument("--scaling", nargs="+", choices=["strong", "weak"], default=["strong", "weak"])
    parser.add_argument(
        "--scalapack",
        metavar="LIBRARY",
        help="its path, or 'none' (for CPU ranks, the system's if it has one)",
    )
    parser.add_argument(
        "--scalapack-blocks", type=positive, nargs="+", default=[32, 64, 128, 256], metavar="NB",
        help="the block sizes from which pdgesv gets its best (%(default)s)",
    )  # fmt: skip
    return parser.parse_args()


def find_scalapack(given: str | None, world: Any, device: Device) -> ctypes.CDLL | None:
    """Return the library if every rank can load it. One that was named has to load."""
    if given == "none" or (given is None and device.is_gpu):
        return None
    library, problem = None, None
    try:
        library = scalapack.load(given or ctypes.util.find_library("scalapack") or "libscalapack.so")
    except OSError as error:
        problem = str(error)
    problem = next(filter(None, world.allgather(problem)), None)
    if problem and world.rank == 0:
        print(
            f"ScaLAPACK cannot be used ({problem}); benchmarks/README.md says how to install it.", flush=True
        )
    if problem and given:
        raise SystemExit(1)
    return None if problem else library


def compare(
    comm: Any, device: Device, n: int, library: ctypes.CDLL | None, arguments: argparse.Namespace
) -> list[Row]:
    """Solve one system with each solver. The peak of memory includes the rank's share of A."""
    b, options = right_hand_side(n, CPU), {"device": device.name, "precision": arguments.precision}
    peak = memory.watch(device)
    a = mpi.from_function(ranks.entries(n, device), (n, n), comm, block=arguments.block)
    tcsolve.solve(a, b, **options)
    peaks, shares = comm.allgather(peak()), comm.allgather(a.local.nbytes)
    details = {
        "tcsolve": {
            "layout": (a.grid, a.block),
            "peak_bytes": peaks,
            "share_bytes": shares,
            "memory_over_share": max(p / share for p, share in zip(peaks, shares, strict=True) if share),
            **ranks.mean_summary(tcsolve.solve_with_report(a, b, **options)[1], comm),
        }
    }
    contenders = {"tcsolve": plain(tcsolve.solve, a, b, **options)}
    for p in (p for p in arguments.rows if comm.size % p == 0 and p != a.grid[0]):
        name, grid = f"tcsolve, P = {p}", (p, comm.size // p)
        other = mpi.from_function(ranks.entries(n, device), (n, n), comm, grid=grid, block=arguments.block)
        report = tcsolve.solve_with_report(other, b, **options)[1]
        details[name] = {"layout": (grid, other.block), **ranks.mean_summary(report, comm)}
        contenders[name] = plain(tcsolve.solve, other, b, **options)
    with contextlib.ExitStack() as stack:
        if library:
            tried = scalapack.search(library, comm, b, arguments.scalapack_blocks)
            best = min(tried, key=tried.__getitem__)
            peer = stack.enter_context(scalapack.system(library, comm, b, best))
            contenders["pdgesv"] = peer.prepare
            search = [{"grid": grid, "block": block, "seconds": t} for (grid, block), t in tried.items()]
            details["pdgesv"] = {"layout": best, "phases": {}, "search": search}
        timings = race(contenders, arguments.repeats, ranks.barrier(comm, device))
    rows = []
    for name, timing in timings.items():
        x = peer.whole(timing.result) if name == "pdgesv" else timing.result
        (p, q), block = details[name].pop("layout")
        rows.append(
            {"solver": name, "ranks": comm.size, "n": n, "grid": f"{p}x{q}", "block": block}
            | timing.figures()
            | {"backward_error": componentwise(*ranks.whole_products(a, x, comm), b)}
            | {"speedup": timings["pdgesv"].median / timing.median if library else None}
            | details[name]
        )
    return rows


def with_efficiency(rows: list[Row]) -> list[Row]:
    """Add each row's flop rate per rank, over that of the same solver on the fewest ranks."""

    def rate(row: Row) -> float:
        return row["n"] ** 3 / (row["seconds"] * row["ranks"])

    rows = sorted(rows, key=lambda row: row["ranks"])
    first = {row["solver"]: rate(row) for row in reversed(rows)}
    return [row | {"efficiency": rate(row) / first[row["solver"]]} for row in rows]


def scale(world: Any, device: Device, library: ctypes.CDLL | None, arguments: argparse.Namespace) -> None:
    powers = [2**k for k in range(world.size.bit_length())]
    counts = sorted(set(arguments.ranks or [*powers, world.size]), reverse=True)
    if counts[0] > world.size:
        raise SystemExit(
            f"--ranks {counts[0]} needs more than the job's {world.size}" * (world.rank == 0) or 1
        )
    size = arguments.size or (32768 if device.is_gpu else 6000)
    measured: dict[tuple[int, int], list[Row]] = {}
    results: list[Row] = []
    for scaling in arguments.scaling:
        rows: list[Row] = []
        for count in counts:
            n = size if scaling == "strong" else max(1, round(size * math.sqrt(count / counts[0])))
            if (count, n) not in measured:
                comm, taking_part = world.Split(world.rank < count), world.rank < count
                measured[count, n] = compare(comm, device, n, library, arguments) if taking_part else []
                ranks.rest(world)
            rows += measured[count, n]
        if world.rank == 0:
            rows = [{"scaling": scaling} | row for row in with_efficiency(rows)]
            results += rows
            output.print_table(f"{scaling.capitalize()} scaling on {device.label}", _COLUMNS, rows)
            output.save(arguments.json, output.machine(device), results=results)


def main() -> None:
    arguments = parse()
    with ranks.job(arguments.device) as (world, device):
        library = find_scalapack(arguments.scalapack, world, device)
        with threadpool_limits(arguments.threads):  # after loading, so that ScaLAPACK's BLAS is limited too
            scale(world, device, library, arguments)


if __name__ == "__main__":
    main()
