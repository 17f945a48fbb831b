"""The context of a collective call, in which an exception on one rank is raised on all."""

import math
from collections.abc import Callable
from types import TracebackType
from typing import Any

from tcsolve.mpi.guard import shutdown, signals
from tcsolve.mpi.guard.communicators import Communicators, open_communicators
from tcsolve.mpi.guard.failures import Failure, is_shared, mark_as_shared
from tcsolve.mpi.guard.votes import PeerFailed
from tcsolve.mpi.runtime import abort

_INTERRUPT_SECONDS = 10.0  # time for the other interrupted ranks to return from a long matrix product
_INTERNAL = PeerFailed, signals.Interrupted  # these only unwind the stack, and never reach the user


class Guard:
    """The context manager. A guard inside another one does nothing.

    `find` returns the private communicators. It runs with interrupts held, so it may be collective.
    `timeout` and `sleep` apply to the wait for the other ranks, as in `Rendezvous.join`.
    """

    _comms: Communicators | None = None  # set if this guard has begun the call
    _interrupt_is_shared = False

    def __init__(self, find: Callable[[], Communicators], timeout: float = math.inf, sleep: bool = False):
        self._find, self._timeout, self._sleep = find, timeout, sleep

    def __enter__(self) -> Communicators:
        self._outer = signals.hold()
        try:
            comms = self._find()
            if comms.world.size > 1:
                self._begin(comms)
        except BaseException:
            self._release_signals()
            raise
        if self._comms is None:
            self._release_signals()
        return comms

    def _begin(self, comms: Communicators) -> None:
        rendezvous = comms.rendezvous
        with rendezvous.lock:
            if not rendezvous.in_call:
                if (cause := rendezvous.join(self._timeout, self._sleep)) is not None:
                    raise signals.take() or cause
                rendezvous.lock.acquire()  # a second time, until the call ends
                rendezvous.in_call = True
                self._comms = comms

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if (comms := self._comms) is None:
            return
        try:
            if (shared := self._final_vote(comms, error)) is not error and shared is not None:
                raise shared from (None if isinstance(error, _INTERNAL) else error)
        finally:
            shared = None  # its traceback refers to this frame, and that cycle would keep the factors alive
            comms.rendezvous.in_call = False
            comms.rendezvous.lock.release()
            self._release_signals()

    def _final_vote(self, comms: Communicators, error: BaseException | None) -> BaseException | None:
        """Return the exception that this rank has to raise, or None if the call succeeded on every rank."""
        try:
            if error is None:
                comms.votes.vote()
                return None
            comms.votes.report_failure(error)
        except PeerFailed:
            pass
        except signals.Interrupted as interrupted:
            comms.votes.report_failure(interrupted)
        except Exception as second:
            abort(f"failed in an exchange: {second!r}")
        for transport in comms.transports.values():
            transport.agree_on_failure()
        return mark_as_shared(self._choose_exception(comms, None if isinstance(error, _INTERNAL) else error))

    def _choose_exception(self, comms: Communicators, error: BaseException | None) -> BaseException:
        """Prefer an interrupt to an error, and then the lowest rank.

        A rank keeps its own exception, with its traceback, if that is an interrupt or all ranks have it.
        """
        interrupt = signals.take()
        own = interrupt or error
        own_failure = None if own is None else Failure.of(own, interrupt is not None)
        failures: list[Failure | None] = comms.world.allgather(own_failure)
        failed = [(rank, failure) for rank, failure in enumerate(failures) if failure]
        rank, failure = max(failed, key=lambda pair: pair[1].interrupt)
        self._interrupt_is_shared = failure.interrupt
        if own is not None and own_failure is not None and (own_failure.interrupt or len(set(failures)) == 1):
            return own
        return failure.as_exception(rank)

    def _release_signals(self) -> None:
        """Raise an interrupt that came after the final vote. The others learn of it in their next call."""
        if (late := signals.release(self._outer)) is None:
            return
        if self._comms is not None and not self._interrupt_is_shared:
            outer = signals.hold()
            try:
                with self._comms.rendezvous.lock:
                    self._comms.rendezvous.announce_interrupt(late)
            finally:
                late = signals.release(outer) or late
        try:
            raise late
        finally:
            late = None  # breaks the cycle through the traceback


def collective(comm: Any, timeout: float = math.inf, sleep: bool = False) -> Guard:
    """Return the guard of a call on the user's communicator."""

    def find() -> Communicators:
        comms = open_communicators(comm)
        shutdown.install_hooks()
        return comms

    return Guard(find, timeout, sleep)


def share(comm: Any, error: BaseException) -> None:
    """Raise `error`, which occurred on this rank between calls, in the other ranks' next call on `comm`.

    If `error` is an interrupt and they do not make that call soon, the job is aborted.
    If another rank has been interrupted, its interrupt is raised here.
    """
    if is_shared(error):
        return
    timeout = math.inf if isinstance(error, Exception) else _INTERRUPT_SECONDS
    try:
        with collective(comm, timeout, sleep=True):
            raise error
    except BaseException as outcome:
        if not is_shared(outcome):
            abort(f"has met {error!r}, and the other ranks have not followed")
        if not isinstance(outcome, Exception):
            raise
    mark_as_shared(error)
