"""The simulator's NCCL: how communicators connect and end, and what a failure does."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

gpusim = pytest.importorskip("gpusim")
cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

RANK = """
import os, sys, time, cupy as cp, gpusim, numpy as np
from cupy.cuda import nccl
from gpusim import communicator
rank = int(sys.argv[1])
cp.cuda.Device(rank).use()
first, second = (nccl.NcclCommunicator({size}, name, rank) for name in {names!r})
x = cp.asarray(np.ones(3))

def fails(comm):
    try:
        comm.check_async_error()
    except nccl.NcclError as error:
        return error.status
    return 0

with gpusim.expected_faults() as faults:
{body}
print(len(faults), *faults, flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def folder_for_messages(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def reports(body, size=2, statuses=None):
    """The first line that each rank prints. A rank lives on until all have printed."""
    from cupy.cuda import nccl

    names = nccl.get_unique_id(), nccl.get_unique_id()
    code = RANK.format(size=size, names=names, body=textwrap.indent(textwrap.dedent(body), "    "))
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["GPUSIM_DEVICES"] = str(size)
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", code, str(rank)], **options) for rank in range(size)]
    lines = [rank.stdout.readline().strip() for rank in ranks]
    for rank in ranks:
        rank.stdin.close()
        rank.stdout.close()
    assert [rank.wait() for rank in ranks] == (statuses or [0] * size)
    return lines


@pytest.mark.ranks
def test_a_destroy_is_met_by_a_destroy_or_an_abort():
    assert reports("first.destroy(); second.abort() if rank else second.destroy()") == ["0", "0"]


@pytest.mark.ranks
def test_a_destroy_does_not_wait_for_a_peer_that_has_exited():
    assert reports("os._exit(0) if rank else first.destroy()") == ["0", ""]


@pytest.mark.ranks
def test_every_ending_waits_for_the_peers():
    alone, other = reports("""
        communicator.PATIENCE = 0.2
        if rank == 0:
            del first
            second.abort()""")
    assert alone.startswith("2 ncclCommDestroy: Fault: deadlock: rank 1 lives on")
    assert "ncclCommAbort: Fault: deadlock: rank 1 lives on" in alone
    assert other == "0"


@pytest.mark.ranks
def test_an_ending_at_exit_waits_too():
    lines = reports(
        """
        if rank == 0:
            communicator.PATIENCE = 0.2
            sys.exit()
        while communicator.is_running(communicator.communicators()[0].processes[0]):
            time.sleep(0.01)""",
        statuses=[70, 0],
    )
    assert lines == ["", "0"]


@pytest.mark.ranks
def test_a_connection_is_made_by_the_first_call_and_holds_the_host():
    lines = reports("""
        communicator.PATIENCE = 0.2
        if rank == 1:
            os.environ["GPUSIM_CGROUPS"] = "1"
            communicator.machine.devices[0] = None
        for _ in range(1 + rank):
            try:
                first.bcast(x.data.ptr, 3, nccl.NCCL_FLOAT64, 0, 0)
            except nccl.NcclError as error:
                print(error, end=" ")""")
    assert "never connected" in lines[0]
    assert "invalid device ordinal" in lines[1] and "used after a fatal error" in lines[1]


@pytest.mark.ranks
def test_a_fatal_error_leaves_the_peer_waiting_with_no_error():
    lines = reports("""
        if rank == 0:
            gpusim.fail_nccl(after=1)
        try:
            for _ in range(2):
                first.bcast(x.data.ptr, 3, nccl.NCCL_FLOAT64, 0, 0)
            print(any(cp.cuda.Stream.null.done for _ in range(300)), fails(first), end=" ")
        except nccl.NcclError as error:
            print(error.status, end=" ")
        if rank == 1:
            communicator.wait_until(lambda: communicator.communicators()[1].has_left(0), "")
            communicator.PATIENCE = 0.2
        second.abort()
        communicator.PATIENCE = 300
        first.abort()""")
    assert lines[0] == "2 0"
    assert lines[1].startswith("False 0 1 ncclCommAbort: Fault: deadlock: freeing its memory waits")


@pytest.mark.ranks
def test_destroying_in_different_orders_deadlocks():
    lines = reports("""
        communicator.PATIENCE = 0.2
        for comm in (first, second) if rank else (second, first):
            comm.destroy()""")
    assert "deadlock" in "".join(lines)


@pytest.mark.ranks
def test_a_broken_network_stalls_a_chain_of_ranks():
    lines = reports(
        """
        if rank == 0:
            gpusim.break_network()
        if rank > 0:
            first.recv(x.data.ptr, 3, nccl.NCCL_FLOAT64, rank - 1, 0)
        if rank < 2:
            first.send(x.data.ptr, 3, nccl.NCCL_FLOAT64, rank + 1, 0)
        while not fails(first):
            time.sleep(0.001)
        print(any(cp.cuda.Stream.null.done for _ in range(300)), fails(first), fails(second), end=" ")
        first.abort()
        cp.cuda.Device().synchronize()""",
        size=3,
    )
    assert lines == ["False 6 0 0"] * 3


@pytest.fixture
def comm():
    from cupy.cuda import nccl

    comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    yield comm
    comm.abort()
    gpusim.mend_network()
    cp.cuda.Device().synchronize()


def add_up(comm, x, stream=0):
    from cupy.cuda import nccl

    comm.allReduce(x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, stream)


@pytest.mark.parametrize("ending", ["destroy", "abort"])
def test_use_after_the_end(comm, ending):
    from cupy.cuda import nccl

    x = cp.ones(3)
    nccl.groupStart()
    add_up(comm, x)
    getattr(comm, ending)()
    for action in (nccl.groupEnd, lambda: add_up(comm, x), comm.check_async_error):
        with gpusim.expected_faults() as faults, pytest.raises(nccl.NcclError):
            action()
        assert len(faults) == 1


def test_lost_work_holds_what_is_behind_it_until_the_abort(comm):
    from cupy.cuda import nccl, runtime

    x, block = cp.ones(3), runtime.malloc(8)
    cp.cuda.Device().synchronize()
    stream, follower, apart = (cp.cuda.Stream(non_blocking=True) for _ in range(3))
    before = stream.record()
    gpusim.break_network()
    add_up(comm, x, stream.ptr)
    after = stream.record()
    follower.wait_event(after)
    assert not any(stream.done or after.done or follower.done for _ in range(300))
    before.synchronize()
    apart.synchronize()
    for wait in (stream.synchronize, after.synchronize, lambda: x.get(follower), lambda: runtime.free(block)):
        with gpusim.expected_faults(), pytest.raises(runtime.CUDARuntimeError, match="deadlock"):
            wait()
    with pytest.raises(nccl.NcclError) as caught:
        comm.check_async_error()
    assert caught.value.status == 6
    comm.abort()
    assert np.isnan(x.get(follower)).all()
    runtime.free(block)


def test_polling_starves_the_proxy_thread_unless_it_yields(comm):
    stream = cp.cuda.Stream.null
    with gpusim.share_core():
        add_up(comm, cp.ones(3))
        with gpusim.expected_faults() as faults:
            while not stream.done:
                pass
        assert "starves" in faults[0]
        add_up(comm, cp.ones(3))
        while not stream.done:
            os.sched_yield()


def test_destroy_behind_lost_work_deadlocks(comm):
    gpusim.break_network()
    add_up(comm, cp.ones(3))
    with gpusim.expected_faults() as faults:
        comm.destroy()
    assert "call ncclCommAbort" in faults[0]
