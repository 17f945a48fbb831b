"""The block-cyclic layout of one dimension of a matrix, as in ScaLAPACK."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from tcsolve.arrays import Array
from tcsolve.matrix.comm import Scope

Index = TypeVar("Index", int, NDArray[np.intp])  # one index, or a vector of them


@dataclass(frozen=True)
class BlockCyclic:
    """`size` global indices, assigned cyclically in blocks to `ranks` processes. This process is `rank`.

    Those processes are `stride` apart in the whole grid's numbering, and communicate within `scope`.
    """

    size: int
    block: int
    ranks: int = 1
    rank: int = 0
    stride: int = 1
    scope: Scope = "all"

    def owner(self, index: Index) -> Index:
        return index // self.block % self.ranks

    @overload
    def owns(self, index: int) -> bool: ...
    @overload
    def owns(self, index: Array) -> Array: ...
    def owns(self, index: Any) -> Any:
        return self.owner(index) == self.rank

    def position(self, index: Index) -> Index:
        """Return the local position of a global index on the process that owns it."""
        return index // (self.block * self.ranks) * self.block + index % self.block

    def index(self, position: Index) -> Index:
        """Return the global index at a local position of this process."""
        return (position // self.block * self.ranks + self.rank) * self.block + position % self.block

    def before(self, index: int) -> int:
        """Return how many of this process's global indices are below `index`."""
        cycles, rest = divmod(index, self.block * self.ranks)
        return cycles * self.block + min(max(rest - self.rank * self.block, 0), self.block)

    def span(self, start: int, stop: int) -> slice:
        """Return the local positions of the global indices from `start` up to `stop`."""
        return slice(self.before(start), self.before(stop))

    @property
    def count(self) -> int:
        return self.before(self.size)

    def indices(self, rank: int | None = None, start: int = 0) -> Array:
        """Return the global indices from `start` on that belong to a process, by default this one."""
        axis = self if rank is None else replace(self, rank=rank)
        return axis.index(np.arange(axis.before(start), axis.count))


def grid_axes(
    shape: tuple[int, int], grid: tuple[int, int], block: int, rank: int
) -> tuple[BlockCyclic, BlockCyclic]:
    """Return the row and column layouts of `rank` in a P × Q grid that is numbered row by row."""
    p, q = divmod(rank, grid[1])
    rows = BlockCyclic(shape[0], block, grid[0], p, stride=grid[1], scope="column")
    columns = BlockCyclic(shape[1], block, grid[1], q, stride=1, scope="row")
    return rows, columns
