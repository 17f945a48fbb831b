"""What a rank does as it exits, so that no other rank waits for it for ever.

MPI_Finalize waits for all ranks, but does not tell a rank that is inside a call that it waits in vain.
So an exiting rank first leaves every rendezvous, and waits until the others have exited or have been told.
"""

import atexit
import functools
import math
import os
import signal
import sys
import time
from typing import Any

from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.guard.communicators import open_rendezvous
from tcsolve.mpi.guard.failures import is_shared
from tcsolve.mpi.runtime import abort, load_mpi

_RANK_PID = os.getpid()  # a forked child is not a rank


@functools.cache
def install_hooks() -> None:
    """Watch for the two exits that `atexit` does not show: MPI.Finalize(), and an abort by `-m mpi4py`."""
    mpi = load_mpi()
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave_all(math.inf))
    mpi.COMM_SELF.Set_attr(key, True)  # MPI_Finalize begins by deleting the attributes of COMM_SELF

    # mpi4py aborts only after the exit handlers, and they cannot see the status of a `sys.exit`.
    # So after sys.exit(3) this rank would wait here for ranks that wait for it in their own MPI calls.
    runner: Any = sys.modules.get("mpi4py.run")
    if runner is not None:
        set_abort_status = runner.set_abort_status

        def skip_waiting(status: object) -> None:
            if (status.code if isinstance(status, SystemExit) else status) not in (None, 0):
                atexit.unregister(_at_exit)
            set_abort_status(status)

        runner.set_abort_status = skip_waiting


def _leave_all(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    outer = signals.hold()
    try:
        remaining = open_rendezvous()
        if not all(each.lock.acquire(timeout=signals.GRACE_SECONDS) for each in remaining):
            abort("exits while one of its threads is inside a call")
        while remaining := [each for each in remaining if not each.leave()]:
            signals.abort_if_repeated()
            if time.monotonic() > deadline:
                abort("exits after an exception, and the other ranks have not followed")
            time.sleep(waiting.POLL_SECONDS)
    finally:
        signals.release(outer)


def _exits_alone() -> bool:
    """Whether this rank exits because of an exception of which the other ranks may know nothing."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is None:
        return any(each.exits_alone for each in open_rendezvous())
    has_made_a_call = install_hooks.cache_info().currsize > 0
    return (has_made_a_call or isinstance(uncaught, KeyboardInterrupt)) and not is_shared(uncaught)


@atexit.register
def _at_exit() -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _RANK_PID:
        return
    if not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "mpi4py.run":
        return  # started as `-m mpi4py.run`, the runner is out of the hook's reach and may be about to abort
    is_alone = _exits_alone()
    _leave_all(waiting.ABORT_SECONDS if is_alone else math.inf)
    if is_alone and hasattr(signal, "alarm"):  # no Python runs in MPI_Finalize, so only a signal can end it
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(waiting.ABORT_SECONDS))
