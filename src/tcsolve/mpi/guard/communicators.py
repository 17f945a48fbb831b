"""Private duplicates of a user's communicator, which keep tcsolve's messages apart from the user's.

They live as long as the user's communicator or any matrix or solver on it. Freeing them is collective, but
the ranks drop those objects at different moments. So unused duplicates are freed when the next ones are
made. A finalizer cannot do it, since it would swallow an interrupt and could run on any thread.
"""

import functools
import itertools
import threading
import uuid
import weakref
from collections import Counter
from typing import Any

from tcsolve.matrix.comm import Scope
from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.guard.rendezvous import Rendezvous
from tcsolve.mpi.guard.votes import Votes
from tcsolve.mpi.runtime import abort, load_mpi, locate_on_node, require_whole_world

# What outlives a `Communicators` until it can be freed. A dead weak reference marks it as unused.
_unfreed: dict[Rendezvous, tuple["weakref.ref[Communicators]", list[Any]]] = {}  # MPI's communicators
_unclosed: dict[str, tuple["weakref.ref[Communicators]", int, dict[Any, Any]]] = {}  # size and transports
_freeing = threading.Lock()


class Communicators:
    """The duplicate `world`, its rows and columns in each process grid, and the state of its guard."""

    def __init__(self, world: Any) -> None:
        self.world, self.rendezvous, self.votes = world, Rendezvous(world), Votes(world)
        self.local_rank, self.ranks_on_node = locate_on_node(world)
        self.transports: dict[Any, Any] = {}
        self._name: str = world.bcast(uuid.uuid4().hex)  # the same on every rank
        alone = load_mpi().COMM_SELF
        self._row_and_column = {(1, world.size): (world, alone), (world.size, 1): (alone, world)}
        self._owned = [world]
        _unfreed[self.rendezvous] = weakref.ref(self), self._owned

    def split(self, grid: tuple[int, int]) -> dict[Scope, Any]:
        """Return the communicators of a P × Q grid. The first call for a grid is collective."""
        if grid not in self._row_and_column:
            self.votes.vote()
            p, q = divmod(self.world.rank, grid[1])
            self._row_and_column[grid] = self.world.Split(p, q), self.world.Split(q, p)
            self._owned += self._row_and_column[grid]
        row, column = self._row_and_column[grid]
        return {"all": self.world, "row": row, "column": column}

    def close_transports_when_unused(self) -> None:
        _unclosed[self._name] = weakref.ref(self), self.world.size, self.transports


def open_communicators(comm: Any) -> Communicators:
    """Return the duplicates of `comm`, which the first call makes. The caller has to hold interrupts."""
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
    if comm != mpi.COMM_SELF:
        require_whole_world()
    comms: Communicators = comm.Get_attr(_attribute_key()) or _duplicate(comm)
    return comms


def open_rendezvous() -> list[Rendezvous]:
    """Return the rendezvous of every duplicate that has not been freed."""
    return list(_unfreed)


def _duplicate(comm: Any) -> Communicators:
    # Dup cannot be interrupted, so it starts only when every rank has arrived.
    if not waiting.wait([comm.Ibarrier()], lambda: signals.seconds_held() > waiting.ABORT_SECONDS):
        abort("was interrupted, and some rank has not come to the first call on a communicator")
    _free_unused()
    world = comm.Dup()
    _close_unused_transports(world)
    comms = Communicators(world)
    comm.Set_attr(_attribute_key(), comms)  # MPI drops this reference when the user frees `comm`
    return comms


def _free_unused() -> None:
    with _freeing:
        for rendezvous, (user, owned) in list(_unfreed.items()):
            if user() is None and rendezvous.leave():
                del _unfreed[rendezvous]
                for comm in owned:
                    comm.Free()


def _close_unused_transports(world: Any) -> None:
    """Close each transport whose ranks are all in `world` and have all dropped it, since closing blocks."""
    unused = {name: size for name, (user, size, _) in list(_unclosed.items()) if user() is None}
    counts = Counter(itertools.chain(*world.allgather(list(unused))))
    for name in sorted(unused):
        if counts[name] == unused[name]:
            *_, transports = _unclosed.pop(name)
            for transport in transports.values():
                transport.close()


@functools.cache
def _attribute_key() -> int:
    return int(load_mpi().Comm.Create_keyval())  # without a callback, in which an interrupt would be lost
