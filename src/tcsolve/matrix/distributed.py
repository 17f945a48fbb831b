"""The handle that users hold for a distributed matrix."""

from typing import Any

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device.layout import spans
from tcsolve.matrix.comm import Comm, require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.formula import never_stored
from tcsolve.matrix.inputs.rhs import from_vectors, to_vectors
from tcsolve.matrix.inputs.validation import result_dtype, unwrap
from tcsolve.matrix.strips import columns_at_once, empty_like, fetch_columns, store_columns
from tcsolve.precision import double

_COPIES_IN_PRODUCT = 8  # of each column of x, while it is gathered, converted, multiplied and summed


class DistributedMatrix:
    """A matrix in ScaLAPACK's 2-D block-cyclic layout, made by the functions of `tcsolve.mpi`.

    `tcsolve.solve`, `tcsolve.lstsq` and `tcsolve.factorize` take it in place of an array, as A or as b.
    Every rank has to make the same calls in the same order.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the whole matrix."""
        return self._matrix.shape

    @property
    def dtype(self) -> DType:
        """The type of its entries."""
        return self._matrix.dtype

    @property
    def grid(self) -> tuple[int, int]:
        """The process grid (P, Q); rank r sits at row ``r // Q`` and column ``r % Q``."""
        return self._matrix.rows.ranks, self._matrix.columns.ranks

    @property
    def block(self) -> int:
        """The order of the square blocks that are dealt out."""
        return self._matrix.rows.block

    @property
    def local(self) -> Array:
        """This rank's blocks, as one NumPy or CuPy array."""
        if self._matrix.formula:
            raise never_stored("it has no local array")
        return self._matrix.local

    def __matmul__(self, x: Any) -> Any:
        """Return ``a @ x``, summed in FP64, on the device of `a`. This is collective.

        For a distributed `x` it has the grid and the blocks of `x`. For a vector or a matrix that is whole
        on every rank, it is whole too.
        """
        a = self._matrix
        with a.comm.guard(), np.errstate(all="ignore"):
            x = distributed_operand(x, "x", a.comm) if isinstance(x, DistributedMatrix) else unwrap(x, "x")[0]
            require_agreement(a.comm, call="@", matrix=a.name, x=identify(x))
            if len(x.shape) not in (1, 2) or x.shape[0] != a.shape[1]:
                raise ValueError(
                    f"a has shape {a.shape}, so x must be a vector or a matrix with {a.shape[1]} rows, "
                    f"but it has shape {x.shape}"
                )
            if not isinstance(x, Matrix):
                return _multiply(a, x) if x.ndim == 2 else _multiply(a, x[:, None])[:, 0]
            y = empty_like(x, a.shape[0], result_dtype(a.dtype, x.dtype), a.device)
            for span in spans(0, x.shape[1], columns_at_once(a.shape, x, _COPIES_IN_PRODUCT)):
                store_columns(y, span, _multiply(a, fetch_columns(x, span)))
            return DistributedMatrix(y)

    def __repr__(self) -> str:
        return (
            f"DistributedMatrix(shape={self.shape}, dtype={self.dtype}, grid={self.grid}, block={self.block})"
        )

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError("a distributed matrix is not gathered into one array; .local is this rank's share")


def distributed_operand(value: DistributedMatrix, name: str, comm: Comm | None) -> Matrix:
    """Unwrap a distributed b or x, which has to be on the same ranks as A, whose grid is `comm`."""
    if comm is None or not comm.has_same_ranks(value._matrix.comm):
        raise ValueError(f"{name} is distributed, so a must be a DistributedMatrix on the same communicator")
    if value._matrix.formula:
        raise never_stored(f"it cannot be {name}")
    return value._matrix


def identify(operand: Matrix | Array | None) -> Any:
    """Return the value that the ranks compare to check that they have passed the same operand."""
    return operand.name if isinstance(operand, Matrix) else operand


def _multiply(a: Matrix, x: Array) -> Array:
    device, dtype = a.device, result_dtype(a.dtype, x.dtype)
    with device.active():
        if 0 in (*a.shape, x.shape[1]):
            return device.xp.zeros((a.shape[0], x.shape[1]), dtype)
        vectors = device.to_dtype(to_vectors(device.to_device(x), "N", a.dtype), double(a.dtype))
        return device.to_dtype(from_vectors(a.multiply(vectors)[0], x.shape[1], "N").T, dtype)
