"""The ways in which arrays travel between ranks: MPI, NCCL, CUDA-aware MPI, and pinned staging."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device, gpu_count, load_cupy
from tcsolve.device.cuda import toolkit
from tcsolve.device.cuda.upload import pinned
from tcsolve.device.layout import spans
from tcsolve.errors import DeviceUnavailableError
from tcsolve.matrix.comm import Message, Scope
from tcsolve.mpi.rings import ADVICE, Rings
from tcsolve.mpi.runtime import load_mpi

_MESSAGE_BYTES = 2**30  # Open MPI refuses counts above 2³¹
_address: Callable[[Array], int] = attrgetter("data.ptr")  # of a CuPy array


def _reals(buffer: Array) -> Array:
    return buffer.reshape(-1).view(buffer.dtype.char.lower())


class Transport:
    """MPI on host memory. The other transports change what they must.

    A buffer is a contiguous stand-in for an array, or the array itself. Starting an exchange
    allocates nothing, so it cannot fail on one rank alone.
    """

    name = "mpi"

    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        self.device, self._scopes = device, scopes

    def connect(self) -> None:
        """Do the part of the set-up that needs the other ranks. `settle` has to follow."""

    @property
    def obstacle(self) -> str | None:
        """Why it could not connect."""
        return None

    def settle(self) -> None:
        """Agree with all ranks on whether it has failed, and if so give it up."""

    def close(self) -> None:
        """Undo `connect`. This is collective."""

    def buffer(self, array: Array, filled: bool) -> Array:
        if array.flags.c_contiguous:
            return array
        if filled:
            return self.device.xp.ascontiguousarray(array)
        return self.device.xp.empty(array.shape, array.dtype)

    def fill(self, array: Array, buffer: Array) -> None:
        """Put an array into the buffer in which it is to leave."""
        if buffer is not array:
            buffer[...] = array

    def land(self, array: Array, buffer: Array) -> None:
        """Put what arrived in `buffer` into its array."""
        if buffer is not array:
            array[...] = buffer

    def flush(self) -> None:
        """Get ready for an exchange, while a failure can still be shared. MPI knows nothing of streams."""
        if self.device.is_gpu:
            load_cupy().cuda.get_current_stream().synchronize()

    def _messages(self, flat: Array) -> list[Any]:
        return [flat[span] for span in spans(0, len(flat), _MESSAGE_BYTES // flat.itemsize)]

    def _bytes(self, buffer: Array) -> list[Any]:
        return self._messages(buffer.reshape(-1).view(np.uint8))

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Any]:
        world = self._scopes["all"]
        arriving = [world.Irecv(part, peer) for peer, buffer in receives for part in self._bytes(buffer)]
        leaving = [world.Isend(part, peer) for peer, buffer in sends for part in self._bytes(buffer)]
        return arriving + leaving

    def broadcast(self, shared: Sequence[Message], scope: Scope) -> list[Any]:
        members = self._scopes[scope]
        return [members.Ibcast(part, root) for root, buffer in shared for part in self._bytes(buffer)]

    def allreduce_sum(self, buffer: Array, scope: Scope) -> None:
        comm = self._scopes[scope]
        if comm.size == 1:
            return
        for part in self._messages(_reals(buffer)):  # unlike Allreduce, this promises all the same bits
            if comm.rank == 0:
                comm.Reduce(load_mpi().IN_PLACE, part)
            else:
                comm.Reduce(part, None)
            comm.Bcast(part)


class CudaMpi(Transport):
    """MPI that reads device memory itself."""

    name = "cuda-mpi"

    def broadcast(self, shared: Sequence[Message], scope: Scope) -> list[Any]:
        for root, buffer in shared:
            for part in self._bytes(buffer):  # without UCX, Open MPI's Ibcast takes no device memory
                self._scopes[scope].Bcast(part, root)
        return []


class Staged(Transport):
    """Any MPI, through pinned host memory."""

    name = "staged"

    def buffer(self, array: Array, filled: bool) -> Array:
        buffer = pinned(array.shape, array.dtype)
        if filled:
            self.fill(array, buffer)
        return buffer

    def fill(self, array: Array, buffer: Array) -> None:
        load_cupy().ndarray.get(array, out=buffer, blocking=False)

    def land(self, array: Array, buffer: Array) -> None:
        there = super().buffer(array, filled=False)
        load_cupy().ndarray.set(there, buffer)
        super().land(array, there)
        self.flush()  # before the pinned memory returns to its pool


class Nccl(Transport):
    """NCCL on the current stream.

    The host waits until each exchange has ended, so no other wait for the device can be stuck behind one.
    Nor can two communicators be at work at once, which could deadlock. Under look-ahead the update is queued
    before, on the other stream, and goes on meanwhile.
    """

    name = "nccl"
    _has_served = False

    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        super().__init__(device, scopes)
        self._nccl, self._rings = toolkit.binding("NCCL"), Rings(device, scopes)

    def connect(self) -> None:
        self._rings.connect()

    @property
    def obstacle(self) -> str | None:
        return None if self._has_served else self._rings.failure

    def settle(self) -> None:
        self._rings.settle()

    def close(self) -> None:
        self._rings.close()

    def flush(self) -> None:
        if failure := self._rings.failure:
            raise DeviceUnavailableError(f"NCCL has failed on this communicator before ({failure}): {ADVICE}")
        self._has_served = True
        # A receiver's kernel holds multiprocessors while it waits, so no rank votes before its data is ready.
        super().flush()

    def _grouped(self, calls: list[tuple[Any, ...]]) -> list[Any]:
        """Make these calls, each given with its arguments but for the stream, and wait for them."""
        if calls:
            with self._rings.sounding_alarm():
                stream = load_cupy().cuda.get_current_stream()
                self._nccl.groupStart()
                try:
                    for call, *arguments in calls:
                        call(*arguments, stream.ptr)
                finally:
                    self._nccl.groupEnd()
                self._rings.finish(stream)
        return []

    def _calls(self, call: Any, messages: Sequence[Message]) -> list[tuple[Any, ...]]:
        return [
            (call, _address(array), array.nbytes, self._nccl.NCCL_UINT8, peer) for peer, array in messages
        ]

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Any]:
        ring = self._rings["all"]
        return self._grouped(self._calls(ring.send, sends) + self._calls(ring.recv, receives))

    def broadcast(self, shared: Sequence[Message], scope: Scope) -> list[Any]:
        return self._grouped(self._calls(self._rings[scope].bcast, shared)) if shared else []

    def allreduce_sum(self, buffer: Array, scope: Scope) -> None:
        flat = _reals(buffer)
        kind = self._nccl.NCCL_FLOAT64 if flat.dtype == np.float64 else self._nccl.NCCL_FLOAT32
        address = _address(flat)
        self._grouped(
            [(self._rings[scope].allReduce, address, address, flat.size, kind, self._nccl.NCCL_SUM)]
        )


BETWEEN_GPUS: dict[str, type[Transport]] = {kind.name: kind for kind in (Nccl, CudaMpi, Staged)}


def has_nccl() -> bool:
    with contextlib.suppress(DeviceUnavailableError):
        return bool(toolkit.version("NCCL"))
    return False


def is_cuda_aware() -> bool | None:
    """Ask the MPI library; None if it has no way to tell."""
    with contextlib.suppress(OSError, AttributeError):
        answer = bool(ctypes.CDLL(load_mpi().__file__).MPIX_Query_cuda_support())
        vendor, version = load_mpi().get_vendor()
        # Before version 5, Open MPI says how it was built and not what it can do now.
        return None if answer and vendor == "Open MPI" and version < (5,) else answer
    return None


def abilities(device: Device) -> tuple[str, bool, bool | None]:
    """Return which card this rank has, whether it has NCCL, and whether its MPI is CUDA-aware."""
    with device.active():
        card = f"{load_mpi().Get_processor_name()}/{load_cupy().cuda.Device().pci_bus_id}"
    return card, has_nccl() and "MIG" not in device.label, is_cuda_aware()


def choose(every: list[tuple[str, bool, bool | None]], wanted: str | None) -> type[Transport]:
    """Pick the transport between GPUs from every rank's `abilities`."""
    cards, nccl, aware = zip(*every, strict=True)
    obstacles = {}
    if len(set(cards)) < len(cards):
        obstacles["nccl"] = "ranks share a GPU"
    elif not all(nccl):
        obstacles["nccl"] = "NCCL cannot be used"
    # An MPI that cannot tell is believed only when the user vouches for it.
    if False in aware or (None in aware and not wanted):
        obstacles["cuda-mpi"] = "the MPI library is not CUDA-aware"
    if wanted in obstacles:
        raise DeviceUnavailableError(
            f"transport {wanted!r} is unavailable: {obstacles[wanted]}; 'staged' always works"
        )
    return BETWEEN_GPUS[wanted or next(name for name in BETWEEN_GPUS if name not in obstacles)]


def describe() -> str:
    """Say which MPI library and which transports there are. This starts MPI."""
    vendor, version = load_mpi().get_vendor()
    usable = {"nccl": has_nccl(), "cuda-mpi": is_cuda_aware(), "staged": True} if gpu_count() else {}
    names = [name for name in usable if usable[name]]
    return f"{vendor} {'.'.join(map(str, version))}; transports: {', '.join([*names, Transport.name])}"
