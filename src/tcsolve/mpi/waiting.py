"""Waiting for other ranks. MPI's own wait would keep Python's signal handlers from running."""

import os
import time
from collections.abc import Callable
from typing import Any

from tcsolve.mpi import signals

PATIENCE = 20.0  # seconds until a job ends in which some ranks may be waiting for one that has left
NAP = 0.002  # seconds between the looks of a rank that waits asleep


def give_way() -> None:
    """Offer this core to the ranks and the threads that share it."""
    if hasattr(os, "sched_yield"):
        os.sched_yield()


def wait(requests: list[Any], give_up: Callable[[], bool] | None = None, asleep: bool = False) -> bool:
    """Wait for `requests` until `give_up` says so, and return whether they have completed.

    A rank that waits `asleep` answers later, but leaves its core to the ranks that are still at work.
    """
    while requests and not type(requests[0]).Testall(requests):
        signals.abort_if_urged()
        if give_up is not None and give_up():
            return False
        if asleep:
            time.sleep(NAP)
        else:
            give_way()
    return True
