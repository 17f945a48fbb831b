"""What a differentiated call asks for, beside its arrays."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.linalg import LinAlgError

from tcsolve.matrix.structure import declared
from tcsolve.options import parse


class Arguments:
    """The arguments of one call, checked. `solve` is `tcsolve.solve`, and `unfactored` makes a solver."""

    def __init__(
        self,
        solve: Callable[..., Any],
        unfactored: Callable[..., Any],
        lower: bool,
        check_finite: bool,
        assume_a: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._solve, self._unfactored = solve, unfactored
        self.settings, self.structure = parse(options), declared(assume_a, lower)
        self.check_finite, self.assume_a = check_finite, assume_a
        self.forgiven: tuple[type[Exception], ...] = ()
        self.keywords: dict[str, Any] = {"lower": lower, "assume_a": assume_a, **options}

    def forgive_if_unchecked(self) -> None:
        """Under ``check_finite=False``, let a matrix that cannot be solved give NaN and a warning."""
        self.forgiven = () if self.check_finite else (LinAlgError,)

    def solve_once(self, a: Any, b: Any, transposed: bool) -> Any:
        return self._solve(a, b, check_finite=self.check_finite, transposed=transposed, **self.keywords)

    def make_solver(self, a: Any) -> Any:
        return self._unfactored(a, overwrite_a=True, check_finite=False, **self.keywords)

    def __repr__(self) -> str:
        return f"Arguments({self.keywords})"
