"""Modelled seconds for one problem on one class of device. No decision rests on a timer."""

from typing import Any, NamedTuple

from tcsolve.device.base import int8_is_faster
from tcsolve.device.cuda.leaf import WIDEST_LEAF
from tcsolve.device.profile import Profile
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.lu import LU
from tcsolve.precision import FP16, FP16X3, FP32, FP64, Precision

HOST_LINK = 20.0  # GB/s from pinned host memory to a GPU
EXCHANGE = 1e-4  # seconds for a vote and a small collective
_OF_MAXITER = 0.7  # a format is tried only if it is expected to need at most this share of maxiter
# FP16 factors need at most about 5 + 1.5 w^0.4 iterations, for columns of L of weight w (trial.py).
_LEAST_ITERATIONS, _PER_WEIGHT, _POWER = 5, 1.5, 0.4
_GAUSSIAN_WEIGHT = 0.07  # times the order
_EVALUATION = 160  # bytes that a formula is taken to move for an entry: ten operations on arrays
_SET_UP = 3  # the calls before and after our kernels take as long as those of so many iterations


class Cost(NamedTuple):
    profile: Profile
    shape: tuple[int, int]  # the longer side first
    columns: int = 1
    method: type[BlockedMethod[Any]] = LU
    is_complex: bool = False
    is_dominant: bool = False
    is_streamed: bool = False  # whether each product with the matrix crosses the link from the host
    ranks: int = 1
    solves: int = 1  # that one factorization is expected to serve
    is_formula: bool = False  # whether each pass over the matrix computes it

    def _seconds(self, flops: float, teraflops: float) -> float:
        return flops * (4 if self.is_complex else 1) / (teraflops * 1e12 * self.ranks)

    def reads(self, bytes_per_entry: float, bandwidth: float | None = None) -> float:
        size = self.shape[0] * self.shape[1] * bytes_per_entry * (2 if self.is_complex else 1)
        return size / ((bandwidth or self.profile.bandwidth) * 1e9 * self.ranks)

    def evaluation(self) -> float:
        return self.reads(_EVALUATION) if self.is_formula else 0.0

    def factorization(self, precision: Precision) -> float:
        profile = self.profile
        m, n = self.shape
        rate = profile.fp16 / precision.parts if precision.parts else getattr(profile, precision.name)
        products = self._seconds(self.method.flops(m, n), rate)
        is_own = profile.own_leaf and precision is not FP64 and self.method.has_one_call
        panels = n * 1e-6 * (profile.own_column if is_own else profile.column * self.method.panel_cost)
        panels += is_own * _SET_UP * profile.latency * 1e-6 + self.evaluation()
        if precision is FP64 and int8_is_faster(profile):  # leaves and their block rows stay on FP64 units
            natively = min(1.0, 1.5 * m * n * profile.leaf / self.method.flops(m, n))
            products *= natively + (1 - natively) * profile.fp64 / profile.int8
        if not precision.tensor_core:
            return products + panels
        leaf = min(profile.leaf, WIDEST_LEAF) if is_own else profile.leaf
        leaves = self._seconds(m * n * leaf, profile.fp32 / 4)  # narrow calls reach a quarter
        # These scale, swap and transpose, and pack each part. Our kernels pack as they divide.
        passes = self.reads(30 + 10 * precision.parts if is_own else 60 + 10 * precision.parts)
        return products + panels + leaves + passes

    def iteration(self) -> float:
        """One solve with the factors and one product with the matrix, for every column and the probe."""
        m, n = self.shape
        memory = self.reads(4) + self.reads(8, HOST_LINK if self.is_streamed else None) + self.evaluation()
        arithmetic = self._seconds(3 * m * n * (self.columns + 1), self.profile.fp64 / 2)
        blocks = max(8 * self.ranks, n / 2048) if self.ranks > 1 else 0  # of a distributed triangle
        exchanges = 2 * blocks * EXCHANGE
        return self.method.passes * (memory + arithmetic + exchanges) + self.profile.latency * 1e-6

    def iterations(self, precision: Precision) -> float:
        """A fit to what Gaussian matrices need, with a margin because Tensor Cores truncate their sums."""
        if self.is_dominant:
            return _LEAST_ITERATIONS
        n = self.shape[1]
        if precision.roundoff < FP16.roundoff:
            return 6 + n / 8192
        if not self.method.has_one_call:  # QR rounds only its operands
            return float(30 * (n / 4096) ** 0.55)
        return float(_LEAST_ITERATIONS + _PER_WEIGHT * (_GAUSSIAN_WEIGHT * n) ** _POWER)

    def expected_iterations(self, precision: Precision, native: Precision) -> float:
        """The native precision of the data needs a check but no refinement."""
        return 1 if precision.roundoff <= native.roundoff else self.iterations(precision)

    def total(self, precision: Precision, native: Precision = FP64) -> float:
        """A factorization and its solves."""
        iterations = self.expected_iterations(precision, native)
        return self.factorization(precision) + self.solves * iterations * self.iteration()

    def most_weight(self, maxiter: int) -> float:
        """The weight of L's columns (factors/trial.py) up to which FP16 is cheaper than fp16x3."""
        affordable = (self.total(FP16X3) - self.factorization(FP16)) / (self.solves * self.iteration())
        further = min(affordable, _OF_MAXITER * maxiter) - _LEAST_ITERATIONS
        return float((max(0, further) / _PER_WEIGHT) ** (1 / _POWER))

    def ladders(self, tensor_cores: bool, native: Precision, maxiter: int = 100) -> list[list[Precision]]:
        """The ladders whose first format is likely to converge, the cheapest first.

        FP16 factors take the least memory, so a ladder from them comes last even if they are unlikely to.
        """
        rungs = [FP16, FP16X3] if tensor_cores else []
        if native is FP32 or not tensor_cores:
            rungs.append(FP32)
        likely = [p for p in rungs if p is native or self.iterations(p) <= _OF_MAXITER * maxiter] + [FP64]
        ladders = [likely[i:] for i in range(len(likely))]
        # A formula is there to save memory, so FP64 factors have to be twice as fast to be worth their size.
        weights = {FP64: 2} if self.is_formula else {}
        ladders.sort(key=lambda ladder: weights.get(ladder[0], 1) * self.total(ladder[0], native))
        return [*ladders, [FP16, *likely]] if tensor_cores and FP16 not in likely else ladders

    def best(self, tensor_cores: bool, native: Precision) -> float:
        return self.total(self.ladders(tensor_cores, native)[0][0], native)

    def break_even(self, following: Precision) -> float:
        """How many more iterations in each solve cost as much as starting again from `following`."""
        return self.total(following) / (self.solves * self.iteration())
