"""Solvers in the command: loaded from a file, made to be saved, or shared by the jobs of a batch."""

import zipfile
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import tcsolve
from tcsolve.arrays import Array
from tcsolve.cli.errors import UsageError
from tcsolve.cli.jobs import SOLVER_OPTIONS, Job
from tcsolve.cli.ranks import Ranks
from tcsolve.cli.results import stamp
from tcsolve.io.atomic import identity
from tcsolve.io.errors import InputError
from tcsolve.io.reading import read
from tcsolve.io.saved.archive import HEADER
from tcsolve.io.source import Source
from tcsolve.io.system import Reading
from tcsolve.io.text.flags import flags_for
from tcsolve.solver import Solver

PER_SOLVE = ("tol", "refine", "maxiter")
OF_FACTORS = (
    *(name for name in SOLVER_OPTIONS if name not in PER_SOLVE),
    "assume_a",
    "lower",
    "check_finite",
)


@dataclass
class Shared:
    """What the first of so many `jobs` leaves to the others."""

    jobs: int = 1
    version: Hashable = None  # of A when it was opened
    array: Array | None = None  # if that was read to hash it, for the job that follows
    readings: list[Reading] | None = None
    solver: Solver | None = None
    reading: Reading | None = None  # the one that the solver has
    swept: Solver | None = None  # which goes on from matrix to matrix

    def read(self, source: Source) -> Array:
        self.array = read(source)
        return self.array


def version(source: Source) -> Hashable:
    """Return what tells an array from any other, and from itself once its file has changed."""
    return _name(source), repr(stamp(source.path))


def _name(source: Source) -> Hashable:
    return identity(source.path), source.name


def matrix_key(job: Job) -> Hashable:
    """Return what jobs have in common if they can use the same factors, or else belong to one sweep."""
    options = job.select(*OF_FACTORS, "lstsq", "cond")
    return None if job.select("sweep") else _name(job.a_source), repr(options), flags_for("A", job.options)


def suits_solver(job: Job, shape: tuple[int, ...]) -> bool:
    """A solver has no cutoff, and takes a square matrix for a square system."""
    return "cond" not in job.options and not (shape[0] == shape[1] and job.select("lstsq"))


def is_saved_solver(source: Source) -> bool:
    """With a name, as in FILE:matrix, it is one more container of arrays."""
    try:
        if source.name is not None or not source.path.is_file():
            return False
        with zipfile.ZipFile(source.path) as archive:
            return HEADER in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):  # the readers say what is wrong
        return False


def load_solver(job: Job, ranks: Ranks, layout: dict[str, Any]) -> Solver:
    path = job.a_source.path
    fixed = [
        name for name in job.select(*OF_FACTORS, "lstsq", "cond") if name not in ("device", "check_finite")
    ]
    if fixed := fixed + [name for name, value in layout.items() if value]:
        raise UsageError(
            f"{' and '.join(fixed)} cannot apply to the saved factors in {path}; to factor afresh, "
            f"name {path}:matrix as A"
        )
    try:
        solver = tcsolve.load(path, ranks.comm, **job.select("device"))
    except ValueError as error:
        raise InputError(str(error)) from error
    solver._reset_options(*PER_SOLVE)  # a job gets the accuracy that it names, whatever a program has saved
    return solver
