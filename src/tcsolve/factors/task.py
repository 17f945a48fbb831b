"""Work with exchanges in it, written as a generator, so that an update can go on while they travel."""

from collections.abc import Generator
from typing import Generic

from tcsolve.arrays import T
from tcsolve.factors.method import Phase, PhaseTimer
from tcsolve.matrix.comm import Comm, Exchange

Steps = Generator[Exchange, None, T]  # goes on after each exchange has ended. Every rank yields as often.


class Task(Generic[T]):
    """Runs `steps`, whose own time counts towards `phase`."""

    _result: T

    def __init__(self, steps: Steps[T], comm: Comm, timer: PhaseTimer, phase: Phase) -> None:
        self._steps, self._comm, self._timer, self._phase = steps, comm, timer, phase
        self._is_waiting = self._has_ended = False

    def start(self) -> None:
        """Go as far as is possible without waiting for other ranks."""
        self._step()
        self.poll()

    def poll(self) -> None:
        """Go on likewise, if it has been started."""
        while self._comm.poll() and self._is_waiting:
            self._step()

    def finish(self) -> T:
        while not self._has_ended:
            if self._is_waiting:
                with self._timer.timing("communication"):
                    self._comm.wait()
            self._step()
        return self._result

    def _step(self) -> None:
        with self._timer.timing(self._phase):
            try:
                exchange = next(self._steps)
            except StopIteration as end:
                self._result, self._is_waiting, self._has_ended = end.value, False, True
                return
        with self._timer.timing("communication"):
            self._comm.post(exchange)
        self._is_waiting = True
