"""The CUDA runtime API: devices, memory, copies, streams, events and graphs."""

import ctypes
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from . import capture
from .machine import Stream, machine, merge
from .memory import PAGE, host_bytes, kernels
from .native import LOCK, SHORTCUTS, Fault, Invalid, NotModelled, Status, api, c_string, write
from .proxy import proxy
from .specification import BLOCKS_PER_SM, FP64_RATIO, SHARED_OPT_IN, THREADS_PER_SM

memory = machine.memory
ATTRIBUTES = {
    1: 1024, 2: 1024, 3: 1024, 4: 64, 5: 2**31 - 1, 6: 65535, 7: 65535, 8: 49152, 9: 65536, 10: 32, 12: 65536,
    13: 1410000, 16: machine.sms, 19: 1, 31: 1, 36: 1215000, 37: 5120, 38: 40 * 2**20, 39: THREADS_PER_SM,
    40: 3, 41: 1, 75: machine.arch // 10, 76: machine.arch % 10, 78: 1, 81: SHARED_OPT_IN + 1024, 82: 65536,
    87: FP64_RATIO, 95: 1, 97: SHARED_OPT_IN, 106: BLOCKS_PER_SM,
}  # fmt: skip
PROPERTY_OFFSETS = {296: 8, 304: 12, 308: 10, 320: 1, 324: 2, 328: 3, 332: 4, 336: 5, 340: 6, 344: 7, 360: 75,
                    364: 76, 384: 16, 560: 31, 588: 41, 592: 37, 596: 38, 604: 39, 624: 81, 632: 82, 668: 95,
                    672: 97, 688: 106}  # fmt: skip
ERRORS = {1: "InvalidValue", 2: "MemoryAllocation", 100: "NoDevice", 101: "InvalidDevice", 600: "NotReady",
          700: "IllegalAddress", 801: "NotSupported", 900: "StreamCaptureUnsupported",
          901: "StreamCaptureInvalidated", 902: "StreamCaptureMerge", 903: "StreamCaptureUnmatched",
          904: "StreamCaptureUnjoined", 905: "StreamCaptureIsolation", 906: "StreamCaptureImplicit",
          907: "CapturedEvent", 908: "StreamCaptureWrongThread"}  # fmt: skip

api("cudaGetLastError cudaProfilerStart cudaProfilerStop cudaDeviceSetLimit cudaGraphUpload")(lambda: 0)
api("cudaGetErrorName", "i")(lambda status: c_string(f"cudaError{ERRORS.get(status, status)}"))
api("cudaGetErrorString", "i")(lambda status: c_string(machine.last_error))
api("cudaDriverGetVersion cudaRuntimeGetVersion", "p")(lambda out: write(out, "i", 13000))
api("cudaGetDevice", "p")(lambda out: write(out, "i", machine.device))
if machine.devices:  # CuPy asks several times for each launch
    SHORTCUTS["cudaGetDevice"] = kernels.gpusim_get_device
api("cudaGetDeviceCount", "p")(lambda out: write(out, "i", len(machine.devices) + 0 * machine.device))
api("cudaDeviceGetAttribute", "pii")(lambda out, which, device: write(out, "i", ATTRIBUTES.get(which, 0)))
api("cudaDeviceGetPCIBusId", "pii")(
    lambda out, _, d: write(out, "13s", b"0000:%02x:00.0" % (machine.devices[d] + 1))
)
api("cudaDeviceGetLimit", "pi")(
    lambda out, which: write(out, "Q", {0: 1024, 1: 2**20, 2: 2**23}.get(which, 0))
)
api("cudaDeviceCanAccessPeer", "pii")(lambda out, a, b: write(out, "i", a != b))
api("cudaDeviceEnablePeerAccess", "i")(lambda peer: machine.peers.add((machine.device, peer)))
api("cudaDeviceDisablePeerAccess", "i")(lambda peer: machine.peers.discard((machine.device, peer)))


@api("cudaDeviceSynchronize")
def synchronize_device():
    capture.refuse_all(machine.captures(), capture.UNSUPPORTED, "the device is synchronized during a capture")
    machine.wait_for_device()


@api("cudaSetDevice", "i")
def set_device(device):
    if not 0 <= device < len(machine.devices) + 0 * machine.device:
        raise Status(101, "invalid device ordinal")
    machine.select(device)


@api("cudaGetDeviceProperties", "pi")
def properties(out, device):
    write(out, "1008s", b"Simulated device (sm_%d)" % machine.arch)
    write(out + 256, "B", machine.devices[device] + 1)
    write(out + 288, "Q", memory.capacity)
    write(out + 568, "i", machine.devices[device] + 1)
    for offset, attribute in PROPERTY_OFFSETS.items():
        write(out + offset, "i", ATTRIBUTES[attribute])


# ---- Memory

_host_blocks = {}
_landings = {}  # operation number -> (pinned bytes, what a copy that the host has not waited for puts there)


def poison(address, size):
    if not machine.dry:
        memory.span(address, size).fill(255)  # NaN in every floating-point format


def require_relaxed_captures():
    message = "memory is allocated or freed during a capture that is not relaxed"
    capture.refuse_all(capture.forbidding(machine.captures()), capture.UNSUPPORTED, message)


@api("cudaMalloc", "pp")
def allocate(out, size):
    require_relaxed_captures()
    address = memory.allocate(size, machine.device) if size else 0
    poison(address, size)
    write(out, "Q", address)


@api("cudaFree", "p")
def free(address):
    if address:
        require_relaxed_captures()
        machine.wait_for_device()
        memory.free(address)


@api("cudaMemGetInfo", "pp")
def memory_info(free, total):
    write(free, "Q", memory.capacity - memory.used(machine.device))
    write(total, "Q", memory.capacity)


@api("cudaHostAlloc", "pp")
def allocate_pinned(out, size):
    block = np.empty(size + PAGE, np.uint8)
    address = -(-block.ctypes.data // PAGE) * PAGE
    _host_blocks[address] = block
    memory.pin(address, size)
    write(out, "Q", address)


@api("cudaFreeHost cudaHostUnregister", "p")
def free_pinned(address):
    machine.wait_for_device()
    memory.pin(address, None)
    _host_blocks.pop(address, None)


api("cudaHostRegister", "pp")(memory.pin)


@api("cudaPointerGetAttributes", "pp")
def pointer_attributes(out, address):
    if memory.on_device(address):
        write(out, "iiQQ", 2, memory.owner(address) or 0, address, 0)
    else:
        write(out, "iiQQ", *((1, 0, address, address) if memory.is_pinned(address) else (0, -2, 0, address)))


def as_the_device_sees(host):
    """A copy of host bytes in which earlier copies from the device have landed."""
    landings = [(old, old.copy(), new) for old, new in _landings.values() if np.may_share_memory(old, host)]
    for old, _, new in landings:
        old[...] = new
    seen = host.copy(order="F")
    for old, stale, _ in landings:
        old[...] = stale
    return seen


def copy(target, source, width, kind, stream, pitches=(0, 0), rows=1, blocking=False):
    """A copy into pinned memory lands only when the host has waited for it."""
    to_device, from_device = memory.on_device(target), memory.on_device(source)
    if not width or not rows:
        return
    if (
        kind != 4
        and kind != to_device + 2 * from_device
        and not (memory.is_pinned(source) or memory.is_pinned(target))
    ):
        raise Invalid("the direction of the copy does not match its pointers")
    stream, tied = machine.stream(stream), []
    if to_device and from_device and not stream.handle and len(machine.devices) > 1:
        owners = {memory.owner(target), memory.owner(source)} - {None}
        if len(owners) > 1:  # on the default stream, a copy between devices is ordered on both
            tied = [machine.streams.setdefault((owner, 0), Stream(0, owner)) for owner in owners]
    for other in tied:
        machine.order(other)
        merge(stream.clock, other.clock)

    def rows_at(address, pitch, write):
        from .operands import matrix

        if memory.on_device(address) or memory.is_pinned(address):
            return matrix(address, np.uint8, width, rows, pitch or width, write=write)
        return np.ndarray(
            (width, rows), np.uint8, host_bytes(address, (rows - 1) * pitch + width), 0, (1, pitch)
        )

    def work():
        new, old = rows_at(source, pitches[1], False), rows_at(target, pitches[0], True)
        counter = {(1, 0): "host_to_device", (0, 1): "device_to_host"}.get(
            (to_device, from_device), "kernel_bytes"
        )
        machine.count_bytes(counter, width * rows * (2 if counter == "kernel_bytes" else 1))
        if machine.dry and not to_device:
            old.fill(0)
        if from_device and not to_device:
            for ledger in machine.ledgers:
                if ledger.reads:
                    ledger.reads(machine.traced, old if machine.dry else new)
        if machine.dry:
            return
        if (
            to_device
            and from_device
            and target != source
            and machine.operation.reads[0].meets(machine.operation.writes[0])
        ):
            raise Fault("the source and the target of a copy overlap")
        snapshot = as_the_device_sees(new) if memory.is_pinned(source) or memory.is_pinned(target) else new
        if memory.is_pinned(target):
            number = machine.operation.number
            _landings[number] = old, snapshot
            machine.operation.on_completion = lambda: np.copyto(*_landings.pop(number))
            return
        if memory.is_pinned(source):
            where = machine.operation.where
            machine.operation.on_completion = lambda: (
                np.array_equal(new, snapshot)
                or machine.report(
                    f"pinned memory was changed before the copy that reads it ({where}) had finished"
                )
            )
        old[...] = snapshot

    machine.submit(stream, work, sizes=(width * rows,))
    for other in tied:
        merge(other.clock, stream.clock)
    if (blocking and not (to_device and from_device)) or not (to_device or memory.is_pinned(target)):
        machine.wait_for(stream)


api("cudaMemcpy", "pppi")(lambda to, source, size, kind: copy(to, source, size, kind, 0, blocking=True))
api("cudaMemcpyAsync", "pppip")(copy)
api("cudaMemcpyPeer", "pipip")(lambda to, _, source, __, size: copy(to, source, size, 3, 0))
api("cudaMemcpyPeerAsync", "pipipp")(
    lambda to, _, source, __, size, stream: copy(to, source, size, 3, stream)
)
api("cudaMemcpy2D", "ppppppi")(
    lambda t, tp, s, sp, w, h, kind: copy(t, s, w, kind, 0, (tp, sp), h, blocking=True)
)
api("cudaMemcpy2DAsync", "ppppppip")(
    lambda t, tp, s, sp, w, h, kind, on: copy(t, s, w, kind, on, (tp, sp), h)
)


@api("cudaMemsetAsync", "pipp")
@api("cudaMemset", "pip")
def fill(address, value, size, stream=0):
    def work():
        data = machine.touch(address, size, write=True)
        machine.count_bytes("kernel_bytes", size)
        if not machine.dry:
            data.fill(value & 255)

    machine.submit(machine.stream(stream), work, sizes=(size,))


# ---- Streams, events and graphs


@dataclass
class Event:
    flags: int
    device: int = field(default_factory=lambda: machine.device)
    polls: tuple = (0, 0, 0)
    clock: dict = field(default_factory=dict)
    time: float | None = None
    graph: capture.Capture | None = None  # the capture in which it was last recorded
    follows: frozenset = frozenset()  # the nodes of that capture which come before it


@api("cudaStreamCreateWithPriority", "pii")
@api("cudaStreamCreateWithFlags", "pi")
@api("cudaStreamCreate", "p")
def create_stream(out, flags=0, priority=0):
    stream = Stream(0, machine.device, flags, max(-5, min(0, priority)))
    stream.handle = machine.keep(stream)
    machine.streams[stream.handle] = stream
    write(out, "Q", stream.handle)


@api("cudaStreamDestroy cudaEventDestroy cudaGraphDestroy cudaGraphExecDestroy", "p")
def destroy(handle):
    item = machine.find(handle)
    del machine.objects[handle]
    if isinstance(item, Stream) and not item.pending:
        del machine.streams[handle]


api("cudaStreamGetFlags", "pp")(lambda stream, out: write(out, "I", machine.stream(stream).flags))
api("cudaStreamGetPriority", "pp")(lambda stream, out: write(out, "i", machine.stream(stream).priority))
api("cudaStreamSynchronize", "p")(lambda stream: machine.wait_for(machine.stream(stream)))
api("cudaEventCreate", "p")(lambda out: write(out, "Q", machine.keep(Event(0))))
api("cudaEventCreateWithFlags", "pi")(lambda out, flags: write(out, "Q", machine.keep(Event(flags))))
api("cudaEventSynchronize", "p")(lambda event: machine.wait(executed(event).clock))


def executed(handle):
    """An event that stands for work which runs, so that the host may ask about it."""
    event = machine.find(handle)
    if event.graph:
        message = "an event that was recorded in a capture is synchronized or queried"
        if event.graph.ended:
            raise Invalid(message, capture.CAPTURED_EVENT)
        event.graph.refuse(capture.CAPTURED_EVENT, message)
    return event


def poll(item):
    """Work counts as finished only to a host that keeps asking, never by luck."""
    if machine.stall_before(item.clock) or proxy.holds_up(item.clock):
        raise Status(600, "device not ready")
    submitted, idle, total = item.polls
    idle = idle + 1 if submitted == machine.submitted else 1
    item.polls = machine.submitted, idle, total + 1
    if idle < 4 and total < 256 and any(tick > machine.completed.get(s, 0) for s, tick in item.clock.items()):
        raise Status(600, "device not ready")
    item.polls = 0, 0, 0
    machine.wait(item.clock, counted=False)


api("cudaEventQuery", "p")(lambda event: poll(executed(event)))


@api("cudaStreamQuery", "p")
def query_stream(stream):
    machine.require_executing(machine.stream(stream))
    poll(machine.stream(stream))


@api("cudaEventRecord", "pp")
def record(event, stream):
    event, stream = machine.find(event), machine.stream(stream)
    if event.device != stream.device:
        raise Invalid(f"an event of device {event.device} is recorded on {stream}")
    machine.require_usable(stream)
    machine.trace("record", stream)
    if stream.capture:
        stream.capture.require_valid()
        event.graph, event.follows = stream.capture, frozenset(stream.capture.follows.get(stream, ()))
        return
    machine.order(stream)
    event.clock, event.time, event.graph = dict(stream.clock), time.perf_counter(), None


@api("cudaStreamWaitEvent", "pp")
def wait_event(stream, event):
    event, stream = machine.find(event), machine.stream(stream)
    machine.require_usable(stream)
    machine.trace("stream wait", stream)
    if not (graph := event.graph):
        if stream.capture and event.time is not None:
            stream.capture.refuse(capture.ISOLATION, "a capturing stream waits for an event from outside")
        merge(stream.clock, event.clock)
        return
    if graph.ended:
        raise Invalid("a stream waits for an event of a capture that has ended", capture.CAPTURED_EVENT)
    graph.require_valid()
    if not stream.handle:
        graph.refuse(capture.IMPLICIT, "the legacy stream waits for a captured event")
    if stream.capture not in (None, graph):
        capture.refuse_all([graph, stream.capture], capture.MERGE, "a wait would merge two captures")
    stream.capture = graph
    graph.follows.setdefault(stream, set()).update(event.follows)


@api("cudaEventElapsedTime", "ppp")
def elapsed(out, start, end):
    events = executed(start), executed(end)
    if any(event.flags & 2 or event.time is None for event in events):
        raise Status(400, "invalid resource handle")
    if any(tick > machine.completed.get(s, 0) for event in events for s, tick in event.clock.items()):
        raise Status(600, "device not ready")
    write(out, "f", 1000 * (events[1].time - events[0].time))


@api("cudaLaunchHostFunc", "ppp")
def host_function(stream, function, data):
    def work():
        machine.operation.on_completion = lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)

    machine.submit(machine.stream(stream), work)


@api("cudaStreamAddCallback", "ppp")
def add_callback(stream, function, data):
    def work():
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(function)
        machine.operation.on_completion = lambda: callback(stream, 0, data)

    machine.submit(machine.stream(stream), work)


@api("cudaStreamBeginCapture", "pi")
def begin_capture(stream, mode):
    if stream < 2:
        raise Status(capture.UNSUPPORTED, "the default stream cannot be captured")
    stream = machine.stream(stream)
    if stream.capture:
        raise Invalid("the stream is capturing already", 401)
    if mode not in (capture.GLOBAL, capture.THREAD_LOCAL, capture.RELAXED):
        raise Invalid(f"capture mode {mode}")
    machine.trace("capture", stream)
    stream.capture = capture.Capture(stream, mode)


@api("cudaStreamEndCapture", "pp")
def end_capture(stream, out):
    stream = machine.stream(stream)
    if not (graph := stream.capture):
        raise Status(401, "the stream is not capturing")
    write(out, "Q", 0)
    if graph.origin is not stream:
        graph.refuse(capture.UNMATCHED, "the capture began on another stream")
    if graph.mode != capture.RELAXED and graph.thread != threading.get_ident():
        graph.refuse(capture.WRONG_THREAD, "the capture began in another thread")
    machine.trace("capture", stream)
    graph.ended = True
    for other in machine.streams.values():
        other.capture = None if other.capture is graph else other.capture
    if graph.spoiled:  # the fault has been reported, and ending the capture is the way out
        raise Status(capture.INVALIDATED, f"the capture was invalidated: {graph.spoiled}")
    if len(graph.follows.get(stream, ())) < len(graph.nodes):
        raise Invalid("a stream that joined the capture was not joined back", capture.UNJOINED)
    write(out, "Q", machine.keep(graph))


@api("cudaStreamIsCapturing", "pp")
def is_capturing(stream, out):
    stream = machine.stream(stream)
    if not stream.handle and machine.captures(blocking=True):
        raise Status(capture.IMPLICIT, "a blocking stream is capturing")
    write(out, "i", 1 + bool(stream.capture.spoiled) if stream.capture else 0)


@api("cudaGraphInstantiate", "pp")
def instantiate(out, graph):
    machine.trace("capture")
    write(out, "Q", machine.keep(machine.find(graph)))


@api("cudaGraphLaunch", "pp")
def launch_graph(graph, stream):
    graph, stream = machine.find(graph), machine.stream(stream)
    if stream.capture:
        raise NotModelled("a graph launched into a capturing stream")
    graph.require_memory()
    machine.submit(stream, lambda: None)
    launch = machine.traced
    launch.kind = "graph"
    for work, name, sizes in graph.nodes:
        machine.submit(stream, work, name, sizes, launch)


# ---- The parts of CuPy that do not pass through the runtime API


def finish(cupy):
    """Bound and poison every pool allocation, and stand in for Thrust's sorts."""

    class MemoryPool(cupy.cuda.MemoryPool):
        def malloc(self, size):
            pointer = super().malloc(size and size + 1)
            if size and memory.on_device(pointer.ptr):
                if self is cupy._default_memory_pool:
                    pointer.mem.lease = capture.Lease(pointer.ptr, size)
                used = machine.pool_bytes() if machine.ledgers else 0
                with LOCK:
                    memory.mark(pointer.ptr, size, pointer.mem.size)
                    poison(pointer.ptr, size)
                    for ledger in machine.ledgers:
                        ledger.peak_bytes = max(ledger.peak_bytes, used - ledger.base_bytes)
            return pointer

    def sort(dtype, data, keys, shape, order=None):
        def work():
            count = int(np.prod(shape))
            values = (
                machine.touch(data, count * np.dtype(dtype).itemsize, write=True).view(dtype).reshape(shape)
            )
            if order:
                machine.touch(order, 8 * count, write=True).view(np.intp)[:] = values.argsort(
                    kind="stable"
                ).ravel()
            values.sort()

        with LOCK:
            machine.submit(machine.stream(cupy.cuda.get_current_stream().ptr), work, "thrust::sort")

    cupy.cuda.MemoryPool = MemoryPool
    cupy._default_memory_pool = MemoryPool()
    cupy.cuda.set_allocator(cupy._default_memory_pool.malloc)
    cupy.cuda.thrust.sort = sort
    cupy.cuda.thrust.argsort = lambda dtype, order, data, keys, shape: sort(dtype, data, keys, shape, order)
