"""A batch of small matrices whose factors are kept. Every solve is checked as those of `batch` are."""

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.device.layout import ceil_div, spans
from tcsolve.direct import card_stack
from tcsolve.direct.batch import Batch, Solved
from tcsolve.direct.card_stack import KeptCardStack
from tcsolve.direct.kept_stacks import kind_of_kept_stack
from tcsolve.direct.stacks import Checked, Stack, kind_of_host_stack
from tcsolve.matrix.problem import Problem
from tcsolve.matrix.structure import Structure


class _Part(Batch):
    """As many of the matrices as one stack holds."""

    def __init__(self, device: Device, structure: Structure, problem: Problem, a: Array) -> None:
        super().__init__(device, structure, problem)
        kind = KeptCardStack if device.is_gpu else kind_of_kept_stack(structure, a.shape[1])
        self._stack = kind(device, self._to_fp64(a), structure)
        self._is_well_conditioned: Array | None = None

    def solve_again(self, b: Array, transposed: bool) -> Solved:
        stack, b = self._stack.orient(transposed), self._to_fp64(b)
        return self._divide(stack, b) or self._solve(stack, b)

    def _judge_condition(self, stack: Stack, checked: Checked) -> Array:
        """Judge once, since that can take an inverse. A system that was in doubt then stays so."""
        if self._is_well_conditioned is None:
            self._is_well_conditioned = checked.accepted & super()._judge_condition(stack, checked)
        return self._is_well_conditioned


class KeptBatch:
    """Factors the stack `a`, which must not change afterwards."""

    def __init__(self, device: Device, structure: Structure, problem: Problem, a: Array) -> None:
        self._device, self._dtype = device, problem.dtype
        self._parts: list[tuple[slice, _Part]] = []
        count, n, _ = a.shape
        entries = card_stack.ENTRIES if device.is_gpu else kind_of_host_stack(structure, n)[1]
        pending = spans(0, count, max(1, entries // (n * (n + problem.columns))))
        with device.active():
            while pending:
                span = pending.pop()
                try:
                    self._parts.append((span, _Part(device, structure, problem, a[span])))
                except np.linalg.LinAlgError:  # which does not say which matrix it is about, so we bisect
                    if (length := span.stop - span.start) > 1:
                        pending += spans(span.start, span.stop, ceil_div(length, 2))

    def solve(self, b: Array, transposed: bool) -> tuple[Array, list[int]]:
        """Return the stack of x, and the systems that are left to be solved one at a time."""
        device = self._device
        count, n, k = b.shape
        accepted = np.zeros(count, bool)
        with device.active():
            x = device.xp.empty(b.shape, self._dtype)
            for span, part in self._parts:
                accepted[span] = True
                # The parts were sized for the first b, and this one may have far more columns.
                for columns in spans(0, k, max(1, card_stack.ENTRIES // (n * (span.stop - span.start)))):
                    try:
                        solved = part.solve_again(b[span, :, columns], transposed)
                    except np.linalg.LinAlgError:
                        accepted[span] = False
                        break
                    x[span, :, columns] = device.to_dtype(solved.x, self._dtype)
                    accepted[span] &= solved.accepted
        return x, np.flatnonzero(~accepted).tolist()
