"""What every factorization provides: a `Method` that factors, and the `Factors` that it returns."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import CPU, Device
from tcsolve.device.cuda.substitution import substitute
from tcsolve.device.layout import round_up
from tcsolve.device.operands import Halves
from tcsolve.factors.determinant import Determinant
from tcsolve.factors.scaling import ROW_MULTIPLE, Scaled, equilibrate
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.triangular import Triangle
from tcsolve.precision import TINY, Precision, double, is_single
from tcsolve.progress import UNOBSERVED, Observer

Phase = Literal["panel", "update", "communication"]
Step = tuple[Triangle, bool]  # a triangle to solve with, and whether with its adjoint
_VECTORS = 200  # of length m + n: about what GMRES holds for a few columns


class PhaseTimer:
    """Times the phases of a factorization without waiting for the device, and holds the progress observer."""

    def __init__(self, device: Device = CPU, observer: Observer = UNOBSERVED) -> None:
        self.observer = observer
        self._device = device
        self._marks: list[tuple[Phase | None, Any]] = []  # each phase that begins, and when

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """Count the time inside this context towards `phase`, and not towards an enclosing phase."""
        enclosing = self._marks[-1][0] if self._marks else None
        self._marks.append((phase, self._device.mark()))
        yield
        self._marks.append((enclosing, self._device.mark()))

    def seconds(self) -> dict[str, float]:
        """Return the total time of each phase. The device has to have finished."""
        totals: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise(self._marks):
            if phase:
                totals[phase] += self._device.seconds(start, end)
        return dict(totals)


class Defect(NamedTuple):
    """The first pivot that cannot be used. Unless it `overflowed`, it is zero or has the wrong sign."""

    column: int
    overflowed: bool = False


def first_defect(pivots: Array) -> Defect | None:
    bad = np.flatnonzero((pivots == 0) | ~np.isfinite(pivots))
    return Defect(int(bad[0]), overflowed=bool(pivots[bad[0]] != 0)) if len(bad) else None


class Factors(ABC):
    """An approximate factorization of the scaled matrix Â."""

    nbytes: int

    @abstractmethod
    def solve(self, b: Array, adjoint: bool) -> Array:
        """Apply the inverse, or its adjoint, to a block of FP64 vectors, which is left unchanged."""

    @abstractmethod
    def find_defect(self) -> Defect | None:
        """Look at the pivots. This is the first wait for the device."""

    def measure_growth(self) -> float:
        """Return the growth factor, if this kind of factorization can have a large one."""
        return 1.0

    def determinant(self) -> Determinant:
        """Return the determinant of the square matrix that the factors multiply out to."""
        raise NotImplementedError


class Blocking(NamedTuple):
    block: int  # columns in a step of the blocked algorithm
    leaf: int  # columns that are factored in their own precision, with no reduced product
    lookahead: bool = False
    one_call: bool = False  # whether the whole matrix is one leaf
    own_leaf: bool = False  # whether our kernels factor a leaf, and not cuSOLVER
    keeps_halves: bool = False  # whether the solves get an FP16 copy of the factors
    is_compact: bool = False  # whether that copy is all there is, with no work matrix


@dataclass(frozen=True)
class Method(ABC):
    """A kind of factorization. An instance has the device, the format and the blocking of one run."""

    device: Device
    precision: Precision
    blocking: Blocking
    forbid_transpose: bool = False  # factor Â itself, even if its adjoint would save a copy
    was_emulated: bool | None = None  # for factors from a file, which another device may have made

    name: ClassVar[str]  # as reports show it

    @property
    def names(self) -> tuple[str, str, str]:
        """Those of the format, the method and the device."""
        return self.precision.name, self.name, self.device.name

    @property
    def is_emulated(self) -> bool:
        return not self.device.has_format(self.precision) if self.was_emulated is None else self.was_emulated

    @staticmethod
    def scale(a: Matrix, row_maxima: Array, diagonal: Array) -> Scaled:
        """Return Â = R A C."""
        return equilibrate(a, row_maxima, diagonal)

    @abstractmethod
    def factor(self, a: Scaled, timer: PhaseTimer) -> Factors:
        """Factor a copy of Â."""

    def workspace(self, a: Matrix) -> int:
        """Return the bytes that this process needs beside A, to factor it and to solve for a few columns."""
        return self.work_bytes(a) + vector_bytes(a)

    def work_bytes(self, a: Matrix) -> int:
        """Return the size of this process's share of the copy that is factored."""
        m, n = tall(a).local.shape
        return int(m * round_up(n, ROW_MULTIPLE) * self.precision.work_dtype(a.dtype).itemsize)


def vector_bytes(a: Matrix) -> int:
    return _VECTORS * sum(a.shape) * double(a.dtype).itemsize


def tall(a: Matrix) -> Matrix:
    """Return A or Aᴴ, whichever has no more columns than rows. That is the one that is factored."""
    return a.H if a.shape[0] < a.shape[1] else a


class StoredFactors(Factors):
    """Factors that have overwritten a work matrix."""

    def __init__(self, work: Matrix, halves: Halves | None = None) -> None:
        self.work, self._halves = work, halves
        self.nbytes = work.local.nbytes + (halves.words.nbytes if halves else 0)
        # On a GPU, substitution with a few vectors runs far below the memory's speed, and products do not.
        self._inverts = work.device.is_gpu and is_single(work.dtype)

    def _prepare_triangle(self, lower: bool, unit: bool = False) -> Triangle:
        triangle = Triangle(self.work, lower, unit, self._inverts)
        self.nbytes += triangle.nbytes
        return triangle

    def _substitute(
        self, first: Step, second: Step, b: Array, gather: Array | None = None, scatter: Array | None = None
    ) -> Array:
        """Return x with x[:, scatter] = T₂⁻¹ T₁⁻¹ b[:, gather]. Without a list of indices, nothing moves."""
        work = self.work
        if self._inverts and work.comm.size == 1 and len(b) <= work.device.trusted_vectors:
            sweeps = [triangle.sweep(adjoint, self._halves) for triangle, adjoint in (first, second)]
            return substitute(sweeps[0], sweeps[1], b, gather, scatter)
        b = b if gather is None else b.take(gather, axis=1)
        solved = self._apply(lambda v: second[0].solve(first[0].solve(v, first[1]), second[1]), b)
        if scatter is None:
            return solved
        x = work.device.xp.empty_like(solved)
        x[:, scatter] = solved
        return x

    def _apply(self, operation: Callable[[Array], Array], b: Array) -> Array:
        """Run a linear `operation` on a copy of `b` in the type that the device prefers."""
        dtype = self.work.device.vector_dtype(self.work.dtype, len(b))
        if dtype == b.dtype:
            return operation(b.copy())
        size: Array = abs(b).max(axis=1, keepdims=True) + TINY  # brings each vector into FP32's range
        return operation((b / size).astype(dtype)) * size

    def find_defect(self) -> Defect | None:
        """Find a pivot that is zero or not finite. Its sign is not looked at."""
        return first_defect(self._fetch_diagonal())

    def _fetch_diagonal(self) -> Array:
        steps = np.arange(self.work.shape[1])
        return self.work.entries(steps, steps)
