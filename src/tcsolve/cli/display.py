"""Everything that the command prints."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tcsolve.cli.results import Record
from tcsolve.io.errors import counted

_FIGURES = ("backward_error", "forward_error", "rcond")
_UNBOUNDED = 10_000  # columns; a log file should not be wrapped


def show(*items: Any) -> None:
    width = None if sys.stdout.isatty() else _UNBOUNDED
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(*items)
    _write(sys.stdout, "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def show_error(message: str) -> None:
    _write(sys.stderr, f"tcsolve: error: {message}\n")


def show_warning(message: str) -> None:
    _write(sys.stderr, f"tcsolve: warning: {message}\n")


def show_traceback(error: Exception) -> None:
    if os.environ.get("TCSOLVE_TRACEBACK"):
        _write(sys.stderr, "".join(traceback.format_exception(error)))


def show_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for pair in pairs:
        table.add_row(*pair)
    show(table)


def show_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    """Print a table in ASCII, which survives any bug tracker."""
    table = Table(*headings, box=box.MARKDOWN, show_edge=False)
    for row in rows:
        table.add_row(*row)
    show(table)


def activity(description: str, visible: bool) -> contextlib.AbstractContextManager[object]:
    """A spinner for work of unknown length."""
    return Console(stderr=True).status(Text(description)) if visible else contextlib.nullcontext()


def show_report(record: Record) -> None:
    if record.report and record.shape and record.status != "failed":
        report = record.report
        sides = counted(record.right_sides, "right-hand side")
        ranks = f", {record.ranks} ranks ({report['transport']})" if report["transport"] else ""
        ladder = " -> ".join(f"{step['precision']} {step['status']}" for step in report["attempts"])
        show_pairs([
            ("status", record.status),
            ("system", f"{_size(record)}, {record.problem}, {sides}"),
            ("method", f"{_method(report)}{ranks}"),
            ("attempts", f"{ladder}; iterations: {report['iterations']}"),
            *((name.replace("_", " "), _figure(report[name])) for name in _FIGURES),
            ("seconds", ", ".join(f"{phase} {seconds:.3g}" for phase, seconds in record.seconds.items())),
            *(("note", note) for note in record.notes),
            ("output", str(record.output)),
        ])  # fmt: skip
    _show_trouble(record, "")


def show_result(record: Record, total: int, is_one_of_many: bool) -> None:
    """One line for a system of a batch, which may be one of many in its job."""
    label = f"job {record.job} of {total}"
    if record.report and record.status != "failed":
        error = _figure(record.report["backward_error"])
        summary = f"{_size(record)}, {_method(record.report)}, backward error {error}"
        _write(sys.stdout, f"{label}: {record.status}, {summary} -> {record.output}\n")
    _show_trouble(record, f"{label}{f' ({record.output})' * is_one_of_many}: ")


def _show_trouble(record: Record, prefix: str) -> None:
    if record.error:
        show_error(prefix + record.error)
        return
    for warning in record.warnings:
        show_warning(prefix + warning)


def _size(record: Record) -> str:
    return " x ".join(map(str, record.shape or ()))


def _method(report: dict[str, Any]) -> str:
    emulated = " (emulated)" if report["emulated"] else ""
    return f"{report['precision']}{emulated} {report['method']} on {report['device']}"


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.2e}"


def _write(stream: Any, text: str) -> None:
    """Write in one piece, so that ranks do not interleave. No job fails for the state of a terminal."""
    encoding = stream.encoding or "ascii"
    with contextlib.suppress(OSError):
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
