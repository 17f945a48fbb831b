"""A stack of small FP64 matrices on a GPU, with their factors. Nothing here waits for the device.

One matrix goes to cuSOLVER, and several to the batched routines. Both want columns, so the stacks that are
made here have the shape (systems, rows, columns) and hold each matrix in column-major order.
"""

import math
from typing import Any, Literal, cast

import numpy as np

from tcsolve.arrays import Array, CupyArray
from tcsolve.device.cuda import launch
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.device.layout import ceil_div

Method = Literal["lu", "cholesky", "triangular", "diagonal"]
_MIRRORS = {None: 0, "symmetric": 1, "hermitian": 2}  # as stack.cu numbers them
_STACK = np.dtype([("data", "u8"), ("shape", "i8", 3), ("strides", "i8", 3)])
_THREADS = 64  # few, so that the rows of one system spread over several multiprocessors
_MOST_BLOCKS = 2**16
_COLUMNS_PER_READ = 4
_NULL = 0  # a pointer to nothing


def _address(a: Array) -> int:
    return int(cast(CupyArray, a).data.ptr)


def _stack(a: Array) -> Array:
    """Describe a stack as the kernels' `Stack`, to be passed by value."""
    return np.array([(_address(a), a.shape, [stride // a.itemsize for stride in a.strides])], _STACK)


class BatchedFactors:
    """The matrices `a` for which so many diagonals of `given`, `below` and `above` the main one, stand.

    With a `mirror`, one triangle stands for the other as well. A figure is an array with an entry for each
    system, which has to start at zero. The libraries count in 32 bits, so no stack may near 2³¹ entries.
    """

    def __init__(
        self, gpu: Cuda, given: Array, method: Method, below: int, above: int, mirror: str | None
    ) -> None:
        self._gpu, self._method, self._dtype = gpu, method, given.dtype
        self._count, self._n = given.shape[:2]
        self._triangle = "U" if below == 0 else "L"
        is_its_own_factor = method in ("triangular", "diagonal")
        self.a = self.empty(self._n)
        self._factors = self.a if is_its_own_factor else self.empty(self._n)
        stacks = map(_stack, (self.a, self._factors, given))
        self._launch("complete", given.size, *stacks, below, above, _MIRRORS[mirror])
        self._factors_at = self._locate(self._factors)
        self._pivots = gpu.xp.empty((self._count, self._n), np.int32) if method == "lu" else _NULL
        self._info = _NULL if is_its_own_factor else gpu.xp.empty(self._count, np.int32)

    def empty(self, columns: int) -> Array:
        """Return room for so many columns of each system."""
        return self._gpu.xp.empty((self._count, columns, self._n), self._dtype).swapaxes(1, 2)

    def _launch(self, name: str, tasks: int, *arguments: object, columns: int | None = None) -> None:
        parameters = launch.C_TYPES[self._dtype.char] + (f", {columns}" if columns else "")
        function = launch.kernel("stack", f"{name}<{parameters}>", self._gpu.index)
        function((min(ceil_div(tasks, _THREADS), _MOST_BLOCKS),), (_THREADS,), arguments)

    # ---- The libraries

    @property
    def _handles(self) -> Any:
        return self._gpu._streams.handles()

    def _locate(self, stack: Array) -> Array:
        """Return a stack as the libraries take it: one matrix itself, or the addresses of several."""
        if self._count == 1:
            return stack
        first, step = _address(stack), math.prod(stack.shape[1:]) * stack.itemsize
        return self._gpu.xp.arange(first, first + self._count * step, step, dtype=np.uintp)

    def _workspace(self, routine: str, *arguments: object) -> Array:
        size = self._handles.solver(f"{routine}_bufferSize", self._dtype, *arguments)
        return self._gpu.xp.empty(size, self._dtype)

    def factor(self, norms: Array, largest: Array, transposed: bool) -> None:
        """Factor, and find ‖A‖₁ (‖Aᵀ‖₁ if `transposed`) and the largest entry of an LU's U.

        That entry is infinite after a breakdown of any method.
        """
        n, dtype, handles = self._n, self._dtype, self._handles
        matrix = n, self._factors_at, n
        if self._method == "lu" and self._count == 1:
            work = self._workspace("getrf", n, *matrix)
            handles.solver("getrf", dtype, n, *matrix, work, self._pivots, self._info)
        elif self._method == "lu":
            handles.blas("getrfBatched", dtype, *matrix, self._pivots, self._info, self._count)
        elif self._method == "cholesky" and self._count == 1:
            work = self._workspace("potrf", "L", *matrix)
            handles.solver("potrf", dtype, "L", *matrix, work, work.size, self._info)
        elif self._method == "cholesky":
            handles.solver("potrfBatched", dtype, "L", *matrix, self._info, self._count)
        stacks = map(_stack, (self.a.swapaxes(1, 2) if transposed else self.a, self._factors))
        self._launch("measure", self._count * n, *stacks, self._pivots, self._info, norms, largest)

    def solve(self, b: Array) -> None:
        """b ← A⁻¹ b, for a `b` that `empty` made."""
        if self._method == "diagonal":
            b /= self.a.diagonal(0, 1, 2)[..., None]
            return
        n, k, b_at = self._n, b.shape[2], self._locate(b)
        if self._method == "lu":
            self._getrs("N", n, k, self._factors_at, n, self._pivots, b_at, n)
        elif self._method == "triangular":
            self._trsm(self._triangle, "N", k, b_at)
        else:
            # x = L⁻ᴴ L⁻¹ b, since potrsBatched takes only one column
            self._trsm("L", "N", k, b_at)
            self._trsm("L", "C", k, b_at)

    def _getrs(self, *arguments: object) -> None:
        """Its `info` tells only of bad arguments, as its status does. cuBLAS has it on the host."""
        if self._count == 1:
            self._handles.solver("getrs", self._dtype, *arguments, self._gpu.xp.empty(1, np.int32))
        else:
            info = np.zeros(1, np.int32)
            self._handles.blas("getrsBatched", self._dtype, *arguments, info.ctypes.data, self._count)

    def _trsm(self, triangle: str, operation: str, k: int, b_at: Array) -> None:
        n = self._n
        arguments = "L", triangle, operation, "N", n, k, 1.0, self._factors_at, n, b_at, n
        if self._count == 1:
            self._handles.blas("trsm", self._dtype, *arguments)
        else:
            self._handles.blas("trsmBatched", self._dtype, *arguments, self._count)

    # ---- Our kernels, on stacks of any strides

    def sum_squares(self, y: Array, squares: Array) -> None:
        """squares ← ‖Y‖² in the Frobenius norm."""
        self._launch("sum_squares", self._count, _stack(y), squares)

    def residual(
        self, x: Array, b: Array, r: Array, errors: Array, before: Array | None = None, limit: float = 0.0
    ) -> None:
        """r ← b − A x, and errors ← max |r| / (|A||x| + |b|).

        Systems whose errors `before` were within the `limit` are left out.
        """
        columns = 1 if x.shape[2] == 1 else _COLUMNS_PER_READ
        tasks = self._count * self._n * ceil_div(x.shape[2], columns)
        arguments = *map(_stack, (self.a, x, b, r)), errors, _NULL if before is None else before, limit
        self._launch("residual", tasks, *arguments, columns=columns)

    def correct(self, x: Array, correction: Array, errors: Array, limit: float, sizes: Array | None) -> None:
        """x ← x + correction where `errors` are not within the `limit`, and sizes[c] ← ‖x[:, c]‖∞."""
        self._launch("correct", x.size, _stack(x), _stack(correction), errors, limit, launch.view(sizes))
