"""The header and the matrix of a saved solver."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tcsolve.device import CPU, gpu_count
from tcsolve.io.saved.archive import Reader
from tcsolve.io.saved.header import Header, interpret, require_known
from tcsolve.matrix.block_cyclic import BlockCyclic
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.options import parse

LayOut = Callable[[Header], tuple[Comm, BlockCyclic, BlockCyclic]]  # chooses the grid and its two axes


def read_matrix(reader: Reader, device: str | None, lay_out: LayOut | None) -> tuple[Matrix, Header]:
    """Return this process's share of A, on the host, and the header with the device that is to work."""
    device = parse({"device": device}).device
    require_known(reader.header, reader.name)
    with reader.blaming():
        header = interpret(reader.header)
    (m, n), request = header.shape, header.request
    by_rows = reader.is_by_rows("matrix", header.shape, request.dtype)
    comm, rows, columns = lay_out(header) if lay_out else (SOLO, BlockCyclic(m, 1), BlockCyclic(n, 1))
    local = np.empty((rows.count, columns.count), request.dtype, "C" if by_rows else "F")
    a = Matrix(local, rows, columns, CPU, comm)
    reader.read_matrix("matrix", a)
    has_gpus = header.works_on_gpu and all(comm.allgather(gpu_count()))
    settings = replace(request.settings, device=device or ("cuda" if has_gpus else "cpu"))
    return a, header._replace(request=request._replace(settings=settings))
