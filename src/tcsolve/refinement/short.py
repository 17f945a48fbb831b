"""The short route on the CPU, for FP64 factors that are used again and again.

It is one solve, a check, and at most two classical corrections. What fails goes to the refinement loop.
"""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.matrix.dense import Matrix
from tcsolve.precision import TINY
from tcsolve.refinement.backward_error import MOST_DRIFT, bound_drift
from tcsolve.refinement.classical import STEPS, refine_classical
from tcsolve.refinement.loop import RefinementResult
from tcsolve.refinement.systems import System
from tcsolve.report import Status

_ROUNDED_DOWN = 0.99  # covers the rounding of positive sums in FP32. Underflow can only shrink them.


class ShortRoute:
    """Refines on a square system, or on its adjoint.

    Memory bandwidth bounds its speed. So with `keeps_moduli` it keeps |Â| in FP32, which would otherwise be
    formed for each check.
    """

    def __init__(self, system: System, keeps_moduli: bool) -> None:
        self.systems = system, system.adjoint()  # indexed by whether the adjoint is wanted
        self._keeps_moduli = keeps_moduli
        self._moduli: tuple[Matrix, ...] = ()

    @property
    def nbytes(self) -> int:
        return self._moduli[0].local.nbytes if self._moduli else 0

    def take_moduli(self, moduli: Matrix) -> None:
        self._moduli = moduli, moduli.H

    def refine(self, b: Array, adjoint: bool, target: float, maxiter: int) -> RefinementResult | None:
        """Return the solutions for the vectors `b` if all reach ω ≤ target, and otherwise None."""
        system = self.systems[adjoint]
        # x = M⁻¹ b
        x = system.precondition(b)
        terms = self._measure_terms(b, x, adjoint)
        corrections: list[Array] = []

        def residual(x: Array) -> tuple[tuple[Array, Array], float]:
            """Return r = b − Â x, and for each vector max |r| / (|Â||x| + |b|), which is at least ω."""
            nonlocal terms
            r = b - system.multiply(x)
            errors = system.to_host((abs(r) / terms).max(axis=1))
            # To save a pass over A, the first denominator is reused if it has provably changed by less
            # than 1/8, and if the error is within 7/8 of the target.
            may_reuse = len(corrections) == 1 and errors.max() <= (1 - MOST_DRIFT) * target
            if corrections and not (may_reuse and bound_drift(system, terms, x, corrections[0]) < MOST_DRIFT):
                terms = self._measure_terms(b, x, adjoint)
                errors = system.to_host((abs(r) / terms).max(axis=1))
            return (r, errors), float(errors.max())

        def correct(x: Array, measured: tuple[Array, Array]) -> Array:
            corrections.append(system.precondition(measured[0]))
            return x + corrections[-1]

        x, measured, history = refine_classical(x, residual, correct, target, min(STEPS, maxiter))
        is_accepted = history[-1] <= target
        return RefinementResult(Status.CONVERGED, x, measured[1], tuple(history)) if is_accepted else None

    def _measure_terms(self, b: Array, x: Array, adjoint: bool) -> Array:
        """Return |Â||x| + |b|, or a little less."""
        if self._keeps_moduli:
            if not self._moduli:
                self.take_moduli(self.systems[0].a.moduli())
            size = abs(x)
            largest = size.max(axis=1, keepdims=True) + TINY
            relative = self._moduli[adjoint].multiply((size / largest).astype(np.float32))[0]
            magnitude = relative * (_ROUNDED_DOWN * largest)
        else:
            magnitude = self.systems[adjoint].multiply_with_magnitude(x)[1]
        terms: Array = magnitude + abs(b) + TINY
        return terms
