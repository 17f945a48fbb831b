"""Solve a case, and judge its answer on the host with none of the solver's arithmetic."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from tcsolve.api.solving import lstsq_with_report, solve_with_report
from tcsolve.arrays import Array
from tcsolve.cli.check.cases import Case
from tcsolve.device import Device, to_host
from tcsolve.precision import FP16, FP16X3, PRECISIONS, Precision, native
from tcsolve.report import Report

Place = Callable[[Array], Any]  # from a matrix on the host to what the solver is given
# These matrices are well conditioned, and sound factors leave an error far below max(n, 100) roundoffs.
# A larger one is a wrong kernel or product, even if refinement then mends x.
_FIRST_ERROR = 100
_LEAST_LIMIT = 16  # roundoffs of backward error that the contract allows at any order
_M, _K, _N = 264, 2048, 520
_OF_ROUNDED_OPERANDS = 2  # roundoffs of error that may come of rounding the operands
_OF_LONG_SUMS = 400  # and of summing k terms, which counts only where the operands are about as fine as FP32


class Verdict(NamedTuple):
    """`error` is the backward error in units of x's roundoff. A case that passed has no `fault`."""

    error: float | None = None
    iterations: int | None = None
    fault: str | None = None
    transport: str | None = None
    answer: bytes = b""


class _WrongError(Exception):
    """The answer, or the way to it, is not what the case demands."""


def try_case(case: Case, dtype: type, device: Device, place: Place | None = None) -> Verdict:
    """Return the verdict on one case. Whatever goes wrong, a warning included, is its fault."""
    a = case.build(dtype=dtype)
    parts = np.random.default_rng(0).standard_normal((2, *a.shape[:-1], case.columns))
    b = (parts[0] + 1j * parts[1] if dtype is complex else parts[0]).astype(a.dtype)
    place = place or (np.asarray if case.on_host else device.to_device)
    try:
        profile = replace(device.profile, **case.settings)
        with device.tuned(profile), warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", scipy.linalg.LinAlgWarning)
            x, reports = _solve(case, place(a), b, device)
        for warning in told:
            if issubclass(warning.category, scipy.linalg.LinAlgWarning):
                raise _WrongError(f"it warned: {warning.message}")
        if case.raises:
            raise _WrongError(f"it did not raise {case.raises.__name__}")
        error = _checked_error(a.T if case.options.get("transposed") else a, b, x)
        for report in reports:
            _check_route(case, device, report, a.shape[-1])
    except _WrongError as wrong:
        return Verdict(fault=str(wrong))
    except Exception as raised:
        if type(raised) is case.raises:
            return Verdict()
        return Verdict(fault=f"{type(raised).__name__}: {raised}")
    return Verdict(error, max(r.iterations for r in reports), None, reports[0].transport, x.tobytes())


def _solve(case: Case, a: Any, b: Array, device: Device) -> tuple[Array, list[Report]]:
    solve: Any = solve_with_report if a.shape[-1] == a.shape[-2] else lstsq_with_report
    x, reports = solve(a, b, **{"precision": case.precision, "device": device.name, **case.options})
    return to_host(x), list(np.ravel(reports))


def _checked_error(a: Array, b: Array, x: Array) -> float:
    """Return the componentwise backward error in units of x's roundoff, if it meets the contract."""
    m, n = a.shape[-2:]
    if m < n and not np.allclose(x, scipy.linalg.lstsq(a, b)[0], rtol=0, atol=1e-12 * abs(x).max()):
        raise _WrongError("x is not the solution of least norm")
    roundoff = native(x.dtype).roundoff
    a, b, x = (v.astype(np.result_type(v, np.longdouble)) for v in (a, b, x))
    # ω = max |b − A x| / (|A||x| + |b|)
    r, d = b - a @ x, abs(a) @ abs(x) + abs(b)
    if m > n:  # it is Aᴴ r that vanishes
        r, d = a.conj().T @ r, abs(a).T @ d
    error = float((abs(r) / d).max()) / roundoff
    limit = max(_LEAST_LIMIT, math.sqrt(max(m, n)))
    if not error <= limit:
        raise _WrongError(f"the backward error is {error:.3g} roundoffs, and the limit {limit:.0f}")
    return error


def _check_route(case: Case, device: Device, report: Report, n: int) -> None:
    precision = report.precision if case.precision == "auto" else case.precision
    found = report.precision, report.method, report.device, len(report.attempts) > 1
    if found != (precision, case.method or report.method, device.name, case.climbs):
        raise _WrongError(f"it took another route: {'; '.join(map(str, report.attempts))}")
    if not report.converged:
        raise _WrongError(f"it did not converge: {report.attempts[-1]}")
    first = report.attempts[-1].history[0]  # a direct route records only its last error
    if first > max(n, _FIRST_ERROR) * PRECISIONS[precision].roundoff:
        raise _WrongError(
            f"x is right, but the factors are too coarse for {case.precision}: they left {first:.1e}"
        )


def try_product(device: Device, precision: Precision, dtype: type) -> Verdict:
    """Return the verdict on an update. Its error is normwise, and in roundoffs of the format."""
    work = precision.work_dtype(np.dtype(dtype))
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-1, 1, (*shape, 2)).view(complex)[..., 0] for shape in ((_M, _K), (_K, _N)))
    a, b = (np.ascontiguousarray(v if dtype is complex else v.real, work) for v in (a, b))
    roundoff = precision.roundoff
    if precision.is_sparse:  # with nothing to drop, it has to be as good as FP16
        a[:, 1::2] = 0
        roundoff = FP16.roundoff
    try:
        c = device.xp.zeros((_M, _N), work)
        packed_a = device.pack_a(device.to_device(a), precision)
        packed_b = device.pack_b(device.to_device(b), precision)
        device.update(c, packed_a, packed_b, precision)
        found = -device.to_host(c)
    except Exception as raised:
        return Verdict(fault=f"{type(raised).__name__}: {raised}")
    exact = a.astype(dtype) @ b
    error = float(np.linalg.norm(found - exact) / np.linalg.norm(exact)) / roundoff
    limit = _OF_ROUNDED_OPERANDS if roundoff > FP16X3.roundoff else _OF_LONG_SUMS
    if error <= limit:
        return Verdict(error)
    return Verdict(fault=f"it is {error:.3g} roundoffs off, not {limit}")
