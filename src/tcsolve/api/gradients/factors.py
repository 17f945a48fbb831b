"""The factors of a batch of matrices, kept from a solve for its derivatives. Arrays are NumPy's or CuPy's."""

import threading

import numpy as np

from tcsolve.api.gradients.request import Request
from tcsolve.api.reuse import unfactored
from tcsolve.arrays import Array, DType
from tcsolve.device import device_of
from tcsolve.direct import batch
from tcsolve.direct.kept_batch import KeptBatch
from tcsolve.driver.placement import choose_device
from tcsolve.errors import LinAlgWarning, warn_caller
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.problem import Problem
from tcsolve.matrix.structure import Structure, detect_shared
from tcsolve.precision import double, native
from tcsolve.solver import Solver

_ARRAYS_OF_A_BATCH = 3  # at most: A in FP64, the matrices for which it stands, and their factors


class Factors:
    """A copy of `a`, with its factors, for right-hand sides like `b`. Every answer is checked.

    Small matrices are factored together. Any other gets a `Solver`, as does one whose answer is in doubt.
    """

    def __init__(self, a: Array, b: Array, request: Request) -> None:
        self.home, self._request = device_of(a), request
        self._shape, self._dtype = a.shape, b.dtype
        with self.home.active():
            self._a = a.copy(order="C").reshape(-1, *a.shape[-2:])
        self._lock = threading.Lock()
        self._solvers: dict[int, Solver] = {}
        with np.errstate(all="ignore"):
            self._together = self._factor_together(b.dtype, b.shape[-1])

    def _factor_together(self, dtype: DType, k: int) -> KeptBatch | None:
        settings = self._request.settings
        if not settings.plain:
            return None
        device = choose_device(self.home, settings, None, native(dtype))
        structure = self._find_structure()
        if not batch.suits(device, structure, self._shape[-1], k):
            return None
        if len(self._a) == 1 and not batch.suits_alone(structure, self._shape[-1], k):
            return None
        device.require_libraries()
        return KeptBatch(device, structure, Problem(structure, settings, dtype, columns=k), self._a)

    def _find_structure(self) -> Structure:
        """Return the structure that was named, or on the host that of the zeros which all matrices have."""
        is_named = self._request.assume_a not in (None, "banded")
        return self._request.structure if is_named else detect_shared(self._a)

    @property
    def nbytes(self) -> int:
        together = _ARRAYS_OF_A_BATCH * self._a.size * double(self._dtype).itemsize if self._together else 0
        return self._a.nbytes + together + sum(solver.nbytes for solver in list(self._solvers.values()))

    def belong_to(self, a: Array, request: Request) -> bool:
        """Whether they were made for this request, from an array with the same bits."""
        if (request, a.shape, a.dtype, device_of(a)) != (
            self._request,
            self._shape,
            self._a.dtype,
            self.home,
        ):
            return False
        with self.home.active():
            return bool((a.ravel().view(np.uint32) == self._a.ravel().view(np.uint32)).all())

    def solve(self, b: Array, transposed: bool, skips_zeros: bool = False) -> Array:
        """Return A⁻¹ b or A⁻ᵀ b. With `skips_zeros`, a matrix of zeros gives NaN and no error."""
        home = self.home
        with self._lock, home.active():
            sides = home.to_device(b).reshape(len(self._a), *b.shape[-2:])
            if self._together:
                with np.errstate(all="ignore"):
                    x, left = self._together.solve(sides, transposed)
                x = home.to_device(x)
            else:
                x, left = home.xp.empty(sides.shape, self._dtype), list(range(len(sides)))
            for i in left:
                is_skipped = skips_zeros and i not in self._solvers and not self._a[i].any()
                try:
                    x[i] = np.nan if is_skipped else self._solve_alone(i, sides[i], transposed)
                except self._request.forgiven as error:
                    warn_caller(LinAlgWarning(f"x is NaN, since check_finite=False: {error}"))
                    x[i] = np.nan
            return x.reshape(b.shape)

    def solve_for_derivative(self, b: Array, transposed: bool) -> Array:
        """A column that is not finite gives NaN, and no error: scaled losses overflow by design.

        So does a matrix of zeros, which JAX's vmap puts in the branch of a `cond` that was not taken.
        """
        xp = self.home.xp
        with self.home.active():
            b = self.home.to_device(b)
            is_finite = xp.isfinite(b).all(axis=-2, keepdims=True)
            x = self.solve(xp.where(is_finite, b, 0), transposed, skips_zeros=True)
            return xp.where(is_finite, x, np.nan)

    def _solve_alone(self, i: int, b: Array, transposed: bool) -> Array:
        try:
            if i not in self._solvers:
                keywords = self._request.keywords
                self._solvers[i] = unfactored(self._a[i], overwrite_a=True, check_finite=False, **keywords)
            x: Array = self._solvers[i].solve(b, "T" if transposed else "N")
        except ValueError as error:  # LinAlgError is one
            if len(self._a) > 1:
                place = tuple(map(int, np.unravel_index(i, self._shape[:-2])))
                error.args = (f"{error} (at index {place[0] if len(place) == 1 else place} of the batch)",)
            raise
        return x


def solve_and_keep(a: Array, b: Array, request: Request, transposed: bool) -> tuple[Array, Factors | None]:
    """Return x, as `tcsolve.solve` would, and the factors unless there is nothing to solve."""
    if not b.size:
        return request.solve_once(a, b, transposed), None
    if request.check_finite:
        require_finite(b, "b")
        require_finite(a, "a")
    factors = Factors(a, b, request)
    return factors.solve(b, transposed), factors
