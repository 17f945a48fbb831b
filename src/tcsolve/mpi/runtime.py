"""MPI itself, what the launcher says, and the binding of ranks to GPUs."""

import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

from tcsolve.device import gpu_count
from tcsolve.errors import DeviceUnavailableError

# Rank, size and node-local rank, as Open MPI, MVAPICH, MPICH and its kin, jsrun, Flux and srun name them.
# Slurm is last, because a batch script's own variables are inherited by whatever mpiexec starts there.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("PMI_RANK", "PMI_SIZE", "PALS_LOCAL_RANKID"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# PMIx, Hydra with a port, PALS and aprun may give a rank and no size.
_RANKS = "PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"
_LOCAL_SIZES = "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"


def load_mpi() -> Any:
    """Import mpi4py's MPI, which starts MPI; this is the only place that does."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"MPI cannot be started ({error}): install tcsolve's extra 'mpi', and an MPI library such as "
            "the 'mpich' wheel"
        ) from error
    return MPI


def abort(reason: str) -> NoReturn:
    """End the whole job. `reason` says what this rank did."""
    world = load_mpi().COMM_WORLD
    with suppress(Exception):  # a signal's handler may have broken into another write
        print(f"tcsolve: aborting, since rank {world.rank} {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    world.Abort(1)
    os._exit(1)  # MPICH's abort can return before the launcher acts


def _numbers(*names: str) -> tuple[int, ...]:
    values = [os.environ.get(name, "") for name in names]
    return tuple(map(int, values)) if all(value.isdigit() for value in values) else ()


def launched() -> tuple[int, int]:
    """Return this process's rank and the job's size as its launcher gave them, without starting MPI.

    Where it gives no size, that is the least which its other numbers allow.
    """
    for names in _LAUNCHERS:
        if told := _numbers(*names[:2]):
            return told[0], told[1]
    (rank,) = next(filter(None, map(_numbers, _RANKS)), (0,))
    return rank, max([rank + 1, *(size for name in _LOCAL_SIZES for size in _numbers(name))])


def require_whole_world() -> None:
    """Under a launcher that MPI does not know, every rank is a world of one, and would do all the work."""
    _, expected = launched()
    if load_mpi().COMM_WORLD.size == 1 and expected > 1:
        raise DeviceUnavailableError(
            f"at least {expected} ranks were launched, but MPI sees only one: the launcher does not match "
            "the MPI library of mpi4py. Use that library's mpiexec, or name its protocol, as in "
            "srun --mpi=pmi2. In an interactive shell, pass --no-mpi to the command"
        )


def locate_on_node(comm: Any) -> tuple[int, int]:
    """Return this rank's number on its node, and how many ranks of `comm` are on that node.

    This is collective. The launcher's number is preferred, since it counts the ranks outside `comm` too.
    """
    mpi = load_mpi()
    node = comm.Split_type(mpi.COMM_TYPE_SHARED)
    number, count = int(node.rank), int(node.size)
    node.Free()
    for names in _LAUNCHERS:
        if (told := _numbers(*names))[:2] == (mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size):
            return told[2], count
    # A launcher that says nothing is taken to fill one node after another.
    return number if comm.size == mpi.COMM_WORLD.size else int(mpi.COMM_WORLD.rank), count


def gpu_for(number: int) -> int | None:
    """Deal the visible GPUs out to node-local ranks. Where Slurm shows each rank one, that is number 0."""
    return number % gpu_count() if gpu_count() else None
