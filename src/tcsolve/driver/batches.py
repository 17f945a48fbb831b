"""A batch of systems: together where that is faster, and otherwise, or if in doubt, one at a time."""

from tcsolve.arrays import Array
from tcsolve.device import device_of
from tcsolve.driver.routes import check_b_if_deferred, solve_one, solve_together
from tcsolve.errors import ConvergenceError, LinAlgWarning
from tcsolve.matrix.inputs.rhs import RhsLayout
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Solution
from tcsolve.progress import UNOBSERVED, Observer


def solve_batch(
    a: Array, b: Array, layout: RhsLayout, request: Request, observer: Observer
) -> tuple[Array, list[Solution], Warning | None]:
    """Return the stack of x for the stack `b`, each matrix's solution if it is needed, and one warning."""
    home = device_of(a)
    with home.active():
        a = a.reshape(layout.count, *a.shape[-2:])
        if together := solve_together(a, b, request):
            x, solutions, left = together
        else:
            x = home.xp.empty((layout.count, layout.unknowns, layout.columns), request.dtype)
            solutions, left = {}, list(range(layout.count))
    if left:
        check_b_if_deferred(a, b, request)

    warnings: dict[int, Warning] = {}
    observer.begin("systems", len(left))
    for i in left:
        try:
            solution = solve_one(a[i], b[i], request, UNOBSERVED)
            if solution.failure:
                raise ConvergenceError(solution.failure, home.to_device(solution.x).T, solution.report())
        except ValueError as error:  # LinAlgError is one
            error.args = (f"{error} (at index {layout.index(i)} of the batch)",)
            raise
        with device_of(x).active():
            x[i] = device_of(x).to_dtype(device_of(x).to_device(solution.x).T, x.dtype)
        if solution.warning:
            warnings[i] = solution.warning
        if request.wants_report or request.problem.is_least_squares:
            solutions[i] = solution
        observer.advance()
    return x, [solutions[i] for i in range(len(solutions))], _gravest(warnings, layout)


def _gravest(warnings: dict[int, Warning], layout: RhsLayout) -> Warning | None:
    """Return the gravest of a batch's warnings, saying where it applies."""
    if not warnings:
        return None
    first = min(warnings, key=lambda i: type(warnings[i]) is not LinAlgWarning)
    others = f", and {len(warnings) - 1} more systems have warnings" if len(warnings) > 1 else ""
    where = f"That is at index {layout.index(first)} of the batch{others}."
    return type(warnings[first])(f"{warnings[first]} {where}")
