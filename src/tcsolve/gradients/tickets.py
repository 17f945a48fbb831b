"""Where factors wait for their derivatives. A framework carries only a ticket, which is a small array.

Factors live as long as their ticket does. A compiled program never says when it drops one, so there they
are kept for a number of uses. They are only a saving: if they have gone, the matrix is factored again.
"""

import os
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from tcsolve.arrays import Array
from tcsolve.gradients.factors import KeptSystems

SHAPE, DTYPE = (4,), np.dtype(np.int32)  # 128 random bits, in a type that JAX has without x64
MOST_WAITING = 1024  # sets of factors whose uses may never come
_SHARE_OF_MEMORY = 0.25  # that those may take, of what would be free without them
_UNCHECKED = 2**27  # bytes that they may take without a look at the free memory


@dataclass
class Slot:
    factors: KeptSystems | None = None
    uses: int = 0  # that are still expected
    nbytes: int = 0


_owned: dict[bytes, Slot] = {}
_counted: dict[bytes, Slot] = {}  # the oldest first
_lock = threading.Lock()


def issue() -> Array:
    return np.frombuffer(os.urandom(SHAPE[0] * DTYPE.itemsize), DTYPE).copy()


def find_owned(ticket: Array) -> Slot:
    """Return the ticket's slot. If that has gone with its owner, the new one is not kept."""
    return _owned.get(ticket.tobytes()) or Slot()


def find(ticket: Array) -> Slot:
    """Return the ticket's slot. If that has gone, the new one lasts until room is next made."""
    key = ticket.tobytes()
    with _lock:
        return _owned.get(key) or _counted.setdefault(key, Slot())


def keep_with(owner: object, ticket: Array, factors: KeptSystems | None = None) -> None:
    """Give the ticket a slot for as long as `owner` lives."""
    key = ticket.tobytes()
    _owned[key] = Slot(factors)
    weakref.finalize(owner, _owned.pop, key)


def keep_for(uses: int, ticket: Array, factors: KeptSystems) -> None:
    """Give the ticket a slot until room is made after so many uses, or sooner if memory is short."""
    with _lock:
        _counted[ticket.tobytes()] = Slot(factors, uses, factors.nbytes)


def make_room() -> None:
    """Before a factorization, drop the factors that have had their uses, and the oldest if too many wait."""
    with _lock:
        for key in [key for key, slot in _counted.items() if slot.uses <= 0]:
            del _counted[key]
        held = sum(slot.nbytes for slot in _counted.values())
        allowed: float = _UNCHECKED
        if held > allowed:
            homes = {slot.factors.home for slot in _counted.values() if slot.factors}
            allowed = _SHARE_OF_MEMORY * (held + min(home.free_bytes() for home in homes))
        while held > allowed or len(_counted) >= MOST_WAITING:
            held -= _counted.pop(next(iter(_counted))).nbytes
