"""A whole solver in a stream or a file: its header, its matrix and its factors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from tcsolve.device import CPU, gpu_count
from tcsolve.driver.kept import KeptLadder
from tcsolve.io.atomic import replacing, require_writable
from tcsolve.io.errors import OutputError
from tcsolve.io.saved.archive import Reader, Writer
from tcsolve.io.saved.factors import write_factors
from tcsolve.io.saved.header import Header, describe, interpret, require_known
from tcsolve.matrix.block_cyclic import BlockCyclic
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.options import parse

LayOut = Callable[[Header], tuple[Comm, BlockCyclic, BlockCyclic]]  # chooses the grid and its two axes


@contextmanager
def replacing_on_root(path: Path, comm: Comm) -> Iterator[IO[bytes] | None]:
    """Yield, on rank 0, a stream that takes the place of `path` once it is complete."""
    if comm.rank:
        yield None
        return
    try:
        require_writable(path)
        with replacing(path) as stream:
            yield stream
    except OutputError as error:
        kind = type(error.__cause__) if isinstance(error.__cause__, OSError) else OSError
        raise kind(str(error)) from None


def write_solver(
    stream: IO[bytes] | None, a: Matrix, request: Request, ladder: KeptLadder | None, answers_on_gpu: bool
) -> None:
    """Every rank calls this, and rank 0 has the `stream`."""
    header = describe(a, request, ladder, answers_on_gpu)
    with ExitStack() as stack, a.device.active():
        writer = Writer(stream, a.comm, stack)
        writer.write_header(header)
        writer.write_matrix("matrix", a)
        if ladder and ladder.factorization and header["factors"]:
            write_factors(writer, ladder.factorization)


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
