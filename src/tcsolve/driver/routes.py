"""Which code solves a call. Every threshold of that choice is here, with its reason.

`solve` and `lstsq` take the first row that fits. The rows of direct/ need a *plain* call, which is one that
sets none of `precision`, `refine`, `residual` and `tol`, and a matrix that is stored on one process.

    One square host matrix    n ≤ 200; or n ≤ 2048 if (1) and (2) hold           direct/single.py
    `lstsq`, one host matrix  m n ≤ 200²; or at most 1 GiB if (2) holds,         direct/lstsq.py
                              and also (1) or min(m, n) ≤ 200
    One square GPU matrix     n ≤ 512, or 256 for a band; b ≤ 512² entries       direct/gpu_batch.py
    A square batch on a GPU   n ≤ 256, or diagonal                               direct/gpu_batch.py
    A square host batch       n ≤ 128, or diagonal or tridiagonal                direct/host_batch.py
    Any other batch           each matrix is routed by itself                    driver/batches.py
    Any other single matrix                                                      driver/ladder.py

    (1) The cost model prefers the data's own precision to a lower one.    (2) It prefers the CPU to a GPU.
    With device="cuda", a host matrix counts as a GPU matrix.

`factorize`, `lu_factor` and `cho_factor` make a `Solver`, on which `lu_solve` and `cho_solve` run too.

    One square host matrix    n ≤ 600, unless the call sets `leaf`, a GPU,       direct/single.py
                              `residual`, a `refine` other than "none", or a
                              `precision` other than "fp64" for FP64 data
    Any other matrix, and any formula                                            driver/kept.py, a ladder

A `solve` that PyTorch or JAX differentiates keeps a `Solver` for each matrix, as in the second table.
The exceptions are the two batch rows and the one small GPU matrix of the first table: those run anew for
each derivative.

The code in direct/ uses classical refinement (refinement/classical.py). It never refuses a system: it
hands whatever it doubts to the ladder, which equilibrates, refines by GMRES (refinement/loop.py), and
raises any error. On a kept ladder, FP64 factors on the CPU try classical refinement first
(refinement/short.py). The ladder's device and precisions are the cost model's choice (driver/planner.py).
"""

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device, device_of, is_cupy, to_host
from tcsolve.direct.batch import BatchSolution, BatchSolver
from tcsolve.direct.gpu_batch import ENTRIES
from tcsolve.direct.lstsq import fit_small
from tcsolve.direct.single import SmallFactors
from tcsolve.driver.ladder import Ladder
from tcsolve.driver.placement import choose_device
from tcsolve.driver.strategy import host_cost
from tcsolve.matrix.comm import SOLO
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.inputs.rhs import Trans, to_vectors
from tcsolve.matrix.inputs.validation import as_stored, require_finite
from tcsolve.matrix.request import Request
from tcsolve.matrix.solution import Solution
from tcsolve.matrix.structure import WHOLE, Structure, detect, detect_shared
from tcsolve.precision import FP64, native
from tcsolve.progress import Observer
from tcsolve.refinement.classical import STEPS

# Up to this order, asking the cost model would take longer than it could save.
_ALWAYS_DIRECT = 200
# Up to this order, the temporary copies of a direct solve and the inverse that a report takes stay small.
_LARGEST_DIRECT = 2048
# Direct least squares makes two copies of A, which the ladder avoids.
_LARGEST_LSTSQ_BYTES = 2**30
# Up to this order, setting up a ladder takes a large part of the time of the factorization.
_LARGEST_KEPT = 600
# Up to this order, the ladder's launches and synchronizations take longer than an FP64 LU on a GPU.
_LARGEST_ALONE_ON_GPU = 512
# Beyond these orders, the batched routines are slower than one call for each matrix.
_LARGEST_BATCHED_ON_HOST, _LARGEST_BATCHED_ON_GPU = 128, 256


# ---- One matrix


def solve_one(a: Array | Ladder, b: Array, request: Request, observer: Observer) -> Solution:
    """Solve for the columns of `b` with one matrix, or on the ladder of a solver that has it."""
    if isinstance(a, Ladder):
        return a.solve_columns(b, request, observer)
    a = as_stored(a.reshape(a.shape[-2:]) if a.ndim > 2 else a)
    request = detect_structure(a, request)
    solution = None
    if device_of(a) is CPU and _is_direct_on_host(a, request):
        if request.problem.is_least_squares:
            solution = fit_small(a, to_host(b), request)
        elif (factors := SmallFactors(a, request)).is_reliable:
            solution = factors.solve(to_host(b), request)
    elif gpu := _choose_gpu_for_one(a, b, request):
        solution = _solve_alone_on(gpu, a, b, request)
    if solution:
        return solution
    check_b_if_deferred(a, b, request)
    return Ladder(Matrix.single(a, device_of(a)), request, "borrow").solve_columns(b, request, observer)


def detect_structure(a: Array, request: Request) -> Request:
    """Give `request` the structure that `a` shows, if the caller has named none."""
    if not (request.problem.detects_structure and a.size):
        return request
    # A wide band would be solved in FP64, so it is not looked for if the caller has named a precision.
    wide_bands = request.problem.assume_a == "banded" or not request.settings.ladder
    device = device_of(a)
    with device.active():
        structure = detect(device, a, wide_bands)
    return request if structure is request.problem.structure else request.with_structure(structure)


def _is_direct_on_host(a: Array, request: Request) -> bool:
    settings, is_least_squares = request.settings, request.problem.is_least_squares
    is_small = a.nbytes <= _LARGEST_LSTSQ_BYTES if is_least_squares else len(a) <= _LARGEST_DIRECT
    if not (is_small and settings.plain and settings.device in (None, "cpu")):
        return False
    if a.size <= _ALWAYS_DIRECT**2 or (cost := host_cost(a, request)) is None:
        return True
    own = native(request.dtype)
    is_skinny = min(a.shape) <= _ALWAYS_DIRECT  # refinement then costs more than a lower precision saves
    is_best = is_skinny or cost.ladders(tensor_cores=False, native=own)[0][0] is own
    return is_best and choose_device(CPU, settings, cost, own) is CPU


def _choose_gpu_for_one(a: Array, b: Array, request: Request) -> Device | None:
    """Return the GPU that holds a small square system, or on which the caller wants it solved."""
    problem, settings = request.problem, request.settings
    if problem.is_least_squares or not (settings.plain and _is_small_alone(problem.structure, b)):
        return None
    device = choose_device(device_of(a), settings, None, native(request.dtype))
    return device if device.is_gpu else None


def _is_small_alone(structure: Structure, b: Array) -> bool:
    # On this route a band is factored as a dense matrix, so the ladder wins sooner.
    largest = _LARGEST_BATCHED_ON_GPU if structure.kind == "banded" else _LARGEST_ALONE_ON_GPU
    return b.shape[-2] <= largest and b.size <= _LARGEST_ALONE_ON_GPU**2


def _solve_alone_on(gpu: Device, a: Array, b: Array, request: Request) -> Solution | None:
    try:
        return _prepare_batch(gpu, a, request).solve_alone(a, b)
    except MemoryError:  # the ladder can do with less, and otherwise says how much is missing
        return None


# ---- A batch


def solve_together(a: Array, b: Array, request: Request) -> BatchSolution | None:
    """Solve a batch of small square systems at once, or return None if it is solved one matrix at a time."""
    if request.problem.is_least_squares:
        return None
    device = choose_device(device_of(a), request.settings, None, native(request.dtype))
    count, n, k = b.shape
    # Only a derivative comes here with one matrix. On the host, that has a solver.
    if not request.settings.plain or (count == 1 and not device.is_gpu):
        return None
    if request.problem.detects_structure:
        request = request.with_structure(detect_shared(a))
    structure = request.problem.structure
    if count == 1:
        is_small = _is_small_alone(structure, b)
    elif device.is_gpu:
        is_small = structure.kind == "diagonal" or (n <= _LARGEST_BATCHED_ON_GPU and n * (n + k) <= ENTRIES)
    else:
        is_small = structure.kind in ("diagonal", "banded") or n <= _LARGEST_BATCHED_ON_HOST
    return _prepare_batch(device, a, request).solve(a, b) if is_small else None


def _prepare_batch(device: Device, a: Array, request: Request) -> BatchSolver:
    device.require_libraries()
    # NaN outside the part that the caller has named would not show in x.
    problem = request.problem
    if request.check_finite and problem.structure.part != WHOLE and not problem.detects_structure:
        require_finite(a, "a")
    return BatchSolver(device, request)


# ---- A solver


def keeps_small_factors(a: Matrix, request: Request) -> bool:
    """Whether a solver factors `a` by LAPACK, and sets up its ladder only if those factors fail."""
    problem, settings = request.problem, request.settings
    is_small = a.comm is SOLO and a.device is CPU and not a.formula and 0 < len(a.local) <= _LARGEST_KEPT
    if not (is_small and problem.is_kept and not problem.is_least_squares):
        return False
    is_own_precision = not settings.ladder or settings.ladder == (FP64,) == (native(request.dtype),)
    return (
        is_own_precision and settings.may_be_brief and settings.device in (None, "cpu") and not settings.leaf
    )


def solve_kept(factors: SmallFactors, b: Array, request: Request) -> Solution | None:
    """Solve for the columns of the host array `b`, or return None if the solver's ladder has to."""
    settings, k = request.settings, b.shape[1]
    if not (settings.may_be_brief and settings.maxiter >= STEPS):
        return None
    if b.dtype == factors.dtype and request.trans != "C":
        return factors.solve(b, request)
    if native(request.dtype) is not native(factors.dtype):
        return None
    # LAPACK solves with Aᵀ, and Aᴴ x = b is Aᵀ x̄ = b̄.
    conjugation: Trans = "T" if request.trans == "C" else "N"
    solution = factors.solve(to_vectors(b, conjugation, factors.dtype).T, request)
    return solution and solution.for_columns(k, conjugation)


# ---- NaN in b


def defers_check_of_b(a: Array | Matrix, b: Array, request: Request) -> bool:
    """Whether b is searched for NaN only after a direct solve has failed, as it does with NaN in b.

    That spares small systems on a GPU a synchronization.
    """
    if not is_cupy(b) or isinstance(a, Matrix) or not (is_cupy(a) and a.size):
        return False
    is_small = not request.problem.is_least_squares and a.shape[-1] <= _LARGEST_ALONE_ON_GPU
    return is_small and request.settings.plain


def check_b_if_deferred(a: Array, b: Array, request: Request) -> None:
    if request.check_finite and defers_check_of_b(a, b, request):
        require_finite(b, "b")
