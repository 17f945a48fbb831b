"""SciPy's rules for the types and values of a, b and x."""

from functools import cache

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import device_of
from tcsolve.device.layout import suits_blas
from tcsolve.errors import not_finite


@cache
def result_dtype(*dtypes: DType) -> DType:
    """Return the type of x: one of LAPACK's four."""
    dtype = np.result_type(*dtypes)
    if dtype.kind == "c":
        return np.dtype("F" if dtype.itemsize <= 8 else "D")
    return np.dtype("f" if dtype.kind == "f" and dtype.itemsize <= 4 else "d")


@cache
def lapack_dtype(*dtypes: DType) -> DType:
    """Return the type in which SciPy's lstsq works. Unlike its solve, it takes short integers as singles."""
    return result_dtype(np.result_type(*dtypes, np.float16))


def as_stored(a: Array) -> Array:
    """Return a matrix as BLAS can read it. Only an unusual type or layout is copied."""
    dtype = result_dtype(a.dtype)
    if a.dtype == dtype and suits_blas(a) and getattr(a.flags, "aligned", True):
        return a
    with device_of(a).active():
        return a.astype(dtype, order="C")


def require_finite(array: Array, name: str) -> None:
    device = device_of(array)
    with device.active():
        if not device.xp.isfinite(array).all():
            raise not_finite(name)
