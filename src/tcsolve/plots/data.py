"""The inputs of the plots, validated and labelled: reports, tables of studies and benchmark files."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tcsolve.precision import PRECISIONS
from tcsolve.report import Report, Status
from tcsolve.studies.experiment import RUNG_SEPARATOR
from tcsolve.studies.extras import load_extra

_VERSION = 1  # of the format of a benchmark file
_KEYS = "problem", "matrix", "n", "solver", "seconds"
_HEADING = "{problem}, {matrix}, n = {n}"


def _label(precision: str, emulated: bool) -> str:
    """Return the label of a Matplotlib line, which appears if the user calls `ax.legend()`."""
    return f"{precision} (emulated)" if emulated else precision


def _short(precision: str, emulated: bool) -> str:
    """Return the name of a format or a ladder as the plots' legends and axes show it."""
    return precision.replace(RUNG_SEPARATOR, "→") + ("†" if emulated else "")


def name_of_matrix(name: object) -> str:
    return ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)


def with_series(table: Any, *columns: str) -> Any:
    """Check that a study's table has `columns`, and return a copy with four more.

    - `series` labels each pair of a precision and a refinement method.
    - `short` is the name of the precision in a legend.
    - `is_emulated` is true for every run of a precision that was emulated in any run.
    - `has_climbed` is true if x came from a later rung than the first.
    """
    if not isinstance(table, load_extra("pandas").DataFrame):
        raise TypeError(f"expected the table that tcsolve.study returns, not a {type(table).__name__}")
    needed = "matrix", "precision", "refine", "emulated", *columns
    if missing := [name for name in needed if name not in table]:
        raise ValueError(f"the table lacks these columns of tcsolve.study: {', '.join(missing)}")
    if table.empty:
        raise ValueError("the table has no rows to plot")
    # The column `emulated` describes only the attempt that gave x, so a ladder's first rung is tested too.
    runs = table.reindex(columns=["precision", "emulated", "device", "last_precision"])
    emulated, has_climbed = set(), []
    for precision, was_emulated, device, last in runs.itertuples(index=False):
        first = precision.partition(RUNG_SEPARATOR)[0]
        if was_emulated or (first != precision and _is_emulated(first, device)):
            emulated.add(precision)
        has_climbed.append(last in PRECISIONS and first not in (last, "auto"))
    labels = [_label(precision, precision in emulated) for precision in table.precision]
    if table.refine.nunique() > 1:
        labels = [f"{label}, {refine}" for label, refine in zip(labels, table.refine, strict=True)]
    shorts = [_short(precision, precision in emulated) for precision in table.precision]
    is_emulated = table.precision.isin(emulated)
    return table.assign(series=labels, short=shorts, is_emulated=is_emulated, has_climbed=has_climbed)


def _is_emulated(precision: str, device: object) -> bool:
    return str(device) == "cpu" and precision in PRECISIONS and PRECISIONS[precision].tensor_core


class Curve(NamedTuple):
    """One run of a study, or one attempt of a report."""

    label: str  # of the Matplotlib line
    name: str  # in the legend
    precision: str
    is_emulated: bool
    status: str
    history: Sequence[float]
    error: float  # the backward error of x, which is drawn if the history is empty
    start: int = 0  # the number of iterations in earlier attempts
    refine: str = "auto"
    matrix: str = ""
    has_climbed: bool = False
    estimated: Sequence[int] = ()  # the iterations, from 1, at which the history is GMRES's estimate

    @property
    def has_failed(self) -> bool:
        return self.status != Status.CONVERGED


def curves_of(source: Any) -> list[Curve]:
    if isinstance(source, Report):
        return list(_of_report(source))
    if hasattr(source, "columns"):
        return list(_of_table(source))
    raise TypeError(f"expected one Report or a table from tcsolve.study, not a {type(source).__name__}")


def _of_report(report: Report) -> Iterator[Curve]:
    start = 0
    has_methods = len({attempt.method for attempt in report.attempts}) > 1
    for attempt in report.attempts:
        # `report.emulated` describes only the last attempt.
        emulated = _is_emulated(attempt.precision, attempt.device)
        short = _short(attempt.precision, emulated)
        yield Curve(
            label=f"{_label(attempt.precision, emulated)} {attempt.method}",
            name=f"{short} {attempt.method}" if has_methods else short,
            precision=attempt.precision,
            is_emulated=emulated,
            status=attempt.status,
            history=attempt.history,
            error=report.backward_error,
            start=start,
            estimated=attempt.estimated,
        )
        start += len(attempt.history)


def _of_table(table: Any) -> Iterator[Curve]:
    table = with_series(table, "status", "history")
    several = table.matrix.nunique() > 1
    for row in table.itertuples():
        if isinstance(row.history, str):
            raise ValueError(
                "the column history holds text, as after a CSV file; keep a table with its to_pickle and "
                "pandas.read_pickle, which lose no digit"
            )
        yield Curve(
            label=f"{row.matrix}, {row.series}" if several else row.series,
            name=row.short,
            precision=row.precision,
            is_emulated=row.is_emulated,
            status=row.status,
            history=row.history,
            error=getattr(row, "backward_error", 0.0),
            refine=row.refine,
            matrix=name_of_matrix(row.matrix),
            has_climbed=row.has_climbed,
            estimated=known if isinstance(known := getattr(row, "estimated", ()), Sequence) else (),
        )


def benchmark_cases(benchmark: Any, **wanted: object) -> dict[str, list[Any]]:
    """Return the results that match `wanted`, at the largest order of each problem, grouped by heading.

    The solvers that failed on a case come last in its group, and their `seconds` are None.
    """
    results, failures = _read(benchmark)
    for key, value in wanted.items():
        chosen = [result for result in results if value in (None, result[key])]
        if not chosen:
            present = ", ".join(map(repr, dict.fromkeys(result[key] for result in results)))
            raise ValueError(f"no result has {key} = {value!r}; there are {present}")
        results = chosen
    largest: dict[str, int] = {}
    cases: dict[str, list[Any]] = {}
    for result in sorted(results, key=lambda result: -result["n"]):
        if result["n"] == largest.setdefault(result["problem"], result["n"]):
            cases.setdefault(_HEADING.format(**result), []).append(result)
    for failure in failures:
        cases.get(_HEADING.format(**failure), []).append(failure)
    return cases


def _read(benchmark: Any) -> tuple[list[Any], list[Any]]:
    """Validate a benchmark, and return its timed results and its failures."""
    data = benchmark
    if isinstance(benchmark, str | os.PathLike):
        try:
            data = json.loads(Path(benchmark).read_bytes())
        except ValueError as error:
            raise ValueError(f"{benchmark} is not JSON: {error}") from None
    if not (isinstance(data, Mapping) and isinstance(data.get("results"), list)):
        raise ValueError("a benchmark is a JSON object with a list of results, and this has none")
    if (version := data.get("format_version")) != _VERSION:
        raise ValueError(f"the benchmark has format_version {version!r}, and only {_VERSION} can be read")
    for i, result in enumerate(data["results"]):
        if missing := [key for key in _KEYS if not isinstance(result, Mapping) or key not in result]:
            raise ValueError(f"result {i} of the benchmark lacks {', '.join(missing)}")
    timed = [result for result in data["results"] if result["seconds"] is not None]
    if not timed:
        raise ValueError("the benchmark has no timed results")
    failures = [row | {"seconds": None} for row in data.get("failures") or [] if isinstance(row, dict)]
    return timed, [row for row in failures if all(key in row for key in _KEYS)]
