"""The process grid and the block size of a new distributed matrix."""

import math
import os
from dataclasses import dataclass
from typing import Any

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, Device, device_of, gpu
from tcsolve.device.layout import ceil_div
from tcsolve.matrix.block_cyclic import BlockCyclic, grid_axes
from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.mpi.grid import Grid
from tcsolve.mpi.guard.communicators import Communicators
from tcsolve.mpi.runtime import gpu_for
from tcsolve.mpi.transports import BETWEEN_GPUS
from tcsolve.options import require_count, require_one_of, require_pair

Pair = tuple[int, int]

# benchmarks/traffic.py compares these defaults with the fastest layouts of a cost model.
_MAX_RANKS_IN_ONE_ROW = 8  # a longer row needs narrow blocks, and so more steps, to balance the load
_MIN_BLOCKS_PER_RANK = 8  # in each dimension; with fewer, the work and the memory are unevenly divided
_MIN_BLOCK = 16
_MIN_GPU_ORDER = 2048  # a smaller matrix has narrow blocks on any device, so CUDA need not be started


def default_grid(shape: Pair, ranks: int, is_one_node: bool) -> Pair:
    """Return one process row for a few ranks of one node, and otherwise the squarest grid with P ≤ Q.

    In one process row each panel lies on one rank, so pivoting needs no communication.
    A square grid sends the fewest bytes.
    """
    m, n = shape
    if m != n:  # QR has to gather any panel that is not on one rank
        return (1, ranks) if m > n else (ranks, 1)
    if is_one_node and ranks <= _MAX_RANKS_IN_ONE_ROW:
        return 1, ranks
    p = max(p for p in range(1, math.isqrt(ranks) + 1) if ranks % p == 0)
    return p, ranks // p


def default_block(shape: Pair, grid: Pair, device_block: int) -> int:
    """Return the largest power of two, up to `device_block`, that leaves every rank enough blocks."""
    (m, n), (p, q) = shape, grid
    limit = min(device_block, min(m // p, n // q) // _MIN_BLOCKS_PER_RANK)
    # A matrix with very few columns or rows gets narrower blocks, so that one rank does not hold it all.
    least = _MIN_BLOCK if m == n else min(_MIN_BLOCK, ceil_div(min(shape), p * q))
    return max(least, 1 << max(limit.bit_length() - 1, 0))


@dataclass(frozen=True)
class Geometry:
    """Everything about a distributed matrix except its entries."""

    comm: Grid
    rows: BlockCyclic
    columns: BlockCyclic
    dtype: DType

    @property
    def local_shape(self) -> Pair:
        return self.rows.count, self.columns.count

    def matrix(self, local: Array, on_gpu: bool = False) -> DistributedMatrix:
        """Return the matrix with this rank's share `local`. If any share is on a GPU, all move to GPUs."""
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
    """Validate the arguments, compare them with those of the other ranks, and fill in the defaults."""
    world = row_grid(comms)
    shape = require_pair("shape", shape, 0)
    grid = None if grid is None else require_pair("grid", grid, 1)
    if grid and grid[0] * grid[1] != world.size:
        raise ValueError(
            f"a grid of {grid[0]} x {grid[1]} does not match the communicator's {world.size} ranks"
        )
    if block is not None:
        require_count("block", block)
        block = int(block)
    transport = transport or os.environ.get("TCSOLVE_TRANSPORT") or None
    require_one_of("transport (or TCSOLVE_TRANSPORT)", transport, [None, *BETWEEN_GPUS])
    require_agreement(world, call=call, shape=shape, dtype=dtype, grid=grid, block=block, transport=transport)

    grid = grid or default_grid(shape, world.size, is_one_node=comms.ranks_on_node == world.size)
    if block is None:  # the nodes may have different profiles, so that of rank 0 decides
        index = gpu_for(comms.local_rank) if world.rank == 0 and min(shape) >= _MIN_GPU_ORDER else None
        device = CPU if index is None else gpu(index)
        block = default_block(shape, grid, world.bcast(device.profile.block))
    return Geometry(Grid(comms, grid, transport), *grid_axes(shape, grid, block, world.rank), dtype)


def row_grid(comms: Communicators) -> Grid:
    """Return all ranks as a 1 × size grid, for communication that involves no matrix."""
    return Grid(comms, (1, comms.world.size), None)
