"""The transports that move arrays between ranks: MPI, NCCL, CUDA-aware MPI, and pinned host buffers."""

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
from tcsolve.mpi.nccl import ADVICE, NcclCommunicators
from tcsolve.mpi.runtime import load_mpi

_MESSAGE_BYTES = 2**30  # Open MPI refuses counts above 2³¹
_address: Callable[[Array], int] = attrgetter("data.ptr")  # of a CuPy array


def _reals(buffer: Array) -> Array:
    return buffer.reshape(-1).view(buffer.dtype.char.lower())


class Transport:
    """MPI on host memory, and the base class of the GPU transports.

    An array is sent or received in a buffer, which is a contiguous copy or the array itself.
    Buffers are allocated before the vote, so that an exchange cannot run out of memory on one rank alone.
    """

    name = "mpi"

    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        self.device, self._scopes = device, scopes

    def connect(self) -> None:
        """Do the collective part of the set-up. `agree_on_failure` has to follow."""

    @property
    def connection_error(self) -> str | None:
        """Why `connect` has failed, or None."""
        return None

    def agree_on_failure(self) -> None:
        """Disable the transport on every rank if it has failed on any. This is collective."""

    def close(self) -> None:
        """Undo `connect`. This is collective."""

    def buffer(self, array: Array, packed: bool) -> Array:
        if array.flags.c_contiguous:
            return array
        if packed:
            return self.device.xp.ascontiguousarray(array)
        return self.device.xp.empty(array.shape, array.dtype)

    def pack(self, array: Array, buffer: Array) -> None:
        """Copy an array into its send buffer."""
        if buffer is not array:
            buffer[...] = array

    def unpack(self, array: Array, buffer: Array) -> None:
        """Copy a receive buffer into its array."""
        if buffer is not array:
            array[...] = buffer

    def synchronize(self) -> None:
        """Wait for the GPU, since MPI ignores streams. Before the vote, an error can still be shared."""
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
        # Unlike Allreduce, a Reduce followed by a Bcast gives every rank the same bits.
        for part in self._messages(_reals(buffer)):
            if comm.rank == 0:
                comm.Reduce(load_mpi().IN_PLACE, part)
            else:
                comm.Reduce(part, None)
            comm.Bcast(part)


class CudaMpi(Transport):
    """An MPI library that reads and writes GPU memory directly."""

    name = "cuda-mpi"

    def broadcast(self, shared: Sequence[Message], scope: Scope) -> list[Any]:
        for root, buffer in shared:
            for part in self._bytes(buffer):  # without UCX, Open MPI's Ibcast takes no device memory
                self._scopes[scope].Bcast(part, root)
        return []


class Staged(Transport):
    """Any MPI library, with buffers in pinned host memory."""

    name = "staged"

    def buffer(self, array: Array, packed: bool) -> Array:
        buffer = pinned(array.shape, array.dtype)
        if packed:
            self.pack(array, buffer)
        return buffer

    def pack(self, array: Array, buffer: Array) -> None:
        load_cupy().ndarray.get(array, out=buffer, blocking=False)

    def unpack(self, array: Array, buffer: Array) -> None:
        on_gpu = super().buffer(array, packed=False)
        load_cupy().ndarray.set(on_gpu, buffer)
        super().unpack(array, on_gpu)
        self.synchronize()  # before the pinned memory returns to its pool


class Nccl(Transport):
    """NCCL on the current stream.

    The host waits for the end of each exchange. So no other wait for the GPU can be stuck behind a failed
    exchange, and two communicators are never active at once, which could deadlock.
    """

    name = "nccl"
    _has_been_used = False

    def __init__(self, device: Device, scopes: dict[Scope, Any]) -> None:
        super().__init__(device, scopes)
        self._nccl, self._comms = toolkit.binding("NCCL"), NcclCommunicators(device, scopes)

    def connect(self) -> None:
        self._comms.connect()

    @property
    def connection_error(self) -> str | None:
        return None if self._has_been_used else self._comms.failure

    def agree_on_failure(self) -> None:
        self._comms.agree_on_failure()

    def close(self) -> None:
        self._comms.close()

    def synchronize(self) -> None:
        if failure := self._comms.failure:
            raise DeviceUnavailableError(f"NCCL has failed on this communicator before ({failure}): {ADVICE}")
        self._has_been_used = True
        # A receiver's kernel holds multiprocessors while it waits, so no rank votes before its data is ready.
        super().synchronize()

    def _grouped(self, calls: list[tuple[Any, ...]]) -> list[Any]:
        """Make the NCCL calls as one group, and wait. Each is a function and its arguments but the stream."""
        if calls:
            with self._comms.alarm_on_error():
                stream = load_cupy().cuda.get_current_stream()
                self._nccl.groupStart()
                try:
                    for call, *arguments in calls:
                        call(*arguments, stream.ptr)
                finally:
                    self._nccl.groupEnd()
                self._comms.synchronize(stream)
        return []

    def _calls(self, call: Any, messages: Sequence[Message]) -> list[tuple[Any, ...]]:
        return [
            (call, _address(array), array.nbytes, self._nccl.NCCL_UINT8, peer) for peer, array in messages
        ]

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Any]:
        comm = self._comms["all"]
        return self._grouped(self._calls(comm.send, sends) + self._calls(comm.recv, receives))

    def broadcast(self, shared: Sequence[Message], scope: Scope) -> list[Any]:
        return self._grouped(self._calls(self._comms[scope].bcast, shared)) if shared else []

    def allreduce_sum(self, buffer: Array, scope: Scope) -> None:
        flat = _reals(buffer)
        kind = self._nccl.NCCL_FLOAT64 if flat.dtype == np.float64 else self._nccl.NCCL_FLOAT32
        address = _address(flat)
        self._grouped(
            [(self._comms[scope].allReduce, address, address, flat.size, kind, self._nccl.NCCL_SUM)]
        )


BETWEEN_GPUS: dict[str, type[Transport]] = {kind.name: kind for kind in (Nccl, CudaMpi, Staged)}


def has_nccl() -> bool:
    with contextlib.suppress(DeviceUnavailableError):
        return bool(toolkit.version("NCCL"))
    return False


def is_cuda_aware() -> bool | None:
    """Return whether the MPI library accepts GPU memory, or None if it cannot tell."""
    with contextlib.suppress(OSError, AttributeError):
        answer = bool(ctypes.CDLL(load_mpi().__file__).MPIX_Query_cuda_support())
        vendor, version = load_mpi().get_vendor()
        # Before version 5, Open MPI reports how it was built, and not what works at run time.
        return None if answer and vendor == "Open MPI" and version < (5,) else answer
    return None


def capabilities(device: Device) -> tuple[str, bool, bool | None]:
    """Return a unique name of this rank's GPU, whether it can use NCCL, and whether MPI is CUDA-aware."""
    with device.active():
        name = f"{load_mpi().Get_processor_name()}/{load_cupy().cuda.Device().pci_bus_id}"
    return name, has_nccl() and "MIG" not in device.label, is_cuda_aware()


def choose(ranks: list[tuple[str, bool, bool | None]], requested: str | None) -> type[Transport]:
    """Return the `requested` transport, or the first that the `capabilities` of all ranks allow."""
    gpus, nccl, aware = zip(*ranks, strict=True)
    obstacles = {}
    if len(set(gpus)) < len(gpus):
        obstacles["nccl"] = "ranks share a GPU"
    elif not all(nccl):
        obstacles["nccl"] = "NCCL cannot be used"
    # An MPI library that cannot tell counts as CUDA-aware only if the user has requested a transport.
    if False in aware or (None in aware and not requested):
        obstacles["cuda-mpi"] = "the MPI library is not CUDA-aware"
    if requested in obstacles:
        raise DeviceUnavailableError(
            f"transport {requested!r} is unavailable: {obstacles[requested]}; 'staged' always works"
        )
    return BETWEEN_GPUS[requested or next(name for name in BETWEEN_GPUS if name not in obstacles)]


def describe() -> str:
    """Name the MPI library and the available transports. This starts MPI."""
    vendor, version = load_mpi().get_vendor()
    usable = {"nccl": has_nccl(), "cuda-mpi": is_cuda_aware(), "staged": True} if gpu_count() else {}
    names = [name for name in usable if usable[name]]
    return f"{vendor} {'.'.join(map(str, version))}; transports: {', '.join([*names, Transport.name])}"
