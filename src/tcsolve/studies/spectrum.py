"""The norm and the condition number of a study's matrix: from an SVD, or estimated if that is too dear."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from tcsolve.api.reuse import factorize
from tcsolve.arrays import Array
from tcsolve.device import to_host
from tcsolve.errors import LinAlgWarning, SingularMatrixError

LARGEST_SVD = 2000  # the most singular values that are computed
_STEPS = 30  # leave an error below 1% even where the extreme singular values are crowded
_EXHAUSTED = 1e-8  # what is left of a unit vector that holds no new direction
_SEED = 715827883

Operator = Callable[[Array], Array]


class Spectrum(NamedTuple):
    """Both figures are in the 2-norm."""

    norm: float
    cond: float


def spectrum_of(a: Array, device: str | None) -> Spectrum:
    """Return σmax and σmax / σmin of a host matrix in double precision. `device` makes any factors."""
    if min(a.shape) <= LARGEST_SVD:
        values = scipy.linalg.svdvals(a, check_finite=False)
        largest, least = float(values[0]), float(values[-1])
        return Spectrum(largest, largest / least if least > 0 else np.inf)
    # Aᴴ y = conj(conj(y) A), without a conjugated copy of A
    norm = _estimate_norm(lambda x: a @ x, lambda y: (y.conj() @ a).conj(), a.shape[1])
    try:
        return Spectrum(norm, _estimate_cond(a, norm, device))
    except SingularMatrixError:
        return Spectrum(norm, np.inf)
    except MemoryError:
        return Spectrum(norm, np.nan)


def _estimate_cond(a: Array, norm: float, device: str | None) -> float:
    """Return ‖A‖₂ ‖A⁺‖₂, from one factorization in FP64."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LinAlgWarning)  # of the very figure that is wanted
        with factorize(a, overwrite_a=True, precision="fp64", device=device) as solver:
            report = solver.solve_with_report(a[:, 0])[1]
            if report.method == "svd":  # the rank was in doubt, and so the singular values are known
                return 1 / report.rcond if report.rcond > 0 else np.inf
            return norm * _estimate_norm(
                lambda b: to_host(solver.solve(b, refine="none")),
                lambda x: to_host(solver.solve(x, "C", refine="none")),
                len(a),
            )


def _estimate_norm(multiply: Operator, multiply_adjoint: Operator, size: int) -> float:
    """Return a lower bound on ‖B‖₂: ‖B V‖₂, for an orthonormal basis V of a Krylov space of BᴴB."""
    v = np.random.default_rng(_SEED).standard_normal(size)
    basis, images = [], []
    for _ in range(_STEPS):
        basis.append(_unit(v))
        images.append(multiply(basis[-1]))
        if not np.isfinite(images[-1]).all():
            return np.inf
        v = _unit(multiply_adjoint(_unit(images[-1])))
        known = np.array(basis)
        for _ in range(2):  # Gram-Schmidt twice is enough
            v = v - (known.conj() @ v) @ known
        if not np.linalg.norm(v) > _EXHAUSTED:
            break
    return float(scipy.linalg.svdvals(np.array(images))[0])


def _unit(v: Array) -> Array:
    length = scipy.linalg.norm(v, check_finite=False)  # unlike NumPy's, it does not overflow
    unit: Array = v / (length or 1.0)
    return unit
