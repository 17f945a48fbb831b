"""The files of a job whose ranks share one system: A and a large b are spread, and x is collected."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tcsolve import mpi
from tcsolve.arrays import Array
from tcsolve.cli.errors import UsageError
from tcsolve.cli.ranks import Ranks
from tcsolve.driver.dispatch import guard_of
from tcsolve.io.hdf5 import open_dataset
from tcsolve.io.reading import detect, input_errors
from tcsolve.io.source import Source
from tcsolve.io.system import Reading, SystemReading
from tcsolve.io.writing import is_written_in_strips, write
from tcsolve.matrix.strips import gather_strips
from tcsolve.mpi.transports import BETWEEN_GPUS

Layout = dict[str, Any]  # grid, block and transport, as `mpi.load` and `mpi.distribute` take them
_LARGE_COLUMNS, _LARGE_ENTRIES = 16, 2**17  # from which on b is spread


def checked_layout(ranks: Ranks, grid: str | None, block: int | None, transport: str | None) -> Layout:
    if ranks.comm is None and (grid or block or transport):
        raise UsageError("--grid, --block and --transport need --mpi")
    if ranks.comm is None:
        return {}
    if transport not in (None, *BETWEEN_GPUS):
        raise UsageError(f"--transport must be one of {', '.join(BETWEEN_GPUS)}, not {transport!r}")
    layout: Layout = {"block": block, "transport": transport}
    if grid is not None:
        match = re.fullmatch(r"(\d+)[xX,](\d+)", grid)
        if not match or int(match[1]) * int(match[2]) != ranks.size:
            raise UsageError(f"--grid must be PxQ with P times Q = {ranks.size} ranks, not {grid!r}")
        layout["grid"] = int(match[1]), int(match[2])
    return layout


def read_matrix(a: Reading, notes: list[str], ranks: Ranks, layout: Layout) -> Any:
    """A, which is spread if there are ranks."""
    return a.load() if ranks.comm is None else _spread(a.source, a.load, notes, ranks, layout)


def read_right_side(system: SystemReading, notes: list[str], ranks: Ranks, layout: Layout) -> Any:
    """b, whole on every rank unless it is large."""
    shape = system.b.shape
    is_large = len(shape) == 2 and shape[1] >= _LARGE_COLUMNS and math.prod(shape) >= _LARGE_ENTRIES
    if ranks.size > 1 and is_large and shape[0] == system.a.shape[0]:
        return _spread(system.b.source, system.right_side, notes, ranks, layout)
    return ranks.from_root(system.right_side)


def write_solution(path: Path, x: Any, ranks: Ranks) -> None:
    if isinstance(x, mpi.DistributedMatrix):
        if is_written_in_strips(path):
            mpi.save(path, x)
            return
        with guard_of(x):
            x = np.concatenate([strip for _, strip in gather_strips(x._matrix)])
    ranks.from_root(lambda: write(path, x))


def _spread(source: Source, load: Callable[[], Array], notes: list[str], ranks: Ranks, layout: Layout) -> Any:
    """Each rank reads its own part where the format allows it. Otherwise rank 0 calls `load`."""
    if named := ranks.from_root(lambda: _in_parts(source)):
        with input_errors(source):
            return mpi.load(named.path, ranks.comm, dataset=named.name, **layout)
    with ranks.together():
        whole = load() if ranks.is_root else None
    notes.append(f"{source.path.name}: rank 0 read all of it; only .npy and HDF5 are read in parts")
    return mpi.distribute(whole, ranks.comm, **layout)


def _in_parts(source: Source) -> Source | None:
    """`source`, with the name of its dataset if it is HDF5, if it can be read in parts."""
    found = detect(source)
    if found == "hdf5":
        with open_dataset(source.path, source.name, source.choose) as dataset:
            return dataclasses.replace(source, name=source.name or dataset.name)
    return source if found == "npy" else None
