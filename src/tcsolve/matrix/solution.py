"""The result of one solve, before it is put into the caller's shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import to_host
from tcsolve.matrix.inputs.rhs import Trans, from_vectors
from tcsolve.report import Attempt, Report, Status


class Accuracy(NamedTuple):
    """The figures that only a report shows."""

    rcond: float
    backward_errors: Array
    forward_errors: Array

    @staticmethod
    def unestimated(backward_errors: Array) -> "Accuracy":
        return Accuracy(np.nan, backward_errors, np.full(len(backward_errors), np.inf))

    def without(self, lost: Array) -> "Accuracy":
        """Give the `lost` columns infinite errors."""
        return Accuracy(self.rcond, *(np.where(lost, np.inf, errors) for errors in self[1:]))


class Solution(NamedTuple):
    x: Array  # one solution a row
    attempts: Sequence[Attempt] = ()  # the direct routes leave them out unless a report is wanted
    accuracy: Accuracy | None = None
    warning: Warning | None = None
    failure: str | None = None  # the message of a ConvergenceError
    transport: str | None = None
    emulated: bool = False
    # Of least-squares problems alone:
    residues: Array | None = None
    rank: int | None = None  # None if it is full
    singular_values: Array | None = None

    def for_columns(self, k: int, trans: Trans) -> "Solution":
        """Undo `to_vectors` for `k` columns, and merge the figures of their real and imaginary parts."""
        x = from_vectors(self.x, k, trans)
        if len(self.x) == k:
            return self._replace(x=x)
        accuracy, residues = self.accuracy, self.residues
        if accuracy is not None:
            rcond, *errors = accuracy
            accuracy = Accuracy(rcond, *(np.reshape(each, (2, -1)).max(axis=0) for each in errors))
        if residues is not None:
            residues = to_host(residues).reshape(2, -1).sum(axis=0)
        return self._replace(x=x, accuracy=accuracy, residues=residues)

    @property
    def figures(self) -> Accuracy:
        """The `accuracy`, with infinite errors if they have not been worked out."""
        return self.accuracy or Accuracy.unestimated(np.full(len(self.x), np.inf))

    def report(self, columns: slice = slice(None)) -> Report:
        accuracy = self.figures
        return Report(
            converged=self.attempts[-1].status is Status.CONVERGED,
            backward_errors=np.array(accuracy.backward_errors[columns], float),
            forward_errors=np.array(accuracy.forward_errors[columns], float),
            rcond=accuracy.rcond,
            attempts=tuple(self.attempts),
            transport=self.transport,
            emulated=self.emulated,
        )
