"""A batch of small matrices on a GPU, where a launch or a synchronization costs more than the arithmetic.

So every column is checked, and the first step of refinement is queued before it is known to be needed.
One synchronization then fetches all the figures on which acceptance rests.
"""

from functools import cached_property
from typing import cast

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.device.cuda.stacks import BatchedFactors, Method
from tcsolve.direct import checks
from tcsolve.direct.host_batch import Batch, Checked
from tcsolve.matrix.structure import Structure
from tcsolve.refinement.backward_error import HARMFUL_GROWTH
from tcsolve.refinement.classical import STEPS, refine_classical

ENTRIES = 2**24  # of A and b in one batch
_PROBES = 3  # one more than on the host, which here costs no launch
# A band goes to LU, since a step per row would cost more in launches. So does a Hermitian matrix that is
# not declared definite, since a breakdown of Cholesky would cost another synchronization.
_METHODS: dict[str, Method] = {"positive": "cholesky", "triangular": "triangular", "diagonal": "diagonal"}
# The rows of the figures, which have a column for each system.
_NORMS, _LARGEST, _SQUARES = range(3)
_ERRORS = slice(3, 3 + STEPS)  # after each solve with the factors; zero once a system has passed
_SIZES = slice(_ERRORS.stop, None)


class GpuBatch(Batch):
    is_thorough = True

    def __init__(self, device: Device, a: Array, structure: Structure, transposed: bool) -> None:
        super().__init__(device, a, structure, transposed)
        self.method = _METHODS.get(structure.kind, "lu")
        self._is_factored = False

    @cached_property
    def _matrices(self) -> BatchedFactors:
        a, part = self.given, self._structure.part
        if self.transposed:
            a, part = a.swapaxes(1, 2), part.transposed
        below, above = (a.shape[1] if reach is None else reach for reach in (part.below, part.above))
        return BatchedFactors(
            cast(Cuda, self.device), a, cast(Method, self.method), below, above, part.mirror
        )

    def _factor(self, figures: Array) -> None:
        self._matrices.factor(figures[_NORMS], figures[_LARGEST], self.transposed)
        self._is_factored = True

    def dense(self, which: Array | slice = slice(None)) -> Array:
        return self._matrices.a[which]

    def invert(self, which: Array | slice = slice(None)) -> Array:
        xp, (count, n, _) = self.device.xp, self.given.shape
        if not isinstance(which, slice) and len(which) < count:
            return GpuBatch(self.device, self.given[which], self._structure, self.transposed).invert()
        if not self._is_factored:
            self._factor(xp.zeros((_SQUARES, count)))
        inverses = self._matrices.empty(n)
        inverses[...] = xp.eye(n)
        self._matrices.solve(inverses)
        return inverses

    def solve_checked(self, b: Array, limit: float, wants_sizes: bool) -> Checked:
        xp, matrices = self.device.xp, self._matrices
        count, n, k = b.shape
        figures = xp.zeros((_SIZES.start + (k if wants_sizes else 0), count))
        errors = figures[_ERRORS]
        self._factor(figures)

        # [x y] = A⁻¹ [b g], for the probes g
        both, r = matrices.empty(k + _PROBES), matrices.empty(k)
        x, y = both[..., :k], both[..., k:]
        x[...], y[...] = b, xp.asarray(checks.gaussian(n, _PROBES))
        matrices.solve(both)
        matrices.sum_squares(y, figures[_SQUARES])

        # The kernels skip every system that has passed the check.
        step, found = 0, np.empty(0)

        def is_stable() -> Array:
            return np.asarray(found[_LARGEST] <= HARMFUL_GROWTH * found[_NORMS] / n)

        def residual(x: Array) -> tuple[Array, float]:
            nonlocal found
            if step == 0:  # the first error is not fetched, which saves a synchronization
                matrices.residual(x, b, r, errors[0])
                return r, np.inf
            matrices.residual(x, b, r, errors[step], errors[step - 1], limit)
            found = self.device.to_host(figures)
            # No correction helps unstable factors or NaN.
            return r, np.fmax.reduce(found[_ERRORS][step], where=is_stable(), initial=0)

        def correct(x: Array, r: Array) -> Array:
            nonlocal step
            if step:
                figures[_SIZES] = 0
            matrices.solve(r)
            matrices.correct(x, r, errors[step], limit, figures[_SIZES] if wants_sizes else None)
            step += 1
            return x

        refine_classical(x, residual, correct, limit)
        history = found[_ERRORS][: step + 1]
        accepted = is_stable() & (history[-1] <= limit)
        steps = 1 + (history[:-1] > limit).sum(axis=0)
        sizes = found[_SIZES].T if wants_sizes else None
        # The factors are those of a matrix within about u max |uᵢⱼ| of A, so growth could hide a singular A.
        norms = np.maximum(found[_NORMS], found[_LARGEST])
        return Checked(x, steps, accepted, norms, found[_SQUARES], sizes, history.T)
