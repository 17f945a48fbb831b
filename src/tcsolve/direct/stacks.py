"""A stack of small matrices in FP64, and on the host the cheapest way to solve for each structure."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.linalg import solve as solve_by_lu  # a program may later replace NumPy's with ours

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device
from tcsolve.device.cpu.fortran import lapack
from tcsolve.direct import checks
from tcsolve.direct.checks import one_norms
from tcsolve.factors.structured import band_product, diagonals
from tcsolve.matrix.structure import GENERAL, Structure
from tcsolve.refinement.backward_error import PROBE_FLOOR, has_many_columns

_PROBES = 2


class Checked(NamedTuple):
    """The x of a stack, and on the host what is known of each system."""

    x: Array
    steps: Array  # applications of the factors
    accepted: Array  # whether nothing so far casts doubt on x
    norms: Array  # the 1-norms of the matrices as the caller gave them, or more
    squares: Array  # ‖A⁻¹ G‖² in the Frobenius norm, for the Gaussian probes G
    sizes: Array | None  # the largest entry of each column of x
    history: Array | None = None  # the backward error after each step


class Stack(ABC):
    """The matrices that `structure` makes of `a`, or their transposes. A refusal is a LinAlgError."""

    is_thorough = False  # whether `solve_checked` looks at every column, and at the growth of an LU

    def __init__(self, device: Device, a: Array, structure: Structure, transposed: bool) -> None:
        self.device, self.given, self._structure, self.transposed = device, a, structure, transposed
        self.method = "lu"

    def orient(self, transposed: bool) -> Self:
        """Return a stack that shares the factors of this one, which is not transposed and has not solved."""
        other = copy(self)
        other.transposed = transposed
        return other

    @abstractmethod
    def dense(self, which: Array | slice = slice(None)) -> Array:
        """Return all the matrices, or those at these ascending indices."""

    @abstractmethod
    def invert(self, which: Array | slice = slice(None)) -> Array:
        """Return the inverses of what `dense` returns."""

    @abstractmethod
    def solve_checked(self, b: Array, limit: float, wants_sizes: bool) -> Checked:
        """Solve for `b` and the probes, and refine the systems whose backward error exceeds `limit`."""


class HostStack(Stack):
    """Any matrices on the host, by LAPACK's LU."""

    _may_sample = True  # whether many columns are checked only in a combination, and not refined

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

        # Classical refinement, for the systems that have failed the check so far.
        is_sampled = self._may_sample and has_many_columns(n, k)
        x_checked, b_checked = checks.sample(CPU.xp, x, b) if is_sampled else (x, b)
        steps = np.ones(count, int)
        failing, left = np.arange(count), self
        for step in range(1, checks.STEPS + 1):
            r, errors = checks.backward_error(left.multiply, left.magnitude, b_checked, x_checked)
            failed = np.flatnonzero(~(errors <= limit))
            failing = failing[failed]
            if not len(failing) or step == checks.STEPS or is_sampled:
                break
            left = HostStack(CPU, self.dense(failing), GENERAL, transposed=False)
            x[failing] += self._correct(left, failing, r[failed])
            x_checked, b_checked = x[failing], b[failing]
            steps[failing] += 1

        accepted = np.ones(count, bool)
        accepted[failing] = False
        if self.method == "lu":
            # Growth, which NumPy does not show, can hide a singular A. But then no y solves a probe.
            misses = self.multiply(both[..., k:]) - probes
            accepted &= np.einsum("sij,sij->s", misses, misses.conj()).real <= PROBE_FLOOR**2
        squares = (abs(both[..., k:]) ** 2).sum(axis=(1, 2))
        return Checked(x, steps, accepted, self.norms(), squares, abs(x).max(axis=1) if wants_sizes else None)

    def _correct(self, left: "HostStack", which: Array, r: Array) -> Array:
        """Return A⁻¹ r for the systems at the indices `which`, whose matrices `left` holds."""
        return left.solve(r)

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


def substitute(t: Array, b: Array, lower: bool) -> Array:
    n = t.shape[1]
    x = np.array(b, t.dtype)
    pivots = t.diagonal(0, 1, 2)[..., None]
    for i in range(n) if lower else reversed(range(n)):
        known = slice(0, i) if lower else slice(i + 1, n)
        x[:, i] -= (t[:, i, None, known] @ x[:, known])[:, 0]
        x[:, i] /= pivots[:, i]
    return x


class Substituted(HostStack):
    """Triangular or positive definite matrices on the host: one row of every system at a time."""

    def solve(self, b: Array) -> Array:
        if self._structure.kind == "triangular":
            self.method = "triangular"
            return substitute(self._whole, b, (self._structure.part.below is None) != self.transposed)
        self.method = "cholesky"
        factors = np.linalg.cholesky(self._whole)
        # x = L⁻ᴴ L⁻¹ b
        return substitute(factors.conj().swapaxes(1, 2), substitute(factors, b, lower=True), lower=False)


class Tridiagonal(HostStack):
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


def kind_of_host_stack(structure: Structure, n: int) -> tuple[type[Stack], int]:
    """Return the class for this structure, and how many entries a stack of it should hold at a time.

    That is what fits in the host's cache, or enough systems to spread the cost of each step in Python.
    """
    if structure.kind == "banded" and n > 1:
        return Tridiagonal, 2**13 * n
    if structure.kind == "diagonal":
        return HostStack, max(2**17, 2**11 * n)
    if structure.kind in ("triangular", "positive"):
        return Substituted, max(2**17, 48 * n * n)
    return HostStack, 2**17
