"""The votes by which the ranks learn, inside a call, that one of them has failed.

A vote is an Iallreduce that takes the maximum of the ranks' states. One precedes every exchange, after its
buffers have been allocated. A rank that raises an exception votes "failed" from its guard, which matches
the next vote of the others. So no exchange starts that some rank would not finish.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.runtime import abort, load_mpi

Stages = Iterator[list[Any]]  # lists of MPI requests; a stage starts when the one before it has completed
READY, FLAGGED, _BUSY, _FAILED = range(4)  # the states of a rank
_LIBRARY_FAILURE_SECONDS = 120.0  # how long a rank whose MPI, NCCL or GPU has failed waits for the others


class PeerFailed(BaseException):
    """Another rank has failed. This unwinds the stack to the guard."""


class Votes:
    """At most one vote on `comm`, with the exchange that follows it, is in progress at a time."""

    def __init__(self, comm: Any) -> None:
        self._mpi, self._comm = load_mpi(), comm
        self._stages: Stages = iter(())
        self._requests: list[Any] = []
        self._result = np.zeros(1, np.int32)

    def start(self, stages: Stages, state: int = READY) -> None:
        """Vote without waiting for the result. `advance` runs the `stages` if no rank has failed."""
        if state != _FAILED:
            signals.check()
        self._result = result = np.array([state], np.int32)

        def after_the_vote() -> Stages:
            if result[0] == _FAILED:
                raise PeerFailed
            yield from stages

        self._requests = [self._comm.Iallreduce(self._mpi.IN_PLACE, result, self._mpi.MAX)]
        self._stages = after_the_vote()

    @property
    def any_flagged(self) -> bool:
        return bool(self._result[0] == FLAGGED)

    def advance(self, wait: bool) -> bool:
        """Make progress on the vote and its stages, and return whether all have completed."""
        while self._requests:
            if wait:
                waiting.wait(self._requests)
            elif not self._mpi.Request.Testall(self._requests):
                return False
            self._requests = []  # in case the next stage raises
            self._requests = next(filter(None, self._stages), [])
        return True

    def vote(self) -> None:
        """Vote and wait for the result."""
        self.start(iter(()))
        self.advance(wait=True)

    def poll(self) -> None:
        """Check for failures without waiting, in a loop whose length differs between the ranks.

        Every rank has to call `end_polling` after its loop.
        """
        signals.check()
        self.advance(wait=False)
        if not self._requests:
            self.start(iter(()), _BUSY)

    def end_polling(self) -> None:
        """Keep voting until every rank has left its loop."""
        self.advance(wait=True)
        self.vote()
        while self._result[0] == _BUSY:
            self.vote()

    def report_failure(self, error: BaseException) -> None:
        """Vote "failed", unless the last vote has already sent every rank to its guard."""
        if isinstance(error, PeerFailed) and self._result[0] == _FAILED:
            return
        with suppress(PeerFailed):
            self._complete_after(error)
            self.start(iter(()), _FAILED)
            self._complete_after(error)

    def _complete_after(self, error: BaseException) -> None:
        # If MPI, NCCL or the GPU has failed, the other ranks may be stuck in an exchange with this one.
        # Only an abort ends that, so this wait has a deadline.
        deadline = time.monotonic() + _LIBRARY_FAILURE_SECONDS
        library_failed = type(error.__cause__ or error).__module__.startswith(("cupy_backends", "mpi4py"))
        while self._requests:
            self.advance(wait=not library_failed)
            if self._requests and time.monotonic() > deadline:
                abort(f"failed: {error!r}")
