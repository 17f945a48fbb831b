"""NCCL's proxy thread, which moves its messages, on a rank that is bound to one core."""

import contextlib
import os
import time
from unittest import mock

from .machine import machine
from .native import Fault

MOST_POLLS = 1000


class Proxy:
    shares_core = False
    waiting = None  # the last operation, if the thread has not run since
    polls = 0

    def take(self, operation):
        if self.shares_core:
            self.waiting, self.polls = operation, 0

    def holds_up(self, clock):
        """Whether a query of this work finds it unfinished. A host that blocks gives up its core."""
        work = self.waiting
        if work is None or not machine.completed.get(work.stream, 0) < work.tick <= clock.get(work.stream, 0):
            return False
        self.polls += 1
        if self.polls > MOST_POLLS:
            self.waiting = None
            raise Fault(f"the host polls for {work.name} and starves NCCL's proxy thread; call sched_yield")
        return True

    @contextlib.contextmanager
    def on_the_same_core(self):
        def giving_way(call):
            def wrapped(*arguments):
                self.waiting = None
                return call(*arguments)

            return wrapped

        with (
            mock.patch.multiple(self, shares_core=True, waiting=None),
            mock.patch("os.sched_yield", giving_way(os.sched_yield)),
            mock.patch("time.sleep", giving_way(time.sleep)),
        ):
            yield


proxy = Proxy()
