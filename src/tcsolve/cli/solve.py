"""``tcsolve solve``: one system, on one process or spread over the ranks."""

import dataclasses
import time
from pathlib import Path

from tcsolve.cli.display import show_report
from tcsolve.cli.errors import CommandError, Exit, UsageError
from tcsolve.cli.execute import execute
from tcsolve.cli.jobs import Job, checked_options
from tcsolve.cli.ranks import Ranks
from tcsolve.cli.results import Record, exit_status, is_report
from tcsolve.cli.solvers import Shared
from tcsolve.cli.spread import Layout, checked_layout
from tcsolve.io.atomic import FilesInUse, replacing, require_replaceable
from tcsolve.io.datasets import merge
from tcsolve.io.errors import OutputError
from tcsolve.mpi.runtime import launched

_GRACE = 2.0  # seconds for rank 0 to speak before another rank's exit makes the launcher end it


def run_solve(job: Job, report: Path | None, mpi: bool | None, flags: Layout, progress: bool) -> Exit:
    """`mpi` is None unless the user chose --mpi or --no-mpi. `flags` are those that go with --mpi."""
    rank, size = launched()
    if size > 1 and mpi is None:
        if rank > 0:
            time.sleep(_GRACE)
            return Exit.USAGE
        raise UsageError(
            f"started on {size} ranks without --mpi, so each would solve the same system. Add --mpi to "
            "spread it over the ranks, or --no-mpi if each rank was given files of its own"
        )
    ranks = Ranks.world() if mpi else Ranks()
    with ranks.one_voice():
        job = dataclasses.replace(job, options=checked_options(job.options))
        layout = checked_layout(ranks, **flags)
        ranks.from_root(lambda: _protect(job, report))
        record = Record(a=job.a, b=job.b, output=job.output, options=dict(job.options), ranks=ranks.size)
        execute(job, record, ranks, layout, progress and ranks.is_root, Shared())
        ranks.from_root(lambda: _publish(job, record, report))
        if ranks.is_root:
            return exit_status({record.status})
    return Exit.OK


def _protect(job: Job, report: Path | None) -> None:
    claims = FilesInUse()
    for source in (job.a_source, job.b_source):
        claims.reading(source.path, f"the input {source.role}")
    job.claim_outputs(claims)
    if report is not None:
        claims.writing(report, "the report")
        require_replaceable(report, is_report, "a report")


def _publish(job: Job, record: Record, report: Path | None) -> None:
    try:
        if job.dataset and record.status != "failed":
            merge([job.dataset])
        if report is not None:
            with replacing(report) as stream:
                stream.write(record.to_json(indent=2))
    except OutputError as error:
        raise CommandError(f"{error} (status of the solve: {record.status})") from error
    finally:
        show_report(record)
