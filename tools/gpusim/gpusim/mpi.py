"""A CUDA-aware MPI on top of a plain one. Open MPI's manual lists the calls that take device memory."""

from mpi4py import MPI

from .machine import Operation, Spans, machine

AWARE = """Allgather Allgatherv Allreduce Alltoall Alltoallv Alltoallw Bcast Bsend Exscan Gather Gatherv
Ibsend Irecv Irsend Isend Issend Recv Reduce Reduce_scatter Reduce_scatter_block Rsend Scan Scatter Scatterv
Send Sendrecv Ssend"""
UNAWARE = "Iallgather Iallgatherv Iallreduce Ialltoall Ialltoallv Ialltoallw Ibcast Iexscan"


class CudaAware(MPI.Intracomm):
    """Its copies and parts are of this class too."""


def on_host(name, array):
    """Return the memory behind a device array. MPI knows nothing of streams, so its work has to be over."""
    if not hasattr(array, "__cuda_array_interface__"):
        return array
    access = Operation(name, "", writes=[Spans.whole(array.data.ptr, array.nbytes)])
    if name in UNAWARE.split():
        machine.report(f"MPI_{name} takes no device memory")
    if any(access.conflicts(work) for stream in machine.streams.values() for work in stream.pending):
        machine.report(f"race: MPI_{name} is given device memory on which a stream may be at work")
    return machine.memory.span(array.data.ptr, array.nbytes).view(array.dtype)


def method(name):
    def call(self, *words, **options):
        return getattr(MPI.Intracomm, name)(self, *(on_host(name, word) for word in words), **options)

    return call


for _name in f"{AWARE} {UNAWARE}".split():
    setattr(CudaAware, _name, method(_name))
