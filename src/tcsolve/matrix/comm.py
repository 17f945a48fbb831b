"""What the algorithms ask of a grid of processes."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array, T
from tcsolve.device import Device, to_host

Scope = Literal["all", "row", "column"]  # every rank, or this rank's row or column of the grid
Message = tuple[int, Array]  # a rank, and what goes to it or comes from it


class Exchange(NamedTuple):
    """Messages between pairs of ranks; then broadcasts, each from a member of `scope`; then sums over it."""

    sends: Sequence[Message] = ()
    receives: Sequence[Message] = ()
    shared: Sequence[Message] = ()
    summed: Sequence[Array] = ()
    scope: Scope = "all"
    objects: bool = False  # a flag that every rank gets to see, as `has_objection`


class Hop(NamedTuple):
    """A message of a relay."""

    peer: int
    array: Array
    is_leaving: bool


Leg = Hop | Callable[[], object]


class Comm:
    """Communication in a grid of processes. This base class is the grid of one.

    Every rank of the whole grid makes every call, in the same order, so that a failure on one rank
    can reach the others. A rank whose row or column takes no part passes no arrays.
    """

    rank = 0
    size = 1
    transport: str | None = None
    sharers = 1  # how many ranks draw on the memory of this rank's device
    origin = 0  # which of the `calls` made the matrix that is on this grid

    @property
    def calls(self) -> int:
        """How many collective calls the ranks have begun together. It names what the present one makes."""
        return 0

    @property
    def has_objection(self) -> bool:
        """Whether any rank objected in the exchange that has just ended."""
        return False

    def post(self, exchange: Exchange) -> None:
        """Start an exchange. The one before it has to have ended."""

    def poll(self) -> bool:
        """Let what was posted advance, and return whether it has ended."""
        return True

    def wait(self) -> None:
        """Finish what was posted."""

    def exchange(self, sends: Sequence[Message] = (), receives: Sequence[Message] = ()) -> None:
        """Send and receive messages, and wait for them."""
        self.post(Exchange(sends, receives))
        self.wait()

    def relay(self, legs: Sequence[Leg]) -> None:
        """Do pieces of work and pass messages, one after another, with no collective call between them.

        The ranks' messages have to fit into one order, since a send may wait until it is received.
        """
        raise NotImplementedError

    def bcast_arrays(self, arrays: Sequence[Array], root: int, scope: Scope) -> None:
        """Overwrite `arrays` with those of member `root` of `scope`."""
        self.post(Exchange(shared=[(root, array) for array in arrays], scope=scope))
        self.wait()

    def allreduce_sum(self, arrays: Sequence[Array], scope: Scope) -> None:
        """Replace `arrays` by their sums over `scope`, with the same bits on each rank."""

    def allreduce_max(self, sizes: Array) -> Array:
        """Return the largest over all ranks of each entry of a host vector of sizes. NaN wins."""
        return sizes

    def allgather(self, value: T) -> list[T]:
        """Return every rank's `value`, which is small and on the host."""
        return [value]

    def bcast(self, value: T) -> T:
        """Return rank 0's `value`, of any size. What steers a loop goes through here, or ranks could part."""
        return value

    def guard(self) -> AbstractContextManager[Any]:
        """Return a context in which an exception on one rank is raised on all."""
        return nullcontext()

    def choose_gpu(self) -> int | None:
        """Bind this rank to its GPU and return that one's index, or None for the current one."""
        return None

    def has_same_ranks(self, other: "Comm") -> bool:
        """Whether both are grids of one communicator, or of one process."""
        return self.size == other.size == 1

    def on(self, device: Device, is_new: bool = False) -> "Comm":
        """Return the same grid, carrying the arrays of `device`; for a new matrix, with a new `origin`."""
        return self


SOLO = Comm()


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
