"""The communication that the algorithms need from a process grid. `tcsolve.mpi.grid` implements it."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array, T
from tcsolve.device import Device, to_host

Scope = Literal["all", "row", "column"]  # every rank, or this rank's row or column of the grid
Message = tuple[int, Array]  # a rank, and the array that is sent to it or received from it


class Exchange(NamedTuple):
    """One round of communication: point-to-point messages, then broadcasts, then sums."""

    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()
    shared: Sequence[Message] = ()  # broadcast within `scope`, each from the given member
    summed: Sequence[Array] = ()  # summed over `scope`, in place
    scope: Scope = "all"
    flag: bool = False  # if any rank sets it, `Comm.any_flagged` is true on all afterwards


class Transfer(NamedTuple):
    """A point-to-point message of `Comm.relay`."""

    peer: int
    array: Array
    is_send: bool


RelayStep = Transfer | Callable[[], object]


class Comm:
    """Communication in a process grid. This base class is the 1 × 1 grid, which needs no MPI.

    Every rank of the whole grid makes every call, in the same order, so that a failure on one rank
    can reach the others. A rank whose row or column takes no part passes no arrays.
    """

    rank = 0
    size = 1
    transport: str | None = None
    ranks_per_device = 1  # how many ranks share the memory of this rank's device
    origin = 0  # the value of `calls` when this grid's matrix was made, which identifies the matrix

    @property
    def calls(self) -> int:
        """The number of collective calls so far. It is equal on all ranks, so it can identify an object."""
        return 0

    @property
    def any_flagged(self) -> bool:
        """Whether any rank has set `flag` in the exchange that has just completed."""
        return False

    def post(self, exchange: Exchange) -> None:
        """Start an exchange. The previous one must have completed."""

    def poll(self) -> bool:
        """Make progress on the posted exchange, and return whether it has completed."""
        return True

    def wait(self) -> None:
        """Complete the posted exchange."""

    def exchange(self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()) -> None:
        """Send and receive messages, and wait for them."""
        self.post(Exchange(sends, receives))
        self.wait()

    def relay(self, steps: Sequence[RelayStep]) -> None:
        """Run local computations and transfers in order, with no collective operation between them.

        The transfers of all ranks must fit into one global order, since a send may block until received.
        """
        raise NotImplementedError

    def bcast_arrays(self, arrays: Sequence[Array], root: int, scope: Scope) -> None:
        """Overwrite `arrays` with those of member `root` of `scope`."""
        self.post(Exchange(shared=[(root, array) for array in arrays], scope=scope))
        self.wait()

    def allreduce_sum(self, arrays: Sequence[Array], scope: Scope) -> None:
        """Replace `arrays` by their sums over `scope`, with the same bits on each rank."""

    def allreduce_max(self, sizes: Array) -> Array:
        """Return the entrywise maximum over all ranks of a nonnegative host vector. NaN propagates."""
        return sizes

    def allgather(self, value: T) -> list[T]:
        """Return every rank's `value`, which has to be small and on the host."""
        return [value]

    def bcast(self, value: T) -> T:
        """Return rank 0's `value`, of any size.

        Broadcast every value that decides a branch, or ranks that round differently could diverge.
        """
        return value

    def guard(self) -> AbstractContextManager[Any]:
        """Return a context in which an exception on one rank is raised on all."""
        return nullcontext()

    def choose_gpu(self) -> int | None:
        """Bind this rank to its GPU and return its index. None stands for the current GPU."""
        return None

    def has_same_ranks(self, other: "Comm") -> bool:
        """Whether both are grids of one communicator, or of one process."""
        return self.size == other.size == 1

    def on(self, device: Device, is_new: bool = False) -> "Comm":
        """Return the same grid for arrays on `device`. With `is_new` it gets the `origin` of a new matrix."""
        return self


SOLO = Comm()  # the grid of every matrix that is not distributed


def require_agreement(comm: Comm, **arguments: Any) -> None:
    """Raise on every rank unless all were given the same arguments. Arrays are compared by checksum."""
    if comm.size == 1:
        return
    first, *others = comm.allgather({name: _summary(value) for name, value in arguments.items()})
    for rank, theirs in enumerate(others, 1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name)} and rank {rank} has "
                    f"{theirs.get(name)}; every rank has to pass the same"
                )


def _summary(value: Any) -> str:
    if not hasattr(value, "strides") or isinstance(value, np.generic):
        return repr(value)
    checksum = zlib.crc32(np.ascontiguousarray(to_host(value)).reshape(-1).view(np.uint8).data)
    return f"a {value.dtype} array of shape {value.shape} with checksum {checksum:08x}"
