"""cusolverDnIRSXgesv, the interface through which cuSOLVER refines with GMRES. CuPy does not bind it."""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from harness.answer import Answer
from tcsolve.cli.tune.timing import Call
from tcsolve.device import load_cupy

# cusolverPrecType_t and cusolverIRSRefinement_t
PRECISIONS = {"fp64": 1203, "fp16": 1205, "tf32": 1207}
_COMPLEX = 10  # a complex type is its real one plus this
REFINEMENTS = {"nested": 1103, "gmres": 1104}  # classical around GMRES, and GMRES alone


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_cupy("cuda.pathfinder").load_nvidia_dynamic_lib("cusolver").abs_path)


def _call(routine: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cusolverDnIRS{routine}")(*arguments):
        raise RuntimeError(f"cusolverDnIRS{routine} returned status {status}")


def _destroy(params: c_void_p, infos: c_void_p) -> None:
    _call("InfosDestroy", infos)  # the manual demands this order
    _call("ParamsDestroy", params)


class Settings:
    """The parameters of one solve, and the structure in which cuSOLVER tells how it went."""

    def __init__(self, lowest: str, refinement: str, is_complex: bool = False) -> None:
        self.params, self.infos = c_void_p(), c_void_p()
        _call("ParamsCreate", byref(self.params))
        _call("InfosCreate", byref(self.infos))
        weakref.finalize(self, _destroy, self.params, self.infos)
        types = (PRECISIONS[name] + _COMPLEX * is_complex for name in ("fp64", lowest))
        _call("ParamsSetSolverPrecisions", self.params, *types)
        _call("ParamsSetRefinementSolver", self.params, REFINEMENTS[refinement])


def gesv(a: Any, b: Any, lowest: str, refinement: str) -> Call:
    """Prepare a solve for one right-hand side. Like the other routines, it may fall back on FP64."""
    cupy, n, settings = load_cupy(), len(a), Settings(lowest, refinement, a.dtype.kind == "c")
    handle, size = c_void_p(cupy.cuda.device.get_cusolver_handle()), c_size_t()
    _call("Xgesv_bufferSize", handle, settings.params, n, 1, byref(size))
    a, b, x = a.copy(order="F"), b.copy(), cupy.full(n, np.nan, a.dtype)  # a fallback overwrites a
    work, info = cupy.empty(size.value, np.uint8), cupy.zeros(1, np.int32)

    def call() -> Answer:
        matrices = [word for array in (a, b, x) for word in (c_void_p(array.data.ptr), n)]
        count = c_int()
        results = byref(count), c_void_p(info.data.ptr)
        structures = handle, settings.params, settings.infos
        _call("Xgesv", *structures, n, 1, *matrices, c_void_p(work.data.ptr), size, *results)
        if status := info.item():
            raise np.linalg.LinAlgError(f"cusolverDnIRSXgesv returned info = {status}")
        return Answer(x, count.value)

    return call
