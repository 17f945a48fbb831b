"""A model of the traffic and the time of an LU factorization on a process grid.

Each quantity is a vector with an entry for each step of factors/blocked.py. Every local search for pivots
is taken to pass. A step lasts as long as a rank's work, or as the longest chain of work and messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import ceil_div
from tcsolve.device.profile import Profile
from tcsolve.driver.cost import EXCHANGE
from tcsolve.factors.blocked import LEAD
from tcsolve.factors.pivoting import LEAST_LOCAL_BLOCKS
from tcsolve.mpi.geometry import Pair, default_block, default_grid
from tcsolve.precision import FP16, FP32, FP64, Precision

_ITERATIONS = 10  # in a typical refinement
_PIVOT = 4  # bytes
_PASSES_TO_DIVIDE, _PASSES_TO_SEARCH = 7, 17  # over a strip: a fit to the yardstick of benchmarks/ledger.py


class Cluster(NamedTuple):
    """Identical ranks, and the GB/s at which a rank receives from inside its node and between nodes."""

    nodes: Sequence[int]  # of each rank
    profile: Profile
    precision: Precision
    inside: float
    between: float

    @staticmethod
    def of_gpus(nodes: Sequence[int], profile: Profile) -> "Cluster":
        """With the links of a SuperPOD: NVLink, and InfiniBand at 200 Gb/s for each GPU."""
        return Cluster(nodes, profile, FP16, 300.0, 25.0)

    @staticmethod
    def of_cpus(nodes: Sequence[int], profile: Profile) -> "Cluster":
        """With shared memory, and 100 Gb/s for all ranks of a node."""
        return Cluster(nodes, profile, FP32, 5.0, min(2.5, 12.5 * len(set(nodes)) / len(nodes)))


class Flow(NamedTuple):
    """One kind of exchange."""

    size: Array  # the bytes that a receiver gets
    messages: Any  # and in how many
    receivers: Any
    link: float  # GB/s

    @property
    def seconds(self) -> Array:
        return np.where(self.size * self.receivers > 0, EXCHANGE + self.size / (self.link * 1e9), 0)


@dataclass(frozen=True)
class GridCost:
    """A real matrix of order n. Without `searches`, the pattern is that of HPL-MxP, which does not pivot."""

    cluster: Cluster
    n: int
    grid: Pair
    block: int
    searches: bool = True

    @cached_property
    def _after(self) -> Array:
        """The number of blocks after the panel."""
        return np.arange(ceil_div(self.n, self.block))[::-1]

    @cached_property
    def _leading(self) -> Array:
        """The blocks in the first part of the block row, which is split in two only if P > 1."""
        (p, q), after = self.grid, self._after
        return np.minimum(after, q * -(-after // (LEAD * q))) if p > 1 else after

    @property
    def _word(self) -> int:
        """The bytes of an entry of the factors."""
        return 8 if self.cluster.precision is FP64 else 4

    def _link(self, axis: int) -> float:
        """The GB/s down a process column (axis 0) or along a process row (1)."""
        nodes = np.reshape(self.cluster.nodes, self.grid)
        return self.cluster.between if np.ptp(nodes, axis).any() else self.cluster.inside

    # ---- Traffic

    @cached_property
    def flows(self) -> dict[str, Flow]:
        (p, q), nb, after, leading = self.grid, self.block, self._after, self._leading
        precision, down, along = self.cluster.precision, self._link(0), self._link(1)
        packed = nb * nb * (2 * precision.parts or self._word)  # a block of an operand
        square, pivots = np.full(len(after), nb * nb * self._word), nb * _PIVOT * self.searches

        is_tournament = self.searches & ((after < (LEAST_LOCAL_BLOCKS - 1) * p) | (precision is FP64))
        opponents = np.minimum(after, p - 1) * is_tournament
        # A pivot row is another rank's as often as any row of the panel is. It moves in every column.
        crossing = 1 - (after // p + 1) / (after + 1)
        swapped = is_tournament * crossing * nb * self.n / q * self._word

        def block_row(blocks: Array) -> Flow:
            messages = np.minimum(blocks / q, 1) * (2 if precision.parts else 1)  # with its scale
            return Flow(blocks / q * packed, messages, (p - 1) * q, down)

        of_panel = np.minimum(after / p, 1) + self.searches + 1 / p  # L21, the pivots and L11
        return {
            "candidates": Flow(square + pivots, 2, opponents, down),
            "U11": Flow(square + pivots, 1 + self.searches, p - 1, down),
            "L21": Flow((after * packed + square) / p + pivots, of_panel, p * (q - 1), along),
            "swaps": Flow(swapped, opponents * (1 + (leading < after) + 1 / q), 2 * q, down),
            "first U12": block_row(leading),
            "second U12": block_row(after - leading),
        }

    def traffic(self) -> tuple[float, float]:
        """Return the bytes and the messages that a rank receives in the factorization, on average."""
        flows, ranks = self.flows.values(), self.grid[0] * self.grid[1]
        size = sum((flow.size * flow.receivers).sum() for flow in flows)
        messages = sum(((flow.size > 0) * flow.messages * flow.receivers).sum() for flow in flows)
        return float(size / ranks), float(messages / ranks)

    # ---- Time

    def _work(self, flops: Any = 0, fp32_flops: Any = 0, entries: Any = 0) -> Any:
        """The seconds for products in the low precision and in FP32, and to read or write `entries`."""
        profile, precision = self.cluster.profile, self.cluster.precision
        rate = profile.fp16 / precision.parts if precision.parts else getattr(profile, precision.name)
        return (flops / rate + fp32_flops / profile.fp32) / 1e12 + entries * self._word / (
            profile.bandwidth * 1e9
        )

    def _solving(self, length: Array, searches: bool) -> Array:
        """The seconds to divide a strip of this `length` by a triangle, or to factor it with a search."""
        nb, profile = self.block, self.cluster.profile
        leaf = min(nb, profile.leaf) * (not profile.own_leaf)
        # Narrow products reach half of the Tensor Cores' rate, and a library's leaves a quarter of FP32's.
        flops = 2 * nb if self.cluster.precision.tensor_core else nb - leaf
        per_entry = self._work(flops, 4 * leaf, _PASSES_TO_SEARCH if searches else _PASSES_TO_DIVIDE)
        seconds: Array = length * nb * per_entry
        return seconds

    def factorization(self) -> dict[str, float]:
        """Return the seconds: those of a rank's own work, and those in which it waits for a longer chain."""
        (p, q), nb, profile, flows = self.grid, self.block, self.cluster.profile, self.flows
        after, wire = self._after, {name: flow.seconds for name, flow in flows.items()}
        rows, columns = nb * -(-after // p), nb * -(-after // q)
        # The share of a rank's columns that it updates before the next panel is begun
        first = (-(-self._leading // q) if p > 1 else np.minimum(after, 1)) * nb / np.maximum(columns, 1)

        # A22 ← A22 − L21 U12. The profile's rate has paid for reading and writing A22 once in its own block.
        update = rows * columns * self._work(2 * nb, entries=2 * max(0, 1 - nb / profile.block))
        panel = self._solving(rows + nb, self.searches)
        block_row = self._solving(columns, False) + self.searches * self._work(entries=4 * nb * self.n / q)
        work = {"update": update, "panels": panel / q, "block rows": block_row / p}

        # From one panel to the next: the diagonal's rank factors its rows, and then the others divide theirs.
        column = (profile.own_column if profile.own_leaf else profile.column) * (1 if self.searches else 0.3)
        rounds = np.ceil(np.log2(flows["candidates"].receivers + 1))  # of a tournament
        by_panels = panel * min(p, 2) + (1 + rounds) * nb * column * 1e-6 + EXCHANGE * (p > 1)
        by_panels += rounds * wire["candidates"] + wire["U11"] + wire["L21"]
        if p == 1:
            by_panels += block_row + first * update
            by_rows = np.zeros(len(after))
        else:
            second_row = (1 - first) * (block_row + wire["swaps"]) + wire["second U12"]
            by_panels += first * (block_row + wire["swaps"]) + wire["first U12"]
            by_panels += np.maximum(first * update, second_row)
            # From one second part to the next: its vote waits for the rank that had the panel to do as well.
            by_rows = (1 - first) * update + panel + first * block_row + second_row

        busy = sum(work.values())
        waits = np.maximum(np.maximum(by_panels, by_rows) - busy, 0)
        work["waiting for panels"] = waits * (by_panels >= by_rows)
        work["waiting for block rows"] = waits * (by_panels < by_rows)
        return {name: float(seconds.sum()) for name, seconds in work.items()}

    def iteration(self) -> float:
        """The seconds for one solve with the factors and one product with A (matrix/ring.py)."""
        (p, q), n = self.grid, self.n
        reads = n * n / (p * q) * self._work(entries=1 + 8 / self._word)
        # From one diagonal block to the next, xᵢ hops down and b hops on, with a product before each.
        hops = 2 * len(self._after) * ((p > 1) + (q > 1))
        chain = hops * (EXCHANGE + self._work(entries=self.block**2))
        sums = 3 * (EXCHANGE + 2 * 8 * n / (min(self._link(0), self._link(1)) * 1e9))
        return float(reads + chain + sums)

    def total(self) -> float:
        return sum(self.factorization().values()) + _ITERATIONS * self.iteration()


def default_layout(cluster: Cluster, n: int, searches: bool = True) -> GridCost:
    """Return the model for the grid and the block size that tcsolve would choose."""
    grid = default_grid((n, n), len(cluster.nodes), is_one_node=len(set(cluster.nodes)) == 1)
    return GridCost(cluster, n, grid, default_block((n, n), grid, cluster.profile.block), searches)


def fastest_layout(cluster: Cluster, n: int, searches: bool = True) -> GridCost:
    """Search every grid, with block sizes from an eighth of the widest that balances the load up to it."""
    ranks, candidates = len(cluster.nodes), []
    for grid in ((p, ranks // p) for p in range(1, ranks + 1) if ranks % p == 0):
        widest = default_block((n, n), grid, 2 * cluster.profile.block)
        candidates += [GridCost(cluster, n, grid, widest >> k, searches) for k in range(4)]
    return min(candidates, key=GridCost.total)
