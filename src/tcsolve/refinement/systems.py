"""The scaled linear systems that refinement works on: square, and augmented for least squares."""

import enum
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from tcsolve.arrays import Array, ArrayModule
from tcsolve.device.cpu import compensated, hermitian
from tcsolve.factors.method import Factors
from tcsolve.factors.qr import QRFactors
from tcsolve.factors.rescaled import Rescaled
from tcsolve.factors.scaling import Scaled, Scales
from tcsolve.precision import double

SMALL = 1e-290  # added to a size that may be zero. Its reciprocal can still be summed without overflow.


class Seed(enum.IntEnum):
    """One for each use of a random vector, so that they are independent and yet repeat."""

    ALPHA, PROBE, SECOND_PROBE, ESTIMATE, COMBINATION, CONFIRMATION, DETERMINANT = range(7)


class Block(NamedTuple):
    """Where b enters a system's vectors, or x leaves them, and with which scales."""

    span: slice
    scales: Scales


class ScaledRhs(NamedTuple):
    b: Array  # near 1 in size; zero for a column that is not finite
    shifts: Array  # the power of two that was taken out of each column
    log2_norms: Array  # of each column before that: −∞ if it is zero, and ∞ or NaN if it is not finite


def ldexp(xp: ArrayModule, a: Array, exponents: Array) -> Array:
    """Return a · 2^exponents in row-major order, with no overflow on the way."""
    out = xp.empty(a.shape, a.dtype)
    for source, target in [(a.real, out.real), (a.imag, out.imag)] if a.dtype.kind == "c" else [(a, out)]:
        xp.ldexp(source, exponents, target)
    return out


class System:
    """Â y = R b and x = C y for a square Â, with factors that are an approximate inverse of it."""

    _is_hermitian = False
    is_nearly_hermitian = False  # whether A is, but for rounding
    entry_bound = 2.0  # on the moduli of Â, after any scaling that has led to factors

    def __init__(self, a: Scaled, factors: Factors) -> None:
        self.a = self._factored = a
        self._factors, self._of_adjoint = factors, False
        self.device, self.comm, self.xp = a.matrix.device, a.matrix.comm, a.matrix.device.xp
        self.dtype = double(a.matrix.dtype)
        self.size = a.matrix.shape[0]
        self.row_max = a.rows.maxima  # the largest entry of each row
        self.rhs_block = Block(slice(None), a.rows)
        self.solution_block = Block(slice(None), a.columns)

    def multiply(self, x: Array) -> Array:
        return self.a.multiply(x)

    def multiply_direction(self, z: Array) -> Array:
        """Return Â z for a Krylov method. That tolerates more rounding than a residual, and may read less."""
        matrix = self.a.matrix
        if not (self.is_nearly_hermitian and matrix.suits_halving(z)):
            return self.multiply(z)
        lower = matrix.part.below is None
        y = hermitian.multiply(matrix.local, lower, matrix.conjugated, self.a.columns.apply(z))
        y *= self.a.rows.factors
        return y

    def multiply_with_magnitude(self, x: Array) -> tuple[Array, Array]:
        """Return the product with x, and that of the absolute values."""
        return self.a.multiply_with_magnitude(x)

    def multiply_exactly(self, x: Array) -> tuple[Array, Array]:
        """Return the product with x as hi + lo."""
        return self.a.multiply_exactly(x)

    def precondition(self, r: Array) -> Array:
        """Apply the factors."""
        return self._factors.solve(r, self._of_adjoint)

    def select(self, mask: Array) -> Array | slice:
        """Return the index of the vectors that a host `mask` picks. A run of them needs no copy."""
        rows = np.flatnonzero(mask)
        if len(rows) and rows[-1] - rows[0] < len(rows):
            return slice(int(rows[0]), int(rows[-1]) + 1)
        return self.device.to_device(rows)

    def adjoint(self) -> Self:
        """Return the system of Aᴴ, in which b and x change places."""
        other = copy(self)
        other._of_adjoint = not self._of_adjoint
        other.rhs_block, other.solution_block = self.solution_block, self.rhs_block
        if not self._is_hermitian:
            other.a = self._factored.H if other._of_adjoint else self._factored
            other.row_max = other.a.rows.maxima
        return other

    def exact_residual(self, b: Array, x: Array) -> Array:
        high, low = self.multiply_exactly(x)
        high, low = compensated.add((b, 0.0), -high, -low)
        return high + low

    def to_host(self, array: Array) -> Array:
        """Bring figures to the host that a decision rests on, and make every rank see the same."""
        return self.comm.bcast(self.device.to_host(array))

    def random(self, seed: Seed, size: int | None = None) -> Array:
        """Return one Gaussian vector. The second number sets it apart from any that a user seeds."""
        values = np.random.default_rng([seed, 0x7C5]).standard_normal((1, size or self.size))
        return self.device.to_device(values.astype(self.dtype))

    def scale_in(self, b: Array) -> ScaledRhs:
        """Return R b, with a power of two taken out of each column."""
        xp = self.xp
        span, scales = self.rhs_block
        b = self.device.to_fp64(b).astype(self.dtype, copy=False)
        size = xp.maximum(abs(b.real), abs(b.imag)) if b.dtype.kind == "c" else abs(b)
        log2_norms = (xp.log2(size) + scales.exponents).max(axis=1, keepdims=True)
        shifts = xp.where(xp.isfinite(log2_norms), log2_norms, 0).astype(np.int32)
        scaled = xp.where(log2_norms < np.inf, ldexp(xp, b, scales.exponents - shifts), 0)
        if scaled.shape[1] == self.size:
            return ScaledRhs(scaled, shifts, log2_norms)
        padded = xp.zeros((len(b), self.size), self.dtype)
        padded[:, span] = scaled
        return ScaledRhs(padded, shifts, log2_norms)

    def scale_out(self, y: Array, shifts: Array) -> Array:
        """Return x = C y, with the powers of two put back."""
        span, scales = self.solution_block
        return ldexp(self.xp, y[:, span], scales.exponents + shifts)

    def scale_guess(self, x: Array, shifts: Array) -> Array:
        """Undo `scale_out`. The other unknowns of an augmented system are zero."""
        span, scales = self.solution_block
        y = self.xp.zeros((len(x), self.size), self.dtype)
        y[:, span] = ldexp(self.xp, self.device.to_fp64(x).astype(self.dtype), -scales.exponents - shifts)
        return y


class Augmented(System):
    """[αI Â; Âᴴ 0] [s; y] = [f; g] for a tall Â, with α near its smallest singular value (Björck, 1967).

    With f = b and g = 0, y solves the least-squares problem and α s is its residual, which converges
    however large it is. With f = 0 and g = b, s is the minimum-norm solution of Âᴴ s = b.
    """

    _factors: QRFactors | Rescaled
    _is_hermitian = True

    def __init__(self, a: Scaled, factors: QRFactors | Rescaled) -> None:
        super().__init__(a, factors)
        self.m, self.n = a.matrix.shape
        self.size = self.m + self.n
        self.alpha = self._estimate_alpha()
        self.entry_bound = max(self.entry_bound, self.alpha)
        self.row_max = self.xp.concatenate([self.xp.maximum(a.rows.maxima, self.alpha), a.columns.maxima])
        self.rhs_block = Block(slice(self.m), a.rows)
        self.solution_block = Block(slice(self.m, None), a.columns)

    def _estimate_alpha(self) -> float:
        """Return a power of two near σmin ≈ ‖v‖ / ‖R⁻¹ v‖, where v = R⁻ᴴ g."""
        v = self._factors.solve_r(self.random(Seed.ALPHA, self.n), adjoint=True)
        sizes = [self.xp.linalg.norm(w) for w in (v, self._factors.solve_r(v, adjoint=False))]
        before, after = self.to_host(self.xp.stack(sizes))
        return float(np.ldexp(0.5, np.frexp(np.nan_to_num(before / after, nan=1.0, posinf=1.0))[1]))

    def _join(self, first: Array, second: Array) -> Array:
        return self.xp.concatenate([first, second], axis=1)

    def multiply(self, x: Array) -> Array:
        s, y = x[:, : self.m], x[:, self.m :]
        f, g = self.a.multiply(y), self.a.H.multiply(s)
        return self._join(f + self.alpha * s, g)

    def multiply_with_magnitude(self, x: Array) -> tuple[Array, Array]:
        s, y = x[:, : self.m], x[:, self.m :]
        f, f_size = self.a.multiply_with_magnitude(y)
        g, g_size = self.a.H.multiply_with_magnitude(s)
        size = self._join(f_size + self.alpha * abs(s), g_size)
        return self._join(f + self.alpha * s, g), size

    def multiply_exactly(self, x: Array) -> tuple[Array, Array]:
        s, y = x[:, : self.m], x[:, self.m :]
        f_high, f_low = compensated.add(self.a.multiply_exactly(y), self.alpha * s)
        g_high, g_low = self.a.H.multiply_exactly(s)
        return self._join(f_high, g_high), self._join(f_low, g_low)

    def precondition(self, r: Array) -> Array:
        return self._factors.solve_augmented(r, self.alpha)

    @property
    def is_overdetermined(self) -> bool:
        return self.rhs_block.span == slice(self.m)

    def squared_residuals(self, solutions: Array, shifts: Array) -> Array:
        """Return ‖b − A x‖² = ‖α s‖² for each least-squares solution [s; y]."""
        norms = self.alpha * self.xp.linalg.norm(solutions[:, : self.m], axis=1)
        return self.xp.ldexp(norms, shifts[:, 0] - self.a.rows.most) ** 2
