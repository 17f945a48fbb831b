"""One small host system, at LAPACK's own speed."""

import logging
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.direct import checks
from tcsolve.direct.lapack import LapackSystem, lapack_system
from tcsolve.errors import ill_conditioned
from tcsolve.factors.determinant import Determinant
from tcsolve.matrix.inputs.validation import require_finite
from tcsolve.matrix.problem import Problem
from tcsolve.matrix.solution import Accuracy, Solution
from tcsolve.matrix.structure import WHOLE
from tcsolve.precision import FP64, Precision, double, epsilon, is_single, native
from tcsolve.refinement.backward_error import HARMFUL_GROWTH, is_out_of_range, unrefined_limit
from tcsolve.report import Attempt, Status

log = logging.getLogger("tcsolve")
LARGEST_ORDER = 2048  # its temporary copies, and the inverse that a report takes, stay small up to here
_HARMLESS_RCOND = 1e-4  # from which uneven scales can cost a determinant four digits at most


class SmallFactors(NamedTuple):
    a: Array
    system: LapackSystem
    precision: Precision
    rcond: float
    warning: Warning | None
    seconds: float


def solve_small(a: Array, b: Array, problem: Problem) -> Solution | None:
    """Solve for the columns of `b`, or return None if the ladder has to look at the problem."""
    factors = factor_small(a, problem)
    return factors and solve_factored(factors, b, problem)


def factor_small(a: Array, problem: Problem) -> SmallFactors | None:
    """Return LAPACK's factors, unless they are in doubt."""
    began = time.perf_counter()
    structure, dtype = problem.structure, problem.dtype
    assert structure is not None
    precision = FP64 if structure.cheap else native(dtype)
    work = precision.work_dtype(dtype)
    holds_more = structure.part != WHOLE and not problem.detects_structure
    if holds_more and problem.check_finite:  # what is not read would not show
        require_finite(a, "a")

    # Factor, unless A would need scaling.
    system = lapack_system(a.astype(work, copy=False), structure, holds_more)
    smallest, largest = checks.SAFE_RANGE[precision.name]
    if not smallest < system.norm < largest:
        return None
    rcond = system.factor()
    if not system.largest_factor <= HARMFUL_GROWTH * system.norm / len(a):
        return None
    warning = None
    if not rcond >= epsilon(dtype):
        if is_single(dtype) or not (rcond > 0 and system.is_evenly_scaled()):
            return None
        warning = ill_conditioned(rcond)
    elif rcond * system.norm < epsilon(dtype) * system.largest_factor:
        return None  # the factors belong to a matrix within u max |uᵢⱼ| of A, so A could be singular
    return SmallFactors(a, system, precision, rcond, warning, time.perf_counter() - began)


def solve_factored(factors: SmallFactors, b: Array, problem: Problem) -> Solution | None:
    """Solve and check, with a step or two of classical refinement if they are needed."""
    began = time.perf_counter()
    a, system, precision, rcond, warning, factor_seconds = factors
    structure, dtype, transposed = problem.structure, problem.dtype, problem.trans != "N"
    assert structure is not None
    (n, k), work = b.shape, precision.work_dtype(dtype)
    limit = checks.limit_for(n, k, dtype, precision)
    history = []
    multiply, magnitude = (partial(f, transposed=transposed) for f in (system.multiply, system.magnitude))
    x = system.solve(b.astype(work, copy=False), transposed)
    x_checked, b_checked = checks.sample(CPU.xp, x, b)
    x_checked = x_checked.astype(double(dtype), copy=False)
    while True:
        r, error = checks.backward_error(multiply, magnitude, b_checked, x_checked)
        history.append(float(error))
        if error <= limit:
            break
        if len(history) == checks.STEPS or b_checked is not b:
            return None
        x = x_checked = x_checked + system.solve(r.astype(work, copy=False), transposed)
    if work != dtype and is_out_of_range(sizes := abs(x).max(axis=0), dtype, may_vanish=sizes == 0).any():
        return None
    log.debug("solved directly by %s on the CPU: ω = %.1e, rcond = %.1e", system.method, error, rcond)
    if not problem.wants_report:
        return Solution(x.T, warning=warning)

    seconds = {"factor": factor_seconds, "refine": time.perf_counter() - began}
    names = precision.name, system.method, CPU.name
    attempt = Attempt(*names, Status.CONVERGED, len(history), tuple(history), seconds)
    whole = structure.part.complete(CPU.xp, a).astype(double(dtype))
    whole = whole.T if transposed else whole
    if problem.wants_estimates:
        inverse = system.solve(np.eye(n, dtype=work), transposed)
        exact_rcond, *errors = checks.assess(CPU.xp, whole, b, x, inverse, transposed, dtype)
        accuracy = Accuracy(float(exact_rcond), *errors)
    else:
        accuracy = Accuracy.unestimated(checks.measure_columns(CPU.xp, whole, b, x)[0])
    if not accuracy.backward_errors.max() <= max(limit, unrefined_limit(n, precision)):
        return None  # a combination can hide a column that fails
    return Solution(x.T, [attempt], accuracy, warning)


def find_small_determinant(factors: SmallFactors) -> Determinant | None:
    """Return det A, or None if the ladder's factors, which are equilibrated and in FP64, may do better."""
    system = factors.system
    may_be_misled = system.method in ("lu", "banded") and factors.rcond < _HARMLESS_RCOND  # its pivot search
    if factors.precision is not FP64 or factors.warning or (may_be_misled and not system.is_evenly_scaled()):
        return None
    return system.determinant()
