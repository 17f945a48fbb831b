"""Signals at chosen moments. A moment is a count of the lines, calls and returns in the library."""

import os
import signal
import sys
from pathlib import Path

import tcsolve

_LIBRARY = str(Path(tcsolve.__file__).parent) + os.sep
_WAITING = (
    "give_up",
    "yield_core",
    "abort_if_repeated",
    "seconds_held",
)  # how often depends on the other ranks' speed


class Moments:
    """Sends this process the signal `plan[moment]` at each of those moments."""

    def __init__(self, plan=()):
        self.plan, self.count, self.sent = dict(plan), 0, 0

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)

    def _trace(self, frame, event, argument):
        name = frame.f_code.co_filename
        if not name.startswith(_LIBRARY) or frame.f_code.co_name in _WAITING:
            return None
        if name.endswith("graph_breaks.py"):  # it runs before a call begins, and after it has ended
            return None
        if name.endswith("waiting.py") and event != "call":
            return None
        self.count += 1
        if self.count in self.plan:
            self.sent += 1
            signal.raise_signal(self.plan[self.count])
        return self._trace


def length(call):
    """Return how many moments a call has, once its caches are warm."""
    call()
    with Moments() as moments:
        call()
    return moments.count
