"""A stack of small matrices on a GPU, where a call or a wait costs more than the arithmetic.

So the factors are kept, every column is checked, and a step of refinement is queued before anyone knows
whether it is needed. One wait then fetches all that the verdict rests on.
"""

from functools import cached_property
from typing import Self, cast

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.device.cuda.stacks import Factored, Method
from tcsolve.direct import checks
from tcsolve.direct.stacks import Checked, Stack
from tcsolve.matrix.structure import Structure
from tcsolve.refinement.backward_error import HARMFUL_GROWTH

ENTRIES = 2**24  # of A and b in one stack
_PROBES = 3  # one more than on the host, which here costs no call
# A band goes to LU, since a step per row would cost more in launches. So does a Hermitian matrix that is
# not declared definite, since a breakdown of Cholesky would cost another wait.
_METHODS: dict[str, Method] = {"positive": "cholesky", "triangular": "triangular", "diagonal": "diagonal"}
# The rows of the figures, which have a column for each system.
_NORMS, _LARGEST, _SQUARES = range(3)
_ERRORS = slice(3, 3 + checks.STEPS)  # after each application of the factors; zero once a system has passed
_SIZES = slice(_ERRORS.stop, None)


class CardStack(Stack):
    is_thorough = True

    def __init__(self, device: Device, a: Array, structure: Structure, transposed: bool) -> None:
        super().__init__(device, a, structure, transposed)
        self.method = _METHODS.get(structure.kind, "lu")
        self._is_factored = False

    @cached_property
    def _matrices(self) -> Factored:
        a, part = self.given, self._structure.part
        if self.transposed:
            a, part = a.swapaxes(1, 2), part.transposed
        below, above = (a.shape[1] if reach is None else reach for reach in (part.below, part.above))
        return Factored(cast(Cuda, self.device), a, cast(Method, self.method), below, above, part.mirror)

    def _factor(self, figures: Array) -> None:
        self._matrices.factor(figures[_NORMS], figures[_LARGEST], self.transposed)
        self._is_factored = True

    def dense(self, which: Array | slice = slice(None)) -> Array:
        return self._matrices.a[which]

    def invert(self, which: Array | slice = slice(None)) -> Array:
        xp, (count, n, _) = self.device.xp, self.given.shape
        if not isinstance(which, slice) and len(which) < count:
            return CardStack(self.device, self.given[which], self._structure, self.transposed).invert()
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
        matrices.residual(x, b, r, errors[0])

        # Classical refinement, which changes only the systems that have failed the check so far.
        for step in range(1, checks.STEPS):
            # x ← x + A⁻¹ r
            matrices.solve(r)
            matrices.correct(x, r, errors[step - 1], limit, figures[_SIZES] if wants_sizes else None)
            matrices.residual(x, b, r, errors[step], errors[step - 1], limit)
            found = self.device.to_host(figures)
            history = found[_ERRORS][: step + 1]
            is_stable = found[_LARGEST] <= HARMFUL_GROWTH * found[_NORMS] / n
            if not (is_stable & (history[-1] > limit)).any():  # NaN is beyond help
                break
            figures[_SIZES] = 0

        accepted = is_stable & (history[-1] <= limit)
        steps = 1 + (history[:-1] > limit).sum(axis=0)
        sizes = found[_SIZES].T if wants_sizes else None
        # The factors are those of a matrix within about u max |uᵢⱼ| of A, so growth could hide a singular A.
        norms = np.maximum(found[_NORMS], found[_LARGEST])
        return Checked(x, steps, accepted, norms, found[_SQUARES], sizes, history.T)


class _Transposes(Factored):
    """The transposes of factored matrices, which solve with the same factors."""

    def __init__(self, matrices: Factored) -> None:
        vars(self).update(vars(matrices))
        self.a = matrices.a.swapaxes(1, 2)

    def solve(self, b: Array) -> None:
        n, k = b.shape[1:]
        if self._method == "lu":
            self._getrs("T", n, k, self._factors_at, n, self._pivots, self._locate(b), n)
        elif self._method == "triangular":
            self._trsm(self._triangle, "T", k, self._locate(b))
        elif self._method == "cholesky":
            # Aᵀ x = b is A x̄ = b̄
            b[...] = b.conj()
            super().solve(b)
            b[...] = b.conj()
        else:
            super().solve(b)


class KeptCardStack(CardStack):
    """Factored once, for any number of solves with the matrices or their transposes."""

    def __init__(self, device: Device, a: Array, structure: Structure) -> None:
        super().__init__(device, a, structure, transposed=False)
        self._measures = device.xp.zeros((_SQUARES, len(a)))
        super()._factor(self._measures)

    def orient(self, transposed: bool) -> Self:
        other = super().orient(transposed)
        if transposed:
            other._matrices = _Transposes(self._matrices)
        return other

    def _factor(self, figures: Array) -> None:
        figures[:_SQUARES] = self._measures
