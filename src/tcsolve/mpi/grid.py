"""The implementation of `Comm` for a P × Q grid of MPI ranks. A vote precedes every exchange."""

import logging
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcsolve.arrays import Array, T
from tcsolve.device import CPU, Device, gpu, gpu_count, load_cupy
from tcsolve.errors import DeviceUnavailableError, warn_caller
from tcsolve.matrix.comm import Comm, Exchange, Message, RelayStep, Scope, Transfer
from tcsolve.mpi import transports
from tcsolve.mpi.guard import signals, waiting
from tcsolve.mpi.guard.call import Guard
from tcsolve.mpi.guard.communicators import Communicators
from tcsolve.mpi.guard.votes import FLAGGED, READY, Stages
from tcsolve.mpi.runtime import gpu_for, load_mpi
from tcsolve.mpi.transports import Transport

log = logging.getLogger("tcsolve")
_SMALL_BYTES = 2**20  # `bcast` sends a larger part of a pickle as an array


class Grid(Comm):
    """Exchanges arrays that are on `device`. GPUs use the `requested` transport, or the best available."""

    def __init__(
        self,
        comms: Communicators,
        shape: tuple[int, int],
        requested: str | None,
        device: Device = CPU,
        origin: int | None = None,
    ) -> None:
        self.origin = comms.rendezvous.calls if origin is None else origin
        self._comms, self._votes, self._shape, self._requested = comms, comms.votes, shape, requested
        self.rank, self.size = comms.world.rank, comms.world.size
        self._scopes = comms.split(shape)
        self.ranks_per_device = comms.ranks_on_node
        self._transport = self._connect_gpus(device) if device.is_gpu else Transport(device, self._scopes)
        self.transport = self._transport.name

    def _connect_gpus(self, device: Device) -> Transport:
        capabilities = self.allgather(transports.capabilities(device))
        gpus = [name for name, _, _ in capabilities]
        self.ranks_per_device = gpus.count(gpus[self.rank])
        transport = self._connect(transports.choose(capabilities, self._requested), device, gpus)
        if transport.connection_error is None:
            return transport
        if self._requested:
            raise DeviceUnavailableError(
                f"NCCL cannot connect ({transport.connection_error}): pass transport='staged'"
            )
        # If NCCL cannot reach a peer's GPU, a CUDA-aware MPI cannot either.
        return self._connect(transports.Staged, device, gpus)

    def _connect(self, kind: type[Transport], device: Device, gpus: list[str]) -> Transport:
        key = kind, self._shape, *gpus
        if key not in self._comms.transports:  # transports are cached, since NCCL takes seconds to start
            fresh = kind(device, self._scopes)
            self._votes.vote()
            self._comms.transports[key] = fresh
            if kind is transports.Nccl:
                self._comms.close_transports_when_unused()
            fresh.connect()
            self._votes.vote()
            fresh.agree_on_failure()
            if (error := fresh.connection_error) and not self._requested and self.rank == 0:
                log.warning("staging through the host, since NCCL cannot connect (%s)", error)
        transport: Transport = self._comms.transports[key]
        return transport

    def on(self, device: Device, is_new: bool = False) -> "Grid":
        return Grid(self._comms, self._shape, self._requested, device, None if is_new else self.origin)

    def has_same_ranks(self, other: Comm) -> bool:
        return super().has_same_ranks(other) or (isinstance(other, Grid) and other._comms is self._comms)

    def guard(self) -> Guard:
        return Guard(lambda: self._comms)

    @property
    def calls(self) -> int:
        return self._comms.rendezvous.calls

    def choose_gpu(self) -> int | None:
        index = gpu_for(self._comms.local_rank)
        # The GPU stays current, since a return to GPU 0 would create a CUDA context there for every rank.
        if index is not None:
            load_cupy().cuda.Device(index).use()
        return index

    def warn_of_idle_gpus(self, device: Device) -> None:
        """Warn if the shares are crowded onto few GPUs, as when every rank has made its share on GPU 0."""
        own = gpu_for(self._comms.local_rank)
        is_crowded = self.ranks_per_device > math.ceil(self._comms.ranks_on_node / gpu_count())
        message = (
            f"rank {self.rank} shares {device.name} with other ranks while other GPUs are idle: "
            f"make its share under cupy.cuda.Device({own}), or pass a NumPy array"
        )
        messages = self.allgather(message if is_crowded and device is not gpu(own) else None)
        if first := next(filter(None, messages), None):
            warn_caller(RuntimeWarning(first))

    def allreduce_max(self, sizes: Array) -> Array:
        # MPI_MAX is undefined for NaN. Nonnegative floats are ordered like their bit patterns, with NaN last.
        bits = abs(sizes).view(np.int64)
        self._votes.vote()
        self._comms.world.Allreduce(load_mpi().IN_PLACE, bits, load_mpi().MAX)
        return bits.view(np.float64)

    def allgather(self, value: T) -> list[T]:
        self._votes.vote()
        return list(self._comms.world.allgather(value))

    def bcast(self, value: T) -> T:
        """Send the large parts of the pickle separately, as arrays, since MPI counts bytes in 32 bits."""
        parts: list[Any] = []
        if self.rank == 0:
            buffers = list[pickle.PickleBuffer]()
            parts = [pickle.dumps(value, 5, buffer_callback=buffers.append)]
            parts += [buffer.raw() for buffer in buffers]
        self._votes.vote()
        # The header of a small part is the part itself, and that of a large part is its length.
        headers = self._comms.world.bcast([bytearray(p) if len(p) <= _SMALL_BYTES else len(p) for p in parts])
        large: dict[int, Any] = {
            i: np.empty(header, np.uint8) if self.rank else np.frombuffer(parts[i], np.uint8)
            for i, header in enumerate(headers)
            if isinstance(header, int)
        }
        if large:
            self.on(CPU).bcast_arrays(list(large.values()), 0, "all")
        data, *arrays = (large.get(i, header) for i, header in enumerate(headers))
        agreed: T = pickle.loads(data, buffers=arrays)
        return agreed

    @property
    def any_flagged(self) -> bool:
        return self._votes.any_flagged

    def post(self, exchange: Exchange) -> None:
        transport, scope = self._transport, exchange.scope
        members = self._scopes[scope]
        sends, receives, shared = ([message for message in some if message[1].size] for some in exchange[:3])
        shared = shared if members.size > 1 else []
        arriving = [array for _, array in receives] + [
            array for root, array in shared if root != members.rank
        ]
        leaving = [array for _, array in sends] + [array for root, array in shared if root == members.rank]
        summed = [array for array in exchange.summed if array.size]
        buffers = {id(array): transport.buffer(array, packed=False) for array in arriving}
        buffers |= {id(array): transport.buffer(array, packed=True) for array in leaving + summed}
        transport.synchronize()

        def buffered(messages: list[Message]) -> list[Message]:
            return [(peer, buffers[id(array)]) for peer, array in messages]

        def stages() -> Stages:
            yield transport.exchange(buffered(sends), buffered(receives))
            yield transport.broadcast(buffered(shared), scope)
            for array in summed:
                transport.allreduce_sum(buffers[id(array)], scope)
            for array in arriving + summed:
                transport.unpack(array, buffers[id(array)])

        self._votes.start(stages(), FLAGGED if exchange.flag else READY)
        # On a GPU the host waits here, since the stages have to use the stream that is current now.
        # No overlap is lost, because the trailing update is already queued on another stream.
        self._votes.advance(wait=transport.device.is_gpu)

    def poll(self) -> bool:
        signals.check()
        return self._votes.advance(wait=False)

    def wait(self) -> None:
        self._votes.advance(wait=True)

    def relay(self, steps: Sequence[RelayStep]) -> None:
        """One vote covers all steps, so a rank that fails keeps passing messages and raises at the end."""
        transport, failures = self._transport, list[Exception]()
        steps = [step for step in steps if not isinstance(step, Transfer) or step.array.size]
        buffers = [transport.buffer(step.array, packed=False) for step in steps if isinstance(step, Transfer)]
        transport.synchronize()
        self._votes.vote()

        def attempt(work: Callable[..., object], *arrays: Array) -> None:
            try:
                if not failures:
                    work(*arrays)
            except Exception as error:
                failures.append(error)

        unused = iter(buffers)
        for step in steps:
            if not isinstance(step, Transfer):
                attempt(step)
            elif step.is_send:
                attempt(transport.pack, step.array, buffer := next(unused))
                attempt(transport.synchronize)
                waiting.wait(transport.exchange([(step.peer, buffer)], []))
            else:
                attempt(transport.synchronize)
                waiting.wait(transport.exchange([], [(step.peer, buffer := next(unused))]))
                attempt(transport.unpack, step.array, buffer)
        if failures:
            raise failures.pop()

    def allreduce_sum(self, arrays: Sequence[Array], scope: Scope) -> None:
        self.post(Exchange(summed=arrays, scope=scope))
        self.wait()
