"""The probe for singularity, and the estimates of growth and condition. Each is computed once, on demand.

Low-precision factors of a singular matrix look like any others, and refinement can converge with them.
So they are trusted only once they have solved Â y = g for a random g, the *probe*.
"""

import math

import numpy as np
import scipy.linalg

from tcsolve.arrays import Array
from tcsolve.factors.method import Factors
from tcsolve.precision import TINY, U
from tcsolve.refinement import condition
from tcsolve.refinement.backward_error import HARMFUL_GROWTH, PROBE_FLOOR, PROBE_TARGET
from tcsolve.refinement.loop import Probe, ProbeResult, StoppingCriterion, refine
from tcsolve.refinement.systems import Augmented, Seed, System
from tcsolve.report import Status

_ESTIMATE_ACCURACY = 0.01  # of the solves behind an estimate
_STABLE = 1e-10  # factors whose unrefined ω is larger are too unstable for unrefined estimates
_PROBE_ALONE = StoppingCriterion("gmres", U, maxiter=100, iteration_budget=100)
PROBE_MIN_COMPONENT = 1e-3  # g's component along a given direction is below this about once in 1000


class Diagnostics:
    """Factors that are `trusted` are those of Â to within FP64's rounding. Others have to solve the probe.

    With `must_be_positive`, the probe also has to show that A is positive definite.
    """

    def __init__(self, system: System, factors: Factors, trusted: bool, must_be_positive: bool) -> None:
        self._system, self._factors = system, factors
        self._are_trusted, self._must_be_positive = trusted, must_be_positive
        self._spread = system.a.rows.spread + system.a.columns.spread
        self._growth: float | None = None
        self.inverse_norm: float | None = None  # ‖y‖₂ of the probe, about ‖Â⁻¹‖₂, once it has passed
        self._rconds: dict[bool, float] = {}  # as given, and scaled
        self.one_solve_suffices = trusted  # for an estimate, which otherwise needs refined solves

    def judge_growth_harmful(self) -> bool:
        """Whether FP64 factors, which are those of Â to within u·growth, grew too much to tell rcond."""
        if self._growth is None:
            self._growth = self._factors.measure_growth()
        if self._growth <= self._system.size:  # no more than ‖Â‖₁ may be
            return False
        hidden = 2 * U * self._growth
        return not (self._growth <= HARMFUL_GROWTH and self.estimate_rcond(False, enough=hidden) >= hidden)

    def note_unrefined_error(self, error: float) -> None:
        self.one_solve_suffices &= bool(error <= _STABLE)

    # ---- The probe

    def draw_probe(self) -> Probe | None:
        """Return the probe, unless it has passed already or is not needed."""
        if self._are_trusted or self.inverse_norm is not None:
            return None
        return Probe(self._system.random(Seed.PROBE), keeps_directions=self._must_be_positive)

    def learn_from(self, probe: ProbeResult, system: System, criterion: StoppingCriterion) -> Status:
        """Judge a probe that was refined on `system`, which may be the adjoint one."""
        status = _judge_probe(system, probe, criterion)
        if status is Status.CONVERGED:
            both = system.xp.concatenate([probe.y, probe.y - probe.unrefined])
            size, drift = system.to_host(system.device.norms(both))[:, 0]
            self.inverse_norm = size
            # One solve is enough if it is right to a quarter, even once the scaling is undone.
            self.one_solve_suffices = bool(np.ldexp(drift, self._spread) <= size / 4)
        return status

    def run_probe(self, criterion: StoppingCriterion = _PROBE_ALONE) -> Status:
        """Run the probe by itself, unless it has passed already. Trusted factors always pass."""
        system, probe = self._system, self.draw_probe()
        if self._are_trusted and self.inverse_norm is None:
            y = system.precondition(system.random(Seed.PROBE))
            self.inverse_norm = system.to_host(system.device.norms(y)).item()
        if probe is None:
            return Status.CONVERGED
        result = refine(system, probe.g[:0], criterion, probe)
        if result.status is Status.CONVERGED and result.probe:
            return self.learn_from(result.probe, system, criterion)
        return result.status

    # ---- Estimates

    def _estimate_inverse_norm(self) -> float:
        self.run_probe()
        return math.inf if self.inverse_norm is None else self.inverse_norm

    def estimate_kappa(self) -> float:
        """Return about the condition number of the scaled system, whose norm is about √n."""
        return math.sqrt(self._system.size) * self._estimate_inverse_norm()

    def estimate_target(self, accuracy: float) -> float:
        """Return the backward error at which a solution is likely to have this relative accuracy."""
        return float(np.fmax(4 * U, accuracy / np.ldexp(self.estimate_kappa(), self._spread)))

    def solve_roughly(self, system: System, b: Array) -> Array:
        """Solve accurately enough for an estimate."""
        if self.one_solve_suffices:
            return system.precondition(b)
        size: Array = abs(b).max(axis=1, keepdims=True) + TINY
        target = self.estimate_target(_ESTIMATE_ACCURACY)
        criterion = StoppingCriterion("gmres", target, maxiter=10 if self._are_trusted else 100)
        return refine(system, b / size, criterion).x * size

    def _probe_shows(self, rcond: float, as_given: bool) -> bool:
        """Whether the probe alone shows that the reciprocal condition number is at least this."""
        system = self._system
        m, n = system.a.matrix.shape
        inverse_norm = self._estimate_inverse_norm() / PROBE_MIN_COMPONENT
        if isinstance(system, Augmented):  # ‖K⁻¹‖₂ ≥ α / σmin², and ‖Â‖₂ ≤ √(mn)
            largest_kappa = math.sqrt(m * n * inverse_norm / system.alpha)
        else:  # ‖Â‖₁ ≤ n, and ‖Â⁻¹‖₁ ≤ √n ‖Â⁻¹‖₂
            largest_kappa = n**1.5 * inverse_norm
        return bool(np.ldexp(largest_kappa * rcond, self._spread if as_given else 0) < 1)

    def needs_refined_solves(self, enough: float) -> bool:
        """Whether refined solves are needed to tell if rcond is at least `enough`."""
        return not (self.one_solve_suffices or self._probe_shows(enough, as_given=True))

    def estimate_rcond(self, as_given: bool = True, enough: float = math.inf) -> float:
        """Return the reciprocal condition number of A as given, or of Â.

        If the probe shows that it is at least `enough`, that is returned, and most matrices need no solve.
        """
        if self._probe_shows(enough, as_given):
            return enough
        system = self._system
        as_given = as_given or self._spread == 0  # then the two are the same
        if as_given not in self._rconds:
            if isinstance(system, Augmented):
                self._rconds[as_given] = condition.singular_value_ratio(system, self.solve_roughly, as_given)
            else:
                self._rconds[as_given] = condition.square_rcond(system, self.solve_roughly, as_given)
        return self._rconds[as_given]


def _judge_probe(system: System, probe: ProbeResult, criterion: StoppingCriterion) -> Status:
    """Return CONVERGED if the refined probe shows that A is nonsingular, and definite if it must be."""
    if not probe.error <= PROBE_TARGET:
        second = refine(system, probe.y[:0], criterion, Probe(system.random(Seed.SECOND_PROBE))).probe
        if second is None or not max(probe.error, second.error) <= PROBE_FLOOR:
            return Status.PROBE_FAILED
    if probe.directions and not _is_positive_on(system, probe.directions):
        return Status.INDEFINITE
    return Status.CONVERGED


def _is_positive_on(system: System, directions: list[Array]) -> bool:
    """Whether Qᴴ Â Q is positive definite, for an orthonormal basis Q of the directions.

    Low-precision Cholesky can succeed on an indefinite matrix. But the directions that solve the probe
    must span those in which the factors are wrong, which include the eigenvectors of negative eigenvalues.
    """
    spanning = system.to_host(system.xp.stack(directions))
    basis = np.ascontiguousarray(scipy.linalg.qr(spanning.T, mode="economic", check_finite=False)[0].T)
    images = system.to_host(system.multiply(system.device.to_device(basis)))
    projected = np.einsum("in,jn->ij", basis.conj(), images)
    return bool(np.isfinite(projected).all() and scipy.linalg.eigvalsh(projected)[0] > 0)
