"""The definitions of the accuracy contract, for the ladder and the direct routes alike.

The componentwise backward error of x is ω = maxᵢ |b − A x|ᵢ / dᵢ, where d is about |A||x| + |b|.
"""

import math
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array, ArrayModule, DType
from tcsolve.device.cuda import launch
from tcsolve.device.layout import spans
from tcsolve.precision import TINY, U32, Precision, U, is_single
from tcsolve.refinement.systems import SMALL, Seed, System

# A probe g ~ N(0, I) is solved when ‖g − Ây‖₂ ≤ 1e-6, which a singular matrix allows with about that
# probability. Where rounding stops it between the two figures, a second probe has to pass as well.
PROBE_TARGET, PROBE_FLOOR = 1e-6, 1e-3
# An LU whose entries grow by more, as in Wilkinson's matrix, says nothing true of A's condition.
HARMFUL_GROWTH = 1e6
MOST_DRIFT = 1 / 8  # of the denominators of one iterate, if they are to serve for the next
_NEGLIGIBLE = 1000 * U  # times n: see `denominators`
_OF_THE_FLOOR = 0.75  # leaves room for the rounding of whoever checks the residual again
_LONGEST_FUSED = 2**17  # entries of a residual. Beyond that, one block of a GPU is too slow for it.
_MAGNITUDE_SLACK = 1.5  # our kernels' modulus may be short by √2 at the ends of the range


def floor_for(n: int) -> float:
    """The backward error that rounding in the residual itself may leave."""
    return max(16, math.sqrt(n)) * U


def target_for(n: int, dtype: DType, from_fp64: bool) -> float:
    """The backward error to reach for an x of type `dtype`. FP64 factors have only to get under the floor."""
    if is_single(dtype):
        return U32
    return _OF_THE_FLOOR * floor_for(n) if from_fp64 else 4 * U


def has_many_columns(n: int, k: int) -> bool:
    """Whether checking every column of a direct solve would cost a large part of the solve."""
    is_large_share = k > max(8, n / 60)  # the check's 4 n² k flops are then a tenth of an LU's
    return is_large_share and n * n * k > 2e5  # and they take longer than the calls that make them


def unrefined_limit(n: int, factors: Precision) -> float:
    """The backward error up to which many columns pass as a direct solve leaves them."""
    return max(32, n) * factors.roundoff


def denominators(xp: ArrayModule, terms: Array, s: Array, b_size: Array | float, n: int) -> Array:
    """Return the d of ω, given `terms` = |A||x| + |b| and sᵢ = maxⱼ |aᵢⱼ| · ‖x‖∞ of the scaled system.

    A row whose terms are at most 1000 n u (sᵢ + |bᵢ|) is all rounding error, and adds sᵢ to them, after
    Arioli, Demmel and Duff (1989).
    """
    is_negligible = terms <= (s + b_size) * (_NEGLIGIBLE * n)
    return xp.where(is_negligible, terms + s, terms)


def residual_bound(r: Array, terms: Array) -> Array:
    """Return |r| + 4u (|A||x| + |b|), from which |A⁻¹| makes a bound on the forward error."""
    bound: Array = abs(r) + 4 * U * terms
    return bound


def final_rounding(dtype: DType) -> float:
    """The error of rounding an FP64 iterate to `dtype`."""
    return U32 if is_single(dtype) else 0.0


def is_out_of_range(sizes: Array, dtype: DType, may_vanish: Array) -> Array:
    """Whether columns of x with these largest entries overflow in `dtype`, or lose digits to underflow."""
    limits = np.finfo(dtype)
    return ~(sizes <= float(limits.max)) | ((sizes < float(limits.tiny)) & ~may_vanish)


class Residual(NamedTuple):
    r: Array  # b − Âx
    terms: Array  # |Â||x| + |b|
    d: Array

    def errors(self) -> Array:
        """Return ω for each column."""
        errors: Array = (abs(self.r) / self.d).max(axis=1)
        return errors


def residual(system: System, b: Array, x: Array) -> Residual:
    """Compute the true residual in FP64."""
    image, terms = confirmed_product(system, x)
    b_size = abs(b)
    terms += b_size
    s = system.row_max * abs(x).max(axis=1, keepdims=True) + TINY
    return Residual(b - image, terms, denominators(system.xp, terms, s, b_size, system.size))


def weigh(system: System, has_probe: bool, r: Array, d: Array) -> Array:
    """Divide r by d, and return each column's error."""
    if has_probe:  # its error is the plain 2-norm of its residual
        d[-1] = 1
    r /= d
    ratios = abs(r)
    errors: Array = ratios.max(axis=1)
    if has_probe:
        errors[-1:] = system.device.norms(ratios[-1:])[0]
    return errors


def weigh_residual(system: System, has_probe: bool, b: Array, x: Array) -> tuple[Residual, Array]:
    """Return the true residual, whose r is divided by d, and each column's error."""
    if not (system.device.is_gpu and system.size <= _LONGEST_FUSED):
        state = residual(system, b, x)
        return state, weigh(system, has_probe, state.r, state.d)
    # One kernel does the same in place of twenty.
    state, errors = Residual(*confirmed_product(system, x), system.xp.empty(b.shape)), system.xp.empty(len(b))
    given = (
        launch.view(b),
        launch.view(x),
        system.row_max,
        len(b) - has_probe,
        _NEGLIGIBLE * system.size,
        TINY,
    )
    launch.per_column("weigh_residual", b, *map(launch.view, state), errors, *given)
    return state, errors


def bound_drift(system: System, terms: Array, x: Array, step: Array) -> float:
    """Bound the relative amount by which |Â||x| + |b| falls short of the `terms` of x − `step`."""
    # If |step| ≤ θ |x| + e, then |Â||step| ≤ θ |Â||x| + maxᵢⱼ |âᵢⱼ| · ‖e‖₁.
    bounds = []
    for theta in (0, MOST_DRIFT / 4):
        excess = (abs(step) - theta * abs(x)).clip(min=0).sum(axis=1, keepdims=True)
        bounds.append(theta + (system.entry_bound * excess / terms).max(initial=0))
    return float(system.to_host(np.minimum(*bounds)))


def confirmed_product(system: System, x: Array) -> tuple[Array, Array]:
    """Return Â x and |Â||x|. If the library's product is wrong, it is formed again without the library."""
    product = system.multiply_with_magnitude(x)
    few = system.device.trusted_vectors
    if len(x) <= few or _is_right(system, x, *product):
        return product
    parts = [system.multiply_with_magnitude(x[span]) for span in spans(0, len(x), few)]
    images, magnitudes = zip(*parts, strict=True)
    return system.xp.concatenate(images), system.xp.concatenate(magnitudes)


def _is_right(system: System, x: Array, image: Array, magnitude: Array) -> bool:
    """Freivalds' test: a random combination of the products is the product of that combination."""
    xp = system.xp
    w = system.random(Seed.CONFIRMATION, len(x)).real.T / (abs(x).max(axis=1, keepdims=True) + SMALL)
    combinations = xp.stack([(w * x).sum(axis=0), (abs(w) * abs(x)).sum(axis=0).astype(x.dtype)])
    (expected, _), (_, bound) = system.multiply_with_magnitude(combinations)
    # |Σ w (Â x) − Â Σ w x| ≤ 4 (n + k) u |Â| Σ |w||x| covers the rounding of both sides.
    rounding = 4 * (system.size + len(x)) * U * bound + SMALL
    images_agree = abs((w * image).sum(axis=0) - expected) <= rounding
    # Σ |w| (|Â||x|) = |Â| Σ |w||x|, and only too large a left side could flatter ω.
    magnitudes_agree = (abs(w) * magnitude).sum(axis=0) <= _MAGNITUDE_SLACK * bound + SMALL
    return bool(system.to_host((images_agree & magnitudes_agree).all()))
