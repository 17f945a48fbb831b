"""The route of a system: straight to LAPACK or cuSOLVER if it is small, and otherwise up the ladder.

The small square systems of a batch go to LAPACK or cuBLAS all at once.
"""

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device, device_of, is_cupy, to_host
from tcsolve.direct import batch, lstsq, single
from tcsolve.driver.ladder import Ladder
from tcsolve.driver.placement import choose_device
from tcsolve.driver.strategy import host_cost
from tcsolve.errors import ConvergenceError, LinAlgWarning
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import RhsLayout, from_vectors, to_vectors
from tcsolve.matrix.inputs.validation import as_stored, require_finite
from tcsolve.matrix.problem import Problem
from tcsolve.matrix.solution import Solution
from tcsolve.matrix.structure import WHOLE, detect, detect_shared
from tcsolve.precision import native
from tcsolve.progress import UNOBSERVED, Observer

_ALWAYS_DIRECT = 200  # up to this order, asking the cost model would take longer than it could save


def defers_check_of_b(a: Array | Matrix, b: Array, problem: Problem) -> bool:
    """Whether b is searched for NaN only after a direct solve has failed, as it does with NaN in b.

    That spares small systems on a GPU a wait.
    """
    if not is_cupy(b) or isinstance(a, Matrix) or not (is_cupy(a) and a.size):
        return False
    return problem.settings.plain and not problem.is_least_squares and a.shape[-1] <= batch.LARGEST_ALONE


def _check_b_if_deferred(a: Array, b: Array, problem: Problem) -> None:
    if problem.check_finite and defers_check_of_b(a, b, problem):
        require_finite(b, "b")


def solve_one(a: Array | Ladder, b: Array, problem: Problem, observer: Observer) -> Solution:
    """Solve for the columns of `b` with one matrix, or on the ladder of a solver that has it."""
    if isinstance(a, Ladder):
        return _solve_on(a, b, problem, observer)
    a = as_stored(a.reshape(a.shape[-2:]) if a.ndim > 2 else a)
    problem = detect_structure(a, problem)
    if device_of(a) is CPU and _choose_direct(a, problem):
        solve = lstsq.fit_small if problem.is_least_squares else single.solve_small
        if solution := solve(a, to_host(b), problem):
            return solution
    elif (card := _choose_card(a, b, problem)) and (solution := _solve_on_card(card, a, b, problem)):
        return solution
    _check_b_if_deferred(a, b, problem)
    return _solve_on(Ladder(Matrix.single(a, device_of(a)), problem, "borrow"), b, problem, observer)


def _solve_on(ladder: Ladder, b: Array, problem: Problem, observer: Observer) -> Solution:
    """The ladder takes vectors that are complex only if A is."""
    k = b.shape[1]
    vectors = to_vectors(b, problem.trans, ladder.matrix.dtype)
    x0 = None if problem.x0 is None else to_vectors(problem.x0, problem.trans, ladder.matrix.dtype)
    solution = ladder.solve(vectors, problem._replace(columns=len(vectors), x0=x0), observer)
    if len(vectors) > k:
        solution = solution.with_parts_merged()
    return solution._replace(x=from_vectors(solution.x, k, problem.trans))


def detect_structure(a: Array, problem: Problem) -> Problem:
    """Give `problem` the structure that `a` shows, if the caller has named none."""
    if not (problem.detects_structure and a.size):
        return problem
    # A precision that was asked for is not lost to a band that SciPy would not see.
    wide_bands = problem.assume_a == "banded" or not problem.settings.ladder
    device = device_of(a)
    with device.active():
        structure = detect(device, a, wide_bands)
    return problem if structure is problem.structure else problem._replace(structure=structure)


def _choose_direct(a: Array, problem: Problem) -> bool:
    """Decide whether the host matrix is small, and best solved on the CPU in its own precision."""
    settings = problem.settings
    is_small = a.nbytes <= lstsq.LARGEST_BYTES if problem.is_least_squares else len(a) <= single.LARGEST_ORDER
    if not (is_small and settings.plain and settings.device in (None, "cpu")):
        return False
    if a.size <= _ALWAYS_DIRECT**2 or (cost := host_cost(a, problem)) is None:
        return True
    own = native(problem.dtype)
    is_skinny = min(a.shape) <= _ALWAYS_DIRECT  # its passes over A cost more than lower precision saves
    is_best = is_skinny or cost.ladders(tensor_cores=False, native=own)[0][0] is own
    return is_best and choose_device(CPU, settings, cost, own) is CPU


def _choose_card(a: Array, b: Array, problem: Problem) -> Device | None:
    """Return the GPU on which a small square system is, or is wanted."""
    settings, structure = problem.settings, problem.structure
    if not (structure and settings.plain and batch.suits_alone(structure, *b.shape)):
        return None
    device = choose_device(device_of(a), settings, None, native(problem.dtype))
    return device if device.is_gpu else None


def _solve_on_card(card: Device, a: Array, b: Array, problem: Problem) -> Solution | None:
    """Solve a small system as a batch of one, or return None if the ladder has to look at it."""
    assert problem.structure is not None
    card.require_libraries()
    try:
        _check_unread(a, problem)
        return batch.Batch(card, problem.structure, problem).solve_alone(a, b)
    except MemoryError:  # the ladder can do with less, and otherwise says how much is missing
        return None


def _check_unread(a: Array, problem: Problem) -> None:
    """NaN outside the part that the caller has named would not show in a direct solve."""
    is_partial = problem.structure is not None and problem.structure.part != WHOLE
    if problem.check_finite and is_partial and not problem.detects_structure:
        require_finite(a, "a")


def solve_batch(
    a: Array, b: Array, layout: RhsLayout, problem: Problem, observer: Observer
) -> tuple[Array, list[Solution], Warning | None]:
    """Return the stack of x for the stack `b`, each matrix's solution if it is needed, and one warning."""
    home = device_of(a)
    with home.active():
        a = a.reshape(layout.count, *a.shape[-2:])
        if together := _solve_together(a, b, problem):
            x, solutions, left = together
        else:
            x = home.xp.empty((layout.count, layout.unknowns, layout.columns), problem.dtype)
            solutions, left = {}, list(range(layout.count))
    if left:
        _check_b_if_deferred(a, b, problem)

    warnings: dict[int, Warning] = {}
    observer.begin("systems", len(left))
    for i in left:
        try:
            solution = solve_one(a[i], b[i], problem, UNOBSERVED)
            if solution.failure:
                raise ConvergenceError(solution.failure, home.to_device(solution.x).T, solution.report())
        except ValueError as error:  # LinAlgError is one
            error.args = (f"{error} (at index {layout.index(i)} of the batch)",)
            raise
        with device_of(x).active():
            x[i] = device_of(x).to_dtype(device_of(x).to_device(solution.x).T, x.dtype)
        if solution.warning:
            warnings[i] = solution.warning
        if problem.wants_report or problem.is_least_squares:
            solutions[i] = solution
        observer.advance()
    return x, [solutions[i] for i in range(len(solutions))], _gravest(warnings, layout)


def _solve_together(a: Array, b: Array, problem: Problem) -> batch.Stacked | None:
    if problem.structure is None:
        return None
    device = choose_device(device_of(a), problem.settings, None, native(problem.dtype))
    structure = detect_shared(a) if problem.detects_structure else problem.structure
    if not (problem.settings.plain and batch.suits(device, structure, *b.shape[1:])):
        return None
    device.require_libraries()
    _check_unread(a, problem)
    return batch.Batch(device, structure, problem).solve(a, b)


def _gravest(warnings: dict[int, Warning], layout: RhsLayout) -> Warning | None:
    """Return the gravest of a batch's warnings, saying where it applies."""
    if not warnings:
        return None
    first = min(warnings, key=lambda i: type(warnings[i]) is not LinAlgWarning)
    others = f", and {len(warnings) - 1} more systems have warnings" if len(warnings) > 1 else ""
    where = f"That is at index {layout.index(first)} of the batch{others}."
    return type(warnings[first])(f"{warnings[first]} {where}")
