"""Small and awkward systems that between them reach every kernel, format and method."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tcsolve import gallery
from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.errors import NotPositiveDefiniteError, SingularMatrixError
from tcsolve.precision import PRECISIONS

Build = Callable[..., Array]  # from `dtype`, float or complex, to a matrix on the host
_ORDER = 131  # a prime, so that no block, leaf or tile divides it


@dataclass(frozen=True)
class Case:
    """A system, and how it has to be solved. A climb would hide a fault, so the formats are pinned.

    Attributes
    ----------
    precision, method
        Those of the factors that have to give the answer. "auto" and None leave them open.
    settings
        Fields of `Profile` that replace the device's.
    climbs
        Whether a lower format has to fail first.
    raises
        The error that is the right result.
    on_host
        Whether the arrays are passed as they are, and not moved to the device first.
    """

    name: str
    build: Build
    precision: str
    method: str | None = "lu"
    columns: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    climbs: bool = False
    raises: type[Exception] | None = None
    on_host: bool = False


_general: Build = partial(gallery.spectrum, n=_ORDER, kind="geometric", cond=10)
_positive: Build = partial(_general, positive=True)
_dominant: Build = partial(gallery.dominant, n=_ORDER)


def _tall(dtype: type) -> Array:
    return _general(dtype=dtype)[:, :67].copy()


def _for_pruning(method: str, dtype: type) -> Array:
    """Pruned products make fair factors only where the diagonal dominates."""
    a = _dominant(dtype=dtype)
    if method == "cholesky":
        return a + a.conj().T
    return a[:, :67].copy() if method == "qr" else a


def _single(dtype: type) -> Array:
    return _general(dtype=dtype).astype("F" if dtype is complex else "f")


def _batch(dtype: type) -> Array:
    return np.reshape(gallery.gaussian(65, dtype=dtype), (25, 13, 13))


def _with_column(dtype: type, value: float) -> Array:
    a = _general(dtype=dtype)
    a[:, 77] = value
    return a


def _indefinite(dtype: type) -> Array:
    return _positive(dtype=dtype) - 0.2 * np.eye(_ORDER)  # its diagonal stays positive


METHODS: dict[str, Build] = {"lu": _general, "cholesky": _positive, "qr": _tall}


def formats_of(device: Device) -> list[str]:
    """The CPU emulates the formats that it lacks."""
    return [name for name, p in PRECISIONS.items() if device.has_format(p) or not device.is_gpu]


def local_cases(formats: list[str]) -> Iterator[Case]:
    """Yield the cases for one device that has these formats."""
    for method, build in METHODS.items():
        for name in formats:
            suitable = partial(_for_pruning, method) if PRECISIONS[name].is_sparse else build
            yield Case(method, suitable, name, method)
    low, split = ("fp16", "fp16x3") if "fp16" in formats else ("fp32", "fp32")
    ladder = {"precision": (low, "fp64")}
    for n in (1, 2, 13):
        yield Case(f"order {n}", partial(_general, n=n), low, None, options={"assume_a": "gen"})
    yield Case("order 1031", partial(_general, n=1031), split, settings={"block": 256, "lookahead": True})
    for method, build in METHODS.items():
        yield Case(f"{method}, look-ahead", build, low, method, settings={"block": 16, "lookahead": True})
    for method, build in METHODS.items():
        yield Case(f"{method}, the vendor's routines", build, low, method, settings={"own_leaf": False})
        yield Case(
            f"{method}, by INT8 if it can",
            build,
            "fp64",
            method,
            options={"leaf": 16},
            settings={"int8": 1e9},
        )
    yield Case("pivots beyond the window", lambda dtype: _dominant(n=281, dtype=dtype)[::-1].copy(), low)
    yield Case(
        "one triangle, order 521", partial(_positive, n=521), low, "cholesky", options={"assume_a": "pos"}
    )
    yield Case("no pivot search", _dominant, low)
    yield Case("column-major", lambda dtype: np.asfortranarray(_general(dtype=dtype)), low)
    yield Case("transposed", _general, low, options={"transposed": True})
    yield Case("from the host", _general, low, on_host=True)
    yield Case("3 columns", _general, low, columns=3)
    yield Case("11 columns", _general, low, columns=11)
    yield Case("wide", lambda dtype: _tall(dtype).T, low, "qr")
    yield Case("entries near 1e300", lambda dtype: 1e300 * _general(dtype=dtype), low)
    yield Case("entries near 1e-300", lambda dtype: 1e-300 * _general(dtype=dtype), low)
    yield Case("single precision", _single, low)
    for refine in ("classical", "gmres-ir"):
        yield Case(refine, _general, low, options={"refine": refine})
    yield Case("extended residual", _general, low, options={"residual": "extended"})
    yield Case("climb", partial(_general, cond=1e12), "fp64", options=ladder, climbs=True)
    yield Case("defaults", _general, "auto")
    yield Case("batch", _batch, "auto")
    yield Case("diagonal", lambda dtype: np.diag(_dominant(dtype=dtype).diagonal()), "fp64", "diagonal")
    yield Case("triangular", lambda dtype: np.triu(_dominant(dtype=dtype)), "fp64", "triangular")
    yield Case("banded", lambda dtype: np.triu(np.tril(_dominant(dtype=dtype), 1), -1), "fp64", "banded")
    yield Case("singular", partial(_with_column, value=0), "fp64", options=ladder, raises=SingularMatrixError)
    declared = {**ladder, "assume_a": "pos"}
    yield Case("indefinite", _indefinite, "fp64", options=declared, raises=NotPositiveDefiniteError)
    yield Case("NaN", partial(_with_column, value=np.nan), low, raises=ValueError)
