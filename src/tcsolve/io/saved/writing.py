"""A whole solver, written to a stream or, atomically, to a file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from tcsolve.driver.kept import KeptLadder
from tcsolve.io.atomic import replacing, require_writable
from tcsolve.io.errors import OutputError
from tcsolve.io.saved.archive import Writer
from tcsolve.io.saved.factors import write_factors
from tcsolve.io.saved.header import describe
from tcsolve.matrix.comm import Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.problem import Request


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
