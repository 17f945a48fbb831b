"""Applies the choices of strategy.py to one matrix, its device and its ranks."""

import logging
from typing import Any, cast

import numpy as np

from tcsolve.driver.analysis import analyse, plan_survey, read_edges
from tcsolve.driver.cost import Cost
from tcsolve.driver.placement import Handover, Keep, Placement, choose_device, require_formats
from tcsolve.driver.strategy import UNREAD, Strategy, first_strategies, host_cost, unrefined_strategy
from tcsolve.errors import not_positive_definite
from tcsolve.factors.lu import LU
from tcsolve.factors.trial import is_hopeless_in_fp32, measure_weight
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.precision import FP16, FP32, FP64, native

log = logging.getLogger("tcsolve")


class Planner:
    """Knows where A is and what it is like. Every method is collective."""

    def __init__(self, a: Matrix, request: Request, keep: Keep, handover: Handover | None = None) -> None:
        """Choose the device, read A once, and find the `first` strategy."""
        self.request = request  # that of the first call; a later one may differ in b and in `trans`
        self._is_last_to_fit = False  # whether the rung above the present one is known not to fit
        stored_maxima, earlier_device, spare = handover or Handover()
        problem = request.problem
        with a.device.active():
            completed = a.completed(problem.structure.part)
        if completed.local is not a.local:
            keep, stored_maxima = "own", None
        a = completed
        cost = host_cost(a, request)
        device = choose_device(a.device, request.settings, cost, native(request.dtype), a.comm)
        if cost is not None:
            require_formats(device, request.settings.ladder)
        self.placement = placement = Placement(a, device, keep, request.settings)
        placement.spare = spare if device is earlier_device else 0

        with device.active():
            # Whether A goes to the device depends on the room that its factors take, so we guess at those.
            self.analysis = UNREAD
            self.first = self._choose_first()
            if request.settings.device is None and any(a.comm.allgather(placement.is_streamed)):
                self.first = self.make_room(self.first)  # the caller named no GPU, so the CPU may take over
            edges = read_edges(placement.matrix, problem)
            # After a handover there may be nothing to factor.
            plan = (
                plan_survey(placement.matrix, edges, placement.choose_method(self.first))
                if handover is None
                else None
            )
            found = placement.load(self.first, request, stored_maxima, plan)
            self.analysis = analyse(placement.matrix, edges, found, problem.is_positive)
            if self.analysis.is_finite and not (problem.is_least_squares or problem.structure.cheap):
                if problem.is_positive and not self.analysis.may_be_positive:
                    raise not_positive_definite(name_pivot(a, int(np.argmin(self.analysis.diagonal > 0))))
                self.first = self._choose_first()

    def agree_on_cost(self, columns: int) -> Cost | None:
        placement = self.placement
        cost = host_cost(placement.matrix, self.request, self.analysis)
        if cost is None:
            return None
        is_streamed = placement.is_streamed and placement.find_room(Strategy((FP16,), (LU,))) != "resident"
        cost = cost._replace(profile=placement.profile, columns=columns, is_streamed=is_streamed)
        return placement.matrix.comm.bcast(cost)

    def _choose_first(self) -> Strategy:
        a = self.placement.matrix
        tensor_cores = all(a.comm.allgather(a.device.has_format(FP16)))
        cost = self.agree_on_cost(self.request.columns)
        strategies = first_strategies(self.request, self.analysis, cost, tensor_cores)
        if len(strategies) == 1:
            return strategies[0]
        return next(filter(self.placement.find_room_everywhere, strategies), strategies[0])

    def adapt_to_columns(self, strategy: Strategy, request: Request) -> Strategy:
        """Under "auto", go straight to a direct solve if refining so many columns would cost more."""
        if request.settings.ladder or request.columns <= self.request.columns:
            return strategy
        direct = unrefined_strategy(strategy, request)
        if direct == strategy or (cost := self.agree_on_cost(request.columns)) is None:
            return strategy
        is_cheaper = cost.iterations(strategy.precision) > cost.break_even(direct.precision)
        if is_cheaper and self.placement.find_room_everywhere(direct):
            log.debug("%d columns are solved faster in %s", request.columns, direct.precision.name)
            return direct
        return strategy

    def fits_in_place(self, strategy: Strategy) -> bool:
        """Whether there is room for these factors without A going back to the host."""
        placement = self.placement
        room = placement.find_room(strategy)
        fits = room == "resident" or (room == "streamed" and placement.is_streamed)
        return all(placement.matrix.comm.allgather(fits))

    def pass_over_fp32(self, strategy: Strategy) -> Strategy:
        """Under "auto" on the CPU, go straight to FP64 if the first pivots show that FP32 would be slower."""
        placement, request = self.placement, self.request
        is_choice = strategy.precisions == (FP32, FP64) and native(request.dtype) is FP64
        is_square = not (request.problem.is_least_squares or request.problem.structure.cheap)
        if request.settings.ladder or placement.device.is_gpu or not (is_choice and is_square):
            return strategy
        method, in_fp64 = placement.choose_method(strategy), Strategy.of([FP64], strategy.methods)
        is_hopeless = is_hopeless_in_fp32(placement.scale(method, self.analysis), method)
        if not (is_hopeless and placement.find_room_everywhere(in_fp64)):
            return strategy
        log.debug("the first pivots fall too fast for fp32")
        return in_fp64

    def narrow(self, strategy: Strategy) -> Strategy:
        """Put FP16 before fp16x3 if the first columns of L show that it is likely to be cheaper."""
        placement = self.placement
        cost = self.agree_on_cost(self.request.columns) if strategy.narrowing == "open" else None
        if cost is None or self.request.problem.is_least_squares:
            return strategy
        most_weight = cost._replace(method=cast(Any, strategy.method)).most_weight(
            self.request.settings.maxiter
        )
        method = placement.choose_method(strategy)
        with placement.device.active():
            is_light = (
                most_weight > 0
                and measure_weight(placement.scale(method, self.analysis), method) <= most_weight
            )
        return strategy.narrowed() if is_light else strategy

    def choose_iteration_budget(self, strategy: Strategy, request: Request) -> float | None:
        """Return how many more iterations are worth waiting for before climbing."""
        if len(strategy.precisions) == 1:
            return None
        # A rung that was asked for, or is the last to fit, is left only if it cannot make it, with a margin.
        most = 2.0 * request.settings.maxiter
        cost = (
            None if request.settings.ladder or self._is_last_to_fit else self.agree_on_cost(request.columns)
        )
        return most if cost is None else min(most, cost.break_even(strategy.precisions[1]))

    def make_room(self, strategy: Strategy) -> Strategy:
        """Make room for the factors. If that moves the work to the CPU, "auto" does not emulate there."""
        placement = self.placement
        placement.make_room(strategy)
        following = Strategy(strategy.precisions[1:], strategy.methods)
        may_be_last = placement.matrix.formula or placement.choose_method(strategy).blocking.is_compact
        self._is_last_to_fit = bool(
            may_be_last and following.precisions
        ) and not placement.find_room_everywhere(following)
        is_auto = not self.request.settings.ladder
        if is_auto and strategy.precision.tensor_core and not self.placement.device.is_gpu:
            return Strategy.of([FP32, FP64], strategy.methods)
        return strategy


def name_pivot(a: Matrix, index: int) -> str:
    return f"pivot {index}, on rank {a.owner(index, index)}," if a.comm.size > 1 else f"pivot {index}"
