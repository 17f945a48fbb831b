"""The rendezvous that opens every collective call, so that a call begins on all ranks or on none.

A round is an Ibarrier, an Iallreduce of an "abandoned" flag and, if that is set, an Iallgather of the
reasons. A rank that abandons a round starts all three without waiting, and they complete whenever that
rank next enters MPI. It may abandon a round while it waits in the barrier, but no later.
"""

import pickle
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from tcsolve.mpi.guard import signals
from tcsolve.mpi.guard.failures import Failure
from tcsolve.mpi.guard.waiting import wait
from tcsolve.mpi.runtime import load_mpi

_REASON_BYTES = 1024  # fixed, since a rank that abandons a round cannot wait to agree on a size
_SHORT_MESSAGE = 100  # characters, which leave room for the exception's classes


class _Reason(NamedTuple):
    """Why a rank has abandoned a round. The defaults stand for a rank that is present or has timed out."""

    interrupt: Failure | None = None
    has_left: bool = False  # it will make no further call

    def packed(self) -> bytes:
        """Return a pickle of the fixed size, if necessary with a shorter message and then a base class."""
        data = pickle.dumps(tuple(self))
        if len(data) > _REASON_BYTES and (failure := self.interrupt):
            cut = failure._replace(message=failure.message[:_SHORT_MESSAGE])
            shorter = failure._replace(classes=failure.classes[1:]) if cut == failure else cut
            return self._replace(interrupt=shorter).packed()
        return data.ljust(_REASON_BYTES, b"\0")


class Rendezvous:
    def __init__(self, comm: Any) -> None:
        self._mpi, self._comm = load_mpi(), comm
        self.lock = threading.RLock()  # held during a call
        self.calls = 0  # how many calls all ranks have begun
        self.in_call = False
        self.exits_alone = False  # whether a SystemExit, on this rank alone, has ended the last call
        self._lost_rank: int | None = None  # a rank that has left while others remain
        self._leaving_is_known = False  # whether the last round told every rank that one has left
        self._pending: list[Any] = []  # the requests of a round that this rank has abandoned
        # The buffers are kept here, since mpi4py does not keep those of every nonblocking collective alive.
        self._abandoned = np.zeros(1, np.int32)
        self._reasons = bytearray()

    def join(self, timeout: float, sleep: bool) -> BaseException | None:
        """Wait for all ranks. Return None if the call can begin, and otherwise the exception to raise."""
        cause: BaseException | None = None
        deadline = time.monotonic() + timeout

        def give_up() -> bool:
            return time.monotonic() > deadline or signals.seconds_held() > signals.GRACE_SECONDS

        if not wait(self._pending, give_up, sleep):
            return TimeoutError()
        self._test_pending()
        while self._lost_rank is None:
            barrier = self._comm.Ibarrier()
            if not wait([barrier], give_up, sleep):
                self._abandon(barrier, signals.held())
                return cause or TimeoutError()
            wait([self._reduce_flag(abandoned=False)])
            if not self._abandoned[0]:
                self.calls += 1
                self.exits_alone = self._leaving_is_known = False
                return None
            wait([self._gather_reasons(_Reason())])
            # An interrupted rank may have handled its interrupt and be about to join, so try again briefly.
            if cause := self._read_reasons() or cause:
                deadline = min(deadline, time.monotonic() + signals.GRACE_SECONDS)
        return RuntimeError(
            f"rank {self._lost_rank} will not make this call: it has exited, or has freed the communicator "
            "and dropped its matrices"
        )

    def announce_interrupt(self, interrupt: BaseException) -> None:
        """Tell the ranks that make the next call that `interrupt` was raised on this rank alone."""
        if self._test_pending() and self._lost_rank is None:
            self._abandon(self._comm.Ibarrier(), interrupt)

    def leave(self) -> bool:
        """Announce that this rank will make no further call. Return whether all know, without waiting."""
        while self._test_pending():
            if self._leaving_is_known:
                return True
            self._abandon(self._comm.Ibarrier(), has_left=True)
        return False

    def _abandon(self, barrier: Any, interrupt: BaseException | None = None, has_left: bool = False) -> None:
        failure = None
        if interrupt is not None:
            failure = Failure.of(interrupt, interrupt=True)
            self.exits_alone = isinstance(interrupt, SystemExit)
        reason = _Reason(failure, has_left)
        self._pending = [barrier, self._reduce_flag(abandoned=True), self._gather_reasons(reason)]

    def _reduce_flag(self, abandoned: bool) -> Any:
        self._abandoned[0] = abandoned
        return self._comm.Iallreduce(self._mpi.IN_PLACE, self._abandoned, self._mpi.MAX)

    def _gather_reasons(self, own: _Reason) -> Any:
        self._reasons = bytearray(own.packed() * self._comm.size)
        return self._comm.Iallgather(self._mpi.IN_PLACE, self._reasons)

    def _test_pending(self) -> bool:
        """Return whether the abandoned round, if there is one, has completed."""
        if self._pending and self._mpi.Request.Testall(self._pending):
            self._pending = []
            self._read_reasons()
        return not self._pending

    def _read_reasons(self) -> BaseException | None:
        """Record which ranks have left, and return the interrupt of the lowest rank that has one."""
        data, self._reasons = memoryview(self._reasons), bytearray()
        reasons = [_Reason(*pickle.loads(data[start:])) for start in range(0, len(data), _REASON_BYTES)]
        left = [rank for rank, reason in enumerate(reasons) if reason.has_left]
        self._leaving_is_known = bool(left)
        if 0 < len(left) < len(reasons):  # if all ranks have left, the user's exit handlers may still solve
            self._lost_rank = left[0]
        for rank, reason in enumerate(reasons):
            if reason.interrupt is not None:
                return reason.interrupt.as_exception(rank)
        return None
