"""What ranks run on the simulator to strain NCCL: `nccl_scenarios.py DEVICE SCENARIO...`."""

import gc
import itertools
import logging
import os
import signal
import sys
import warnings
from unittest import mock

import pytest
from scenarios import main
from support import assert_contract, normal

import tcsolve
from tcsolve import mpi
from tcsolve.mpi.guard import signals
from tcsolve.mpi.nccl import NcclCommunicators

A, B = normal(40, 40), normal(40)


def solves(comm, transport=None, grid=None, expected="nccl"):
    matrix = mpi.distribute(A, comm, grid, 8, transport=transport)
    x, report = tcsolve.solve_with_report(matrix, B, precision="fp16", device="cuda")
    assert_contract(A, x, B)
    assert report.transport == (transport or expected)
    return matrix


def live_communicators():
    from gpusim.communicator import communicators

    return len(communicators())


def is_refused(comm, cause, transport=None, grid=None):
    with pytest.raises(tcsolve.DeviceUnavailableError, match=f"{cause}.*transport='staged'"):
        solves(comm, transport, grid)


def a_broken_network(world, device):
    import gpusim

    comm = world.Dup()
    solves(comm)
    if comm.rank == 1:
        gpusim.break_network()
    is_refused(comm, "NCCL_ERROR")
    gpusim.mend_network()
    is_refused(comm, "NCCL has failed")
    solves(comm, "staged")
    comm.Free()
    solves(world)


def fatal_errors(world, device):
    """One rank's call fails, early or late in a solve. NCCL tells the others nothing."""
    import gpusim
    from gpusim.communicator import network

    grid, victims = (2, world.size // 2), itertools.cycle(range(world.size))
    for share in (0, 0.1, 0.5, 0.9):
        comm = world.Dup()
        mpi.distribute(tcsolve.device.load_cupy().asarray(A), comm, grid, 8)
        gpusim.fail_nccl(after=10**6)
        solves(comm, grid=grid)
        calls, network.calls_before_failure = 10**6 - network.calls_before_failure, None
        if comm.rank == (victim := next(victims)):
            gpusim.fail_nccl(after=int(share * calls))
        is_refused(comm, f"rank {victim}.*NCCL_ERROR_SYSTEM_ERROR", grid=grid)
        assert live_communicators() == 0
        is_refused(comm, "NCCL has failed", grid=grid)
        comm.Free()


def a_failed_gpu(world, device):
    """A query then returns the error for ever, and never "finished"."""
    from gpusim import native

    solves(comm := world.Dup())
    query, signature = native.API["cudaEventQuery"]
    with mock.patch.dict(
        native.API, cudaEventQuery=(lambda event: 719 * world.rank or query(event), signature)
    ):
        is_refused(comm, "cudaError719")
    comm.Free()


def falls_back(comm, cause):
    with mock.patch.object(logging.getLogger("tcsolve"), "warning") as warning:
        solves(comm, expected="staged")
        solves(comm, expected="staged")
    assert warning.call_count == (comm.rank == 0)
    assert comm.rank or cause in str(warning.call_args)
    is_refused(comm, cause, "nccl")


def one_gpu_for_each_task(world, device):
    os.environ.update(CUDA_VISIBLE_DEVICES=str(world.rank), GPUSIM_CGROUPS="1")
    falls_back(world, "invalid device ordinal")
    assert live_communicators() == 0


def one_rank_cannot_connect(world, device):
    """The others are then held inside NCCL for good."""
    import gpusim
    from cupy_backends.cuda.libs import nccl

    with mock.patch.object(signals, "GRACE_SECONDS", 0.2):
        with mock.patch.object(nccl, "get_unique_id", side_effect=nccl.NcclError(2)):
            falls_back(world.Dup(), "NCCL_ERROR_SYSTEM_ERROR")
        if world.rank == 1:
            gpusim.fail_nccl()
        falls_back(world.Dup(), "NCCL_ERROR_SYSTEM_ERROR")


def one_core_for_each_rank(world, device):
    import gpusim

    with gpusim.share_core():
        solves(world)


def one_rank_raises(world, device):
    solves(world)
    if world.rank == 1:
        raise KeyError("the program's own")
    world.barrier()


def freed_and_forgotten_communicators(world, device):
    """Destroying and aborting are collective, so neither may be left to one rank's garbage collector."""
    import cupy

    solves(world)
    before = live_communicators()
    comm = world.Dup()
    solves(comm)
    assert live_communicators() == before + 2  # that of all ranks, and that of the row
    gc.collect()
    comm.Free()

    comm = world.Dup()
    matrix = mpi.distribute(cupy.asarray(A), comm, block=8)
    comm.Free()
    assert_contract(A, tcsolve.solve(matrix, B, precision="fp16"), B)
    for rank in range(world.size):
        assert live_communicators() == before + 2
        if world.rank == rank:
            del matrix
        gc.collect()
        mpi.distribute(A, comm := world.Dup())
        comm.Free()


def shares_on_one_gpu(world, device):
    import cupy

    layout = A.shape, world, (1, world.size), 8
    share = mpi.distribute(A, world, *layout[2:]).local
    with cupy.cuda.Device(0), pytest.warns(RuntimeWarning, match="rank 1.*cuda:0.*idle") as caught:
        matrix = mpi.from_local(cupy.asarray(share), *layout)
    assert [warning.filename for warning in caught] == [__file__]
    assert_contract(A, tcsolve.solve(matrix, B, precision="fp16"), B)
    with cupy.cuda.Device(world.size - 1 - world.rank), warnings.catch_warnings(action="error"):
        mpi.from_local(cupy.asarray(share), *layout)


def interrupts(world, device):
    """One rank is interrupted while NCCL connects, while it polls, and while it is destroyed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted_in(name):
        original = getattr(NcclCommunicators, name)

        def method(*arguments):
            if world.rank == 1:
                signal.raise_signal(signal.SIGINT)
            return original(*arguments)

        return mock.patch.object(NcclCommunicators, name, method)

    comm = world.Dup()
    for name in ("connect", "synchronize"):
        with interrupted_in(name), pytest.raises(KeyboardInterrupt):
            solves(comm)
        solves(comm)
    gc.collect()
    comm.Free()
    with interrupted_in("close"), pytest.raises(KeyboardInterrupt):
        solves(world)
    solves(world)


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
