"""Random entries and random unitary transforms that are the same on every device, up to rounding."""

import math

import numpy as np

from tcsolve.arrays import Array
from tcsolve.studies.assembly import Assembly, Rows

_ROUNDS = 3  # the docstring of `Unitary` gives the reason
_MIN_BLOCK = 64  # up to this order, Q is a Haar matrix


def normal_rows(job: Assembly) -> Rows:
    """Return a function that computes rows of independent normal entries of variance 1.

    Each entry is the Box–Muller transform of a hash of its position, so strips need no shared state.
    """
    xp = job.xp
    key = job.rng.integers(2**64, dtype=np.uint64)

    def rows(i: Array) -> Array:
        bits = _hash((i[:, None] * job.n + xp.arange(job.n)).view(np.uint64) + key)
        exponential = -xp.log(((bits >> np.uint64(32)) + 0.5) * 2.0**-32)
        angle = (bits & np.uint64(2**32 - 1)) * (2 * math.pi * 2.0**-32)
        if job.is_complex:
            return xp.sqrt(exponential) * xp.exp(1j * angle)
        return xp.sqrt(2 * exponential) * xp.cos(angle)

    return rows


def _hash(z: Array) -> Array:
    """Hash 64-bit counters in place, with the constants of SplitMix64."""
    for factor, shift in (0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31):
        z *= np.uint64(factor)
        z ^= z >> np.uint64(shift)
    return z


class Unitary:
    """A random orthogonal or unitary matrix Q, whose product with a vector costs O(n√n).

    Each round permutes the coordinates, flips their signs at random, and multiplies groups of about √n
    coordinates by a Haar matrix. After two rounds Q is nearly dense. After three, its entries are close to
    normally distributed, and LU has the same growth factor as with a Haar distributed Q.
    """

    def __init__(self, job: Assembly) -> None:
        n, rng = job.n, job.rng
        self._xp = job.xp
        self._block = min(n, max(_MIN_BLOCK, math.isqrt(n)))
        self._rounds = []
        for _ in range(_ROUNDS):
            order, signs = rng.permutation(n), rng.choice([-1.0, 1.0], n)
            parts = order, np.argsort(order), signs, _haar(job, self._block), _haar(job, n % self._block)
            self._rounds.append([job.device.to_device(part) for part in parts])

    def times(self, x: Array) -> Array:
        """Return x Q."""
        for order, _, signs, block, tail in self._rounds:
            x = self._in_groups(x.take(order, axis=1) * signs, block, tail)
        return x

    def times_adjoint(self, x: Array) -> Array:
        """Return x Qᴴ."""
        for _, inverse, signs, block, tail in reversed(self._rounds):
            x = (self._in_groups(x, block.conj().T, tail.conj().T) * signs).take(inverse, axis=1)
        return x

    def _in_groups(self, x: Array, block: Array, tail: Array) -> Array:
        end = x.shape[1] - len(tail)
        head = (x[:, :end].reshape(-1, self._block) @ block).reshape(-1, end)
        return self._xp.concatenate([head, x[:, end:] @ tail], axis=1) if len(tail) else head


def _haar(job: Assembly, n: int) -> Array:
    """Return a Haar distributed matrix: the Q of a Gaussian matrix, with the diagonal of R made positive."""
    g: Array = job.rng.standard_normal((n, n))
    q, r = np.linalg.qr(g + 1j * job.rng.standard_normal((n, n)) if job.is_complex else g)
    return np.asarray(q * np.sign(r.diagonal()))
