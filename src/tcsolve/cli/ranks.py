"""The processes that run one command: a single one, or the ranks of an MPI job."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from tcsolve.arrays import T
from tcsolve.mpi.geometry import row_grid
from tcsolve.mpi.guard.call import collective, share
from tcsolve.mpi.runtime import abort, launched, load_mpi, require_whole_world


class Ranks:
    """Without `comm`, one process that never starts MPI.

    Every method is a guarded call of `tcsolve.mpi`, for which the ranks wait asleep. Their own work lies
    between those calls, where an interrupt is raised at once.
    """

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self.is_root = self.rank == 0

    @classmethod
    def world(cls) -> Self:
        try:
            with warnings.catch_warnings():  # mpi4py's guess at what the next line knows
                warnings.filterwarnings("ignore", "suspicious MPI execution environment")
                require_whole_world()
            with collective(load_mpi().COMM_WORLD):  # from now on, the ranks hear of each other's exits
                return cls(load_mpi().COMM_WORLD)
        except (KeyboardInterrupt, SystemExit):
            abort("was interrupted while MPI started")

    @classmethod
    def as_launched(cls, mpi: bool) -> Self:
        """All ranks under mpiexec or srun, unless `mpi` is False, and otherwise this process alone."""
        _, size = launched()
        return cls.world() if mpi and size > 1 else cls()

    def bind_gpu(self) -> None:
        """Make this rank's own GPU the current one, which "cuda" means and the solver picks by itself."""
        if self.comm is not None:
            with collective(self.comm, sleep=True) as comms:
                row_grid(comms).choose_gpu()

    def allgather(self, value: T) -> list[T]:
        """The value of every rank, on every rank."""
        if self.comm is None:
            return [value]
        with collective(self.comm, sleep=True) as comms:
            return row_grid(comms).allgather(value)

    def map(self, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        """As the built-in, but the ranks take turns, and each gets all the results."""
        with self.together():
            mine = list(map(function, *(values[self.rank :: self.size] for values in arguments)))
        shares = self.allgather(mine)
        return [shares[i % self.size][i // self.size] for i in range(len(arguments[0]))]

    def from_root(self, step: Callable[[], T]) -> T:
        """Run `step` on rank 0; return its result, or raise its exception, on every rank."""
        if self.comm is None:
            return step()
        result: Any = None
        with self.together():
            if self.is_root:
                result = step()
        with collective(self.comm) as comms:
            shared: T = row_grid(comms).bcast(result)
        return shared

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when all ranks do, and with an exception if any rank has one."""
        try:
            yield
            self.allgather(None)
        except BaseException as error:
            if self.size > 1:
                share(self.comm, error)
            raise

    @contextlib.contextmanager
    def one_voice(self) -> Iterator[None]:
        """Leave it to rank 0 to tell of a failure and to set the exit status.

        Launchers end the job when any rank exits with an error, which could cut rank 0 short.
        """
        try:
            with self.together():
                yield
        except Exception:
            if self.is_root:
                raise
