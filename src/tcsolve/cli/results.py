"""What happened to a job, as a report or as a line of a batch's results, from which a run resumes."""

import contextlib
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from tcsolve import __version__
from tcsolve.cli.errors import Exit
from tcsolve.io.atomic import require_writable, write_errors
from tcsolve.io.errors import OutputError, explain

FORMAT_VERSION = 1

Status = Literal["ok", "warning", "unconverged", "failed"]
Stamp = dict[str, Any] | None
Result = dict[str, Any]

_START = b'{"format_version":'
_NEEDED = {"status": str, "jobs_file": str, "options": dict, "files": dict}


def exit_status(statuses: set[str]) -> Exit:
    if "failed" in statuses:
        return Exit.FAILED
    return Exit.UNCONVERGED if "unconverged" in statuses else Exit.OK


@dataclass
class Record:
    """The fields are those of the JSON format, in its order; docs/command.md describes each."""

    format_version: int = FORMAT_VERSION
    job: int | None = None
    status: Status = "failed"
    a: str | None = None
    b: str | None = None
    output: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    error_type: str | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: Literal["square", "least-squares"] | None = None
    shape: list[int] | None = None
    right_sides: int | None = None
    report: dict[str, Any] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    host: str = field(default_factory=socket.gethostname)
    rank: int = 0
    ranks: int = 1
    tcsolve_version: str = __version__
    jobs_file: str | None = None
    files: dict[str, Stamp] = field(default_factory=dict)

    def fail(self, error: Exception) -> None:
        self.status, self.error, self.error_type = "failed", explain(error), type(error).__name__

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = time.perf_counter() - start

    def to_json(self, indent: int | None = None) -> bytes:
        return encode(asdict(self), indent)


def encode(data: dict[str, Any], indent: int | None = None) -> bytes:
    """Strict JSON in ASCII, ending in a newline."""
    return f"{json.dumps(data, indent=indent, allow_nan=False)}\n".encode()


def stamp(path: Path) -> Stamp:
    """What tells one version of a file from another without reading it; None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return {"bytes": status.st_size, "modified_ns": status.st_mtime_ns}


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other runs away from `path`. The lock ends with the process, however that ends."""
    require_writable(path)
    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    with lock.open("ab") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(
                f"another batch is writing {path}; wait for it, or name other results"
            ) from None
        except OSError:
            pass  # a cluster file system may be mounted without locks
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def is_report(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(64).split()[:2] == [b"{", _START[1:]]


def read_results(path: Path) -> list[Result]:
    """The results so far, without a last line that a kill cut short."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    results = []
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
        except ValueError:
            start = line.strip(b"\0")[: len(_START)]  # a crash can leave zeros in the place of data
            if not line.strip() or (number == len(lines) and _START.startswith(start)):
                continue
            result = None
        if not _is_result(result):
            raise OutputError(
                f"will not overwrite {path}: line {number} is not a result in format {FORMAT_VERSION}; "
                "delete that line, or name another results file"
            )
        results.append(result)
    return results


def append_result(path: Path, record: Record) -> None:
    """Add a whole line or nothing, and have it on disk. Any rank may call this at any time."""
    line = record.to_json()
    with write_errors(path), path.open("ab", buffering=0) as stream:
        with contextlib.suppress(OSError):
            fcntl.flock(stream, fcntl.LOCK_EX)  # on NFS, appending is atomic only under a lock
        written = stream.write(line)
        if written < len(line):
            stream.truncate(stream.tell() - written)
            raise OSError("the disk or the quota is full")
        os.fsync(stream.fileno())


def _is_result(result: object) -> bool:
    if not isinstance(result, dict) or result.get("format_version") != FORMAT_VERSION:
        return False
    return all(isinstance(result.get(key), kind) for key, kind in _NEEDED.items())
