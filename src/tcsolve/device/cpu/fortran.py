"""Look up SciPy's BLAS and LAPACK routines, either as Python wrappers or as the Fortran routines themselves.

The wrappers copy a submatrix whose leading dimension exceeds its height. The routines that SciPy exports
to Cython work on such a view in place, and `ctypes` releases the GIL while they run.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import scipy.linalg
from scipy.linalg import cython_blas, cython_lapack

from tcsolve.arrays import Array, DType

PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# A capsule's name is the routine's C signature, which shows whether the library has 64-bit integers.
_IS_ILP64 = b"64" in _name_of(cython_blas.__pyx_capi__["idamax"]).partition(b"(")[0]
INTEGER = np.int64 if _IS_ILP64 else np.int32
C_INTEGER = ctypes.c_int64 if _IS_ILP64 else ctypes.c_int32
_constants: list[Array] = []


@functools.cache
def exported(name: str, arguments: int) -> Any:
    """Return the Fortran routine `name` as a C function that takes this many pointers."""
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(_pointer_of(capsule, _name_of(capsule)))


@functools.cache
def blas(name: str, char: str) -> Callable[..., Array]:
    """Return SciPy's Python wrapper of a routine, which has less overhead on small contiguous arrays."""
    return cast(Callable[..., Array], getattr(scipy.linalg.blas, PREFIX[char] + name))


@functools.cache
def lapack(name: str, char: str) -> Callable[..., tuple[Array, ...]]:
    return cast(Callable[..., tuple[Array, ...]], getattr(scipy.linalg.lapack, PREFIX[char] + name))


@functools.cache
def scalar(value: float, dtype: DType) -> int:
    """Return the address of a constant that stays allocated until the process ends."""
    constant = np.array(value, dtype)
    _constants.append(constant)
    return constant.ctypes.data
