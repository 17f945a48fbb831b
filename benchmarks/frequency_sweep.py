"""Sweep a boundary-element model of a sphere through frequencies, with many incident waves.

The peers are SciPy's pair and NumPy's solve. Building the matrices is not timed.
"""

import numpy as np
import scipy.linalg
from harness import programs

import tcsolve
from tcsolve import gallery

FREQUENCIES, WAVES = 6, 16
FIRST_WAVENUMBER, SPACING = 6.0, 0.002


def lattice(n: int) -> np.ndarray:
    """Return the points of a Fibonacci lattice on the unit sphere, one in each row."""
    z = 1 - (2 * np.arange(n) + 1) / n
    ring = np.sqrt(1 - z * z) * np.exp(1j * np.arange(n) * np.pi * (3 - np.sqrt(5)))
    return np.column_stack([ring.real, ring.imag, z])


def with_pair(library, systems) -> np.ndarray:
    return np.array([library.lu_solve(library.lu_factor(a), b) for a, b in systems])


def with_update(systems) -> np.ndarray:
    (a, b), *others = systems
    with tcsolve.factorize(a, overwrite_a=True, device="cpu") as solver:
        densities = [solver.solve(b)]
        for a, b in others:
            solver.update(a)
            densities.append(solver.solve(b))
    return np.array(densities)


def main() -> None:
    arguments = programs.parse(__doc__, size=3000)
    n = arguments.size
    # The density on the sphere cancels the incident wave exp(i k d·x), for each direction d.
    phases = lattice(n) @ lattice(WAVES).T
    wavenumbers = FIRST_WAVENUMBER + SPACING * np.arange(FREQUENCIES)
    systems = [(gallery.helmholtz(n, wavenumber=k), -np.exp(1j * k * phases)) for k in wavenumbers]
    peers = {
        "SciPy's lu_factor and lu_solve": lambda: with_pair(scipy.linalg, systems),
        "NumPy's solve": lambda: np.array([np.linalg.solve(a, b) for a, b in systems]),
    }
    ours = {
        "tcsolve's lu_factor and lu_solve": lambda: with_pair(tcsolve, systems),
        "update and solve": lambda: with_update(systems),
    }
    title = f"{FREQUENCIES} frequencies, {WAVES} waves, {n} complex unknowns"
    programs.compare(title, peers, ours, arguments)


if __name__ == "__main__":
    main()
