"""Conversion and checks of the caller's arrays, by SciPy's rules for the types and values of a, b and x."""

import numbers
from functools import cache
from typing import Any

import numpy as np

from tcsolve.arrays import Array, DType
from tcsolve.device import device_of, to_host
from tcsolve.device.layout import suits_blas
from tcsolve.errors import not_finite
from tcsolve.matrix.inputs.interop import FIRST_FOREIGN_TYPE, Restore, is_of_framework, unwrap_foreign


def unwrap(value: Any, name: str) -> tuple[Array, Restore]:
    """Return `value` as a numeric NumPy or CuPy array, and the function that converts a result back."""
    array, restore = (value, to_host) if type(value) is np.ndarray else unwrap_foreign(value, name)
    is_numeric = array.dtype.kind in "biufc" and array.dtype.num < FIRST_FOREIGN_TYPE
    return array if is_numeric else _as_numbers(array, name), restore


def _as_numbers(array: Array, name: str) -> Array:
    """Convert the types that SciPy converts: those of ml_dtypes, numeric strings, and times."""
    kind = array.dtype.kind
    if kind in "mM":
        return np.where(np.isnat(array), np.nan, array.astype(float))
    try:
        if kind in "SUT" or np.can_cast(array.dtype, float):
            return array.astype(float)
        return array.astype(complex, casting="safe")
    except (TypeError, ValueError) as error:
        if kind == "O" and not (array.ndim or isinstance(array.item(), numbers.Number)):
            cause = f"it is a {type(array.item()).__name__}; pass an array of the entries"
        else:
            cause = f"its dtype is {array.dtype}; convert it with np.asarray({name}, float)"
        raise ValueError(f"{name} must hold numbers, but {cause}") from error


def follows_b(a: Any, b: Any) -> bool:
    """Whether x takes the array type of b and not of a, so that PyTorch or JAX can differentiate it."""
    return type(b) is not np.ndarray and is_of_framework(b) and not is_of_framework(a)


@cache
def result_dtype(*dtypes: DType) -> DType:
    """Return the type of x for operands of these types. It is one of LAPACK's four types."""
    dtype = np.result_type(*dtypes)
    if dtype.kind == "c":
        return np.dtype("F" if dtype.itemsize <= 8 else "D")
    return np.dtype("f" if dtype.kind == "f" and dtype.itemsize <= 4 else "d")


@cache
def lapack_dtype(*dtypes: DType) -> DType:
    """Return the working type of SciPy's lstsq, which unlike solve converts short integers to FP32."""
    return result_dtype(np.result_type(*dtypes, np.float16))


def as_stored(a: Array) -> Array:
    """Return `a` in a type and a memory layout that BLAS accepts, copying it only if necessary."""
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
