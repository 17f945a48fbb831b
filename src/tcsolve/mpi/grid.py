"""A P × Q grid of MPI ranks, as the algorithms see it."""

import logging
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcsolve.arrays import Array, T
from tcsolve.device import CPU, Device, gpu, gpu_count, load_cupy
from tcsolve.errors import DeviceUnavailableError, warn_caller
from tcsolve.matrix.comm import Comm, Exchange, Hop, Leg, Message, Scope
from tcsolve.mpi import lifetime, signals, transports, waiting
from tcsolve.mpi.communicators import OBJECTS, WELL, Communicators, Stages
from tcsolve.mpi.guard import Guard
from tcsolve.mpi.runtime import gpu_for
from tcsolve.mpi.transports import Transport

log = logging.getLogger("tcsolve")
_SMALL_BYTES = 2**20


class Grid(Comm):
    """Carries the arrays of `device`; between GPUs by the transport `wanted`, or the best there is."""

    def __init__(
        self,
        comms: Communicators,
        shape: tuple[int, int],
        wanted: str | None,
        device: Device = CPU,
        origin: int | None = None,
    ) -> None:
        self.origin = comms.roll.calls if origin is None else origin
        self._comms, self._shape, self._wanted = comms, shape, wanted
        self.rank, self.size = comms.world.rank, comms.world.size
        self._scopes = comms.split(shape)
        self.sharers = comms.ranks_on_node
        self._transport = self._connect_gpus(device) if device.is_gpu else Transport(device, self._scopes)
        self.transport = self._transport.name
        self._ticket = comms.issue_ticket()

    def _connect_gpus(self, device: Device) -> Transport:
        every = self.allgather(transports.abilities(device))
        cards = [card for card, _, _ in every]
        self.sharers = cards.count(cards[self.rank])
        transport = self._connect(transports.choose(every, self._wanted), device, cards)
        if transport.obstacle is None:
            return transport
        if self._wanted:
            raise DeviceUnavailableError(
                f"NCCL cannot connect ({transport.obstacle}): pass transport='staged'"
            )
        # What keeps NCCL from a peer's card would keep a CUDA-aware MPI from it too.
        return self._connect(transports.Staged, device, cards)

    def _connect(self, kind: type[Transport], device: Device, cards: list[str]) -> Transport:
        key = kind, self._shape, *cards
        if key not in self._comms.transports:  # NCCL takes seconds to start
            fresh = kind(device, self._scopes)
            self._comms.vote()
            self._comms.transports[key] = fresh
            if kind is transports.Nccl:
                lifetime.close_with_communicator(self._comms)
            fresh.connect()
            self._comms.vote()
            fresh.settle()
            if fresh.obstacle and not (self._wanted or self.rank):
                log.warning("staging through the host, since NCCL cannot connect (%s)", fresh.obstacle)
        transport: Transport = self._comms.transports[key]
        return transport

    def on(self, device: Device, is_new: bool = False) -> "Grid":
        return Grid(self._comms, self._shape, self._wanted, device, None if is_new else self.origin)

    def has_same_ranks(self, other: Comm) -> bool:
        return super().has_same_ranks(other) or (isinstance(other, Grid) and other._comms is self._comms)

    def guard(self) -> Guard:
        return Guard(lambda: self._comms)

    @property
    def calls(self) -> int:
        return self._comms.roll.calls

    def choose_gpu(self) -> int | None:
        index = gpu_for(self._comms.local_rank)
        if index is not None:  # for good: each return to GPU 0 would cost that card a context per rank
            load_cupy().cuda.Device(index).use()
        return index

    def warn_of_idle_gpus(self, device: Device) -> None:
        """A share on a GPU stays there, and a program that chooses none makes them all on the first."""
        own = gpu_for(self._comms.local_rank)
        is_crowded = self.sharers > math.ceil(self._comms.ranks_on_node / gpu_count())
        message = (
            f"rank {self.rank} shares {device.name} with other ranks while other GPUs are idle: "
            f"make its share under cupy.cuda.Device({own}), or pass a NumPy array"
        )
        strays = self.allgather(message if is_crowded and device is not gpu(own) else None)
        if first := next(filter(None, strays), None):
            warn_caller(RuntimeWarning(first))

    def allreduce_max(self, sizes: Array) -> Array:
        # MPI's maximum is undefined for NaN, but the bits of sizes are ordered as integers, NaN last.
        bits = abs(sizes).view(np.int64)
        self._comms.vote()
        self._comms.world.Allreduce(self._comms.mpi.IN_PLACE, bits, self._comms.mpi.MAX)
        return bits.view(np.float64)

    def allgather(self, value: T) -> list[T]:
        self._comms.vote()
        return list(self._comms.world.allgather(value))

    def bcast(self, value: T) -> T:
        """MPI counts a pickle's bytes in 32 bits. So its large parts follow by themselves, as arrays."""
        parts: list[Any] = []
        if self.rank == 0:
            buffers = list[pickle.PickleBuffer]()
            parts = [pickle.dumps(value, 5, buffer_callback=buffers.append)]
            parts += [buffer.raw() for buffer in buffers]
        self._comms.vote()
        heads = self._comms.world.bcast([bytearray(p) if len(p) <= _SMALL_BYTES else len(p) for p in parts])
        large: dict[int, Any] = {
            i: np.empty(head, np.uint8) if self.rank else np.frombuffer(parts[i], np.uint8)
            for i, head in enumerate(heads)
            if isinstance(head, int)
        }
        if large:
            self.on(CPU).bcast_arrays(list(large.values()), 0, "all")
        data, *arrays = (large.get(i, head) for i, head in enumerate(heads))
        agreed: T = pickle.loads(data, buffers=arrays)
        return agreed

    @property
    def has_objection(self) -> bool:
        return self._comms.has_objection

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
        buffers = {id(array): transport.buffer(array, filled=False) for array in arriving}
        buffers |= {id(array): transport.buffer(array, filled=True) for array in leaving + summed}
        transport.flush()

        def buffered(messages: list[Message]) -> list[Message]:
            return [(peer, buffers[id(array)]) for peer, array in messages]

        def stages() -> Stages:
            yield transport.exchange(buffered(sends), buffered(receives))
            yield transport.broadcast(buffered(shared), scope)
            for array in summed:
                transport.allreduce_sum(buffers[id(array)], scope)
            for array in arriving + summed:
                transport.land(array, buffers[id(array)])

        self._comms.start(stages(), OBJECTS if exchange.objects else WELL)
        # A GPU has its update queued already, and what follows has to go to the stream that is current now.
        self._comms.advance(wait=transport.device.is_gpu)

    def poll(self) -> bool:
        signals.check()
        return self._comms.advance(wait=False)

    def wait(self) -> None:
        self._comms.advance(wait=True)

    def relay(self, legs: Sequence[Leg]) -> None:
        """One vote covers it all. So a rank that fails goes on passing messages, and raises at the end."""
        transport, failures = self._transport, list[Exception]()
        legs = [leg for leg in legs if not isinstance(leg, Hop) or leg.array.size]
        buffers = [transport.buffer(leg.array, filled=False) for leg in legs if isinstance(leg, Hop)]
        transport.flush()
        self._comms.vote()

        def attempt(work: Callable[..., object], *arrays: Array) -> None:
            try:
                if not failures:
                    work(*arrays)
            except Exception as error:
                failures.append(error)

        unused = iter(buffers)
        for leg in legs:
            if not isinstance(leg, Hop):
                attempt(leg)
            elif leg.is_leaving:
                attempt(transport.fill, leg.array, buffer := next(unused))
                attempt(transport.flush)
                waiting.wait(transport.exchange([(leg.peer, buffer)], []))
            else:
                attempt(transport.flush)
                waiting.wait(transport.exchange([], [(leg.peer, buffer := next(unused))]))
                attempt(transport.land, leg.array, buffer)
        if failures:
            raise failures.pop()

    def allreduce_sum(self, arrays: Sequence[Array], scope: Scope) -> None:
        self.post(Exchange(summed=arrays, scope=scope))
        self.wait()
