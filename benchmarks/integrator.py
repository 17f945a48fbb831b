"""Integrate a stiff, nonlocal Allen-Cahn equation with an implicit Runge-Kutta method, beside SciPy.

u′ = f(u) = u − u³ − L u, where the dense L is a fractional Laplacian on a circle.
"""

from functools import partial

import numpy as np
import scipy.linalg
from harness import programs
from scipy.linalg.blas import dgemv

import tcsolve

GAMMA = 1 - np.sqrt(0.5)  # of the L-stable method of order 2 with two stages
STEPS, STEP, NEWTON_TOLERANCE = 8, 0.05, 1e-10


def fractional_laplacian(n: int) -> np.ndarray:
    symbol = 0.01 * abs(np.fft.fftfreq(n, 1 / n)) ** 1.5
    return np.asfortranarray(scipy.linalg.circulant(np.fft.ifft(symbol).real))


def integrate(laplacian: np.ndarray, u: np.ndarray, new_solve) -> np.ndarray:
    """`new_solve(m)` returns a function that solves with the matrix m."""

    def f(v: np.ndarray) -> np.ndarray:
        return v - v**3 - dgemv(1, laplacian, v)

    # The nonlocal speed varies around the circle, so that the Jacobian is not symmetric.
    speed = 1.5 + np.cos(np.linspace(0, 2 * np.pi, len(u), endpoint=False))
    h = GAMMA * STEP * speed
    for _ in range(STEPS):
        # M = I − γ h J, with the Jacobian J at the start of the step
        m = h[:, None] * laplacian
        m[np.diag_indices_from(m)] += 1 - h * (1 - 3 * u**2)
        solve, known, v = new_solve(m), u, u
        for _stage in range(2):
            # v = known + γ h f(v), by simplified Newton steps
            while True:
                change = solve(known + h * f(v) - v)
                v = v + change
                if abs(change).max() <= NEWTON_TOLERANCE:
                    break
            known = u + (1 - GAMMA) / GAMMA * (v - u)
        u = v
    return u


def with_pair(library):
    return lambda m: partial(library.lu_solve, library.lu_factor(m))


def with_update(**for_each_solve):
    solver = None

    def new_solve(m):
        nonlocal solver
        if solver is None:
            solver = tcsolve.factorize(m, overwrite_a=True, device="cpu")
        else:
            solver.update(m)
        return partial(solver.solve, **for_each_solve)

    return new_solve


def main() -> None:
    arguments = programs.parse(__doc__, size=3000)
    n = arguments.size
    angle = np.linspace(0, 2 * np.pi, n, endpoint=False)
    run = partial(integrate, fractional_laplacian(n), 0.6 * np.sin(angle) + 0.3 * np.cos(5 * angle))
    peers = {"SciPy's lu_factor and lu_solve": lambda: run(with_pair(scipy.linalg))}
    ours = {
        "tcsolve's lu_factor and lu_solve": lambda: run(with_pair(tcsolve)),
        "update and solve": lambda: run(with_update()),
        "update and solve(tol=1e-6)": lambda: run(with_update(tol=1e-6)),
    }
    programs.compare(f"{STEPS} implicit steps with {n} unknowns", peers, ours, arguments)


if __name__ == "__main__":
    main()
