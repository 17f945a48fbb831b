"""The calls of NumPy and SciPy that a user would write for each problem.

`scipy.linalg.solve` is seldom the fastest of them, so a comparison with it alone would flatter tcsolve.
Every call has its default arguments, and is timed from the caller's arrays.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import scipy.linalg

from tcsolve.cli.tune.timing import Contender, Timing, plain

Solve = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _by_lu(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)


def _by_cholesky(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b)


def _by_qr(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve R x = Qᴴ b without forming Q. A has to be tall and of full rank."""
    # (Qᴴ b)ᵀ = bᵀ conj(Q)
    projected, r = scipy.linalg.qr_multiply(a, b.T, conjugate=True)
    return scipy.linalg.solve_triangular(r, projected.T)


QR_PAIR = "qr_multiply, solve_triangular"
# For each problem, the first call is the one that tcsolve replaces.
USUAL_CALLS: dict[str, dict[str, Solve]] = {
    "solve": {
        "scipy.linalg.solve": scipy.linalg.solve,
        "numpy.linalg.solve": np.linalg.solve,
        "lu_factor, lu_solve": _by_lu,
    },
    "pos": {
        "scipy.linalg.solve": partial(scipy.linalg.solve, assume_a="pos"),
        "numpy.linalg.solve": np.linalg.solve,
        "cho_factor, cho_solve": _by_cholesky,
    },
    "lstsq": {
        "scipy.linalg.lstsq": lambda a, b: scipy.linalg.lstsq(a, b)[0],
        "numpy.linalg.lstsq": lambda a, b: np.linalg.lstsq(a, b, rcond=None)[0],
        QR_PAIR: _by_qr,
    },
}


def contenders(problem: str, a: np.ndarray, b: np.ndarray) -> dict[str, Contender]:
    """Return the usual calls for this system, in the form that `race` takes."""
    return {name: plain(solve, a, b) for name, solve in USUAL_CALLS[problem].items()}


def fastest(timings: Mapping[str, Timing], names: Iterable[str]) -> str | None:
    """Return the name with the least median time, or None if all of these calls failed."""
    finished = [name for name in names if not timings[name].failure]
    return min(finished, key=lambda name: timings[name].median, default=None)
