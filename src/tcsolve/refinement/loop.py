"""The one refinement loop: classical, flexible GMRES, and the nested GMRES-IR of Carson and Higham (2018).

M⁻¹ is a solve with the factors, and each such solve counts as an iteration.
Every comparison is written so that NaN fails it.
"""

from typing import NamedTuple

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device.layout import spans
from tcsolve.progress import UNOBSERVED, Observer
from tcsolve.refinement.backward_error import (
    MOST_DRIFT,
    PROBE_FLOOR,
    PROBE_TARGET,
    Residual,
    bound_drift,
    floor_for,
    weigh,
    weigh_residual,
)
from tcsolve.refinement.gmres import gmres
from tcsolve.refinement.systems import System
from tcsolve.report import Status

RESTART = 100
_NESTED_GOAL = 1e-4  # by which GMRES-IR's inner solve shrinks its residual
_LOOSEST_GOAL = 0.1  # the least that is worth a cycle, and shows whether the error still halves
_OVERSHOOT = 0.4  # a cycle aims below the target, since its 2-norm is only an estimate of ω
_FAST = 3e-3  # while a classical step shrinks the residual by this, GMRES would not save its extra product
_STALLS = 3  # cycles in a row that do not halve the error, after which a ladder is climbed
_BASIS_BYTES = 2**27  # that Krylov bases may always take; or a byte for each entry of A, if that is more
_LEAST_GROUP = 7  # columns: with the probe, as many as one pass of a GPU's kernels takes


class StoppingCriterion(NamedTuple):
    """How to refine, and for how long.

    Attributes
    ----------
    method
        "gmres", "gmres-ir", "classical" or "none".
    target
        A column is done at ω ≤ target, or when ω has stopped halving at ω ≤ max(16, √n) u.
    iteration_budget
        Give up when more iterations than this seem to remain. None never gives up before `maxiter`.
    starts_classically
        Take classical steps while they converge fast. They need one product with A fewer than a cycle does.
    """

    method: str
    target: float
    maxiter: int
    iteration_budget: float | None = None
    restart: int = RESTART
    starts_classically: bool = False

    def projected_over_budget(self, iterations: int, first: Array, errors: Array, targets: Array) -> bool:
        """Project each column's mean rate since the start; a short window would misread a plateau."""
        budget = self.iteration_budget
        # A rate shows after 8 iterations. A small budget spends only a quarter of itself on that.
        if budget is None or iterations < min(8, 2 + budget / 4):
            return False
        # remaining = log(error / target) / rate, where rate = log(first / error) / (iterations − 1)
        is_in_reach = np.log(errors / targets) * (iterations - 1) <= budget * np.log(first / errors)
        return not ((errors <= targets) | is_in_reach).all()


class Probe(NamedTuple):
    """A random right-hand side g that is refined as one more column."""

    g: Array
    keeps_directions: bool = False


class ProbeResult(NamedTuple):
    y: Array
    error: float  # ‖g − Â y‖₂
    unrefined: Array  # M⁻¹ g
    directions: list[Array]  # the probe's search directions, if they were asked for


class RefinementResult(NamedTuple):
    status: Status
    x: Array = np.empty((0, 0))  # the best iterate of each column
    errors: Array | None = None  # their ω, if known
    history: tuple[float, ...] = ()  # the largest ω after each iteration
    probe: ProbeResult | None = None
    estimated: tuple[int, ...] = ()  # the iterations, from 1, after which no true residual was formed


def refine(
    system: System,
    b: Array,
    criterion: StoppingCriterion,
    probe: Probe | None = None,
    observer: Observer = UNOBSERVED,
    x0: Array | None = None,
) -> RefinementResult:
    """Solve for every vector of `b`, in groups small enough that the Krylov bases stay modest."""
    m, n = system.a.matrix.shape
    bytes_per_column = 2 * min(criterion.maxiter, criterion.restart) * system.size * system.dtype.itemsize
    width = max(_LEAST_GROUP, max(_BASIS_BYTES, m * n // system.comm.size) // bytes_per_column)
    groups: list[RefinementResult] = []
    for span in spans(0, len(b), width) or [slice(0)]:
        loop = _Loop(system, b[span], criterion, None if groups else probe, observer)
        groups.append(loop.run(None if x0 is None else x0[span]))
        if groups[-1].status is not Status.CONVERGED and criterion.iteration_budget is not None:
            return groups[-1]  # the next rung starts afresh
    if len(groups) == 1:
        return groups[0]
    worst = max(groups, key=lambda group: (group.status is not Status.CONVERGED, len(group.history)))
    x = system.xp.concatenate([group.x for group in groups])
    errors = np.concatenate([group.errors for group in groups if group.errors is not None])
    return worst._replace(x=x, errors=errors, probe=groups[0].probe)


class _Loop:
    """Refines k columns in lockstep, and the probe after them."""

    def __init__(
        self, system: System, b: Array, criterion: StoppingCriterion, probe: Probe | None, observer: Observer
    ) -> None:
        self.system, self.criterion, self.probe, self.observer = system, criterion, probe, observer
        self.k = len(b)
        self.b = b if probe is None else system.xp.concatenate([b, probe.g])
        self.is_probe = np.arange(len(self.b)) >= self.k
        self.targets = np.where(self.is_probe, PROBE_TARGET, criterion.target)
        self.floors = np.where(self.is_probe, PROBE_FLOOR, floor_for(system.size))
        self.done = np.zeros(len(self.b), bool)
        self.errors = self.first_errors = np.full(len(self.b), np.inf)
        self.iterations = 0
        self.history: list[float] = []
        self.measured: set[int] = set()  # the iterations after which that comes from a true residual
        self.directions: list[Array] = []
        self.is_over_budget = False
        self.is_classical = criterion.method == "classical" or criterion.starts_classically

    def run(self, x0: Array | None) -> RefinementResult:
        k, b = self.k, self.b
        active = np.arange(len(b))  # the columns that b, x, r and d still hold
        # x = M⁻¹ b
        best = x = self._precondition(b, active) if x0 is None else self._improve_guess(x0, active)
        unrefined = x[k:] if self.probe else None
        least = self.errors
        stalls = 0
        # r = (b − Â x) / d in FP64, and ω = max |r|
        previous = self.errors
        r, terms, d = self._measure(active, b, x)
        while True:
            errors = self.errors

            # Each column keeps its best iterate.
            improved = errors < least
            if self.iterations == 1:
                self.first_errors = errors
            elif improved.all():
                best = x
            elif improved.any():
                best = best.copy()
                best[self.system.select(improved)] = x[self.system.select(improved[active])]
            stalls = 0 if (errors <= least / 2)[active].any() else stalls + 1
            least = np.fmin(least, errors)

            # It is done at its target, or under the floor once ω has stopped halving.
            has_halved = errors <= previous / 2
            self.done |= (least <= self.targets) | (~has_halved & (least <= self.floors))
            self._project(errors)
            if status := self._decide(stalls):
                break
            left = ~self.done[active]
            if not left.all():
                active = active[left]
                rows = self.system.select(left)
                b, x, r, terms, d = (v[rows] for v in (b, x, r, terms, d))

            if self.is_classical and self.criterion.starts_classically:
                self.is_classical = self._is_fast(active, b, r, d, previous)

            # x ← x + dx, where Â dx ≈ b − Â x
            dx = self._correction(active, r, d)
            x, previous = x + dx, errors
            r, terms, d = self._measure_with(terms, active, b, x, dx) or self._measure(active, b, x)

        probe = None
        if unrefined is not None:
            probe = ProbeResult(best[k:], float(least[-1]), unrefined, self.directions)
        estimated = tuple(i for i in range(1, len(self.history) + 1) if i not in self.measured)
        return RefinementResult(status, best[:k], least[:k], tuple(self.history), probe, estimated)

    def _is_fast(self, active: Array, b: Array, r: Array, d: Array, previous: Array) -> bool:
        """Whether the last step shrank every residual by `_FAST`, or left only rounding errors."""
        if self.iterations == 1:  # ω is small after one solve even if the factors are poor
            return bool(self.system.to_host((abs(r * d).max(axis=1) <= _FAST * abs(b).max(axis=1)).all()))
        return bool((self.errors <= np.maximum(_FAST * previous, self.floors))[active].all())

    def _improve_guess(self, x0: Array, columns: Array) -> Array:
        """Return x₀ + M⁻¹ (b − Â x₀). Zero takes the place of a guess whose residual is larger than b."""
        xp, k = self.system.xp, self.k
        b = self.b[:k]
        r = b - self.system.multiply(x0)
        helps = abs(r).max(axis=1, keepdims=True) < abs(b).max(axis=1, keepdims=True)
        x = self._precondition(xp.concatenate([xp.where(helps, r, b), self.b[k:]]), columns)
        x[:k] += xp.where(helps, x0, 0)
        return x

    def _precondition(self, r: Array, columns: Array) -> Array:
        """Return M⁻¹ r, and count the iteration."""
        z = self.system.precondition(r)
        self.iterations += 1
        if not self.is_probe[columns[0]]:
            self.history.append(self.history[-1] if self.history else np.nan)
        if self.probe and self.probe.keeps_directions and self.is_probe[columns[-1]]:
            self.directions.append(z[-1].copy())
        return z

    def _record(self, errors: Array, columns: Array) -> None:
        if not self.is_probe[columns[0]]:
            self.history[-1] = float(errors[: self.k].max())
        self.observer.advance(note=f"ω = {self.history[-1]:.1e}" if self.history else "")

    def _measure(self, active: Array, b: Array, x: Array) -> Residual:
        """Update the errors from the true residual, and return that with its r divided by d."""
        state, errors = weigh_residual(self.system, bool(self.is_probe[active[-1]]), b, x)
        self._update_errors(active, self.system.to_host(errors))
        return state

    def _measure_with(self, terms: Array, active: Array, b: Array, x: Array, dx: Array) -> Residual | None:
        """Measure with the `terms` of x − dx, if they still hold and show that x is all but done.

        For an array on a CPU, forming them again would take several times as long as the residual itself.
        """
        system, is_column = self.system, ~self.is_probe[active]
        if system.device.is_gpu or system.a.matrix.formula:
            return None
        drift = bound_drift(system, terms[is_column], x[is_column], dx[is_column])
        if not drift < MOST_DRIFT:
            return None
        r, terms = b - system.multiply(x), (1 - drift) * terms
        errors = system.to_host(weigh(system, not is_column[-1], r, terms))
        if not (errors <= np.maximum(self.targets, self.floors)[active]).all():
            return None
        self._update_errors(active, errors)
        return Residual(r, terms, terms)

    def _update_errors(self, active: Array, errors: Array) -> None:
        self.errors = self.errors.copy()
        self.errors[active] = errors
        self._record(self.errors, active)
        self.measured.add(len(self.history))

    def _decide(self, stalls: int) -> Status | None:
        """Return why the loop ends, or None if it goes on."""
        criterion, left = self.criterion, ~self.done
        if criterion.method == "none":
            return Status.UNREFINED
        if not left.any():
            return Status.CONVERGED
        shortest_cycle = 2 if criterion.method == "gmres-ir" else 1
        is_spent = self.iterations + shortest_cycle > criterion.maxiter
        is_stuck = stalls >= _STALLS
        can_climb = criterion.iteration_budget is not None
        if not np.isfinite(self.errors[left]).all():
            status = Status.DIVERGED
        elif not (is_spent or self.is_over_budget or (is_stuck and can_climb)):
            return None
        elif (self.errors > 2 * self.first_errors)[left & ~self.is_probe].any():
            status = Status.DIVERGED
        elif is_stuck:
            status = Status.STAGNATED
        else:
            status = Status.MAXITER if is_spent else Status.TOO_SLOW
        return status if left[: self.k].any() else Status.PROBE_FAILED

    def _project(self, errors: Array) -> None:
        """Note whether the unconverged columns are projected to exceed the iteration budget."""
        left = ~self.done
        self.is_over_budget |= self.criterion.projected_over_budget(
            self.iterations, self.first_errors[left], errors[left], self.targets[left]
        )

    def _correction(self, active: Array, r: Array, d: Array) -> Array:
        """Solve the correction equation Â dx = d r approximately."""
        system, criterion = self.system, self.criterion
        stepped = active  # the columns that took part in GMRES's last step

        def flexible(v: Array, live: Array) -> tuple[Array, Array]:
            # z = M⁻¹ D v and w = D⁻¹ Â z: preconditioned on the right, with each row weighted as in ω
            nonlocal stepped
            stepped = active[live]
            weights = d[system.select(live)]
            z = self._precondition(v * weights, stepped)
            return z, system.multiply_direction(z) / weights

        def nested(v: Array, live: Array) -> tuple[Array, Array]:
            # w = M⁻¹ Â v: preconditioned on the left
            nonlocal stepped
            stepped = active[live]
            return v, self._precondition(system.multiply(v), stepped)

        def carry_on(reached: Array) -> bool:
            estimates = self.errors.copy()
            estimates[active] *= reached
            self._record(estimates, stepped)
            self._project(estimates)
            return not self.is_over_budget

        if criterion.method == "gmres" and not self.is_classical:
            operator = flexible
            goals = np.minimum(_LOOSEST_GOAL, _OVERSHOOT * (self.targets / self.errors)[active])
        else:
            # Classical refinement takes dx = M⁻¹ (b − Â x), and GMRES-IR solves M⁻¹ Â dx = that.
            r = self._precondition(r * d, active)
            if self.is_classical:
                return r
            operator = nested
            goals = np.full(len(active), _NESTED_GOAL)
        steps = min(criterion.restart, criterion.maxiter - self.iterations)
        return gmres(system, operator, r, goals, steps, carry_on)
