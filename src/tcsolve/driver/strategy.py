"""Which factorization is tried first, and which after a failure. Nothing here looks at A, or communicates."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.driver.analysis import Analysis
from tcsolve.driver.cost import Cost
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, UnpivotedLU
from tcsolve.factors.method import Method
from tcsolve.factors.qr import QR, LeastSquaresQR
from tcsolve.factors.structured import Banded, Diagonal, Triangular
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.problem import Forecast, Problem, Request
from tcsolve.precision import FP16, FP16X3, FP64, Precision, native
from tcsolve.report import Status

UNREAD = Analysis()
_ONLY_METHOD: dict[str, type[Method]] = {
    "positive": Cholesky,
    "diagonal": Diagonal,
    "triangular": Triangular,
    "banded": Banded,
}


class Strategy(NamedTuple):
    """What is left to try, the current choice first. Every method but the last rests on a guess.

    While `narrowing` is open, the weight of the first columns may put FP16 before fp16x3.
    """

    precisions: tuple[Precision, ...]
    methods: tuple[type[Method], ...]
    narrowing: Literal["closed", "open", "taken"] = "closed"

    @staticmethod
    def of(precisions: Sequence[Precision], methods: Sequence[type[Method]]) -> "Strategy":
        if precisions[0] is FP64:  # its verdict is final, so it always searches for pivots
            methods = [method for method in methods if method is not UnpivotedLU]
        return Strategy(tuple(precisions), tuple(methods))

    @property
    def precision(self) -> Precision:
        return self.precisions[0]

    @property
    def method(self) -> type[Method]:
        return self.methods[0]

    @property
    def is_guess(self) -> bool:
        return len(self.methods) > 1

    def narrowed(self) -> "Strategy":
        return Strategy((FP16, *self.precisions), self.methods, "taken")


def methods_for(problem: Problem, analysis: Analysis) -> list[type[Method]]:
    if problem.is_least_squares:
        return [LeastSquaresQR]
    if problem.structure.kind in _ONLY_METHOD:
        return [_ONLY_METHOD[problem.structure.kind]]
    methods: list[type[Method]] = []
    if analysis.may_be_positive:
        methods.append(Cholesky)
    if analysis.is_dominant:
        methods.append(UnpivotedLU)
    return [*methods, LU]


def host_cost(a: Matrix | Array, request: Request, analysis: Analysis = UNREAD) -> Cost | None:
    """Return the CPU's cost model, or None if there is no dense factorization."""
    method = methods_for(request.problem, analysis)[0]
    if not issubclass(method, BlockedMethod):
        return None
    shape = max(a.shape), min(a.shape)
    ranks = a.comm.size if isinstance(a, Matrix) else 1
    is_complex = a.dtype.kind == "c"
    facts = request.columns, method, is_complex, analysis.is_dominant
    declared, likely = request.problem.forecast or Forecast()
    return Cost(CPU.profile, shape, *facts, ranks=ranks, solves=declared or likely)


def first_strategies(
    request: Request, analysis: Analysis, cost: Cost | None, tensor_cores: bool
) -> list[Strategy]:
    """Return the strategies to start with, the cheapest first. The later ones may need less memory."""
    methods = methods_for(request.problem, analysis)
    if cost is None:
        return [Strategy.of([FP64], methods)]
    if request.settings.ladder:
        return [Strategy.of(request.settings.ladder, methods)]
    ladders = cost.ladders(tensor_cores, native(request.dtype), request.settings.maxiter)
    strategies = [Strategy.of(ladder, methods) for ladder in ladders]
    return [s._replace(narrowing="open") if s.precision is FP16X3 else s for s in strategies]


def next_strategy(strategy: Strategy, status: Status, grew: bool = False) -> Strategy | None:
    """Return what follows an attempt that ended with `status`; None if it was accepted, or the last.

    `grew` says that the entries of the factors grew too large, or overflowed.
    """
    precisions, methods, narrowing = strategy
    if status in (Status.CONVERGED, Status.UNREFINED, Status.RANK_DEFICIENT):
        return None
    if narrowing == "taken":  # that is the likeliest cause, even of a breakdown
        return Strategy.of(precisions[1:], methods)
    if grew and (precisions, methods) == ((FP64,), (LU,)):
        return Strategy.of([FP64], [QR])  # whose entries cannot grow
    # A breakdown refutes the guess at the method, and so does any failure in the last format.
    if strategy.is_guess and (status is Status.BREAKDOWN or len(precisions) == 1):
        return Strategy.of(precisions, methods[1:])._replace(narrowing=narrowing)
    if len(precisions) > 1:
        return Strategy.of(precisions[1:], methods)
    return None


def unrefined_strategy(strategy: Strategy, request: Request) -> Strategy:
    """Skip to the precision whose answer needs only a check: that of the data, or else FP64."""
    precisions, methods, _ = strategy
    direct = native(request.dtype) if native(request.dtype) in precisions else FP64
    return Strategy.of(precisions[precisions.index(direct) :], methods)
