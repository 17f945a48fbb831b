"""Call cuBLAS and cuSOLVER through handles that belong to tcsolve.

The math mode of CuPy's shared handles and `CUPY_TF32` belong to the user. They do not affect these handles,
and tcsolve does not change them. Each thread has, per device, one set of handles for its current stream and
one for the look-ahead stream, because cuBLAS is reproducible only if concurrent streams do not share one.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from tcsolve.arrays import Array, CupyArray, DType
from tcsolve.device.cpu.fortran import PREFIX, scalar
from tcsolve.device.cuda.toolkit import binding, unbound
from tcsolve.device.discovery import load_cupy
from tcsolve.device.operands import Gemm

# CUDA's enumerators for Fortran's letter flags, by routine and by position among the flags.
_OPERATION = {"N": 0, "T": 1, "C": 2}
_FILL = {"L": 0, "U": 1}
_FLAGS = {"trsm": ({"L": 0, "R": 1}, _FILL, _OPERATION, {"N": 0, "U": 1}), "potrf": (_FILL,)}
_DATA_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5, "fp16": 2, "fp16x3": 2, "bf16": 14}
_COMPUTE_32F = 68
_COMPUTE_UNPACKED = {"tf32": 77, "fp64": 79}  # CUBLAS_COMPUTE_32F_FAST_TF32 and _64F_EMULATED_FIXEDPOINT
_DEFAULT_ALGORITHM = -1
_HOST_SCALARS, _DEVICE_SCALARS = 0, 1
_HIGHEST_PRIORITY = -100  # CUDA clamps a priority to the highest that the device has


def _translate(routine: str, dtype: DType, arguments: tuple[Any, ...]) -> list[int]:
    flags = iter(_FLAGS.get(routine.removesuffix("Batched"), (_OPERATION, _OPERATION)))
    words = []
    for value in arguments:
        if isinstance(value, str):
            words.append(next(flags)[value])
        elif isinstance(value, float):
            words.append(scalar(value, dtype))
        else:
            words.append(value if isinstance(value, int) else value.data.ptr)
    return words


class Handles:
    """A cuBLAS and a cuSOLVER handle. Calls take Fortran's argument lists and run on the current stream."""

    def __init__(self) -> None:
        self._cuda = load_cupy().cuda
        self._cublas, self._cusolver = binding("cuBLAS"), binding("cuSOLVER")
        self._blas, self._solver = self._cublas.create(), self._cusolver.create()
        for destroy, handle in (self._cublas.destroy, self._blas), (self._cusolver.destroy, self._solver):
            weakref.finalize(self, destroy, handle).atexit = False  # CUDA may be shut down by then

    def _blas_handle(self, scalars: int) -> int:
        self._cublas.setStream(self._blas, self._cuda.get_current_stream().ptr)
        self._cublas.setPointerMode(self._blas, scalars)
        return int(self._blas)

    def blas(self, routine: str, dtype: DType, *arguments: Any) -> None:
        function = getattr(self._cublas, PREFIX[dtype.char] + routine)
        function(self._blas_handle(_HOST_SCALARS), *_translate(routine, dtype, arguments))

    def solver(self, routine: str, dtype: DType, *arguments: Any) -> Any:
        self._cusolver.setStream(self._solver, self._cuda.get_current_stream().ptr)
        function = getattr(self._cusolver, PREFIX[dtype.char] + routine)
        return function(self._solver, *_translate(routine.removesuffix("_bufferSize"), dtype, arguments))

    @contextmanager
    def confined_to(self, multiprocessors: int) -> Iterator[None]:
        """Have cuBLAS plan for only this many multiprocessors. If it refuses, only speed is lost."""
        set_target, handle = unbound("cublasSetSmCountTarget"), ctypes.c_void_p(self._blas)
        set_target(handle, multiprocessors)
        try:
            yield
        finally:
            set_target(handle, 0)  # 0 restores the whole GPU

    def tensor_gemm(self, name: str, product: Gemm, scalars: Array) -> None:
        """C ← alpha A B + C on Tensor Cores, for operands in the format `name`. INT8 emulates "fp64"."""
        flags_and_sizes, (a, lda), (b, ldb), (c, ldc) = product
        output = _DATA_TYPES[c.dtype.char]
        if name in _COMPUTE_UNPACKED:
            mode, inputs, compute = _HOST_SCALARS, output, _COMPUTE_UNPACKED[name]
            alpha, beta = scalar(-1.0, c.dtype), scalar(1.0, c.dtype)
        else:
            mode, inputs, compute = _DEVICE_SCALARS, _DATA_TYPES[name], _COMPUTE_32F
            alpha = cast(CupyArray, scalars).data.ptr
            beta = alpha + scalars.itemsize
        arguments = *flags_and_sizes, alpha, a, inputs, lda, b, inputs, ldb, beta, c, output, ldc, compute
        self._cublas.gemmEx(
            self._blas_handle(mode), *_translate("gemm", c.dtype, arguments), _DEFAULT_ALGORITHM
        )


class ThreadStreams(threading.local):
    """One thread's streams and handles on one device, each created on first use."""

    def __init__(self) -> None:
        self._streams: dict[str, Any] = {}
        self._handles: dict[bool, Handles] = {}

    def stream(self, purpose: str) -> Any:
        if purpose not in self._streams:
            priority = _HIGHEST_PRIORITY if purpose == "panel" else 0
            self._streams[purpose] = load_cupy().cuda.Stream(non_blocking=True, priority=priority)
        return self._streams[purpose]

    def handles(self) -> Handles:
        is_panel = load_cupy().cuda.get_current_stream() is self._streams.get("panel")
        if is_panel not in self._handles:
            self._handles[is_panel] = Handles()
        return self._handles[is_panel]
