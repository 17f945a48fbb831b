"""Unwrap the caller's operands for a route, and put its solution into the caller's shape."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of, named, to_host
from tcsolve.direct.single import SmallFactors
from tcsolve.driver.batches import solve_batch
from tcsolve.driver.ladder import Ladder
from tcsolve.driver.placement import Keep, choose_device, choose_home_of_formula
from tcsolve.driver.routes import solve_kept, solve_one
from tcsolve.errors import ConvergenceError
from tcsolve.matrix.comm import SOLO, Comm
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.distributed import DistributedMatrix, distributed_operand
from tcsolve.matrix.formula import FunctionMatrix, Passes, like_b
from tcsolve.matrix.inputs.interop import Restore, framework_of, is_of_framework
from tcsolve.matrix.inputs.rhs import RhsLayout
from tcsolve.matrix.inputs.validation import as_stored, require_finite, unwrap
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.options import Settings
from tcsolve.precision import FP64
from tcsolve.progress import Observer, observing
from tcsolve.report import Attempt, Status


class Answer(NamedTuple):
    x: Any  # in the caller's shape and kind of array
    reports: Any  # a report, an array of them for a batch, or None
    warning: Warning | None
    solutions: list[Solution]  # of each matrix; a batch of square ones has them only for reports


def guard_of(a: Any) -> AbstractContextManager[object]:
    """Return the context in which an error on one of the ranks that hold `a` is raised on all."""
    return (a._matrix.comm if isinstance(a, DistributedMatrix) else SOLO).guard()


def unwrap_matrix(a: Any, settings: Settings) -> tuple[Matrix | Array, Restore]:
    if isinstance(a, FunctionMatrix):
        device = choose_home_of_formula(settings.device)
        with device.active(), np.errstate(all="ignore"):
            matrix = Matrix.single(a._on(device), device)
    elif isinstance(a, DistributedMatrix):
        matrix = a._matrix
        if matrix.formula and settings.device not in (None, "cuda"):
            device = named(settings.device)
            matrix = replace(matrix, device=device).with_formula(device=device)
    else:
        return unwrap(a, "a")
    if not matrix.formula:
        return matrix, matrix.device.to_device
    return matrix.with_formula(passes=Passes(settings.progress and not matrix.comm.rank)), like_b


def resolve(restore: Restore, b: Any, is_distributed: bool = False) -> Restore:
    """Return the conversion of x: that of b if A is a formula, or if b alone is PyTorch's or JAX's."""
    is_alone = (
        type(b) is not np.ndarray and is_of_framework(b) and not (is_distributed or framework_of(restore))
    )
    is_like_b = is_alone or (restore is like_b and not isinstance(b, DistributedMatrix))
    return unwrap(b, "b")[1] if is_like_b else restore


def unwrap_operand(value: Any, name: str, comm: Comm | None) -> Matrix | Array:
    """Unwrap b or x0, which may be distributed only if A is. `comm` is the grid of A."""
    if isinstance(value, DistributedMatrix):
        return distributed_operand(value, name, comm)
    return unwrap(value, name)[0]


def unwrap_to_keep(a: Any, keep: Keep, settings: Settings) -> tuple[Matrix, Restore, Keep]:
    """Return a solver's matrix. If it had to be converted, the solver owns it."""
    matrix, restore = unwrap_matrix(a, settings)
    if isinstance(matrix, Matrix):
        return matrix, restore, "own" if matrix.formula else keep
    if matrix.ndim != 2:
        raise ValueError(
            f"a must be one matrix, but it has shape {matrix.shape}; solve and lstsq take a batch"
        )
    stored = as_stored(matrix)
    return Matrix.single(stored, device_of(stored)), restore, keep if stored is matrix else "own"


def answer(a: Array | Ladder, b: Array, layout: RhsLayout, request: Request, restore: Restore) -> Answer:
    """Solve with the matrix that a solver keeps on its ladder, or with an array of one or more."""
    with np.errstate(all="ignore"), observing(request.settings.progress) as observer:
        stack, solutions, warning = solve_stack(a, layout.stack(b), layout, request, observer)
        x = restore(layout.unstack(stack, request.dtype))
    return hand_over(x, solutions, warning, layout, request)


def answer_if_small(
    factors: SmallFactors, b: Array, layout: RhsLayout, request: Request, restore: Restore
) -> Answer | None:
    """Solve with a solver's small factors, or return None if its ladder has to."""
    if not (b.size and (solution := solve_kept(factors, layout.stack(to_host(b))[0], request))):
        return None
    x = restore(layout.unstack(solution.x.T[None], request.dtype))
    return hand_over(x, [solution], solution.warning, layout, request)


def solve_stack(
    a: Array | Ladder, b: Array, layout: RhsLayout, request: Request, observer: Observer
) -> tuple[Array, list[Solution], Warning | None]:
    """Return the stack of x for the stack `b`, the solutions that an `Answer` has, and one warning."""
    if not (b.size and layout.unknowns):
        return *_solve_nothing(a, b, layout, request), None
    if isinstance(a, Ladder) or layout.count == 1:
        solution = solve_one(a, b[0], request, observer)
        return solution.x.T[None], [solution], solution.warning
    return solve_batch(a, b, layout, request, observer)


def hand_over(
    x: Any, solutions: list[Solution], warning: Warning | None, layout: RhsLayout, request: Request
) -> Answer:
    """Add the reports, or raise if x has failed. A batch has raised by now."""
    failure = solutions[0].failure if solutions else None
    reports: Any = None
    if not request.wants_estimates:  # some routes have them at no cost
        solutions = [
            each._replace(accuracy=Accuracy.unestimated(each.figures.backward_errors)) for each in solutions
        ]
    if request.wants_report or failure:
        places = [slice(i * layout.k, (i + 1) * layout.k) for i in range(layout.repeats)]
        reports = layout.arrange([solution.report(place) for solution in solutions for place in places])
    if failure:
        raise ConvergenceError(failure, x, reports)
    return Answer(x, reports, warning, solutions)


def _solve_nothing(
    a: Array | Ladder, b: Array, layout: RhsLayout, request: Request
) -> tuple[Array, list[Solution]]:
    """Answer a problem without unknowns, equations or right-hand sides."""
    home = a.home if isinstance(a, Ladder) else device_of(a)
    if not (isinstance(a, Ladder) or request.problem.is_least_squares):
        home = choose_device(home, request.settings, None, FP64)
        if request.check_finite:
            require_finite(a, "a")
    stack = np.zeros((layout.count, layout.unknowns, layout.columns))
    attempts = [Attempt("fp64", "lu", home.name, Status.CONVERGED)]
    no_errors = np.zeros(layout.columns)
    accuracy = Accuracy(np.nan, no_errors, no_errors)
    # ‖b − A x‖₂² = ‖b‖₂²
    residues = (abs(to_host(b).astype(request.dtype)) ** 2).sum(axis=1)
    return stack, [
        Solution(x.T, attempts, accuracy, residues=r) for x, r in zip(stack, residues, strict=True)
    ]


def beside_x(
    solutions: list[Solution],
    shape: tuple[int, ...],
    b_shape: tuple[int, ...],
    request: Request,
    restore: Restore,
) -> tuple[Any, Any, Any]:
    """Return `lstsq`'s residues, rank and singular values, for an A of this `shape`.

    In a batch, a matrix that lacks full rank has NaN for its residues.
    """
    m, n = shape[-2:]
    real = np.finfo(request.dtype).dtype
    layout = RhsLayout((*shape[:-1], 1), b_shape)  # a residue for each column stands where x would
    ranks = [min(m, n) if solution.rank is None else solution.rank for solution in solutions]

    is_fitted = layout.batch or (ranks == [n] and solutions[0].residues is not None)
    has_residues = m > n and request.scipy.driver != "gelsy" and is_fitted
    with np.errstate(over="ignore"):
        if has_residues or (n == 0 and not layout.batch):
            stack = np.full((layout.count, 1, layout.columns), np.nan)
            for row, solution, rank in zip(stack, solutions, ranks, strict=True):
                if rank == n and solution.residues is not None:
                    row[0] = to_host(solution.residues)
            residues = restore(layout.unstack(stack, real).squeeze(len(layout.batch)))
        else:
            residues = restore(np.empty((*layout.batch, 0), real))

    if layout.batch:
        return residues, layout.arrange(np.repeat(ranks, layout.repeats).tolist()).astype(int), None
    s = solutions[0].singular_values
    if isinstance(residues, np.ndarray):
        residues = residues[()]  # a single number becomes a scalar, as in SciPy
    return residues, ranks[0], None if s is None else restore(s)
