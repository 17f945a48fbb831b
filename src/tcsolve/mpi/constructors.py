"""The four ways to make a distributed matrix."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tcsolve.arrays import Array, DType
from tcsolve.device import CPU, device_of, gpu, to_host
from tcsolve.device.layout import spans
from tcsolve.driver.placement import choose_home_of_formula
from tcsolve.io.matrix_file import MatrixFile, open_matrix
from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.matrix.formula import Formula, call_for_tile
from tcsolve.matrix.inputs.validation import as_stored, result_dtype, unwrap
from tcsolve.mpi.geometry import Pair, agree_on_geometry, row_grid
from tcsolve.mpi.guard import signals
from tcsolve.mpi.guard.call import collective
from tcsolve.mpi.guard.communicators import Communicators

_TILE = 512  # the maximum number of rows and of columns in one call of `f`


def distribute(
    a: Any,
    comm: Any,
    grid: Pair | None = None,
    block: int | None = None,
    root: int = 0,
    *,
    transport: str | None = None,
) -> DistributedMatrix:
    """Distribute a matrix that one rank holds.

    Parameters
    ----------
    a : (M, N) array_like
        The matrix, on rank `root`. The other ranks pass anything, such as None.
    comm : mpi4py.MPI.Intracomm
        The ranks that share the matrix.
    grid : (int, int), optional
        The process grid P × Q. By default it is 1 × Q for up to 8 ranks on one node, and otherwise
        the squarest grid. A tall matrix gets one process row, and a wide matrix one process column.
    block : int, optional
        The block size, which is also the panel width. The default suits the device.
    root : int
        The rank that holds `a`.
    transport : {"nccl", "cuda-mpi", "staged"}, optional
        How GPUs exchange blocks. By default it is the environment's ``TCSOLVE_TRANSPORT``, or else the
        first of the three that works. CPU ranks ignore it.
    """
    with collective(comm) as comms:
        world = row_grid(comms)
        require_agreement(world, call="distribute", root=root)
        if root not in range(world.size):
            raise ValueError(f"root must be a rank from 0 to {world.size - 1}, not {root!r}")
        properties: tuple[Any, ...] = ()
        if world.rank == root:
            a = unwrap(a, "a")[0]
            properties = a.shape, result_dtype(a.dtype), device_of(a).is_gpu
            if a.ndim != 2:
                raise ValueError(f"a must be a matrix, but it has shape {a.shape}")
        shape, dtype, on_gpu = world.allgather(properties)[root]
        geometry = agree_on_geometry(comms, "distribute", shape, dtype, grid, block, transport)
        local = np.empty(geometry.local_shape, dtype)
        for rank in range(world.size):
            sends, receives = [], []
            if world.rank == root:
                p, q = divmod(rank, geometry.columns.ranks)
                with device_of(a).active():
                    share = to_host(a[geometry.rows.indices(p)[:, None], geometry.columns.indices(q)])
                share = np.ascontiguousarray(share, dtype)
                if rank == root:
                    local = share
                else:
                    sends.append((rank, share))
            elif world.rank == rank:
                receives.append((root, local))
            world.exchange(sends, receives)
        return geometry.matrix(local, on_gpu)


def from_function(
    f: Callable[[Array, Array], Any],
    shape: Pair,
    comm: Any,
    dtype: DTypeLike = float,
    grid: Pair | None = None,
    block: int | None = None,
    *,
    transport: str | None = None,
    store: bool = True,
) -> DistributedMatrix:
    """Let every rank compute its own share. The other arguments are those of `distribute`.

    Parameters
    ----------
    f : callable
        ``f(rows, columns)`` gets two 1-D NumPy arrays of at most 512 global indices, and returns the
        tile of shape ``(len(rows), len(columns))``. If CuPy has been imported, `f` runs with the rank's
        GPU as the current device. If `f` returns CuPy arrays, the share is built on that GPU.
    shape : (int, int)
        The shape of the whole matrix.
    dtype : dtype
        The type of its entries.
    store : bool
        If False, the share is never stored, and `f` is called as `tcsolve.from_function` calls it: in every
        pass of a solve, on tiles of any shape, and with CuPy's indices if every rank has a GPU.
    """
    with collective(comm) as comms:
        dtype = result_dtype(np.dtype(dtype))
        call = "from_function" if store else "from_function with store=False"
        geometry = agree_on_geometry(comms, call, shape, dtype, grid, block, transport)
        rows, columns = geometry.rows.indices(), geometry.columns.indices()
        f = partial(signals.call_user_function, f)
        if not store:
            device = choose_home_of_formula(None, geometry.comm)
            formula = cast(Array, Formula.of_function(f, dtype, rows, columns, device))
            return DistributedMatrix(
                Matrix(formula, geometry.rows, geometry.columns, device, geometry.comm.on(device))
            )
        local = None  # allocated on the device of the first tile
        index = geometry.comm.choose_gpu() if "cupy" in sys.modules else None
        with (CPU if index is None else gpu(index)).active():
            for i in spans(0, len(rows), _TILE):
                for j in spans(0, len(columns), _TILE):
                    comms.votes.poll()
                    tile = call_for_tile(f, rows[i].copy(), columns[j].copy(), geometry.dtype)
                    if local is None:
                        local = device_of(tile).xp.empty(geometry.local_shape, geometry.dtype)
                    local[i, j] = device_of(local).to_device(tile)
        comms.votes.end_polling()
        return geometry.matrix(np.empty(geometry.local_shape, geometry.dtype) if local is None else local)


def from_local(
    local: Any, shape: Pair, comm: Any, grid: Pair, block: int, *, transport: str | None = None
) -> DistributedMatrix:
    """Wrap shares that are already in block-cyclic layout. The other arguments are those of `distribute`.

    Parameters
    ----------
    local : array_like
        This rank's blocks in ScaLAPACK's layout, with the first block on rank 0 and the ranks numbered
        row by row. It may be in either memory order, on the host or a GPU, and is not copied.
    shape : (int, int)
        The shape of the whole matrix.
    """
    with collective(comm) as comms:
        local = unwrap(local, "local")[0]
        dtype = result_dtype(local.dtype)
        geometry = agree_on_geometry(comms, "from_local", shape, dtype, grid, block, transport)
        if 0 in geometry.local_shape and not local.size:
            local = local.reshape(geometry.local_shape)
        if local.shape != geometry.local_shape:
            raise ValueError(
                f"local has shape {local.shape}, but this rank's share has {geometry.local_shape}"
            )
        return geometry.matrix(as_stored(local))


def load(
    path: str | os.PathLike[str],
    comm: Any,
    grid: Pair | None = None,
    block: int | None = None,
    *,
    dataset: str | None = None,
    transport: str | None = None,
) -> DistributedMatrix:
    """Let every rank read its own share of a file. The other arguments are those of `distribute`.

    Parameters
    ----------
    path : path-like
        A .npy or HDF5 file that every rank can see.
    dataset : str, optional
        The matrix's name in an HDF5 file that holds several.
    """
    with collective(comm) as comms, open_matrix(Path(path), dataset) as file:
        dtype = result_dtype(file.dtype)
        geometry = agree_on_geometry(comms, "load", file.shape, dtype, grid, block, transport)
        _require_one_matrix(comms, file, Path(path).stat(), dtype)
        local = file.read(
            geometry.rows, geometry.columns, dtype, geometry.comm.ranks_per_device, comms.votes.poll
        )
        comms.votes.end_polling()
        return geometry.matrix(local)


def _require_one_matrix(comms: Communicators, file: MatrixFile, status: os.stat_result, dtype: DType) -> None:
    """Raise unless every rank has opened the same matrix. One path may lead to a copy on each node.

    The ranks compare checksums of a sample. If their files are distinct, one rank also reads all of each.
    """
    world = row_grid(comms)
    identity = file.name, status.st_ino, status.st_size, status.st_ctime_ns  # a copy has another ctime
    files, checksums = zip(*world.allgather((identity, file.sample_checksum(dtype))), strict=True)
    if len(set(checksums)) == 1 and len(set(files)) > 1:
        checksum = file.checksum(dtype, comms.votes.poll) if files.index(identity) == world.rank else None
        comms.votes.end_polling()
        read = world.allgather(checksum)
        checksums = tuple(read[files.index(each)] for each in files)
    for rank, theirs in enumerate(checksums):
        if theirs != checksums[0]:
            raise ValueError(
                f"the ranks disagree on the file: {files[0][0]} on rank 0 and {files[rank][0]} on rank "
                f"{rank} hold different matrices; from_local takes a share from each rank"
            )
