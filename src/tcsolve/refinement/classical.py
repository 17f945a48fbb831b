"""Classical iterative refinement (Wilkinson, 1963), for factors that are about as precise as the result."""

from collections.abc import Callable
from typing import TypeVar

STEPS = 3  # solves with the factors. A system that needs more is left to GMRES, on the ladder.
X = TypeVar("X")
R = TypeVar("R")


def refine_classical(
    x: X,
    residual: Callable[[X], tuple[R, float]],
    correct: Callable[[X, R], X],
    limit: float,
    steps: int = STEPS,
) -> tuple[X, R, list[float]]:
    """Correct the first solution `x` until its backward error is at most `limit`, or `steps` are used up.

    Return the last x, its residual, and the backward error after each solve, the last of which decides.
    """
    history: list[float] = []
    while True:
        # r = b − A x
        r, error = residual(x)
        history.append(error)
        if error <= limit or len(history) >= steps:
            return x, r, history
        # x ← x + M⁻¹ r
        x = correct(x, r)
