"""Which jobs of a batch are finished already, judged by what their inputs hold."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tcsolve.arrays import Array
from tcsolve.cli.jobs import Entry, Job
from tcsolve.cli.results import Result, stamp
from tcsolve.cli.solvers import is_saved_solver
from tcsolve.io.reading import detect, read
from tcsolve.io.source import Source


def digest(source: Source, read: Callable[[Source], Array] = read) -> str | None:
    """Hash what `source` holds, without a container's other arrays. Return None if it is unreadable."""
    import xxhash

    try:
        if detect(source) in ("npz", "matlab", "hdf5") and not is_saved_solver(source):
            array = read(source)
            state = xxhash.xxh3_128(f"{array.dtype.str} {array.shape} {np.isfortran(array)}".encode())
            state.update(array.ravel("K").view(np.uint8).data)
            return state.hexdigest()
        with source.path.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
    except Exception:  # the job will report the cause
        return None


def match_results(
    entries: list[Entry], results: list[Result], jobs_file: str
) -> tuple[list[Result | None], list[Result]]:
    """Return the earlier result of each job, and the results of jobs that are not in the file.

    Results are matched to jobs by their output, so that jobs may be added, removed and reordered.
    """
    earlier = {_key(r["jobs_file"], r.get("output")): r for r in results if r["status"] != "failed"}
    matched = [earlier.pop(_key(jobs_file, entry.paths.get("output")), None) for entry in entries]
    failed_elsewhere = [r for r in results if r["status"] == "failed" and r["jobs_file"] != jobs_file]
    return matched, [*earlier.values(), *failed_elsewhere]


def _key(jobs_file: str, output: object) -> str:
    return os.path.normpath(Path(jobs_file).parent / str(output))


def still_holds(entry: Entry, result: Result | None, digest: Callable[[Source], str | None]) -> bool:
    if result is None or not isinstance(job := entry.job, Job):
        return False
    if (result.get("a"), result.get("b"), result["options"]) != (job.a, job.b, job.options):
        return False
    files = result["files"]
    if not (output := files.get("output")):
        return False
    if job.dataset:  # its file changes with every other output
        if digest(Source(job.dataset.path, "b", str(job.dataset.name))) != output.get("digest", ""):
            return False
    elif stamp(job.output_path) != output:
        return False
    if job.factors_path and stamp(job.factors_path) != files.get("factors"):
        return False

    def is_unchanged(source: Source, recorded: Result) -> bool:
        now = stamp(source.path)
        if now is None:  # an input that was deleted to make room does not undo its solution
            return True
        if "digest" in recorded:
            return recorded["digest"] is not None and digest(source) == recorded["digest"]
        # Unlike the modification time, the time of the last change cannot be set.
        is_untouched = now == recorded and source.path.stat().st_ctime_ns <= output["modified_ns"]
        return is_untouched and detect(source) != "text"  # text may have had another reading then

    return is_unchanged(job.b_source, files.get("b") or {}) and is_unchanged(
        job.a_source, files.get("a") or {}
    )
