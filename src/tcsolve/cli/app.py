"""The commands and their flags."""

import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from tcsolve import __version__
from tcsolve.cli.batch import run_batch
from tcsolve.cli.check.command import run_check
from tcsolve.cli.display import show
from tcsolve.cli.info import run_info
from tcsolve.cli.jobs import OPTIONS, Job
from tcsolve.cli.solve import run_solve
from tcsolve.cli.tune.command import run_tune
from tcsolve.io.text.flags import TEXT_OPTIONS
from tcsolve.options import Refine, Residual
from tcsolve.precision import PRECISIONS

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _flag(panel: str, description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, show_default=False, **settings)


def _one_of(choices: Any) -> str:
    return f"One of {', '.join(get_args(choices))}."


_FILES, _SOLVER, _SYSTEM, _MPI = "Files", "Solver", "System", "MPI"
_TEXT = "Ambiguous text (for one file, write a= or b= before the value)"
_PRECISION = f"auto, or one of {', '.join(PRECISIONS)}, or a ladder such as fp16,fp64."
Progress = Annotated[
    bool | None, _flag("Options", "Show progress; by default, on a terminal.", "--progress/--no-progress")
]
Mpi = Annotated[
    bool, _flag("Options", "Join the launcher's ranks (the default), or run alone.", "--mpi/--no-mpi")
]
DeviceName = Annotated[
    str | None, _flag("Options", "cpu, cuda or cuda:N; by default, a GPU if there is one.", metavar="D")
]


def _visible(progress: bool | None) -> bool:
    return sys.stderr.isatty() if progress is None else progress


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"tcsolve {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Solve dense linear systems that are stored in files."""


@app.command()
def solve(
    context: typer.Context,
    a: Annotated[
        str, typer.Argument(metavar="A", help="The matrix, as FILE or FILE:NAME; or saved factors.")
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The right-hand side, or one in each column.")],
    output: Annotated[str, _flag(_FILES, "Where x goes; its suffix sets the format.", "--output", "-o")],
    report: Annotated[Path | None, _flag(_FILES, "Write what happened, as JSON.")] = None,
    estimates: Annotated[bool, _flag(_FILES, "Estimate rcond and the forward error (the default).")] = True,
    save_factors: Annotated[
        str | None, _flag(_FILES, "Save A with its factors, for use as a later A.")
    ] = None,
    header: Annotated[list[str] | None, _flag(_TEXT, "The last line of the header, or 0.")] = None,
    index: Annotated[
        list[str] | None, _flag(_TEXT, "How many columns are labels; or by-label, or by-position.")
    ] = None,
    decimal: Annotated[
        list[str] | None, _flag(_TEXT, "point or comma; or thousands, for one column of 1,234.5.")
    ] = None,
    precision: Annotated[str | None, _flag(_SOLVER, _PRECISION)] = None,
    refine: Annotated[str | None, _flag(_SOLVER, _one_of(Refine))] = None,
    residual: Annotated[str | None, _flag(_SOLVER, _one_of(Residual))] = None,
    device: Annotated[
        str | None, _flag(_SOLVER, "cpu, cuda or cuda:N; by default, a GPU if it pays.")
    ] = None,
    tol: Annotated[float | None, _flag(_SOLVER, "The backward error to reach.")] = None,
    maxiter: Annotated[int | None, _flag(_SOLVER, "The most iterations in one attempt.")] = None,
    leaf: Annotated[int | None, _flag(_SOLVER, "The leaf width of the factorization.")] = None,
    truncate: Annotated[
        bool, _flag(_SOLVER, "In emulation, truncate sums as an A100 does.", "--truncate")
    ] = False,
    assume_a: Annotated[str | None, _flag(_SYSTEM, "The structure of A, as in SciPy: gen, pos, ...")] = None,
    lower: Annotated[
        bool, _flag(_SYSTEM, "With sym, her or pos, use the lower triangle.", "--lower")
    ] = False,
    transposed: Annotated[bool, _flag(_SYSTEM, "Solve with the transpose of A.", "--transposed")] = False,
    check_finite: Annotated[bool, _flag(_SYSTEM, "Look for NaN and infinity first (the default).")] = True,
    lstsq: Annotated[bool, _flag(_SYSTEM, "Use least squares even if A is square.", "--lstsq")] = False,
    cond: Annotated[float | None, _flag(_SYSTEM, "Least squares with this singular value cutoff.")] = None,
    mpi: Annotated[bool | None, _flag(_MPI, "Spread the system over the ranks.", "--mpi/--no-mpi")] = None,
    grid: Annotated[str | None, _flag(_MPI, "The process grid, such as 2x4.")] = None,
    block: Annotated[int | None, _flag(_MPI, "The block size of the distribution.", min=1)] = None,
    transport: Annotated[str | None, _flag(_MPI, "Between GPUs: nccl, cuda-mpi or staged.")] = None,
    progress: Progress = None,
) -> None:
    """Solve A x = B; by least squares if A is rectangular.

    Reads .npy, .npz, Matrix Market, MATLAB, HDF5 and delimited text.
    """
    options = {name: context.params[name] for name in OPTIONS}
    options |= {name: ",".join(options[name] or ()) or None for name in TEXT_OPTIONS}
    job = Job(a, b, output, options)
    flags = {"grid": grid, "block": block, "transport": transport}
    raise typer.Exit(run_solve(job, report, mpi, flags, _visible(progress)))


@app.command()
def batch(
    jobs: Annotated[Path, typer.Argument(metavar="JOBS", help="A TOML file: a, b and output of each job.")],
    results: Annotated[Path, typer.Option(help="The file that gets one JSON line a job.")],
    mpi: Mpi = True,
    progress: Progress = None,
) -> None:
    """Solve many systems, dealt out to the ranks under mpiexec or srun.

    Run it again to resume: finished jobs are kept unless their files or options have changed.
    """
    raise typer.Exit(run_batch(jobs, results, mpi, _visible(progress)))


@app.command()
def check(device: DeviceName = None, mpi: Mpi = True, progress: Progress = None) -> None:
    """Solve small and awkward systems in every format and method, and verify each on the host.

    Under mpiexec or srun it checks every rank's device, and the transport between them.
    """
    raise typer.Exit(run_check(device, mpi, _visible(progress)))


@app.command()
def tune(
    device: DeviceName = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="About how long to measure.")] = 120.0,
    mpi: Mpi = True,
    progress: Progress = None,
) -> None:
    """Measure a device, save a profile that later solves use, and say from which order tcsolve pays."""
    raise typer.Exit(run_tune(device, budget, mpi, _visible(progress)))


@app.command()
def info() -> None:
    """Show the devices, their formats, the largest n that fits, the profile, MPI and versions."""
    run_info()
