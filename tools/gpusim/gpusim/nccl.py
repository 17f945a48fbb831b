"""NCCL between the processes of one machine, through files in a temporary folder."""

import ctypes
import functools
import os
import struct
import tempfile

import ml_dtypes
import numpy as np

from . import shutdown
from .communicator import SYSTEM_ERROR, Communicator, network, tell_of_failure
from .machine import machine
from .native import ARM, AT_EXIT, LIBRARIES, Fault, Status, api, c_string, write
from .operands import vector
from .proxy import proxy

TYPES = [
    np.int8,
    np.uint8,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
    np.float16,
    np.float32,
    np.float64,
    ml_dtypes.bfloat16,
]
OPERATIONS = [np.add, np.multiply, np.maximum, np.minimum, np.add]  # the last is the average
PAIRWISE = "ncclSend", "ncclRecv"
REMOTE_ERROR = 6  # ncclRemoteError
_group = []  # one list of deferred calls per open ncclGroupStart

AT_EXIT[LIBRARIES["nccl"]] = shutdown.hand_over
api("ncclGetVersion", "p")(lambda out: write(out, "i", 22800))
api("ncclGetErrorString", "i")(lambda status: c_string(machine.last_error))
api("ncclGetUniqueId", "p")(
    lambda out: write(out, "128s", f"{tempfile.gettempdir()}/nccl-{os.urandom(8).hex()}".encode())
)
for _name, _field in (("Count", "size"), ("UserRank", "rank"), ("CuDevice", "device")):
    api(f"ncclComm{_name}", "pp")(lambda comm, out, f=_field: write(out, "i", getattr(machine.find(comm), f)))


@api("ncclCommInitRankConfig", "*")
def initialise(words):
    identity = ctypes.string_at(words[2], 128) if ARM else struct.pack("16Q", *words[6:22])
    comm = Communicator(
        identity.split(b"\0")[0].decode(), words[1] % 2**32, words[3 if ARM else 2] % 2**32, machine.device
    )
    ours = np.array([machine.devices[machine.device], os.getpid()])
    devices, processes = zip(*comm.everyone(("all", "init"), ours, setup=True), strict=True)
    if len(set(devices)) < comm.size:
        raise Status(5, "duplicate GPU detected: two ranks of a communicator share a device")
    write(words[0], "Q", network.join(comm, processes, devices))


@api("ncclCommSplit", "piip")
def split(comm, color, key, out):
    comm = machine.find(comm)
    comm.splits += 1
    choices = comm.everyone(("all", "split"), np.array([color, key, comm.rank]), setup=True)
    members = [r for _, r in sorted((k, r) for c, k, r in choices if c == color)]
    prefix = f"{comm.prefix}.{comm.splits}.{color}"
    part = Communicator(prefix, len(members), members.index(comm.rank), comm.device)
    places = ([of_ranks[r] for r in members] for of_ranks in (comm.processes, comm.devices))
    write(out, "Q", network.join(part, *places) if color >= 0 else 0)


@api("ncclCommDestroy ncclCommAbort", "p")
def close(handle):
    if handle:
        comm = machine.find(handle)
        del machine.objects[handle]
        comm.close("destroyed" if machine.call == "ncclCommDestroy" else "aborted")


@api("ncclCommGetAsyncError", "pp")
def asynchronous_error(comm, out):
    failed = machine.find(comm).has_failed()
    if failed:
        machine.last_error = "the network failed, or a peer has gone"
        tell_of_failure()
    write(out, "i", REMOTE_ERROR if failed else 0)


api("ncclGroupStart")(lambda: _group.append([]))


@api("ncclGroupEnd")
def end_group():
    calls = _group.pop()
    if _group:
        _group[-1].extend(calls)
        return
    for comm in dict.fromkeys(comm for _, comm, _, _ in calls if not comm.closed):
        if comm.dead:
            raise Fault("a communicator is used after a fatal error; call ncclCommAbort")
        if network.is_failing():
            comm.die(SYSTEM_ERROR, "unhandled system error")
        pairs = [peer if name in PAIRWISE else None for name, its, peer, _ in calls if its is comm]
        comm.connect(comm.peers if None in pairs else pairs)
    for name, comm, peer, _ in calls:
        comm.posted[peer] += name == "ncclRecv"
    for *_, call in sorted(calls, key=lambda named: named[0] != "ncclSend"):
        call()
    for name, comm, peer, _ in calls:
        comm.blocking[peer] += name == "ncclSend"


def operation(name, signature):
    """Register a call whose last two arguments are the communicator and the stream."""

    def register(model):
        @api(name, signature + "pp")
        def call(*args):
            comm = machine.find(args[-2])

            def work():
                if comm.closed:
                    raise Fault(f"{name} runs after its communicator was destroyed or aborted")
                model(comm, *args[:-2])
                if comm.stuck:
                    machine.stall(comm)
                proxy.take(machine.operation)

            submit = functools.partial(machine.submit, machine.stream(args[-1]), work, name)
            _group.append([(name, comm, args[-3], submit)])
            end_group()

        return model

    return register


def outgoing(address, kind, n):
    data = vector(address, TYPES[kind], n)
    machine.count("sent_bytes", data.nbytes)
    return data


@operation("ncclSend", "ppii")
def send(comm, address, n, kind, peer):
    comm.send(peer, ("pair", n, kind), outgoing(address, kind, n))
    comm.send(peer, ("posted",), np.array([comm.posted[peer]]))


@operation("ncclRecv", "ppii")
def receive(comm, address, n, kind, peer):
    vector(address, TYPES[kind], n, write=True)[...] = comm.receive(peer, ("pair", n, kind), TYPES[kind], n)
    if comm.receive(peer, ("posted",), int, 1)[0] < comm.blocking[peer] and not comm.stuck:
        raise Fault(f"deadlock: ranks {comm.rank} and {peer} both send before they receive; group the calls")


@operation("ncclBroadcast", "pppii")
def broadcast(comm, source, target, n, kind, root):
    label = ("all", "broadcast", n, kind, root)
    if comm.rank == root:
        data = outgoing(source, kind, n)
        for peer in range(comm.size):
            comm.send(peer, label, data)
    vector(target, TYPES[kind], n, write=True)[...] = comm.receive(root, label, TYPES[kind], n)


operation("ncclBcast", "ppii")(lambda comm, address, *rest: broadcast(comm, address, address, *rest))


@operation("ncclAllGather", "pppi")
def all_gather(comm, source, target, n, kind):
    parts = comm.everyone(("all", "gather", n, kind), outgoing(source, kind, n))
    vector(target, TYPES[kind], n * comm.size, write=True)[...] = np.concatenate(parts)


def combined(how, parts):
    total = functools.reduce(OPERATIONS[how], parts)
    return total / len(parts) if how == 4 else total


@operation("ncclAllReduce", "pppii")
@operation("ncclReduce", "pppiii")
def reduce(comm, source, target, n, kind, how, root=None):
    parts = comm.everyone(("all", "reduce", n, kind, how, root), outgoing(source, kind, n))
    if root in (None, comm.rank):
        vector(target, TYPES[kind], n, write=True)[...] = combined(how, parts)


@operation("ncclReduceScatter", "pppii")
def reduce_scatter(comm, source, target, n, kind, how):
    parts = comm.everyone(("all", "scatter", n, kind, how), outgoing(source, kind, n * comm.size))
    vector(target, TYPES[kind], n, write=True)[...] = combined(how, parts).reshape(-1, n)[comm.rank]
