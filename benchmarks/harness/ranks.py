"""What the MPI benchmarks share: start-up, a matrix that no layout changes, and its residuals."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from harness.arguments import positive
from harness.output import Row
from harness.reports import summary
from harness.residuals import products
from tcsolve import Report, mpi
from tcsolve.cli.tune.timing import Wait
from tcsolve.device import CPU, Device, gpu, to_host
from tcsolve.mpi.runtime import gpu_for, load_mpi, locate_on_node
from tcsolve.precision import PRECISIONS


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="GPUs if every rank has one (auto)"
    )
    parser.add_argument("--precision", choices=["auto", *PRECISIONS], default="auto")
    parser.add_argument("--block", type=positive, help="tcsolve's block size (its own choice)")
    parser.add_argument("--threads", type=positive, default=1, help="BLAS threads of a rank (1)")


@contextmanager
def job(kind: str) -> Iterator[tuple[Any, Device]]:
    """Yield the world and this rank's device. An exception on one rank ends the job, so that none waits."""
    world = load_mpi().COMM_WORLD
    try:
        index = None if kind == "cpu" else gpu_for(locate_on_node(world)[0])
        everywhere = None not in world.allgather(index)
        if kind == "cuda" and not everywhere:
            raise SystemExit("--device cuda needs CuPy and a GPU on every rank")
        device = gpu(index) if everywhere else CPU
        with device.active():
            yield world, device
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        world.Abort(1)


def rest(comm: Any) -> None:
    """Wait for all ranks without spinning, which would take a core from those that are timed."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.02)


def barrier(comm: Any, device: Device) -> Wait:
    def wait() -> None:
        device.wait()
        comm.Barrier()

    return wait


def entries(n: int, device: Device, dominant: bool = False) -> Callable[[Any, Any], Any]:
    """Return `f` for `mpi.from_function`: uniform on [−½, ½), from the SplitMix64 hash of the position."""
    xp, word = device.xp, np.uint64

    def tile(rows: np.ndarray, columns: np.ndarray) -> Any:
        i, j = xp.asarray(rows.astype(word))[:, None], xp.asarray(columns.astype(word))
        z = (i * word(n) + j + word(1)) * word(0x9E3779B97F4A7C15)
        z = (z ^ (z >> word(30))) * word(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> word(27))) * word(0x94D049BB133111EB)
        values = ((z ^ (z >> word(31))) >> word(11)) * 2.0**-53 - 0.5
        return xp.where(i == j, n / 2, values) if dominant else values

    return tile


def owned(a: mpi.DistributedMatrix, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of a square matrix that a rank holds."""
    blocks, (p, q) = np.arange(a.shape[0]) // a.block, a.grid
    return np.flatnonzero(blocks % p == rank // q), np.flatnonzero(blocks % q == rank % q)


def whole_products(a: mpi.DistributedMatrix, x: Any, comm: Any) -> np.ndarray:
    """Return A x and |A||x| on every rank."""
    (rows, columns), out = owned(a, comm.rank), np.zeros((2, a.shape[0]))
    out[:, rows] = products(a.local, to_host(x)[columns])
    return comm.allreduce(out)


def mean_summary(report: Report, comm: Any) -> Row:
    """Return the report's figures, with each phase as the mean over the ranks."""
    rows = comm.allgather(summary(report))
    means = {}
    for key in ("phases", "factor_phases"):
        names = dict.fromkeys(name for row in rows for name in row[key])
        means[key] = {name: sum(row[key].get(name, 0.0) for row in rows) / len(rows) for name in names}
    return rows[0] | means | {"transport": report.transport}
