"""The entry points that solve once."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Unpack

import numpy as np

from tcsolve.api.reuse import unfactored
from tcsolve.arrays import Array
from tcsolve.driver.dispatch import Answer, answer, beside_x, guard_of, resolve, unwrap_matrix, unwrap_operand
from tcsolve.driver.routes import defers_check_of_b
from tcsolve.errors import warn_caller
from tcsolve.gradients import Arguments, find_framework
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix
from tcsolve.matrix.inputs.interop import Restore
from tcsolve.matrix.inputs.rhs import RhsLayout, Trans
from tcsolve.matrix.inputs.validation import lapack_dtype, require_finite, result_dtype
from tcsolve.matrix.request import Request, ScipyCall
from tcsolve.matrix.structure import Problem, declared
from tcsolve.options import Options, Settings, parse, require_one_of
from tcsolve.report import Report
from tcsolve.solver import Solver


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Solve ``a @ x = b`` as `scipy.linalg.solve` does, from low-precision factors where that is faster.

    An answer from low-precision factors is returned only if every column's componentwise backward error
    is at most 4u, with u = 2⁻⁵³, or has stopped halving at no more than max(16, √n)·u. Otherwise the
    matrix is factored again in a higher precision.

    PyTorch and JAX can differentiate and transform it, except over MPI. Derivatives are checked as x is,
    and reuse its factors, except in a batch of small matrices or for a small one on a GPU.

    Parameters
    ----------
    a : (..., N, N) array_like or DistributedMatrix
        A NumPy, CuPy, PyTorch or JAX array, anything that NumPy converts, or what `from_function` returns.
    b : (N,) or (..., N, K) array_like or DistributedMatrix
        The right-hand sides. It is moved to wherever it is needed, and may be distributed if `a` is.
    lower : bool
        For a symmetric, Hermitian or positive definite `assume_a`, read the lower triangle and not the
        upper one.
    overwrite_a, overwrite_b : bool
        Accepted as in SciPy. Neither array is ever changed, since refinement needs both.
    check_finite : bool
        Raise ValueError for NaN or infinity in the input. If False, they give NaN and a warning.
        So then does a singular matrix in a solve that JAX traces.
    assume_a : str, optional
        ``"general"`` or ``"gen"``, ``"symmetric"`` or ``"sym"``, ``"hermitian"`` or ``"her"``,
        ``"positive definite"`` or ``"pos"``, ``"diagonal"``, ``"tridiagonal"``, ``"banded"``,
        ``"upper triangular"`` or ``"lower triangular"``. It is trusted, and only the part that it names
        is used. By default the structure is detected.
    transposed : bool
        Solve ``a.T @ x = b``, for complex `a` too.
    **options
        precision : str or tuple of str, default "auto"
            ``"fp16"``, ``"bf16"``, ``"tf32"``, ``"fp16x3"``, ``"fp32"`` or ``"fp64"`` pins the format of
            the factors, and a tuple is a ladder to climb. The CPU emulates the first four. It alone has
            ``"fp8"``, ``"int8"`` and ``"fp16-sparse"``, which are for study.
            Diagonal, triangular and banded systems ignore it.
        refine : {"auto", "gmres", "gmres-ir", "classical", "none"}
            Flexible GMRES (the default), its nested form, classical refinement, or no refinement and
            no guarantee.
        residual : {"fp64", "extended"}
            With double-double residuals, x is refined until it is correct to about its last place.
        device : {None, "cpu", "cuda", "cuda:N"}
            By default the arrays' own GPU, and for host arrays a GPU if there is one and it pays.
        tol : float, optional
            The backward error to reach, in place of 4u.
        maxiter : int, default 100
            The most iterations in one attempt. Each is one solve with the factors.
        leaf : int, optional
            The width of the panels that are factored in FP32; a multiple of 8 keeps products aligned.
            LU and Cholesky on a GPU round it up to one, and take at most 128 columns, or 64 complex ones.
        truncate : bool, default False
            Make emulated formats truncate their sums, by a model of the A100's Tensor Cores, in place of
            rounding them, and take that GPU's block sizes. It is slow. It changes nothing on a GPU, nor
            in ``"int8"``, FP32 or FP64, and so nothing under ``"auto"``.
        progress : bool, default False
            Show a progress bar.

    Returns
    -------
    array
        x, of the same kind and on the same device as `a`; or as `b`, if that alone is PyTorch's or JAX's
        and `a` is not distributed, or if `a` is a formula. For a distributed `b` it is distributed,
        with `b`'s grid and blocks.

    Raises
    ------
    SingularMatrixError, NotPositiveDefiniteError
        If FP64 arithmetic shows it.
    ConvergenceError
        If `precision` ends below FP64 and its last format is not enough.
    DeviceUnavailableError
        If the device, or a format on it, is missing.
    MemoryError
        If the factors do not fit. That is checked before work starts.
    ValueError, TypeError
        For wrong shapes, values or options.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        If the 1-norm rcond is below the machine epsilon of x's type, or x misses the contract even
        from FP64 factors. It is a `ScalingWarning` if only the scaling of `a` is to blame.

    Examples
    --------
    >>> import tcsolve
    >>> tcsolve.solve([[3, 1], [1, 2]], [9, 8])
    array([2., 3.])
    """
    if not (type(a) is type(b) is np.ndarray) and (framework := find_framework(a, b)):
        return framework.solve(
            a, b, Arguments(solve, unfactored, lower, check_finite, assume_a, options), bool(transposed)
        )
    return _solve(a, b, lower, check_finite, assume_a, transposed, options, report=False).x


def solve_with_report(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    **options: Unpack[Options],
) -> tuple[Any, Report]:
    """Return the x of `solve`, and a `Report` on it; for a batch, an array of reports.

    The report's rcond and error bounds cost a few more solves with the factors. Where `solve` checks
    only a combination of many columns, this checks each, and refines them if one fails.
    """
    return _solve(a, b, lower, check_finite, assume_a, transposed, options, report=True)[:2]


def lstsq(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
    **options: Unpack[Options],
) -> tuple[Any, Any, Any, Any]:
    """Minimize ``‖b - a @ x‖₂`` as `scipy.linalg.lstsq` does, by a refined QR factorization.

    The contract of `solve` holds for the augmented system, so large residuals converge too. An
    underdetermined system gets its minimum-norm solution. If `a` may lack full rank, the answer comes
    from SciPy's SVD on the CPU. The other arguments and the options are those of `solve`.

    Parameters
    ----------
    a : (..., M, N) array_like or DistributedMatrix
        The matrix, or a batch of them.
    b : (M,) or (..., M, K) array_like or DistributedMatrix
        The right-hand sides.
    cond : float, optional
        Singular values below `cond` times the largest count as zero. By default the rank is judged
        after scaling the columns, so that their units do not matter, and singular values that are
        plainly rounding noise count as zero.
    lapack_driver : {"gelsd", "gelsy", "gelss"}, optional
        The routine that SciPy is asked for if the rank is in doubt. As in SciPy, "gelsy" returns no
        residues.

    Returns
    -------
    x : (N,) or (N, K) array
        The solution.
    residues : () or (K,) array
        ``‖b - a @ x‖₂²`` for each column if M > N and the rank is full; otherwise empty. In a batch,
        NaN for a matrix without full rank.
    rank : int or array
        The rank of `a`.
    s : array or None
        The singular values, if an SVD ran and `a` is no batch.

    Raises
    ------
    SingularMatrixError
        If a distributed matrix lacks full rank.

    Warns
    -----
    scipy.linalg.LinAlgWarning
        If SciPy would find another rank. It is a `ScalingWarning` if only scaling gave full rank.
        Also if the SVD finds a lower rank than the matrix has once its rows and columns are scaled.

    Examples
    --------
    >>> import tcsolve
    >>> tcsolve.lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5])[0]
    array([1., 2.])
    """
    found, rest = _lstsq(a, b, cond, check_finite, lapack_driver, options, report=False)
    return found.x, *rest


def lstsq_with_report(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
    **options: Unpack[Options],
) -> tuple[Any, Report]:
    """Return the x of `lstsq`, and a `Report` on it; for a batch, an array of reports."""
    found, _ = _lstsq(a, b, cond, check_finite, lapack_driver, options, report=True)
    return found.x, found.reports


def _solve(
    a: Any,
    b: Any,
    lower: bool,
    check_finite: bool,
    assume_a: str | None,
    transposed: bool,
    options: Mapping[str, Any],
    report: bool,
    estimates: bool = True,
) -> Answer:
    with guard_of(a):
        settings, structure = parse(options), declared(assume_a, lower)
        matrix, b, restore = _unwrap_system(a, b, settings)
        if not isinstance(matrix, Matrix) and matrix.ndim < 2:
            matrix = matrix.reshape(1, -1)
        if matrix.shape[-2] != matrix.shape[-1]:
            raise ValueError(
                f"Expected square matrix, got a of shape {matrix.shape}; lstsq solves rectangular systems"
            )
        layout = RhsLayout(matrix.shape, b.shape)
        trans: Trans = "T" if transposed else "N"
        dtype = result_dtype(matrix.dtype, b.dtype)
        problem = Problem(structure, assume_a)
        request = Request(problem, settings, dtype, check_finite, layout.columns, trans, report, estimates)
        return _answer_once(matrix, b, layout, request, restore)


def _lstsq(
    a: Any,
    b: Any,
    cond: Any,
    check_finite: bool,
    driver: str | None,
    options: Mapping[str, Any],
    report: bool,
    estimates: bool = True,
) -> tuple[Answer, tuple[Any, Any, Any]]:
    with guard_of(a):
        require_one_of("lapack_driver", driver, (None, "gelsd", "gelsy", "gelss"))
        settings, cond = parse(options), _cutoff(cond)
        matrix, b, restore = _unwrap_system(a, b, settings)
        if len(shape := matrix.shape) < 2:
            raise ValueError(f"a must be a matrix or a batch of them, but it has shape {shape}")
        if isinstance(matrix, Matrix) and len(b.shape) > 2:
            raise ValueError(f"b must be a vector or a matrix, but it has shape {b.shape}")
        layout = RhsLayout(shape, b.shape, scalar_divides=False)
        scipy = ScipyCall(cond, lapack_dtype(matrix.dtype, b.dtype), driver)
        dtype, k = result_dtype(matrix.dtype, b.dtype), layout.columns
        problem = Problem(is_least_squares=True)
        request = Request(problem, settings, dtype, check_finite, k, "N", report, estimates, scipy)
        found = _answer_once(matrix, b, layout, request, restore)
        return found, beside_x(found.solutions, shape, b.shape, request, restore)


def _unwrap_system(a: Any, b: Any, settings: Settings) -> tuple[Matrix | Array, Matrix | Array, Restore]:
    matrix, restore = unwrap_matrix(a, settings)
    restore = resolve(restore, b, isinstance(a, DistributedMatrix))
    return matrix, unwrap_operand(b, "b", matrix.comm if isinstance(matrix, Matrix) else None), restore


def _answer_once(
    a: Matrix | Array, b: Matrix | Array, layout: RhsLayout, request: Request, restore: Restore
) -> Answer:
    # Before any work is spent on a. A solver looks at a distributed b.
    if request.check_finite and not (isinstance(b, Matrix) or defers_check_of_b(a, b, request)):
        require_finite(b, "b")
    if isinstance(a, Matrix):  # a solver compares the ranks' arguments
        solver, side = (
            Solver(a, request, restore, "borrow"),
            DistributedMatrix(b) if isinstance(b, Matrix) else b,
        )
        return solver._solve(side, request.trans, request.wants_report, estimates=request.wants_estimates)
    assert not isinstance(b, Matrix)
    found = answer(a, b, layout, request, restore)
    if found.warning:
        warn_caller(found.warning)
    return found


def _cutoff(cond: Any) -> float | None:
    if cond is None:
        return None
    with suppress(TypeError, ValueError):
        if not isinstance(cond, str) and (value := float(np.asarray(cond).item())) < np.inf:
            return value
    raise ValueError(f"cond must be a finite number or None, not {cond!r}")
