"""SciPy's pairs of a factorization and a solve, over a solver."""

from typing import Any, Unpack

import numpy as np

from tcsolve.api.factored import Factored, FactoredBatch
from tcsolve.driver.dispatch import guard_of, unwrap_matrix
from tcsolve.errors import warn_caller
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import Trans
from tcsolve.options import Options
from tcsolve.solver import Solver

_TRANS: tuple[Trans, ...] = "N", "T", "C"


def lu_factor(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, **options: Unpack[Options]
) -> Any:
    """Factor `a` for `lu_solve`, as `scipy.linalg.lu_factor` does.

    Parameters
    ----------
    a : (..., N, N) array_like or DistributedMatrix
        The matrix, or a batch of them. It is copied and never changed, whatever `overwrite_a` is.
    **options
        Those of `solve`.

    Returns
    -------
    object
        It stands for SciPy's ``(lu, piv)``, but cannot be unpacked. Unless `a` is a batch, it has the
        `slogdet` of a `Solver`.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        If an FP64 pivot is zero. `lu_solve` then raises, where SciPy's returns infinities.

    Examples
    --------
    >>> from tcsolve import lu_factor, lu_solve
    >>> lu_solve(lu_factor([[3, 1], [1, 2]]), [9, 8])
    array([2., 3.])
    """
    return _factor(a, False, check_finite, None, options)


def cho_factor(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Any:
    """Factor a positive definite `a` for `cho_solve`, as `scipy.linalg.cho_factor` does.

    Only the upper triangle is used, or the `lower` one. The rest is as in `lu_factor`.

    Raises
    ------
    NotPositiveDefiniteError
        If it is not positive definite.
    """
    return _factor(a, lower, check_finite, "pos", options)


def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    """Solve with what `lu_factor` returned, or any `Solver`, under the contract of `solve`.

    Parameters
    ----------
    b : (N,) or (..., N, K) array_like
        The right-hand sides, which are never changed.
    trans : {0, 1, 2}
        Solve with the matrix, its transpose or its conjugate transpose.
    """
    return _solve(lu_and_piv, b, trans, check_finite, "lu_factor")


def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    """Solve with what `cho_factor` returned, under the contract of `solve`. `b` is never changed."""
    return _solve(c_and_lower, b, 0, check_finite, "cho_factor")


def _factor(a: Any, lower: bool, check_finite: bool, assume_a: str | None, options: Options) -> Any:
    result: Factored | FactoredBatch
    with guard_of(a):
        matrix, restore = unwrap_matrix(a)
        if not isinstance(matrix, Matrix) and matrix.ndim < 2:
            matrix = matrix.reshape(1, -1)
        if matrix.shape[-2] != matrix.shape[-1]:
            raise ValueError(
                f"Expected square matrix, got a of shape {matrix.shape}; factorize takes any shape"
            )
        arguments = lower, check_finite, assume_a, options
        if isinstance(matrix, Matrix) or matrix.ndim == 2:
            result = Factored(a if isinstance(matrix, Matrix) else matrix, restore, *arguments)
        else:
            result = FactoredBatch(matrix, restore, *arguments)
    warn_caller(result.warning)
    return result


def _solve(factored: Any, b: Any, trans: int, check_finite: bool, maker: str) -> Any:
    if not isinstance(factored, Factored | FactoredBatch | Solver):
        raise TypeError(
            f"expected what tcsolve.{maker} returns, not a {type(factored).__name__}: x is checked against "
            f"the matrix, which factors from elsewhere lack. Pass tcsolve.{maker}(a) as it is; or, if you "
            f"have only the factors, use scipy.linalg.{maker.replace('factor', 'solve')}"
        )
    with factored._comm.guard():
        if not (isinstance(trans, int | np.integer) and 0 <= trans <= 2):
            raise ValueError(f"trans must be 0, 1 or 2, not {trans!r}")
        if isinstance(factored, Solver):
            return factored._solve(b, _TRANS[trans], False, check_finite=check_finite).x
        return factored.solve(b, _TRANS[trans], check_finite)
