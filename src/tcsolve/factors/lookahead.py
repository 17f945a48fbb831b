"""Look-ahead: a trailing update is deferred, so that it can overlap the next panel and its messages.

A GPU runs the two on separate streams. A CPU updates a strip of columns whenever a message is in transit.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from tcsolve.arrays import T
from tcsolve.device import PackedB
from tcsolve.device.layout import spans
from tcsolve.factors.method import Phase, PhaseTimer
from tcsolve.factors.partition import Submatrix
from tcsolve.matrix.comm import Exchange
from tcsolve.matrix.dense import Matrix

Update = Callable[[Submatrix, PackedB], None]  # A22 ← A22 − L21 U12, given the same columns of A22 and U12
_HOST_STRIP_WIDTH = 1024  # columns that a CPU updates between polls for messages and for Ctrl-C


class LookAhead:
    """Holds one deferred update of `a`. If it is not `enabled`, that update precedes the next job."""

    def __init__(self, a: Matrix, timer: PhaseTimer, enabled: bool) -> None:
        self._a, self._timer, self._enabled = a, timer, enabled
        self._deferred: tuple[Update, Submatrix, PackedB] | None = None
        self._strips: deque[Callable[[], None]] = deque()  # what remains of the update in progress

    def defer(self, update: Update, a22: Submatrix, u12: PackedB) -> None:
        """Leave `update(a22, u12)` to the next call of `run`."""
        self._deferred = update, a22, u12

    def run(self, phase: Phase, job: Callable[[], T], needs: int = 0) -> T:
        """Complete the deferred update and `job`, which reads the updated columns before column `needs`."""
        deferred, self._deferred = self._deferred, None
        job = self._timer.timing(phase)(job)
        if deferred is None:
            return job()
        columns = deferred[1].columns
        needs = max(needs, columns.start) if self._enabled else columns.stop
        self._enqueue(*deferred, columns.start, needs)
        self._drain()
        if needs == columns.stop:
            return job()
        self._enqueue(*deferred, needs, columns.stop)
        return self._a.device.overlap(job, self._drain)

    def exchange(self, messages: Exchange) -> None:
        """Exchange messages for the running job, and advance the update while they are in transit."""
        with self._timer.timing("communication"):
            self._a.comm.post(messages)
            while self._strips and not self._a.comm.poll():
                self._strips.popleft()()
            self._a.comm.wait()

    def _enqueue(self, update: Update, a22: Submatrix, u12: PackedB, start: int, stop: int) -> None:
        """Cut the update of the columns from `start` to `stop` into strips."""
        axis = self._a.columns
        local, first = axis.span(start, stop), axis.before(a22.columns.start)
        width = axis.size if self._a.device.is_gpu else _HOST_STRIP_WIDTH
        for strip in spans(local.start, local.stop, width):
            a22_strip = a22._replace(columns=slice(axis.index(strip.start), axis.index(strip.stop - 1) + 1))
            u12_strip = u12.columns(slice(strip.start - first, strip.stop - first))
            self._strips.append(partial(self._timer.timing("update")(update), a22_strip, u12_strip))

    def _drain(self) -> None:
        while self._strips:
            self._strips.popleft()()
            self._a.comm.poll()
