"""``tcsolve batch``: many systems, dealt out to the ranks."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path

from tcsolve.cli.display import show, show_result
from tcsolve.cli.errors import Exit
from tcsolve.cli.execute import execute
from tcsolve.cli.jobs import Entry, Job, read_jobs
from tcsolve.cli.ranks import Ranks
from tcsolve.cli.results import Result, append_result, encode, exclusive, exit_status, read_results
from tcsolve.cli.resume import digest, match_results, still_holds
from tcsolve.cli.solvers import Shared, is_saved_solver, matrix_key, version
from tcsolve.io.atomic import remove_partials, replacing
from tcsolve.io.datasets import merge
from tcsolve.io.errors import OutputError, counted
from tcsolve.io.reading import declared_shape, detect
from tcsolve.io.source import Source

_PER_JOB = 350  # a solve and its report take about as long as factoring does at this order
_BYTES_PER_NUMBER = 16  # in typical text
Group = list[Entry]  # jobs that share a matrix, or are neighbours in a sweep, and so share factors


def run_batch(jobs: Path, results: Path, mpi: bool, progress: bool) -> Exit:
    ranks = Ranks.as_launched(mpi)
    jobs_file = os.path.relpath(jobs.parent.resolve() / jobs.name, results.resolve().parent)
    with ranks.one_voice(), contextlib.ExitStack() as held:
        entries, earlier, others = ranks.from_root(lambda: _open(jobs, results, jobs_file, held))
        holds = ranks.map(functools.partial(still_holds, digest=functools.cache(digest)), entries, earlier)
        finished = [
            result | {"job": entry.number, "jobs_file": jobs_file}
            for entry, result, is_done in zip(entries, earlier, holds, strict=True)
            if result and is_done
        ]
        ranks.from_root(lambda: _rewrite(results, others + finished))
        sizes = Counter(entry.number for entry in entries)
        hand = _deal([entry for entry, is_done in zip(entries, holds, strict=True) if not is_done], ranks)
        ranks.bind_gpu()
        with ranks.together():  # the results stay locked until every rank has stopped
            mine = _work(hand, ranks, sizes, jobs_file, results, progress and ranks.size == 1)
        ranks.from_root(held.close)
        statuses = Counter(itertools.chain([str(r["status"]) for r in finished], *ranks.allgather(mine)))
        if ranks.is_root:
            counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
            resumed = f" ({len(finished)} from an earlier run)" if finished else ""
            noun = "job" if len(entries) == len(sizes) else "system"
            show(f"{counted(len(entries), noun)}: {counts}{resumed}; results in {results}")
            return exit_status(set(statuses))
    return Exit.OK


def _open(
    jobs: Path, results: Path, jobs_file: str, held: contextlib.ExitStack
) -> tuple[list[Entry], list[Result | None], list[Result]]:
    """Read the jobs, make their folders, lock the results, and match those to the jobs."""
    entries = read_jobs(jobs, results)
    valid = [entry.job for entry in entries if isinstance(entry.job, Job)]
    written = [results, *(path for job in valid for path in (job.output_path, job.factors_path) if path)]
    for folder in {path.parent for path in written}:
        with contextlib.suppress(OSError):  # the job that writes there will report it
            folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(exclusive(results))
    remove_partials(written)
    datasets = [job.dataset for job in valid if job.dataset]
    with contextlib.suppress(OutputError):  # a job whose output is refused runs again, and reports it
        merge(datasets)  # what a killed run has left
    held.callback(merge, datasets)
    return entries, *match_results(entries, read_results(results), jobs_file)


def _rewrite(path: Path, results: list[Result]) -> None:
    with replacing(path) as stream:
        stream.writelines(map(encode, results))


def _deal(entries: list[Entry], ranks: Ranks) -> list[Group]:
    """Give the costliest group left to the rank with the least work, and return this rank's, in order."""

    def by_matrix() -> list[Group]:
        groups: dict[Hashable, Group] = defaultdict(list)
        for entry in entries:
            groups[matrix_key(entry.job) if isinstance(entry.job, Job) else entry.number].append(entry)
        return [run for group in groups.values() for run in _cut(group, ranks.size)]

    groups = ranks.from_root(by_matrix)
    if ranks.size == 1:
        return groups
    hand, loads = [], [(0, rank) for rank in range(ranks.size)]
    for cost, group in sorted(zip(ranks.map(_cost, groups), groups, strict=True), key=lambda pair: -pair[0]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        if rank == ranks.rank:
            hand.append(group)
    return sorted(hand, key=lambda group: group[0].number)


def _cut(group: Group, ranks: int) -> list[Group]:
    """Cut a sweep into a run of neighbours for each rank."""
    count = min(ranks, len(group)) if _is_sweep(group) else 1
    return [group[i * len(group) // count : (i + 1) * len(group) // count] for i in range(count)]


def _is_sweep(group: Group) -> bool:
    return isinstance(job := group[0].job, Job) and "sweep" in job.options


def _cost(group: Group) -> int:
    """Return a multiple of the work: m n min(m, n) to factor, and m n for each job, or more in a sweep."""
    job = group[0].job
    if not isinstance(job, Job):
        return 1
    source = job.a_source
    try:
        if detect(source) == "text":  # it declares no shape
            m = n = math.isqrt(source.path.stat().st_size // _BYTES_PER_NUMBER)
        else:
            m, n = declared_shape(
                dataclasses.replace(source, name="matrix") if is_saved_solver(source) else source
            )
    except Exception:  # the job will report the cause
        return 1
    return m * n * (min(m, n) + (_PER_JOB + min(m, n) // 3 * _is_sweep(group)) * len(group))


def _work(
    hand: list[Group], ranks: Ranks, sizes: Counter[int], jobs_file: str, results: Path, progress: bool
) -> list[str]:
    """Run and record this rank's jobs, and return their statuses. `sizes` counts each job's systems."""
    statuses: list[str] = []
    for group in hand:
        shared, hashed, of_a = Shared(len(group)), None, None
        for entry in group:
            record = entry.record(jobs_file=jobs_file, rank=ranks.rank, ranks=ranks.size)
            if isinstance(job := entry.job, Job):
                # The inputs are hashed before they are read, so a change in between makes the job run again.
                if not of_a or hashed != version(job.a_source):
                    hashed, of_a = version(job.a_source), digest(job.a_source, shared.read)
                digests = {"a": of_a, "b": digest(job.b_source)}
                execute(job, record, Ranks(), {}, progress, shared)  # on this rank alone
                shared.array = None
                if job.dataset:
                    digests["output"] = digest(Source(job.output_path, "b"))
                for name, value in digests.items():
                    record.files[name] = (found := record.files[name]) and found | {"digest": value}
            else:
                record.fail(job)
            append_result(results, record)
            show_result(record, len(sizes), sizes[entry.number] > 1)
            statuses.append(record.status)
    return statuses
