"""NCCL's communicators for one process grid: how they are created, waited for and destroyed.

Any error is fatal to a communicator, and NCCL need not tell the other ranks, whose work then never ends.
So the failed rank sends an alarm through MPI, for which the others probe while they wait.
Destroying and aborting a communicator both wait for the other ranks, so only collective code does either.
"""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tcsolve.device import Device, load_cupy
from tcsolve.device.cuda import toolkit
from tcsolve.errors import DeviceUnavailableError
from tcsolve.matrix.comm import Scope
from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.guard.votes import PeerFailed

ADVICE = "pass transport='staged', or distribute the matrix over a fresh communicator (comm.Dup())"
_ALARM_TAG = 1
_CONNECT_SECONDS = 300.0
_NOT_READY = 600  # cudaErrorNotReady


class NcclCommunicators:
    """One NCCL communicator for each of the MPI communicators in `scopes`."""

    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        self.failure: str | None = None  # the error, once all ranks have agreed on it
        self._nccl, self._world = toolkit.binding("NCCL"), scopes["all"]
        with device.active():
            self._gpu = load_cupy().cuda.Device()
        self._scopes = {scope: comm for scope, comm in scopes.items() if comm.size > 1 or scope == "all"}
        self._comms: dict[Scope, Any] = {}
        self._connecting: list[futures.Future[Any]] = []
        self._own_error: str | None = None
        self._alarms: list[Any] = []

    def __getitem__(self, scope: Scope) -> Any:
        return self._comms[scope]

    def connect(self) -> None:
        """Create the communicators. `agree_on_failure` has to follow, and gives the outcome.

        NCCL can block for ever if a peer fails meanwhile, so a background thread makes the calls.
        """
        unique_ids = {}
        for scope, comm in self._scopes.items():
            unique_id = None
            with suppress(DeviceUnavailableError), self.alarm_on_error():
                unique_id = None if comm.rank or self._own_error else self._nccl.get_unique_id()
            unique_ids[scope] = comm.bcast(unique_id)
        if self._own_error or not all(unique_ids.values()):
            return
        with suppress(DeviceUnavailableError, PeerFailed), self.alarm_on_error(), self._gpu:
            self._connecting = [future := self._in_background(partial(self._create, unique_ids))]
            self._poll(lambda: not futures.wait([future], waiting.POLL_SECONDS).not_done, _CONNECT_SECONDS)
            self.synchronize(future.result(), _CONNECT_SECONDS)

    def _create(self, unique_ids: dict[Scope, Any]) -> Any:
        """Create each communicator and sum one number, since NCCL connects lazily. Return the stream."""
        with load_cupy().cuda.Stream(non_blocking=True) as stream:
            number = load_cupy().empty(1, "f")
            for scope, comm in self._scopes.items():
                self._comms[scope] = new = self._nccl.NcclCommunicator(
                    comm.size, unique_ids[scope], comm.rank
                )
                # Keep CuPy's destructor from running: it would wait for the others if this rank exits alone.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
                address = number.data.ptr
                new.allReduce(address, address, 1, self._nccl.NCCL_FLOAT32, self._nccl.NCCL_SUM, stream.ptr)
            return stream

    @contextmanager
    def alarm_on_error(self) -> Iterator[None]:
        """Tell every rank of an exception. All use of the communicators has to be in this context."""
        try:
            yield
        except Exception as error:
            self._own_error = repr(error)
            self._alarms = [self._world.Isend(b"", peer, _ALARM_TAG) for peer in range(self._world.size)]
            raise DeviceUnavailableError(f"NCCL has failed ({error}): {ADVICE}") from error

    def synchronize(self, stream: Any, timeout: float = math.inf) -> None:
        """Wait for the work on `stream` by polling, since a blocking wait would never learn of a failure."""
        runtime, event = load_cupy().cuda.runtime, stream.record()

        def is_finished() -> bool:
            status = runtime.eventQuery(event.ptr)  # `event.done` reports an error as "not finished"
            if status not in (0, _NOT_READY):
                raise runtime.CUDARuntimeError(status)
            for comm in self._comms.values():
                comm.check_async_error()
            return not status

        self._poll(is_finished, timeout)

    def _poll(self, is_finished: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_finished():
            signals.abort_if_repeated()
            if self._world.Iprobe(tag=_ALARM_TAG):  # this also lets MPI make progress, which a peer may need
                raise PeerFailed
            if time.monotonic() > deadline:
                raise TimeoutError(f"no connection after {timeout:g} s")
            waiting.yield_core()  # to NCCL's proxy thread, which shares this rank's cores

    def agree_on_failure(self) -> None:
        """Abort the communicators if any rank has sent an alarm. This is collective."""
        if self.failure:
            return
        for rank, error in enumerate(self._world.allgather(self._own_error)):
            if error is not None:
                self._world.Recv(bytearray(), rank, _ALARM_TAG)
                self.failure = self.failure or f"on rank {rank}: {error}"
        waiting.wait(self._alarms)
        # A communicator must not be aborted while the connecting thread is still inside NCCL.
        if self.failure and not futures.wait(self._connecting, signals.GRACE_SECONDS).not_done:
            # The aborts run concurrently and with a time limit, since one can wait for work that only
            # another abort ends, or for a rank that is blocked inside NCCL.
            aborts = [self._in_background(comm.abort) for comm in self._comms.values()]
            futures.wait(aborts, signals.GRACE_SECONDS)

    def close(self) -> None:
        """Destroy the communicators. This is collective."""
        if not self.failure:
            for comm in self._comms.values():
                comm.destroy()

    def _in_background(self, work: Callable[[], Any]) -> futures.Future[Any]:
        """Run `work` on a daemon thread. An executor's thread would keep the process from exiting."""
        future = futures.Future[Any]()

        def run() -> None:
            try:
                self._gpu.use()
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
