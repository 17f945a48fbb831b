"""The context of a collective call, in which an exception on one rank is raised on all."""

import math
from collections.abc import Callable
from types import TracebackType

from tcsolve.mpi import signals
from tcsolve.mpi.communicators import Communicators, PeerFailed
from tcsolve.mpi.failures import Failure, mark_as_shared
from tcsolve.mpi.runtime import abort


class Guard:
    """`find` returns the private communicators. It may be collective, since interrupts are held by then.

    The call begins once all ranks have come, for which this one waits `patience` seconds, `asleep` or not.
    Only the outermost guard of a call does anything.
    """

    _comms: Communicators | None = None  # those of the call that this guard has begun
    _told = False  # whether every rank is raising an interrupt

    def __init__(self, find: Callable[[], Communicators], patience: float = math.inf, asleep: bool = False):
        self._find, self._patience, self._asleep = find, patience, asleep

    def __enter__(self) -> Communicators:
        self._outer = signals.hold()
        try:
            comms = self._find()
            if comms.world.size > 1:
                self._begin(comms)
        except BaseException:
            self._release()
            raise
        if self._comms is None:
            self._release()
        return comms

    def _begin(self, comms: Communicators) -> None:
        with comms.roll.lock:
            if not comms.roll.in_call:
                if (cause := comms.roll.call(self._patience, self._asleep)) is not None:
                    raise signals.take() or cause
                comms.roll.lock.acquire()  # a second time, until the call ends
                comms.roll.in_call = True
                self._comms = comms

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if (comms := self._comms) is None:
            return
        try:
            if (shared := self._conclude(comms, error)) is not error and shared is not None:
                raise shared from (None if isinstance(error, PeerFailed | signals.Interrupted) else error)
        finally:
            shared = None  # its traceback holds this frame, and the cycle would hold the factors
            comms.roll.in_call = False
            comms.roll.lock.release()
            self._release()

    def _conclude(self, comms: Communicators, error: BaseException | None) -> BaseException | None:
        """Return what to raise here."""
        try:
            if error is None:
                comms.vote()
                return None
            comms.fail(error)
        except PeerFailed:
            pass
        except signals.Interrupted as interrupted:
            comms.fail(interrupted)
        except Exception as second:
            abort(f"failed in an exchange: {second!r}")
        for transport in comms.transports.values():
            transport.settle()
        own = None if isinstance(error, PeerFailed | signals.Interrupted) else error
        return mark_as_shared(self._share(comms, own))

    def _share(self, comms: Communicators, error: BaseException | None) -> BaseException:
        """Choose an interrupt before an error, and the lowest rank's unless all have failed alike."""
        interrupt = signals.take()
        own = interrupt or error
        mine = None if own is None else Failure.of(own, interrupt is not None)
        every: list[Failure | None] = comms.world.allgather(mine)
        failed = [(rank, failure) for rank, failure in enumerate(every) if failure]
        rank, failure = max(failed, key=lambda pair: pair[1].interrupt)
        self._told = failure.interrupt
        if own is not None and mine is not None and (mine.interrupt or len(set(every)) == 1):
            return own
        return failure.rebuilt(rank)

    def _release(self) -> None:
        """Raise what came too late for the last vote, and leave word of it for the other ranks."""
        if (late := signals.release(self._outer)) is None:
            return
        if self._comms is not None and not self._told:
            outer = signals.hold()
            try:
                with self._comms.roll.lock:
                    self._comms.roll.excuse(late)
            finally:
                late = signals.release(outer) or late
        try:
            raise late
        finally:
            late = None
