"""The entry point for a matrix that is never stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tcsolve.matrix.formula import FunctionMatrix
from tcsolve.matrix.inputs.validation import result_dtype
from tcsolve.options import require_pair


def from_function(
    f: Callable[[Any, Any], Any], shape: tuple[int, int], dtype: DTypeLike | None = None
) -> Any:
    """Return a matrix that is never stored, whose entries `f` computes whenever a solve reads them.

    `solve`, `solve_with_report`, `factorize` and `Solver.update` take it in place of an array, under the same
    contract. It is solved on a GPU if there is one, unless their `device` says otherwise, and x is of the
    same kind as b. A solver that holds it cannot be saved.

    Parameters
    ----------
    f : callable
        ``f(rows, columns)`` gets two 1-D arrays of indices, and returns the tile of shape
        ``(len(rows), len(columns))``. The indices are NumPy arrays, or CuPy arrays on a GPU, and need not be
        consecutive. An entry must be finite, and must depend on its two indices alone: a solve raises
        ValueError if it finds otherwise, whatever its `check_finite` is.
    shape : (int, int)
        The shape of the whole matrix.
    dtype : dtype, optional
        The type of its entries. By default it is the type in which `f` returns the first entry.

    Returns
    -------
    object
        It has the `shape` and the `dtype` that were given.

    Examples
    --------
    >>> import tcsolve
    >>> a = tcsolve.from_function(lambda i, j: 1 / (1 + abs(i[:, None] - j)), (2, 2))
    >>> tcsolve.solve(a, [4, 5])
    array([2., 4.])
    """
    if not callable(f):
        raise TypeError(f"f must be a function of rows and columns, not a {type(f).__name__}")
    if dtype is not None and np.dtype(dtype).kind not in "biufc":
        raise ValueError(f"dtype must be a type of number, not {np.dtype(dtype)}")
    return FunctionMatrix(
        f, require_pair("shape", shape, 0), None if dtype is None else result_dtype(np.dtype(dtype))
    )
