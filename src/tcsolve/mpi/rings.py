"""NCCL's communicators for one grid: how they are made, waited for and ended.

Any error is fatal to a communicator, and NCCL need not tell the other ranks, whose work then never ends.
So the rank that meets one sounds an alarm through MPI, for which the others listen while they wait.
Destroying and aborting both wait for the other ranks, so they happen only where all ranks have met.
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
from tcsolve.mpi import signals, waiting
from tcsolve.mpi.communicators import PeerFailed

ADVICE = "pass transport='staged', or distribute the matrix over a fresh communicator (comm.Dup())"
_ALARM = 1  # the tag of its messages
_SECONDS_TO_CONNECT = 300.0
_NOT_READY = 600  # cudaErrorNotReady


class Rings:
    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        self.failure: str | None = None  # the cause, once the ranks have settled on one
        self._nccl, self._world = toolkit.binding("NCCL"), scopes["all"]
        with device.active():
            self._card = load_cupy().cuda.Device()
        self._scopes = {scope: comm for scope, comm in scopes.items() if comm.size > 1 or scope == "all"}
        self._rings: dict[Scope, Any] = {}
        self._trial: list[futures.Future[Any]] = []
        self._own_error: str | None = None
        self._alarms: list[Any] = []

    def __getitem__(self, scope: Scope) -> Any:
        return self._rings[scope]

    def connect(self) -> None:
        """Make each communicator and use it once, since only that connects it. `settle` tells the outcome.

        NCCL can hold a thread for ever if a peer fails meanwhile, so this one only watches.
        """
        identities = {}
        for scope, comm in self._scopes.items():
            identity = None
            with suppress(DeviceUnavailableError), self.sounding_alarm():
                identity = None if comm.rank or self._own_error else self._nccl.get_unique_id()
            identities[scope] = comm.bcast(identity)
        if self._own_error or not all(identities.values()):
            return
        with suppress(DeviceUnavailableError, PeerFailed), self.sounding_alarm(), self._card:
            self._trial = [trial := self._in_background(partial(self._try, identities))]
            self._watch(lambda: not futures.wait([trial], waiting.NAP).not_done, _SECONDS_TO_CONNECT)
            self.finish(trial.result(), _SECONDS_TO_CONNECT)

    def _try(self, identities: dict[Scope, Any]) -> Any:
        """Return the stream on which each new communicator sums one number."""
        with load_cupy().cuda.Stream(non_blocking=True) as stream:
            number = load_cupy().empty(1, "f")
            for scope, comm in self._scopes.items():
                self._rings[scope] = ring = self._nccl.NcclCommunicator(
                    comm.size, identities[scope], comm.rank
                )
                # CuPy's destructor would destroy it, and wait for the others, when this rank alone exits.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(ring))
                address, kind = number.data.ptr, self._nccl.NCCL_FLOAT32
                ring.allReduce(address, address, 1, kind, self._nccl.NCCL_SUM, stream.ptr)
            return stream

    @contextmanager
    def sounding_alarm(self) -> Iterator[None]:
        """Every use of the communicators happens in this context."""
        try:
            yield
        except Exception as error:
            self._own_error = repr(error)
            self._alarms = [self._world.Isend(b"", peer, _ALARM) for peer in range(self._world.size)]
            raise DeviceUnavailableError(f"NCCL has failed ({error}): {ADVICE}") from error

    def finish(self, stream: Any, patience: float = math.inf) -> None:
        """Wait for the work on `stream`. A blocking wait would never learn that it has failed."""
        runtime, event = load_cupy().cuda.runtime, stream.record()

        def is_finished() -> bool:
            status = runtime.eventQuery(event.ptr)  # `event.done` takes an error for "not yet"
            if status not in (0, _NOT_READY):
                raise runtime.CUDARuntimeError(status)
            for ring in self._rings.values():
                ring.check_async_error()
            return not status

        self._watch(is_finished, patience)

    def _watch(self, is_finished: Callable[[], bool], patience: float) -> None:
        deadline = time.monotonic() + patience
        while not is_finished():
            signals.abort_if_urged()
            if self._world.Iprobe(tag=_ALARM):  # this also lets MPI advance, which a peer may need
                raise PeerFailed
            if time.monotonic() > deadline:
                raise TimeoutError(f"no connection after {patience:g} s")
            waiting.give_way()  # to NCCL's proxy thread, which shares this rank's cores

    def settle(self) -> None:
        """Abort the communicators if any rank has sounded the alarm. This is collective."""
        if self.failure:
            return
        for rank, error in enumerate(self._world.allgather(self._own_error)):
            if error is not None:
                self._world.Recv(bytearray(), rank, _ALARM)
                self.failure = self.failure or f"on rank {rank}: {error}"
        waiting.wait(self._alarms)
        # No communicator may be aborted under a thread that is still inside NCCL.
        if self.failure and not futures.wait(self._trial, signals.GRACE).not_done:
            # One abort can wait for work that only another ends, or for a rank that NCCL holds.
            aborts = [self._in_background(ring.abort) for ring in self._rings.values()]
            futures.wait(aborts, signals.GRACE)

    def close(self) -> None:
        """Destroy the communicators. This is collective."""
        if not self.failure:
            for ring in self._rings.values():
                ring.destroy()

    def _in_background(self, work: Callable[[], Any]) -> futures.Future[Any]:
        """Unlike an executor's, this thread does not keep the process from exiting."""
        future = futures.Future[Any]()

        def run() -> None:
            try:
                self._card.use()
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
