"""Writing a distributed matrix to a file."""

import os
from pathlib import Path

from tcsolve.io.saved.whole import replacing_on_root
from tcsolve.io.writing import is_written_in_strips, write_strips
from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.matrix.formula import never_stored
from tcsolve.matrix.strips import gather_strips


def save(path: str | os.PathLike[str], a: DistributedMatrix) -> None:
    """Write a distributed matrix to a file, which `load` reads on any grid.

    Every rank calls this, and rank 0 writes a few rows at a time. The file is replaced atomically.

    Parameters
    ----------
    path : path-like
        A name that ends in .npy, or in .h5 or .hdf5 for an HDF5 file with the one dataset ``x``.
    a : DistributedMatrix
        The matrix.

    Raises
    ------
    OSError
        If the file cannot be written, or is an HDF5 file that holds more than ``x``. An existing file is
        then unchanged.
    """
    if not isinstance(a, DistributedMatrix):
        raise TypeError(f"a must be a DistributedMatrix, not {type(a).__name__}; numpy.save writes an array")
    matrix = a._matrix
    with matrix.comm.guard():
        if matrix.formula:
            raise never_stored("it cannot be saved; make it with store=True")
        path = Path(path)
        require_agreement(matrix.comm, call="mpi.save", path=str(path), matrix=matrix.name)
        if not is_written_in_strips(path):
            raise ValueError(
                f"cannot tell which format to write {path} in; end its name in .npy, .h5 or .hdf5"
            )
        strips = gather_strips(matrix)
        with replacing_on_root(path, matrix.comm) as stream:
            if stream:
                write_strips(stream, path, matrix.shape, matrix.dtype, strips)
        for _ in strips:  # iterating makes the other ranks send their parts
            pass
