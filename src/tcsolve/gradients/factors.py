"""The matrices of a solve, kept with their factors for its derivatives. Arrays are NumPy's or CuPy's."""

import threading
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.driver.routes import solve_together
from tcsolve.errors import LinAlgWarning, warn_caller
from tcsolve.gradients.arguments import Arguments
from tcsolve.gradients.inverse import solve_finite_columns
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Problem


class KeptSystems:
    """A copy of `a`, with its factors, for right-hand sides like `b`. Every answer is checked.

    Each matrix gets a `Solver`, which keeps its factors. Only a batch of small ones is factored anew.
    """

    def __init__(self, a: Array, b: Array, arguments: Arguments) -> None:
        self.home, self._arguments = device_of(a), arguments
        self._shape, self._dtype = a.shape, b.dtype
        with self.home.active():
            self._a = a.copy(order="C").reshape(-1, *a.shape[-2:])
        self._lock = threading.Lock()
        self._solvers: dict[int, Any] = {}
        problem = Problem(arguments.structure, arguments.assume_a)
        self._request = Request(problem, arguments.settings, b.dtype, check_finite=False)

    @property
    def nbytes(self) -> int:
        return self._a.nbytes + sum(solver.nbytes for solver in list(self._solvers.values()))

    def belong_to(self, a: Array, arguments: Arguments) -> bool:
        """Whether they were made for these arguments, from an array with the same bits."""
        if (arguments, a.shape, a.dtype, device_of(a)) != (
            self._arguments,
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
            with np.errstate(all="ignore"):
                together = solve_together(
                    self._a, sides, self._request._replace(trans="T" if transposed else "N")
                )
            if together:
                x, left = home.to_device(together.x), together.doubtful
            else:
                x, left = home.xp.empty(sides.shape, self._dtype), list(range(len(sides)))
            for i in left:
                is_skipped = skips_zeros and i not in self._solvers and not self._a[i].any()
                try:
                    x[i] = np.nan if is_skipped else self._solve_alone(i, sides[i], transposed)
                except self._arguments.forgiven as error:
                    warn_caller(LinAlgWarning(f"x is NaN, since check_finite=False: {error}"))
                    x[i] = np.nan
            return x.reshape(b.shape)

    def solve_for_derivative(self, b: Array, transposed: bool) -> Array:
        """A matrix of zeros gives NaN, since JAX's vmap puts one in a branch of `cond` that was not taken."""
        return solve_finite_columns(lambda v: self.solve(v, transposed, True), self.home.to_device(b))

    def _solve_alone(self, i: int, b: Array, transposed: bool) -> Array:
        try:
            if i not in self._solvers:
                self._solvers[i] = self._arguments.make_solver(self._a[i])
            x: Array = self._solvers[i].solve(b, "T" if transposed else "N")
        except ValueError as error:  # LinAlgError is one
            if len(self._a) > 1:
                place = tuple(map(int, np.unravel_index(i, self._shape[:-2])))
                error.args = (f"{error} (at index {place[0] if len(place) == 1 else place} of the batch)",)
            raise
        return x


def solve_and_keep(
    a: Array, b: Array, arguments: Arguments, transposed: bool
) -> tuple[Array, KeptSystems | None]:
    """Return x, as `tcsolve.solve` would, and the factors unless there is nothing to solve."""
    if not b.size:
        return arguments.solve_once(a, b, transposed), None
    if arguments.check_finite:
        require_finite(b, "b")
        require_finite(a, "a")
    factors = KeptSystems(a, b, arguments)
    return factors.solve(b, transposed), factors
