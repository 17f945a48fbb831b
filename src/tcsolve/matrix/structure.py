"""The facts about a matrix: which entries of an array make it up, its kind, and the problem that it poses."""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array, ArrayModule
from tcsolve.device import CPU, Device, device_of

Kind = Literal["general", "unknown", "positive", "diagonal", "triangular", "banded"]
Mirror = Literal["symmetric", "hermitian"]
_LARGEST_KEPT_MASK = 1024  # the order up to which a mask is small enough to keep for the next solve
_LARGEST_SCANNED_AT_ONCE = 1024  # up to this order, a GPU reads a matrix in less time than a wait takes
_WIDEST_BAND_BESIDE_GPU = 768  # the host factors a band, so beside a GPU it has to be narrower to pay


@dataclass(frozen=True)
class StoredPart:
    """The diagonals that are read: so many `below` and `above` the main one, or all for None.

    With a `mirror`, one triangle is read and stands for the other as well.
    """

    below: int | None = None
    above: int | None = None
    mirror: Mirror | None = None

    @property
    def transposed(self) -> "StoredPart":
        return StoredPart(self.above, self.below, self.mirror)

    def holds(self, rows: Array, columns: Array) -> Array:
        """Return the mask of the entries that are read, for vectors of global indices."""
        if self.below is None:
            return rows[:, None] >= columns - (self.above or 0)
        mask = rows[:, None] <= columns + self.below
        return mask if self.above is None else mask & (rows[:, None] >= columns - self.above)

    def complete(self, xp: ArrayModule | ModuleType, a: Array, top: int = 0, left: int = 0) -> Array:
        """Return what a block of the array at (top, left), or a stack of whole arrays, stands for.

        With a mirror, the block has to lie on the diagonal.
        """
        if self == WHOLE:
            return a
        m, n = a.shape[-2:]
        other = a.swapaxes(-1, -2) if self.mirror else a.dtype.type(0)
        conjugate = self.mirror == "hermitian" and a.dtype.kind == "c"
        if xp is np and top == left == 0 and m == n <= _LARGEST_KEPT_MASK:
            mask = _host_mask(self, n)
        else:
            mask = self.holds(xp.arange(top, top + m), xp.arange(left, left + n))
        full: Array = xp.where(mask, a, other.conj() if conjugate else other)
        if conjugate:
            full.imag[..., xp.arange(n), xp.arange(n)] = 0
        return full


WHOLE = StoredPart()


@lru_cache(maxsize=8)
def _host_mask(part: StoredPart, n: int) -> Array:
    return part.holds(np.arange(n), np.arange(n))


@dataclass(frozen=True)
class Structure:
    """A kind of matrix, and the part of the array that holds it. "unknown" may prove Hermitian."""

    kind: Kind
    part: StoredPart = WHOLE

    @property
    def cheap(self) -> bool:
        """Whether it is solved in FP64 without a dense factorization."""
        return self.kind in ("diagonal", "triangular", "banded")


GENERAL, UNKNOWN = Structure("general"), Structure("unknown")
_NAMED = {
    "general": GENERAL,
    "gen": GENERAL,
    "diagonal": Structure("diagonal", StoredPart(0, 0)),
    "tridiagonal": Structure("banded", StoredPart(1, 1)),
    "upper triangular": Structure("triangular", StoredPart(0, None)),
    "lower triangular": Structure("triangular", StoredPart(None, 0)),
    "banded": UNKNOWN,
}
_MIRRORED: dict[str, tuple[Kind, Mirror]] = {
    **dict.fromkeys(("symmetric", "sym"), ("unknown", "symmetric")),
    **dict.fromkeys(("hermitian", "her"), ("unknown", "hermitian")),
    **dict.fromkeys(("positive definite", "pos"), ("positive", "hermitian")),
}


class Forecast(NamedTuple):
    """How many solves each matrix of a solver will serve."""

    declared: int | None = None  # by the caller
    likely: int = 1  # otherwise: as many as the previous matrix served


class Problem(NamedTuple):
    """The facts about a matrix, which hold for every right-hand side."""

    structure: Structure = GENERAL  # as declared or, once A has been read, as detected
    assume_a: str | None = None
    is_least_squares: bool = False
    forecast: Forecast | None = None  # if the factors outlive the call

    @property
    def is_kept(self) -> bool:
        return self.forecast is not None

    @property
    def is_positive(self) -> bool:
        """Whether the caller declared A to be positive definite."""
        return self.structure.kind == "positive"

    @property
    def detects_structure(self) -> bool:
        return not self.is_least_squares and self.assume_a in (None, "banded")


def declared(assume_a: str | None, lower: bool) -> Structure:
    """Return what `assume_a` promises."""
    if assume_a is None:
        return UNKNOWN
    if isinstance(assume_a, str) and assume_a in _MIRRORED:
        kind, mirror = _MIRRORED[assume_a]
        return Structure(kind, StoredPart(None, 0, mirror) if lower else StoredPart(0, None, mirror))
    if isinstance(assume_a, str) and assume_a in _NAMED:
        return _NAMED[assume_a]
    names = ", ".join(map(repr, [*_NAMED, *_MIRRORED]))
    raise ValueError(f"{assume_a} is not a recognized matrix structure; assume_a is None or one of {names}")


def detect(device: Device, a: Array, wide_bands: bool) -> Structure:
    """Look at the zeros of `a`. Without `wide_bands`, a band counts only if it is tridiagonal."""
    n = len(a)
    if n > (_LARGEST_SCANNED_AT_ONCE if device.is_gpu else 1):
        corners = device.to_host(a[:: n - 1, :: n - 1])
        if corners[0, 1] != 0 and corners[1, 0] != 0:
            return UNKNOWN
    below, above = device.bandwidth(a)
    if below == above == 0:
        return _NAMED["diagonal"]
    if below == above == n - 1:  # as the corners would have shown
        return UNKNOWN
    widest = min(n // 16, _WIDEST_BAND_BESIDE_GPU) if device.is_gpu else n // 4
    # With the fill of pivoting, the factors have 2 below + above diagonals beside the main one.
    if max(below, above) == 1 or (wide_bands and 2 * below + above <= widest):
        return Structure("banded", StoredPart(below, above))
    if below == 0 or above == 0:
        return _NAMED["lower triangular" if below else "upper triangular"]
    return UNKNOWN


def detect_shared(a: Array) -> Structure:
    """Return the structure of the zeros that every matrix of a host batch has."""
    if device_of(a) is not CPU or (a[0, 0, -1] != 0 and a[0, -1, 0] != 0):
        return UNKNOWN
    found = detect(CPU, (a != 0).any(axis=0).astype("f"), wide_bands=False)
    return _NAMED["tridiagonal"] if found.kind == "banded" else found
