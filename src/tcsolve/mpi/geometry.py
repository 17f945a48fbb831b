"""The grid and the blocks of a new distributed matrix."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, Device, device_of, gpu
from tcsolve.driver.grid_cost import Cluster, Pair, cheapest_layout
from tcsolve.matrix.block_cyclic import BlockCyclic, grid_axes
from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.mpi.communicators import Communicators
from tcsolve.mpi.grid import Grid
from tcsolve.mpi.runtime import gpu_for
from tcsolve.mpi.transports import BETWEEN_GPUS
from tcsolve.options import require_count, require_one_of

_LARGE = 2048  # the order from which a matrix may be meant for GPUs


def choose_layout(
    comms: Communicators, shape: Pair, grid: Pair | None, block: int | None
) -> tuple[Pair, int]:
    """Fill in the grid and the block from the cost model. This is collective, and rank 0 decides."""
    line = line_of(comms)
    nodes = line.allgather(comms.node)
    layout: Any = None
    if line.rank == 0:
        index = gpu_for(comms.local_rank) if min(shape) >= _LARGE else None
        cluster = (
            Cluster.of_cpus(nodes, CPU.profile)
            if index is None
            else Cluster.of_gpus(nodes, gpu(index).profile)
        )
        layout = cheapest_layout(cluster, shape, grid, block)
    agreed: tuple[Pair, int] = line.bcast(layout)
    return agreed


def _pair(name: str, value: Any, least: int) -> Pair:
    numbers = np.asarray(value, object)
    if numbers.shape != (2,) or not all(isinstance(v, int | np.integer) and v >= least for v in numbers):
        raise ValueError(f"{name} must be two integers of at least {least}, not {value!r}")
    return int(numbers[0]), int(numbers[1])


@dataclass(frozen=True)
class Geometry:
    comm: Grid
    rows: BlockCyclic
    columns: BlockCyclic
    dtype: DType

    @property
    def local_shape(self) -> Pair:
        return self.rows.count, self.columns.count

    def matrix(self, local: Array, on_gpu: bool = False) -> DistributedMatrix:
        """Wrap this rank's share. If any rank's is on a GPU, every rank's goes to one."""
        device: Device = device_of(local)
        if any(self.comm.allgather(on_gpu or device.is_gpu)) and device is CPU:
            device = gpu(self.comm.choose_gpu())
        comm = self.comm.on(device)
        if device.is_gpu:
            comm.warn_of_idle_gpus(device)
        return DistributedMatrix(Matrix(device.to_device(local), self.rows, self.columns, device, comm))


def agree_on_geometry(
    comms: Communicators, call: str, shape: Any, dtype: DType, grid: Any, block: Any, transport: str | None
) -> Geometry:
    """Check the arguments, here and against the other ranks', and fill in the defaults."""
    line = line_of(comms)
    shape = _pair("shape", shape, 0)
    grid = None if grid is None else _pair("grid", grid, 1)
    if grid and grid[0] * grid[1] != line.size:
        raise ValueError(
            f"a grid of {grid[0]} x {grid[1]} does not match the communicator's {line.size} ranks"
        )
    if block is not None:
        require_count("block", block)
        block = int(block)
    transport = transport or os.environ.get("TCSOLVE_TRANSPORT") or None
    require_one_of("transport (or TCSOLVE_TRANSPORT)", transport, [None, *BETWEEN_GPUS])
    require_agreement(line, call=call, shape=shape, dtype=dtype, grid=grid, block=block, transport=transport)
    if grid is None or block is None:
        grid, block = choose_layout(comms, shape, grid, block)
    return Geometry(Grid(comms, grid, transport), *grid_axes(shape, grid, block, line.rank), dtype)


def line_of(comms: Communicators) -> Grid:
    """Return all ranks as one row, for talk before a grid is agreed."""
    return Grid(comms, (1, comms.world.size), None)
