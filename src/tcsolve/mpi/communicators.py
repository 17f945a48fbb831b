"""Private copies of a user's communicator, and the votes that keep a job from hanging.

Before every exchange, with its buffers already allocated, all ranks vote on whether they are well. A
rank that raises anywhere else votes "failed" from its guard, where the others meet it at their next
vote. So no exchange ever starts that some rank would not finish.
"""

import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tcsolve.matrix.comm import Scope
from tcsolve.mpi import signals, waiting
from tcsolve.mpi.rollcall import RollCall
from tcsolve.mpi.runtime import abort, load_mpi, locate_on_node

Stages = Iterator[list[Any]]  # each stage starts when the requests of the one before it have completed
_PATIENCE = 120.0  # seconds that a rank whose MPI, NCCL or GPU has failed waits for the others
WELL, OBJECTS, _AT_WORK, _FAILED = range(4)  # a vote takes the largest


class PeerFailed(BaseException):
    """Unwinds a healthy rank to its guard."""


class _Ticket:
    """Held by every grid on some communicators. Dropping it runs no code that could lose an interrupt."""


class Communicators:
    def __init__(self, world: Any, roll: RollCall) -> None:
        self.mpi = load_mpi()
        self.world, self.roll = world, roll
        self.owned = [world]  # every communicator that has to be freed
        self.local_rank, self.ranks_on_node = locate_on_node(world)
        self.transports: dict[Any, Any] = {}
        self._lines = {  # this rank's row and column in each grid
            (1, world.size): (world, self.mpi.COMM_SELF),
            (world.size, 1): (self.mpi.COMM_SELF, world),
        }
        self._stages: Stages = iter(())
        self._requests: list[Any] = []
        self._ballot = np.zeros(1, np.int32)
        self._ticket = weakref.ref(_Ticket())

    def issue_ticket(self) -> object:
        """Return what keeps these communicators `in_use` for as long as it is held."""
        ticket = self._ticket() or _Ticket()
        self._ticket = weakref.ref(ticket)
        return ticket

    @property
    def in_use(self) -> bool:
        return self._ticket() is not None

    def split(self, grid: tuple[int, int]) -> dict[Scope, Any]:
        """Return the communicators of a P × Q grid. The first call for a grid is collective."""
        if grid not in self._lines:
            self.vote()
            p, q = divmod(self.world.rank, grid[1])
            self._lines[grid] = self.world.Split(p, q), self.world.Split(q, p)
            self.owned += self._lines[grid]
        row, column = self._lines[grid]
        return {"all": self.world, "row": row, "column": column}

    def start(self, stages: Stages, state: int = WELL) -> None:
        """Vote without waiting for the result; `stages` follow if no rank has failed."""
        if state != _FAILED:
            signals.check()
        self._ballot = ballot = np.array([state], np.int32)

        def after_the_vote() -> Stages:
            if ballot[0] == _FAILED:
                raise PeerFailed
            yield from stages

        self._requests = [self.world.Iallreduce(self.mpi.IN_PLACE, ballot, self.mpi.MAX)]
        self._stages = after_the_vote()

    @property
    def has_objection(self) -> bool:
        return bool(self._ballot[0] == OBJECTS)

    def advance(self, wait: bool) -> bool:
        """Carry on with what was started, if need be waiting. Return whether it has ended."""
        while self._requests:
            if wait:
                waiting.wait(self._requests)
            elif not self.mpi.Request.Testall(self._requests):
                return False
            self._requests = []  # in case the next stage raises
            self._requests = next(filter(None, self._stages), [])
        return True

    def vote(self) -> None:
        self.start(iter(()))
        self.advance(wait=True)

    def look_up(self) -> None:
        """Hear of failures without waiting, between pieces of work whose number differs between ranks.

        Every rank calls `rejoin` after its last piece.
        """
        signals.check()
        self.advance(wait=False)
        if not self._requests:
            self.start(iter(()), _AT_WORK)

    def rejoin(self) -> None:
        self.advance(wait=True)
        self.vote()
        while self._ballot[0] == _AT_WORK:
            self.vote()

    def fail(self, error: BaseException) -> None:
        """Bring every other rank to its guard, unless a vote has done so."""
        if isinstance(error, PeerFailed) and self._ballot[0] == _FAILED:
            return
        with suppress(PeerFailed):
            self._finish_after(error)
            self.start(iter(()), _FAILED)
            self._finish_after(error)

    def _finish_after(self, error: BaseException) -> None:
        """Finish what was started. If MPI, NCCL or the GPU itself has failed, the other ranks may be stuck
        in an exchange with this one, and then ending the job is all that is left."""
        deadline = time.monotonic() + _PATIENCE
        broken = type(error.__cause__ or error).__module__.startswith(("cupy_backends", "mpi4py"))
        while self._requests:
            self.advance(wait=not broken)
            if self._requests and time.monotonic() > deadline:
                abort(f"failed: {error!r}")
