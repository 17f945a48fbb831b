"""Waiting for MPI requests by polling, since MPI_Wait would keep Python's signal handlers from running."""

import os
import time
from collections.abc import Callable
from typing import Any

from tcsolve.mpi.guard import signals

ABORT_SECONDS = 20.0  # until a job is aborted in which ranks may be waiting for one that will not come
POLL_SECONDS = 0.002  # how long a rank sleeps between two tests


def yield_core() -> None:
    """Let other ranks and threads that share this core run."""
    if hasattr(os, "sched_yield"):
        os.sched_yield()


def wait(requests: list[Any], give_up: Callable[[], bool] | None = None, sleep: bool = False) -> bool:
    """Wait until the `requests` complete or `give_up` returns True, and return whether they completed.

    With `sleep` this rank responds later, but leaves its core to the ranks that are still computing.
    """
    while requests and not type(requests[0]).Testall(requests):
        signals.abort_if_repeated()
        if give_up is not None and give_up():
            return False
        if sleep:
            time.sleep(POLL_SECONDS)
        else:
            yield_core()
    return True
