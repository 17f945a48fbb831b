"""The derivatives of x = A⁻¹ b, in a framework's own operations so that it can differentiate them again.

A = S(a) is the matrix for which the array a stands. S is linear over the reals: it keeps the diagonals that
`assume_a` names, and mirrors them if it says so. Structure that is only detected is no part of S, since any
change of a may destroy it. `xp` is torch or jax.numpy.
"""

from collections.abc import Callable
from typing import Any

from tcsolve.matrix.structure import StoredPart

Solve = Callable[[Any, bool], Any]  # b, transposed → A⁻¹ b or A⁻ᵀ b, from the factors of the first solve


def tangent(xp: Any, solve: Solve, part: StoredPart, transposed: bool, x: Any, da: Any, db: Any) -> Any:
    """Return dx. One of `da` and `db` may be None, for zero."""
    if da is None:
        return solve(db, transposed)
    d_matrix = _complete(xp, part, da)
    product = xp.matmul(d_matrix.mT if transposed else d_matrix, x)
    # A dx = db − dA x
    return solve(-product if db is None else db - product, transposed)


def gradient_of_b(solve: Solve, transposed: bool, gradient_of_x: Any) -> Any:
    """Return A⁻ᴴ g. A gradient g stands for the real linear form Re tr(gᴴ dx), as in PyTorch."""
    # Aᴴ y = g is Aᵀ ȳ = ḡ
    return solve(gradient_of_x.conj(), not transposed).conj()


def gradient_of_a(xp: Any, part: StoredPart, transposed: bool, x: Any, y: Any) -> Any:
    """Return S*(−y xᴴ), where y is the gradient of b."""
    outer = -xp.matmul(y, x.mT.conj())
    return _fold(xp, part, outer.mT if transposed else outer)


def _complete(xp: Any, part: StoredPart, a: Any) -> Any:
    """Return S(a)."""
    if part.mirror is None:
        return _band(xp, part, a)
    triangle = _strict_triangle(xp, part, a)
    return triangle + _mirror(part, triangle) + _diagonal(xp, part, a)


def _fold(xp: Any, part: StoredPart, g: Any) -> Any:
    """Return S*(g), the adjoint of S: an entry that is read twice collects both gradients."""
    if part.mirror is None:
        return _band(xp, part, g)
    return _strict_triangle(xp, part, g + _mirror(part, g)) + _diagonal(xp, part, g)


def _band(xp: Any, part: StoredPart, a: Any) -> Any:
    a = a if part.below is None else xp.triu(a, -part.below)
    return a if part.above is None else xp.tril(a, part.above)


def _strict_triangle(xp: Any, part: StoredPart, a: Any) -> Any:
    return xp.tril(a, -1) if part.above == 0 else xp.triu(a, 1)


def _mirror(part: StoredPart, a: Any) -> Any:
    return a.mT.conj() if part.mirror == "hermitian" else a.mT


def _diagonal(xp: Any, part: StoredPart, a: Any) -> Any:
    return xp.tril(xp.triu(xp.real(a) if part.mirror == "hermitian" else a))
