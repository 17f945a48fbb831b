"""Assembly of a square matrix in strips of rows, so that no temporary is as large as the matrix."""

import math
import numbers
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tcsolve.arrays import Array, ArrayModule, DType
from tcsolve.device import CPU, Device, device_of, named
from tcsolve.device.layout import spans
from tcsolve.options import parse, require_count

Rows = Callable[[Array], Array]  # maps row indices to those rows of the matrix, in double precision

# The entries in a strip: few enough to fit a CPU's cache, or enough to amortize a GPU's kernel launches.
_STRIP_ON_CPU, _STRIP_ON_GPU = 2**16, 2**23
_MIN_STRIPS = 16  # keeps the temporaries small beside the matrix
_MIN_HEIGHT = 16  # keeps the matrix products on a strip efficient


class Assembly:
    """The validated order, dtype, random generator and device of a matrix that is to be built."""

    def __init__(self, n: int, dtype: DTypeLike, seed: int, device: str | None) -> None:
        require_count("n", n)
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
            raise ValueError(f"seed must be a non-negative integer, not {seed!r}")
        self.n: int = int(n)
        self.rng: np.random.Generator = np.random.default_rng(seed)
        self.dtype: DType = np.dtype(dtype)
        if self.dtype.char not in "fdFD":
            raise ValueError(f"dtype must be float32, float64, complex64 or complex128, not {self.dtype}")
        self.device: Device = named(parse({"device": device}).device or CPU.name)
        self.xp: ArrayModule = self.device.xp
        self.is_complex: bool = self.dtype.kind == "c"

    def build(self, rows: Rows, hermitian: bool = False) -> Array:
        """Return the matrix. With `hermitian` it is exactly Hermitian, despite rounding errors in `rows`."""
        entries = _STRIP_ON_GPU if self.device.is_gpu else _STRIP_ON_CPU
        height = max(_MIN_HEIGHT, min(entries // self.n, self.n // _MIN_STRIPS))
        with self.device.active():
            a = self.xp.empty((self.n, self.n), self.dtype)
            for span in spans(0, self.n, height):
                a[span] = rows(self.xp.arange(span.start, span.stop))
                if hermitian:
                    a[: span.start, span] = a[span, : span.start].conj().T
                    a[span, span] = (a[span, span] + a[span, span].conj().T) / 2
            return a


def diagonal(i: Array) -> tuple[Array, Array]:
    """Return the indices of the matrix's diagonal entries in the strip that holds rows `i`."""
    return device_of(i).xp.arange(len(i)), i


def require_real(name: str, value: object, least: float, most: float = math.inf) -> None:
    """Raise ValueError unless `value` is a finite number from `least` to `most`."""
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and least <= float(value) <= most):
        span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be a finite number {span}, not {value!r}")
