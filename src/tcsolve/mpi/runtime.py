"""Starting and aborting MPI, the launcher's environment variables, and the binding of ranks to GPUs."""

import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

from tcsolve.device import gpu_count
from tcsolve.errors import DeviceUnavailableError

# The variables for rank, size and node-local rank of Open MPI, MVAPICH, MPICH, PALS, jsrun, Flux and Slurm.
# Slurm is last, because the ranks of an mpiexec inherit the variables of the batch script around it.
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
    """Import `mpi4py.MPI`, which starts MPI. No other module imports it."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"MPI cannot be started ({error}): install tcsolve's extra 'mpi', and an MPI library such as "
            "the 'mpich' wheel"
        ) from error
    return MPI


def abort(reason: str) -> NoReturn:
    """End the whole job. `reason` completes the sentence "aborting, since rank N ..."."""
    world = load_mpi().COMM_WORLD
    with suppress(Exception):  # a signal handler may have interrupted another write
        print(f"tcsolve: aborting, since rank {world.rank} {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    world.Abort(1)
    os._exit(1)  # MPICH's abort can return before the launcher acts


def _numbers(*names: str) -> tuple[int, ...]:
    """Return the values of these environment variables, or nothing unless all are integers."""
    values = [os.environ.get(name, "") for name in names]
    return tuple(map(int, values)) if all(value.isdigit() for value in values) else ()


def launched() -> tuple[int, int]:
    """Return this process's rank and the job's size as its launcher gave them, without starting MPI.

    If the launcher gives no size, return the smallest that its other variables allow.
    """
    for names in _LAUNCHERS:
        if numbers := _numbers(*names[:2]):
            return numbers[0], numbers[1]
    (rank,) = next(filter(None, map(_numbers, _RANKS)), (0,))
    return rank, max([rank + 1, *(size for name in _LOCAL_SIZES for size in _numbers(name))])


def require_whole_world() -> None:
    """Refuse a launcher that MPI does not recognise, under which every rank would do all the work alone."""
    _, expected = launched()
    if load_mpi().COMM_WORLD.size == 1 and expected > 1:
        raise DeviceUnavailableError(
            f"at least {expected} ranks were launched, but MPI sees only one: the launcher does not match "
            "the MPI library of mpi4py. Use that library's mpiexec, or name its protocol, as in "
            "srun --mpi=pmi2. In an interactive shell, pass --no-mpi to the command"
        )


def locate_on_node(comm: Any) -> tuple[int, int]:
    """Return the node-local rank, and how many ranks of `comm` are on that node.

    This is collective. The launcher's value is preferred, since it counts the ranks outside `comm` too.
    """
    mpi = load_mpi()
    node = comm.Split_type(mpi.COMM_TYPE_SHARED)
    local_rank, count = int(node.rank), int(node.size)
    node.Free()
    for names in _LAUNCHERS:
        if (numbers := _numbers(*names))[:2] == (mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size):
            return numbers[2], count
    # If `comm` is only a part of the job, assume that the launcher fills one node after another.
    return local_rank if comm.size == mpi.COMM_WORLD.size else int(mpi.COMM_WORLD.rank), count


def gpu_for(local_rank: int) -> int | None:
    """Assign the visible GPUs cyclically to the ranks of a node. Return None if there is no GPU."""
    return local_rank % gpu_count() if gpu_count() else None
