"""The systems that `run.py` solves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tcsolve import gallery
from tcsolve.device import Device, device_of, named
from tcsolve.device.layout import spans
from tcsolve.studies.boundary_elements import squared_distances

ASPECT = 4  # rows per column of a least-squares matrix


def _tall_gaussian(n: int, device: str) -> Any:
    blocks = [gallery.gaussian(n, seed=seed, device=device) for seed in range(ASPECT)]
    return np.concatenate(blocks)  # CuPy arrays dispatch to CuPy


_positive_definite = partial(gallery.spectrum, kind="geometric", cond=100, positive=True)


def _positive_eigenvalues(n: int, device: str) -> Any:
    """M⁻¹ S M is not symmetric, has the eigenvalues of S, and has nearly its κ, since κ(M) is about 2."""
    m = gallery.gaussian(n, seed=1, device=device)
    xp = device_of(m).xp
    m /= 4 * np.sqrt(n)
    m[xp.arange(n), xp.arange(n)] += 1
    return xp.ascontiguousarray(xp.linalg.solve(m, _positive_definite(n, device=device) @ m))


def _cubic(n: int, device: str) -> Any:
    """The radial basis matrix r³ for random points of a square, which is too ill conditioned for FP32."""
    points = named(device).to_device(np.random.default_rng(0).random((2, n)))
    return np.concatenate([squared_distances(points[:, rows], points) ** 1.5 for rows in spans(0, n, 1024)])


MATRICES: dict[str, dict[str, Callable[..., Any]]] = {
    "solve": {
        "dominant": gallery.dominant,
        "helmholtz": gallery.helmholtz,
        "eigenvalues": _positive_eigenvalues,
        "gaussian": gallery.gaussian,
        "geometric-1e5": partial(gallery.spectrum, kind="geometric", cond=1e5),
        "clustered-1e8": partial(gallery.spectrum, kind="clustered", cond=1e8),
        "cubic": _cubic,
    },
    "pos": {
        "definite": _positive_definite,
        "geometric-1e3": partial(_positive_definite, cond=1e3),
        "kernel": gallery.gaussian_process,
    },
    "lstsq": {"gaussian": _tall_gaussian},
}


class Case(NamedTuple):
    """A system with as many entries as a square one of order `size`."""

    problem: str
    matrix: str
    size: int

    @property
    def shape(self) -> tuple[int, int]:
        n = max(1, self.size // 2)
        return (ASPECT * n, n) if self.problem == "lstsq" else (self.size, self.size)

    def build(self, device: Device, order: str) -> tuple[Any, Any]:
        """Return A in this memory order, and one Gaussian right-hand side, both on the device."""
        m, n = self.shape
        a = MATRICES[self.problem][self.matrix](n, device=device.name)
        return device.xp.asarray(a, order=order), right_hand_side(m, device).astype(a.dtype)


def right_hand_side(n: int, device: Device) -> Any:
    return device.to_device(np.random.default_rng([n, 1]).standard_normal(n))
