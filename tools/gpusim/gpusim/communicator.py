"""One rank's end of an NCCL communicator. Messages and notices are files in a temporary folder.

A notice tells a peer of a lasting state:
"cut": this process has lost the network.
"stuck": this rank's work hangs, so it sends no more.
"failed": this process has met a fatal error, and has yet to abort. Any work that waits may now hang.
"destroyed": this rank is in ncclCommDestroy, or past it.
"aborted": this rank is in ncclCommAbort, or past it.
"""

import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .machine import machine
from .native import Fault, Invalid, Status, pause

PATIENCE = float(os.environ.get("GPUSIM_NCCL_TIMEOUT", 300))
UNHANDLED_CUDA_ERROR, SYSTEM_ERROR = 1, 2


def wait_until(condition, complaint, sleep=time.sleep):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Fault(f"deadlock: {complaint}")
        sleep(0.0005)


def exists(name):
    return os.access(name, os.F_OK)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


@dataclass(eq=False)
class Communicator:
    prefix: str
    size: int
    rank: int
    device: int
    processes: list = field(default_factory=list)  # by rank
    devices: list = field(default_factory=list)  # by rank, as the machine numbers them
    connected: set = field(default_factory=set)  # the peers that it has exchanged anything with
    connecting: bool = False  # whether a thread waits for a peer's connection
    dead: bool = False  # a call has returned a fatal error
    sent: Counter = field(default_factory=Counter)
    received: Counter = field(default_factory=Counter)
    posted: Counter = field(default_factory=Counter)  # ncclRecv calls, by peer
    blocking: Counter = field(default_factory=Counter)  # ncclSend calls of groups that have ended, by peer
    splits: int = 0
    stuck: bool = False  # no work on it will finish any more
    awaited: set = field(default_factory=set)  # the ranks that its hanging work needs
    closed: bool = False

    @property
    def peers(self):
        return [peer for peer in range(self.size) if peer != self.rank]

    def file(self, kind, sender, receiver, number=0):
        """A name, and no Path: a rank that waits looks for several files each millisecond."""
        return f"{self.prefix}-{kind}-{sender}-{receiver}-{number}"

    def announce(self, notice):
        for peer in self.peers:
            if is_running(self.processes[peer]):
                Path(self.file(notice, self.rank, peer)).touch()

    def heard(self, peer, *notices):
        return any(exists(self.file(notice, peer, self.rank)) for notice in notices)

    def has_left(self, peer):
        return self.heard(peer, "destroyed", "aborted") or not is_running(self.processes[peer])

    def is_cut_from(self, peer):
        return self.stuck or self.heard(peer, "cut", "stuck")

    def hang_on(self, peer):
        """Work that needs `peer` can never finish, and so neither can any later work of this process."""
        self.awaited.add(peer)
        for comm in communicators():
            if not comm.stuck:
                comm.stuck = True
                comm.announce("stuck")

    def has_failed(self):
        """Whether hanging work has met an error. A rank that only waits for a waiting peer sees none."""
        if self.awaited and self.heard(self.rank, "cut"):
            return True
        return any(self.heard(peer, "cut") or self.has_left(peer) for peer in self.awaited)

    def cut(self):
        self.stuck = True
        self.announce("cut")
        Path(self.file("cut", self.rank, self.rank)).touch()

    def die(self, status, message):
        """Fail for good. A peer's work that needs this rank hangs, and shows no error."""
        self.dead = True
        self.announce("stuck")
        tell_of_failure()
        raise Status(status, message)

    def connect(self, peers):
        """Connections are made when they are first needed, and the host waits for the other end."""
        peers = sorted(set(peers) - self.connected - {self.rank})
        for peer in peers:
            self.check_rank(peer)
            if os.environ.get("GPUSIM_CGROUPS") and self.devices[peer] not in machine.devices:
                self.die(UNHANDLED_CUDA_ERROR, "Cuda failure 101 'invalid device ordinal'")
        for peer in peers:
            Path(self.file("connected", self.rank, peer)).touch()
        self.connecting = True
        try:
            complaint = f"one of the ranks {peers} never connected"
            wait_until(lambda: all(self.heard(peer, "connected") for peer in peers), complaint, pause)
        finally:
            self.connecting = False
        self.connected.update(peers)

    def check_rank(self, peer):
        if not 0 <= peer < self.size:
            raise Invalid(f"rank {peer} of {self.size}")

    def send(self, peer, label, data, setup=False):
        """Send `data`. The messages that set a communicator up do not need the network."""
        self.check_rank(peer)
        if not setup and self.is_cut_from(peer):
            self.hang_on(peer)
            return
        self.sent[peer, label[0]] += 1
        path = self.file(label[0], self.rank, peer, self.sent[peer, label[0]])
        draft = Path(f"{path}~")
        draft.write_bytes(repr(label).encode() + b"\n" + data.tobytes())
        draft.replace(path)

    def receive(self, peer, label, dtype, count, setup=False):
        """The `count` entries that `peer` sent, or set bits if they can never arrive."""
        self.check_rank(peer)
        path = self.file(label[0], peer, self.rank, self.received[peer, label[0]] + 1)
        wait_until(
            lambda: exists(path) or (not setup and (self.is_cut_from(peer) or someone_has_failed())),
            f"rank {peer} never joined {label}",
        )
        if not setup and (self.stuck or not exists(path)):
            self.hang_on(peer)
            return np.full(count * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)
        self.received[peer, label[0]] += 1
        message = Path(path)
        theirs, _, data = message.read_bytes().partition(b"\n")
        message.unlink()
        if theirs.decode() != repr(label):
            raise Fault(f"rank {self.rank} called {label} while rank {peer} called {theirs.decode()}")
        return np.frombuffer(data, dtype)

    def everyone(self, label, data, setup=False):
        for peer in range(self.size):
            self.send(peer, label, data, setup)
        return [self.receive(peer, label, data.dtype, data.size, setup) for peer in range(self.size)]

    def close(self, notice):
        """Leave the communicator, together with every peer that still runs."""
        if self.connecting:
            raise Fault("another thread is inside a call on this communicator")
        self.closed = True
        for comm in communicators():
            for peer in comm.peers:
                Path(comm.file("failed", comm.rank, peer)).unlink(missing_ok=True)
        self.announce(notice)
        try:
            if (machine.release(self) or self.dead) and notice == "destroyed":
                raise Fault("deadlock: it waits for work that the network lost; call ncclCommAbort")
            for peer in self.peers:
                complaint = f"rank {peer} lives on, and has neither destroyed nor aborted this communicator"
                wait_until(lambda peer=peer: self.has_left(peer), complaint, pause)
            complaint = "freeing its memory waits for hanging work on another communicator"
            wait_until(lambda: not machine.stalls, complaint, pause)
        finally:
            for path in self.inbox():
                path.unlink(missing_ok=True)

    def inbox(self):
        prefix = Path(self.prefix)
        return prefix.parent.glob(f"{prefix.name}-*-*-{self.rank}-*[0-9]")


def communicators():
    return [item for item in machine.objects.values() if isinstance(item, Communicator)]


def tell_of_failure():
    for comm in communicators():
        comm.announce("failed")


def someone_has_failed():
    return any(comm.heard(peer, "failed") for comm in communicators() for peer in comm.peers)


class Network:
    """This process's link to the others."""

    broken = False
    calls_before_failure = None

    def cut(self):
        self.broken = True
        for comm in communicators():
            comm.cut()

    def is_failing(self):
        """Count a call, and return whether it is the one that is to fail."""
        left = self.calls_before_failure
        self.calls_before_failure = left - 1 if left else None
        return left == 0

    def join(self, comm, processes, devices):
        """Return the handle of a new communicator."""
        comm.processes, comm.devices = list(processes), list(devices)
        if self.broken:
            comm.cut()
        return machine.keep(comm)


network = Network()
