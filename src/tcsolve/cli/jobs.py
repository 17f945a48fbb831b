"""The systems to solve, each with its files and options, from flags or from a batch's TOML file."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tcsolve.cli.errors import UsageError
from tcsolve.cli.patterns import PATHS, expand, find_files
from tcsolve.cli.results import Record
from tcsolve.io.atomic import FilesInUse
from tcsolve.io.datasets import Dataset
from tcsolve.io.decoding import open_text
from tcsolve.io.errors import InputError, OutputError, explain
from tcsolve.io.source import Source, expanded
from tcsolve.io.text.flags import TEXT_OPTIONS, flags_for
from tcsolve.matrix.structure import declared
from tcsolve.options import Options, parse

SOLVER_OPTIONS = tuple(name for name in Options.__annotations__ if name != "progress")
SQUARE_OPTIONS = ("assume_a", "lower", "transposed")
OPTIONS = (
    *SOLVER_OPTIONS,
    *SQUARE_OPTIONS,
    "check_finite",
    "estimates",
    "lstsq",
    "cond",
    *TEXT_OPTIONS,
    "save_factors",
)
# The options that are true or false, and their defaults.
_SWITCHES = {
    "truncate": False,
    "lower": False,
    "transposed": False,
    "check_finite": True,
    "estimates": True,
    "lstsq": False,
    "sweep": False,
}


@dataclass(frozen=True)
class Job:
    """The paths are as the user wrote them, relative to `folder`."""

    a: str
    b: str
    output: str
    options: Mapping[str, Any]
    folder: Path = Path()

    @cached_property
    def a_source(self) -> Source:
        return Source.parse(self.a, "A", self.folder)

    @cached_property
    def b_source(self) -> Source:
        return Source.parse(self.b, "b", self.folder)

    @cached_property
    def dataset(self) -> Dataset | None:
        """The output, if it is one of an HDF5 file's datasets."""
        return Dataset.parse(self.output, self.folder)

    @property
    def output_path(self) -> Path:
        """The file to which x is written."""
        return self.dataset.staged if self.dataset else self.folder / expanded(self.output)

    @property
    def factors_path(self) -> Path | None:
        """Where the factors are to be saved."""
        return (
            self.folder / expanded(self.options["save_factors"]) if "save_factors" in self.options else None
        )

    def claim_outputs(self, claims: FilesInUse, whose: str = "") -> None:
        if self.dataset:
            claims.writing(self.dataset.path, "the file of some outputs", shares=True)
            for group in self.dataset.groups:
                claims.writing(group.staged, "the group of some outputs", group, shares=True)
        claims.writing(self.output_path, f"the output{whose}", self.dataset)
        if self.factors_path:
            claims.writing(self.factors_path, f"the saved factors{whose}")

    def select(self, *names: str) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were set, checked, with a ladder such as ``"fp16,fp64"`` as a list."""
    options = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in options:
        if name not in (known := (*OPTIONS, "sweep")):
            near = difflib.get_close_matches(name, (*known, "output"), 1)
            hint = f"did you mean {near[0]!r}?" if near else f"the options are {', '.join(known)}"
            raise UsageError(f"unknown option {name!r}; {hint}")
    for name, default in _SWITCHES.items():
        if not isinstance(options.setdefault(name, default), bool):
            raise UsageError(f"{name} must be true or false, not {options[name]!r}")
        if options[name] == default:
            del options[name]
    if isinstance(ladder := options.get("precision"), str) and "," in ladder:
        options["precision"] = [rung.strip() for rung in ladder.split(",")]
    if not isinstance(options.get("assume_a", ""), str):
        raise UsageError(f"assume_a must be a string, not {options['assume_a']!r}")
    if "save_factors" in options and not _is_path(options["save_factors"]):
        raise UsageError(f"save_factors must be a path, not {options['save_factors']!r}")
    if type(cond := options.get("cond", 0)) not in (int, float) or not 0 <= cond < 1:
        raise UsageError(f"cond must be a number from 0 to below 1, not {cond!r}")
    try:
        flags_for("A", options)
        declared(options.get("assume_a"), lower=False)
        parse({name: options[name] for name in SOLVER_OPTIONS if name in options})
    except ValueError as error:
        raise UsageError(str(error)) from error
    return options


@dataclass(frozen=True)
class Entry:
    """One system of a ``[[job]]``: a job, or the reason why it is none. `paths` holds its usable paths."""

    number: int
    paths: dict[str, str]
    job: Job | Exception

    def record(self, **fields: Any) -> Record:
        options = dict(self.job.options) if isinstance(self.job, Job) else {}
        fields.update(self.paths)
        return Record(job=self.number, options=options, **fields)


def read_jobs(path: Path, results: Path) -> list[Entry]:
    """Raise if the file as a whole is wrong. A wrong job is only marked, so that the others can run."""
    tables, defaults = _load(path)
    entries = [
        Entry(number, {key: each[key] for key in PATHS if _is_path(each.get(key))}, job)
        for number, table in enumerate(tables, 1)
        for each, job in _systems(defaults | table, path.parent)
    ]
    claims = FilesInUse()
    claims.reading(path, "the job file")
    for entry in entries:  # also the inputs of wrong jobs: they will be corrected
        for key in entry.paths.keys() - {"output"}:
            for file in find_files(entry.paths[key], path.parent):
                claims.reading(file, f"the input {key} of job {entry.number}")
    claims.writing(results, "the results file")
    for place, entry in enumerate(entries):
        try:
            if isinstance(entry.job, Job):
                entry.job.claim_outputs(claims, f" of job {entry.number}")
        except OutputError as error:
            entries[place] = replace(entry, job=error)
    return entries


def _systems(table: dict[str, Any], folder: Path) -> list[tuple[dict[str, Any], Job | Exception]]:
    """Return each system's table with its job, or with what is wrong with it."""
    try:
        systems = expand(table, folder)
    except (UsageError, InputError) as error:
        return [(table, error)]
    try:
        return [(each, _job(each, folder)) for each in systems]
    except UsageError as error:
        return [(each, error) for each in systems]


def _load(path: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    try:
        with open_text(path) as stream:
            document = tomllib.loads(stream.read().removeprefix("\ufeff"))
    except (OSError, ValueError) as error:
        cause = explain(error).removeprefix(f"{path}: ")
        raise UsageError(f"cannot read the job file {path}: {cause}") from error
    tables, defaults = document.pop("job", None), document.pop("defaults", {})
    if document:
        raise UsageError(f"{path}: unknown key {next(iter(document))!r}; use [[job]] and [defaults] tables")
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UsageError(f"{path} has no jobs; start each with [[job]], in double brackets")
    if not isinstance(defaults, dict):
        raise UsageError(f"{path}: the defaults have to be one [defaults] table")
    try:
        checked_options(defaults)
    except UsageError as error:
        raise UsageError(f"{path}, [defaults]: {error}") from error
    return tables, defaults


def _job(table: dict[str, Any], folder: Path) -> Job:
    options = {key: value for key, value in table.items() if key not in PATHS}
    for key in PATHS:
        if key not in table:
            raise UsageError(f"the job has no {key!r}; it has {', '.join(table) or 'no keys'}")
        if not _is_path(table[key]):
            raise UsageError(f"{key} must be a path in quotes, not {table[key]!r}")
    return Job(table["a"], table["b"], table["output"], checked_options(options), folder)


def _is_path(value: object) -> bool:
    return isinstance(value, str) and value != "" and "\0" not in value
