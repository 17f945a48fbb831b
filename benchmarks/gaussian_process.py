"""Fit the length scale and the noise of a Gaussian process by maximum likelihood, beside SciPy.

The search uses no gradient and a fixed number of evaluations, so that every version does the same work.
"""

from functools import partial

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.spatial
from harness import programs

import tcsolve

EVALUATIONS = 15


def with_scipy(k: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    factors = scipy.linalg.cho_factor(k)
    return scipy.linalg.cho_solve(factors, y), 2 * np.log(factors[0].diagonal()).sum()


def with_pair(k: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    factors = tcsolve.cho_factor(k)
    log_determinant = factors.slogdet().logabsdet
    return tcsolve.cho_solve(factors, y), log_determinant


def with_solver(
    k: np.ndarray, y: np.ndarray, atol: float | None = None, **options
) -> tuple[np.ndarray, float]:
    with tcsolve.factorize(k, assume_a="pos", overwrite_a=True, device="cpu", **options) as solver:
        log_determinant = solver.slogdet(atol).logabsdet
        return solver.solve(y), log_determinant


def fit(distances: np.ndarray, y: np.ndarray, solve) -> np.ndarray:
    """Return the least negative log-likelihood that was found."""

    def objective(logarithms: np.ndarray) -> float:
        length, noise = np.exp(logarithms)
        # K = exp(−r / ℓ) + σ² I
        k = np.exp(distances * (-1 / length))
        k[np.diag_indices_from(k)] += noise**2
        weights, log_determinant = solve(k, y)
        # ½ yᵀ K⁻¹ y + ½ log det K
        return ((y * weights).sum() + log_determinant) / 2

    found = scipy.optimize.minimize(
        objective, np.log([0.3, 0.3]), method="Nelder-Mead", options={"maxfev": EVALUATIONS}
    )
    return np.array([found.fun])


def main() -> None:
    arguments = programs.parse(__doc__, size=3000)
    n, rng = arguments.size, np.random.default_rng(0)
    points = rng.uniform(size=(n, 2))
    y = np.sin(6 * points[:, 0]) * np.cos(4 * points[:, 1]) + 0.2 * rng.standard_normal(n)
    run = partial(fit, scipy.spatial.distance.cdist(points, points), y)
    peers = {"SciPy's cho_factor and cho_solve": partial(run, with_scipy)}
    ours = {
        "tcsolve's cho_factor, cho_solve and slogdet": partial(run, with_pair),
        'factorize(precision="fp64")': partial(run, partial(with_solver, precision="fp64")),
        "factorize and slogdet(atol=0.1)": partial(run, partial(with_solver, atol=0.1)),
    }
    programs.compare(f"{EVALUATIONS} likelihoods of {n} observations", peers, ours, arguments)


if __name__ == "__main__":
    main()
