"""Checks of the type and shape that a file's header declares, made before the array is allocated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from rich.filesize import decimal

from tcsolve.arrays import Array, DType
from tcsolve.device import host_memory
from tcsolve.driver.capacity import survey
from tcsolve.io.errors import InputError


def require_numbers(dtype: DType) -> None:
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are never loaded; save an array of numbers")
    if dtype.kind not in "biufc":
        raise InputError(f"it holds values of type {dtype}, not numbers")


def require_memory(shape: Sequence[int], dtype: DTypeLike) -> None:
    """Refuse an array that host memory cannot hold."""
    needed = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    if needed > (free := host_memory()):
        raise _too_large(f"an array of shape {tuple(map(int, shape))}, which needs", needed, free)


def require_room_for_factors(shape: Sequence[int], dtype: DType) -> None:
    """Refuse a memory-mapped matrix whose single-precision factors no device can hold."""
    needed = math.prod(shape) * np.dtype(np.complex64 if dtype.kind == "c" else np.float32).itemsize
    if needed > host_memory() and needed > (free := max(device.free_bytes for device in survey())):
        raise _too_large(f"an array of shape {tuple(shape)}, whose factors need", needed, free)


def densify(matrix: Any) -> Array:
    """Return a sparse matrix as a dense array, if that fits in memory and the indices are valid."""
    require_memory(matrix.shape, matrix.dtype)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)  # An index out of range would crash toarray.
    return np.asarray(matrix.toarray())


def _too_large(claim: str, needed: int, free: int) -> InputError:
    return InputError(f"its header declares {claim} {decimal(needed)} of memory; {decimal(free)} is free")
