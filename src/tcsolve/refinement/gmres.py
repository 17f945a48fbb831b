"""One cycle of flexible GMRES (Saad, 1993), for a block of independent columns in lockstep."""

from collections.abc import Callable

import numpy as np

from tcsolve.arrays import Array
from tcsolve.refinement.systems import System

# Given basis vectors and which columns they belong to, return directions and the directions' images.
Operator = Callable[[Array, Array], tuple[Array, Array]]
_FIRST_ROOM = 8  # basis vectors, which is enough for most cycles; the room doubles when it is full


def gmres(
    system: System, operator: Operator, r: Array, goals: Array, steps: int, carry_on: Callable[[Array], bool]
) -> Array:
    """Return, for each vector of `r`, the combination of directions whose image is nearest to it.

    A column stops once its residual has shrunk by its factor in `goals`. After each step `carry_on` is
    told the factors reached. A step waits for the device once.
    """
    xp, device = system.xp, system.device
    k, n = r.shape
    basis, directions = (xp.empty((min(steps + 1, _FIRST_ROOM), k, n), r.dtype) for _ in range(2))
    hessenberg = np.zeros((k, steps + 1, steps), r.dtype)
    # u with uᵀ H = 0 and u₀ = 1: the least-squares residual of H y = e₀ is 1 / ‖u‖.
    null = np.zeros((k, steps + 1), r.dtype)
    null[:, 0] = 1
    live = np.ones(k, bool)
    reached = np.ones(k)
    # v₀ = r / ‖r‖
    first_size = device.orthonormalize(basis[:1], r)
    for j in range(steps):
        if j + 1 == len(basis):
            basis = xp.concatenate([basis, basis[: steps - j]])
            directions = xp.concatenate([directions, directions[: steps - j]])
        # w is the image of the direction zⱼ that the operator makes of vⱼ
        if live.all():
            directions[j], w = operator(basis[j], live)
        else:
            rows = system.select(live)
            w = xp.zeros_like(r)
            directions[j] = 0
            directions[j][rows], w[rows] = operator(basis[j][rows], live)
        # w = Σᵢ hᵢⱼ vᵢ, which defines vⱼ₊₁
        column = system.to_host(device.orthonormalize(basis[: j + 2], w))
        column[~live, -1] = 1  # a finished column gets unknowns that come out as zero
        hessenberg[:, : j + 2, j] = column
        # uⱼ₊₁ = −Σᵢ uᵢ hᵢⱼ / hⱼ₊₁,ⱼ
        null[:, j + 1] = -(null[:, : j + 1] * column[:, :-1]).sum(axis=1) / column[:, -1].real
        exhausted = column[:, -1] == 0
        reached = np.where(live, np.where(exhausted, 0, 1 / np.linalg.norm(null, axis=1)), reached)
        live &= reached > goals
        if not (carry_on(reached) and live.any()):
            break
    # The correction is ‖r‖ Z y, for the y that minimizes ‖e₀ − H y‖.
    correction = xp.zeros_like(r)
    weights = device.to_device(_least_squares(hessenberg[:, : j + 2, : j + 1])) * first_size
    device.combine(directions[: j + 1], weights, correction, 1)
    return correction


def _least_squares(hessenberg: Array) -> Array:
    """Solve each H y = e₀. A singular or non-finite H gives NaN, which the caller's residual rejects."""
    finite = np.isfinite(hessenberg).all(axis=(1, 2), keepdims=True)
    q, r = np.linalg.qr(np.where(finite, hessenberg, 0))
    y = np.ascontiguousarray(q[:, 0].conj())
    for j in reversed(range(y.shape[1])):
        y[:, j] /= r[:, j, j]
        y[:, :j] -= y[:, j, None] * r[:, :j, j]
    return y
