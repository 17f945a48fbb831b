"""When the private communicators are made and freed.

They live as long as the user's communicator or any matrix or solver on it. Ranks drop those at different
moments, so each takes its leave in the roll call, and frees its copies once all have. That happens
when the next copies are made: a finalizer would swallow an interrupt, and could run on any thread.
"""

import functools
import itertools
import threading
import uuid
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tcsolve.mpi import signals, waiting
from tcsolve.mpi.communicators import Communicators
from tcsolve.mpi.rollcall import RollCall
from tcsolve.mpi.runtime import abort, load_mpi, require_whole_world


@dataclass(eq=False)
class _Lease:
    """The attribute of the user's communicator, which MPI drops when that is freed."""

    comm: Any
    comms: Communicators


@dataclass
class _Entry:
    comms: weakref.ref[Communicators]
    lease: weakref.ref[_Lease]
    owned: list[Any]


_entries: dict[RollCall, _Entry] = {}
_twins: dict[frozenset[int], dict[str, RollCall]] = {}
_connected: dict[str, tuple[weakref.ref[Communicators], int, dict[Any, Any]]] = {}  # size and transports
_sweeping = threading.Lock()


def roll_calls() -> list[RollCall]:
    """Return the roll calls of all private communicators that have not been freed."""
    return list(_entries)


def open_communicators(comm: Any) -> Communicators:
    """Return the private copies of `comm`, which the first call makes. Interrupts have to be held."""
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
    if comm != mpi.COMM_SELF:
        require_whole_world()
    lease: _Lease = comm.Get_attr(_lease_key()) or _open(comm)
    return lease.comms


def _open(comm: Any) -> _Lease:
    if not waiting.wait([comm.Ibarrier()], lambda: signals.waited() > waiting.PATIENCE):
        abort("was interrupted, and some rank has not come to the first call on a communicator")
    _sweep()
    world = comm.Dup()
    _close_forgotten(world)
    twins = _twins.setdefault(_members(world), {})
    roll = RollCall(world, world.bcast(uuid.uuid4().hex), twins)
    comms = Communicators(world, roll)
    lease = _Lease(load_mpi().Intracomm(comm), comms)
    twins[roll.name] = roll
    _entries[roll] = _Entry(weakref.ref(comms), weakref.ref(lease), comms.owned)
    comm.Set_attr(_lease_key(), lease)
    return lease


def _members(comm: Any) -> frozenset[int]:
    """Return the ranks of `comm` as the whole job numbers them."""
    group, world = comm.Get_group(), load_mpi().COMM_WORLD.Get_group()
    members = frozenset(group.Translate_ranks(None, world))
    group.Free()
    world.Free()
    return members


def _sweep() -> None:
    with _sweeping:
        for roll, entry in list(_entries.items()):
            if entry.comms() is None and roll.part():
                del _entries[roll], roll.twins[roll.name]
                for comm in entry.owned:
                    comm.Free()
        for members in [members for members, twins in _twins.items() if not twins]:
            del _twins[members]


def close_with_communicator(comms: Communicators) -> None:
    """Have the transports closed when the communicator is freed, or else once no rank uses them."""
    _connected[comms.roll.name] = weakref.ref(comms), comms.world.size, comms.transports
    lease = _entries[comms.roll].lease()
    if lease is not None and lease.comm.Get_attr(_closing_key()) is None:
        lease.comm.Set_attr(_closing_key(), lease)


def _close(comm: Any, key: int, lease: _Lease) -> None:
    """The user's communicator is being freed, which is the last moment that is surely collective."""
    outer = signals.hold()
    comms = lease.comms
    try:
        have_met = not comms.mpi.Is_finalized() and comms.roll.call(waiting.PATIENCE) is None
        if have_met and not any(comms.world.allgather(comms.in_use)):
            _disconnect(comms.roll.name)
    finally:
        if signals.release(outer) is not None:  # MPI would swallow the exception
            abort("was interrupted while a communicator was freed")


def _close_forgotten(world: Any) -> None:
    """Close the transports whose ranks are all in `world`, and have all dropped them. This is collective."""
    dropped = {name: size for name, (comms, size, _) in list(_connected.items()) if comms() is None}
    counts = Counter(itertools.chain(*world.allgather(list(dropped))))
    for name in sorted(dropped):
        if counts[name] == dropped[name]:
            _disconnect(name)


def _disconnect(name: str) -> None:
    transports = _connected.pop(name)[2] if name in _connected else {}
    while transports:
        transports.popitem()[1].close()


@functools.cache
def _lease_key() -> int:
    return int(load_mpi().Comm.Create_keyval())  # no callback, in which an interrupt would be lost


@functools.cache
def _closing_key() -> int:
    return int(load_mpi().Comm.Create_keyval(delete_fn=_close))
