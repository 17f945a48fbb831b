"""A job of two ranks that only a signal ends: `endless_job.py CASE`."""

import signal
import sys
import threading
import time

import numpy as np

import tcsolve
from tcsolve import mpi
from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.runtime import load_mpi


def job(comm, case):
    def interrupt(number=signal.SIGINT):
        if comm.rank == 1:
            signal.raise_signal(number)

    def solve_for_ever():
        while True:
            tcsolve.solve(a, np.ones(8), device="cpu")

    def tile(rows, columns):
        if comm.rank == 1:
            time.sleep(600)
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.2)
        return np.ones((len(rows), len(columns)))

    if case == "before the first call":
        interrupt()
    a = mpi.distribute(np.eye(8), comm, block=2)
    comm.barrier()
    if case == "between calls":
        interrupt()
    elif case == "exit between calls":
        interrupt(signal.SIGUSR1)
    elif case == "before a barrier":
        interrupt()
        comm.barrier()
    elif case == "error status before a barrier":
        if comm.rank == 1:
            sys.exit(3)
        comm.barrier()
    elif case == "finalize" and comm.rank == 1:
        load_mpi().Finalize()
        return
    elif case == "repeated":
        mpi.from_function(tile, (8, 8), comm, block=2)
    elif case == "beside a daemon thread":
        threading.Thread(target=solve_for_ever, daemon=True).start()
        interrupt()
        time.sleep(600)
    solve_for_ever()


if __name__ == "__main__":
    signals.GRACE_SECONDS, waiting.ABORT_SECONDS = 0.1, 1.0
    if sys.argv[1] == "between calls":  # this rank must not lose patience before the other has heard
        waiting.ABORT_SECONDS = 100.0
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    job(load_mpi().COMM_WORLD, sys.argv[1])
