"""A batch of small matrices in FP64, and the cheapest way to solve each structure on the host."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.linalg import solve as solve_by_lu  # a program may later replace NumPy's with ours

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device
from tcsolve.device.cpu.fortran import lapack
from tcsolve.direct import checks
from tcsolve.direct.checks import one_norms
from tcsolve.factors.structured import band_product, diagonals
from tcsolve.matrix.structure import GENERAL, Structure
from tcsolve.refinement.backward_error import PROBE_FLOOR
from tcsolve.refinement.classical import STEPS, refine_classical

_PROBES = 2


class Checked(NamedTuple):
    """The solutions of a batch and, in host arrays, what is known of each system."""

    x: Array
    steps: Array  # solves with the factors
    accepted: Array  # whether nothing so far casts doubt on x
    norms: Array  # the 1-norms of the matrices as the caller gave them, or more
    squares: Array  # ‖A⁻¹ G‖² in the Frobenius norm, for the Gaussian probes G
    sizes: Array | None  # the largest entry of each column of x
    history: Array | None = None  # the backward error after each step


class Batch(ABC):
    """The matrices that `structure` makes of `a`, or their transposes. A refusal is a LinAlgError."""

    is_thorough = False  # whether `solve_checked` looks at every column, and at the growth of an LU

    def __init__(self, device: Device, a: Array, structure: Structure, transposed: bool) -> None:
        self.device, self.given, self._structure, self.transposed = device, a, structure, transposed
        self.method = "lu"

    @abstractmethod
    def dense(self, which: Array | slice = slice(None)) -> Array:
        """Return all the matrices, or those at these ascending indices."""

    @abstractmethod
    def invert(self, which: Array | slice = slice(None)) -> Array:
        """Return the inverses of what `dense` returns."""

    @abstractmethod
    def solve_checked(self, b: Array, limit: float, wants_sizes: bool) -> Checked:
        """Solve for `b` and the probes, and refine the systems whose backward error exceeds `limit`."""


class HostBatch(Batch):
    """Any matrices on the host, by LAPACK's LU."""

    def dense(self, which: Array | slice = slice(None)) -> Array:
        a = self._structure.part.complete(np, self.given[which])
        return a.swapaxes(1, 2) if self.transposed else a

    def invert(self, which: Array | slice = slice(None)) -> Array:
        return np.linalg.inv(self.dense(which))

    def solve_checked(self, b: Array, limit: float, wants_sizes: bool) -> Checked:
        count, n, k = b.shape
        probes = np.broadcast_to(checks.gaussian(n, _PROBES), (count, n, _PROBES))
        both = self.solve(np.concatenate([b, probes], axis=2))
        x = both[..., :k]

        # Only the systems that have failed the check so far are corrected and checked again.
        x_checked, b_checked = checks.sample(CPU.xp, x, b)
        failing, systems, steps = np.arange(count), self, np.ones(count, int)

        def residual(x_failing: Array) -> tuple[Array, float]:
            nonlocal failing
            rhs = b_checked if systems is self else b[failing]
            r, errors = checks.backward_error(systems.multiply, systems.magnitude, rhs, x_failing)
            has_failed = ~(errors <= limit)
            failing = failing[has_failed]
            return r[has_failed], errors.max()

        def correct(_: Array, r: Array) -> Array:
            nonlocal systems
            systems = HostBatch(CPU, self.dense(failing), GENERAL, transposed=False)
            x[failing] += systems.solve(r)
            steps[failing] += 1
            return x[failing]

        refine_classical(x_checked, residual, correct, limit, STEPS if b_checked is b else 1)
        accepted = np.ones(count, bool)
        accepted[failing] = False
        if self.method == "lu":
            # Pivot growth, which NumPy does not report, can hide a singular A, but not from the probes.
            misses = self.multiply(both[..., k:]) - probes
            accepted &= np.einsum("sij,sij->s", misses, misses.conj()).real <= PROBE_FLOOR**2
        squares = (abs(both[..., k:]) ** 2).sum(axis=(1, 2))
        return Checked(x, steps, accepted, self.norms(), squares, abs(x).max(axis=1) if wants_sizes else None)

    @cached_property
    def _whole(self) -> Array:
        return self.dense()

    @cached_property
    def _size(self) -> Array:
        return abs(self._whole)

    def norms(self) -> Array:
        """Return the 1-norms of the matrices as the caller gave them."""
        return one_norms(self._size, self.transposed)

    def multiply(self, x: Array) -> Array:
        return self._whole @ x

    def magnitude(self, x: Array) -> Array:
        return self._size @ x

    def solve(self, b: Array) -> Array:
        return solve_by_lu(self._whole, b)


def _substitute(t: Array, b: Array, lower: bool) -> Array:
    n = t.shape[1]
    x = np.array(b, t.dtype)
    pivots = t.diagonal(0, 1, 2)[..., None]
    for i in range(n) if lower else reversed(range(n)):
        known = slice(0, i) if lower else slice(i + 1, n)
        x[:, i] -= (t[:, i, None, known] @ x[:, known])[:, 0]
        x[:, i] /= pivots[:, i]
    return x


class SubstitutionBatch(HostBatch):
    """Triangular or positive definite matrices on the host: one row of every system at a time."""

    def solve(self, b: Array) -> Array:
        if self._structure.kind == "triangular":
            self.method = "triangular"
            return _substitute(self._whole, b, (self._structure.part.below is None) != self.transposed)
        self.method = "cholesky"
        factors = np.linalg.cholesky(self._whole)
        # x = L⁻ᴴ L⁻¹ b
        return _substitute(factors.conj().swapaxes(1, 2), _substitute(factors, b, lower=True), lower=False)


class TridiagonalBatch(HostBatch):
    """Tridiagonal matrices on the host, as the blocks of one long tridiagonal matrix."""

    @cached_property
    def _band(self) -> Array:
        return diagonals(self.given, 1, 1).reshape(3, -1)

    def _times(self, band: Array, x: Array) -> Array:
        return band_product(band, 1, x.reshape(-1, x.shape[2]), self.transposed).reshape(x.shape)

    def norms(self) -> Array:
        return one_norms(abs(self._band).reshape(3, len(self.given), -1).swapaxes(0, 1), transposed=False)

    def multiply(self, x: Array) -> Array:
        return self._times(self._band, x)

    def magnitude(self, x: Array) -> Array:
        return self._times(abs(self._band), x)

    def solve(self, b: Array) -> Array:
        self.method = "banded"
        above, diagonal, below = self._band
        lower, upper = (above[1:], below[:-1]) if self.transposed else (below[:-1], above[1:])
        *_, x, info = lapack("gtsv", diagonal.dtype.char)(lower, diagonal, upper, b.reshape(-1, b.shape[2]))
        if info or not np.isfinite(x).all():  # NaN would spread from block to block
            raise np.linalg.LinAlgError
        return x.reshape(b.shape)


def choose_host_batch(structure: Structure, n: int) -> tuple[type[Batch], int]:
    """Return the class for this structure, and how many entries a batch of it should hold at a time.

    That is what fits in the host's cache, or enough systems to spread the cost of each step in Python.
    """
    if structure.kind == "banded" and n > 1:
        return TridiagonalBatch, 2**13 * n
    if structure.kind == "diagonal":
        return HostBatch, max(2**17, 2**11 * n)
    if structure.kind in ("triangular", "positive"):
        return SubstitutionBatch, max(2**17, 48 * n * n)
    return HostBatch, 2**17
