"""The types of arrays, so that mypy checks the numerics.

A block of k vectors of length n is always an array of shape (k, n), replicated on every rank.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # or a CuPy array, which has the same methods; `Device.xp` is the matching module
DType = np.dtype[Any]
T = TypeVar("T")


class ArrayModule(Protocol):
    """NumPy or CuPy. To mypy, each of the module's functions returns an `Array`."""

    linalg: Any
    cuda: Any  # only in CuPy

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


class CupyArray(Protocol):
    """The attributes that CuPy adds to an array. Code that knows an `Array` to be on a GPU casts to this."""

    data: Any  # a pointer to device memory
    device: Any
    get: Callable[..., Array]  # copies the array to the host
