"""Carry out one job: read, solve, judge the answer, write."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning

from tcsolve import mpi
from tcsolve.api import solving
from tcsolve.api.reuse import unfactored
from tcsolve.cli.display import activity, show_traceback, show_warning
from tcsolve.cli.errors import CommandError, UsageError
from tcsolve.cli.jobs import SOLVER_OPTIONS, SQUARE_OPTIONS, Job
from tcsolve.cli.ranks import Ranks
from tcsolve.cli.results import Record, stamp
from tcsolve.cli.solvers import (
    OF_FACTORS,
    PER_SOLVE,
    Shared,
    is_saved_solver,
    load_solver,
    suits_solver,
    version,
)
from tcsolve.cli.spread import Layout, read_matrix, read_right_side, write_solution
from tcsolve.device.profile_file import ProfileWarning
from tcsolve.errors import ConvergenceError
from tcsolve.io.atomic import require_replaceable
from tcsolve.io.source import Source
from tcsolve.io.system import Reading, choose, readings, require_matrix
from tcsolve.io.writing import require_output
from tcsolve.report import Report
from tcsolve.solver import Solver

_ABOUT_THE_DATA = (RuntimeWarning, UserWarning)  # as opposed to deprecations and the like


def execute(job: Job, record: Record, ranks: Ranks, layout: Layout, progress: bool, shared: Shared) -> None:
    """Solve `job` on all of `ranks`, and enter in `record` how that went. A failure too is only entered."""
    record.files = {"a": stamp(job.a_source.path), "b": stamp(job.b_source.path), "output": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LinAlgWarning)  # whatever PYTHONWARNINGS says
        try:
            with ranks.together():
                _carry_out(job, record, ranks, layout, progress, shared)
            record.files["output"] = stamp(job.output_path)
            if job.factors_path:
                record.files["factors"] = stamp(job.factors_path)
        except Exception as error:
            show_traceback(error)
            record.fail(error)
            if isinstance(error, ConvergenceError):
                record.report = error.report.to_dict()
    for message, category in {str(warning.message): warning.category for warning in caught}.items():
        if category is ProfileWarning:  # it says nothing about x
            if ranks.is_root:
                show_warning(message)
        elif issubclass(category, _ABOUT_THE_DATA):
            record.warnings.append(message)
    if record.status == "ok" and record.warnings:
        record.status = "warning"


def _carry_out(
    job: Job, record: Record, ranks: Ranks, layout: Layout, progress: bool, shared: Shared
) -> None:
    if job.dataset:
        ranks.from_root(job.dataset.require_room)
    ranks.from_root(lambda: require_output(job.output_path))
    if factors_path := job.factors_path:
        ranks.from_root(lambda: require_replaceable(factors_path, _is_saved_solver, "a saved solver"))
    with record.timing("read"), activity(f"reading {job.a}", progress):
        a, b = _read_system(job, record, ranks, layout, shared)
    with record.timing("solve"):
        _describe(job, a.shape, b, record)
        if not isinstance(a, Solver) and (factors_path or (shared.jobs > 1 and suits_solver(job, a.shape))):
            a = shared.solver = _make_solver(job, a, shared, progress)
        x, report = _solve(job, a, b, record, progress)
    _judge(job, x, report, record, ranks)
    with record.timing("write"):
        if factors_path:
            a.save(factors_path)
        write_solution(job.output_path, x, ranks)


def _make_solver(job: Job, a: Any, shared: Shared, progress: bool) -> Solver:
    options: dict[str, Any] = job.select(*OF_FACTORS) | {"progress": progress}
    if not job.select("sweep"):
        solves = shared.jobs if shared.jobs > 1 else None  # saved factors serve an unknown number
        return unfactored(a, overwrite_a=True, solves=solves, **options)
    if shared.swept and shared.swept.shape == a.shape:
        shared.swept.update(a)
    else:
        shared.swept = None  # its memory is free before the next is taken
        shared.swept = unfactored(a, overwrite_a=True, **options)
    return shared.swept


def _is_saved_solver(path: Path) -> bool:
    return is_saved_solver(Source(path, "A"))


def _read_system(job: Job, record: Record, ranks: Ranks, layout: Layout, shared: Shared) -> tuple[Any, Any]:
    """Return A, or a solver that has it, and b."""
    source = job.a_source
    if not shared.readings or shared.version != version(source):
        shared.version, shared.readings, shared.solver = version(source), None, None
        if ranks.from_root(lambda: is_saved_solver(source)):
            shared.solver = load_solver(job, ranks, layout)
            require_matrix(source, shared.solver.shape)
            shared.reading = Reading(source, shared.solver.shape)
            shared.readings = [shared.reading]
    of_a = shared.readings = shared.readings or ranks.from_root(lambda: readings(source, job.options))
    system = ranks.from_root(lambda: choose(of_a, job.b_source, job.options))
    record.notes += system.a.notes() + system.b.notes()
    if system.a != shared.reading:  # another b can settle the text of A in another way
        shared.solver, shared.reading = None, system.a
    a: Any = shared.solver or shared.array
    if a is None:
        a = read_matrix(system.a, record.notes, ranks, layout)
    return a, read_right_side(system, record.notes, ranks, layout)


def _describe(job: Job, shape: tuple[int, ...], b: Any, record: Record) -> None:
    """Enter the kind of problem, and refuse options that do not go with it."""
    rows, columns = map(int, shape)
    record.shape = [rows, columns]
    record.right_sides = math.prod(b.shape[1:])
    record.problem = "square" if rows == columns and not job.select("lstsq", "cond") else "least-squares"
    if record.problem != "square" and (square := job.select(*SQUARE_OPTIONS)):
        raise UsageError(f"{' and '.join(square)} cannot apply to least squares (A is {rows} x {columns})")
    if job.factors_path and not suits_solver(job, shape):
        raise UsageError("factors cannot be saved with cond, or with lstsq for a square A")


def _solve(job: Job, a: Any, b: Any, record: Record, progress: bool) -> tuple[Any, Report]:
    given, wanted = job.options.get, {"report": True, "estimates": job.options.get("estimates", True)}
    options = job.select(*SOLVER_OPTIONS) | {"progress": progress}
    check_finite, transposed = given("check_finite", True), given("transposed", False)
    if isinstance(a, Solver):
        found = a._solve(b, "T" if transposed else "N", **wanted, **job.select(*PER_SOLVE))
    elif record.problem == "square":
        lower, assume_a = given("lower", False), given("assume_a")
        found = solving._solve(a, b, lower, check_finite, assume_a, transposed, options, **wanted)
    else:
        found = solving._lstsq(a, b, given("cond"), check_finite, None, options, **wanted)[0]
    return found.x, found.reports


def _judge(job: Job, x: Any, report: Report, record: Record, ranks: Ranks) -> None:
    record.report = report.to_dict()
    share = x.local if isinstance(x, mpi.DistributedMatrix) else x
    if not all(ranks.allgather(bool(np.isfinite(share).all()))):
        raise CommandError("the solution holds NaN or infinity; check or rescale A and b")
    record.status = "ok"
    if report.method == "svd":
        record.warnings.append("A may lack full rank, so x is the minimum-norm solution, from an SVD.")
    if not report.converged:
        advice = report.attempts[-1].status.advice
        record.warnings.append(f"x did not converge (backward error {report.backward_error:.2e}). {advice}")
        if job.options.get("refine") != "none":
            record.status = "unconverged"
