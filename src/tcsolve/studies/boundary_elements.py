"""The formula of the gallery's boundary-element matrix."""

import cmath
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from tcsolve.arrays import Array


def sphere(n: int) -> Array:
    """Return a Fibonacci lattice on the unit sphere, with one row for each coordinate."""
    z = 1 - (2 * np.arange(n) + 1) / n
    angle = np.arange(n) * math.pi * (3 - math.sqrt(5))  # multiples of the golden angle
    ring = np.sqrt(1 - z * z) * np.exp(1j * angle)
    return np.stack([ring.real, ring.imag, z])


def default_wavenumber(n: int) -> float:
    """Return the wavenumber at which that lattice has eight points per wavelength."""
    return 2 * math.pi / (8 * math.sqrt(4 * math.pi / n))


def squared_distances(some: Array, others: Array) -> Array:
    return cast(Array, sum((p[:, None] - q) ** 2 for p, q in zip(some, others, strict=True)))


def scattering(points: Array, k: float) -> Callable[[Array, Array], Array]:
    """Return the f of `from_function` for I/2 + K − ikS. NumPy's functions pass CuPy's arrays on to CuPy."""
    # On the unit sphere the kernel depends only on the chord length r.
    # The kernel is singular at r = 0, so a diagonal entry is the exact integral over a spherical cap.
    n = points.shape[1]
    radius = 2 / math.sqrt(n)
    rim = cmath.exp(1j * k * radius)
    self_term = 0.5 + radius * rim / 4 - (rim - 1) * (1 + 1 / (1j * k)) / 2

    def f(rows: Array, columns: Array) -> Array:
        is_diagonal = rows[:, None] == columns
        r = np.sqrt(squared_distances(points[:, rows], points[:, columns]) + is_diagonal)
        return np.where(is_diagonal, self_term, np.exp(1j * k * r) * (1j * k * (r - 2) - 1) / (2 * n * r))

    return f
