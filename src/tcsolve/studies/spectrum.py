"""The 2-norm and condition number of a matrix: from an SVD, or estimated where an SVD is too expensive."""

import warnings
from collections.abc import Callable

import numpy as np
import scipy.linalg

from tcsolve.api.reuse import factorize
from tcsolve.arrays import Array
from tcsolve.device import to_host
from tcsolve.errors import LinAlgWarning, SingularMatrixError

LARGEST_SVD = 2000  # the largest min(m, n) for which an SVD is computed
_LANCZOS_STEPS = 30  # enough for an error below 1%, even if the extreme singular values are clustered
_BREAKDOWN = 1e-8  # if orthogonalization leaves less of a unit vector, the Krylov subspace is invariant
_SEED = 715827883

Operator = Callable[[Array], Array]


def norm_and_cond(a: Array, device: str | None) -> tuple[float, float]:
    """Return σmax and σmax / σmin of a double-precision host matrix. A large one is factored on `device`."""
    if min(a.shape) <= LARGEST_SVD:
        values = scipy.linalg.svdvals(a, check_finite=False)
        largest, smallest = float(values[0]), float(values[-1])
        return largest, largest / smallest if smallest > 0 else np.inf
    # Aᴴ y = conj(conj(y) A), without a conjugated copy of A
    norm = _estimate_norm(lambda x: a @ x, lambda y: (y.conj() @ a).conj(), a.shape[1])
    try:
        return norm, _estimate_cond(a, norm, device)
    except SingularMatrixError:
        return norm, np.inf
    except MemoryError:
        return norm, np.nan


def _estimate_cond(a: Array, norm: float, device: str | None) -> float:
    """Estimate ‖A‖₂ ‖A⁺‖₂, from one factorization in FP64."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LinAlgWarning)  # ill conditioning is what is being measured
        with factorize(a, overwrite_a=True, precision="fp64", device=device) as solver:
            report = solver.solve_with_report(a[:, 0])[1]
            if report.method == "svd":  # A may be rank deficient, so the solver computed its singular values
                return 1 / report.rcond if report.rcond > 0 else np.inf
            return norm * _estimate_norm(
                lambda b: to_host(solver.solve(b, refine="none")),
                lambda x: to_host(solver.solve(x, "C", refine="none")),
                len(a),
            )


def _estimate_norm(multiply: Operator, multiply_adjoint: Operator, size: int) -> float:
    """Return a lower bound on ‖B‖₂: ‖B V‖₂, for an orthonormal basis V of a Krylov subspace of BᴴB."""
    v = np.random.default_rng(_SEED).standard_normal(size)
    basis, images = [], []
    for _ in range(_LANCZOS_STEPS):
        basis.append(_unit(v))
        images.append(multiply(basis[-1]))
        if not np.isfinite(images[-1]).all():
            return np.inf
        v = _unit(multiply_adjoint(_unit(images[-1])))
        known = np.array(basis)
        for _ in range(2):  # classical Gram–Schmidt with one reorthogonalization
            v = v - (known.conj() @ v) @ known
        if not np.linalg.norm(v) > _BREAKDOWN:
            break
    return float(scipy.linalg.svdvals(np.array(images))[0])


def _unit(v: Array) -> Array:
    length = scipy.linalg.norm(v, check_finite=False)  # NumPy's norm could overflow
    unit: Array = v / (length or 1.0)
    return unit
