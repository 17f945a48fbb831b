"""How to factor: which method and precision first, which after a failure, and with which block sizes.

Nothing here reads A, or communicates.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tcsolve.arrays import Array
from tcsolve.device import CPU
from tcsolve.device.base import int8_is_faster
from tcsolve.device.cuda.leaf import widest
from tcsolve.device.cuda.splitting import LONGEST_SPAN
from tcsolve.device.cuda.substitution import STRIP
from tcsolve.device.cuda.upload import chunk_bytes
from tcsolve.device.layout import ceil_div, round_up
from tcsolve.device.profile import TABLE, Profile
from tcsolve.driver.analysis import Analysis
from tcsolve.driver.cost import Cost
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU, UnpivotedLU
from tcsolve.factors.method import Blocking, Method
from tcsolve.factors.qr import QR, LeastSquaresQR
from tcsolve.factors.structured import Banded, Diagonal, Triangular
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request
from tcsolve.matrix.structure import Forecast, Problem
from tcsolve.matrix.triangular import solve_block
from tcsolve.options import Settings
from tcsolve.precision import FP16, FP16X3, FP64, Precision, native
from tcsolve.report import Status

UNREAD = Analysis()
_ONLY_METHOD: dict[str, type[Method]] = {
    "positive": Cholesky,
    "diagonal": Diagonal,
    "triangular": Triangular,
    "banded": Banded,
}
# Within these limits FP32 and FP64 may be one call of the vendor's routine. Beyond them, that call would
# hold off Ctrl-C for long on the CPU, and take a workspace as large as the matrix on a GPU.
_ONE_CALL_CPU_SECONDS = 2.0
_ONE_CALL_GPU_ORDER = 20000
_MANY_BLOCKS = 16
_WINDOWED_BLOCKS, _LEAST_LEAVES = 8, 4  # in the matrix, and in each of those
_COMPACT_BLOCKS = 32  # or more, so that one block in FP32 and its operands take an eighth of FP16 factors
NARROWEST_LEAF = 8  # and the multiple that keeps Tensor Core products aligned


class Strategy(NamedTuple):
    """What is left to try, the current choice first. Every method but the last rests on a guess.

    While `narrowing` is open, the weight of the first columns may put FP16 before fp16x3.
    """

    precisions: tuple[Precision, ...]
    methods: tuple[type[Method], ...]
    narrowing: Literal["closed", "open", "taken"] = "closed"

    @staticmethod
    def of(precisions: Sequence[Precision], methods: Sequence[type[Method]]) -> "Strategy":
        if precisions[0] is FP64:  # no climb follows it, so it always pivots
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
    ranks, is_formula = (a.comm.size, bool(a.formula)) if isinstance(a, Matrix) else (1, False)
    is_complex = a.dtype.kind == "c"
    facts = request.columns, method, is_complex, analysis.is_dominant
    declared, likely = request.problem.forecast or Forecast()
    return Cost(CPU.profile, shape, *facts, ranks=ranks, solves=declared or likely, is_formula=is_formula)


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
    if narrowing == "taken":  # the choice of FP16 is the likeliest cause, even of a breakdown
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


def choose_blocking(
    kind: type[Method],
    a: Matrix,
    precision: Precision,
    settings: Settings,
    profile: Profile,
    held: int = 0,
    may_compact: bool = True,
) -> Method:
    """Return a method of this `kind` that is ready to factor `a`. So many bytes are `held` for it already."""
    n, device = min(a.shape), a.device
    has_inexact_sums = precision.tensor_core and precision.name != "int8"
    if settings.truncate and has_inexact_sums and not device.is_gpu:  # a GPU's Tensor Cores always truncate
        precision = replace(precision, truncates=True)
        # The error of truncation grows with the length of the sums, so the block sizes are the GPU's too.
        profile = replace(profile, block=TABLE["a100"].block, leaf=TABLE["a100"].leaf)
    whole = kind(device, precision, Blocking(n, n, one_call=True))
    if not issubclass(kind, BlockedMethod):
        return whole
    # The last rung keeps to the vendor's leaves and substitutions.
    own_leaf = device.is_gpu and precision is not FP64 and profile.own_leaf
    if device.is_gpu:
        by_int8 = precision is FP64 and int8_is_faster(profile) and device.has_int8_fp64 and n > profile.block
        is_small = n <= _ONE_CALL_GPU_ORDER and not (settings.ladder or own_leaf or by_int8)
    else:
        cost = Cost(profile, (n, n), is_complex=a.dtype.kind == "c")
        is_small = cost.factorization(precision) <= _ONE_CALL_CPU_SECONDS
    is_plain = a.comm.size == 1 and not (precision.tensor_core or settings.leaf)
    if kind.has_one_call and is_small and is_plain and _has_ample_room(whole, a, held):
        return whole

    leaf = min(settings.leaf, round_up(n, NARROWEST_LEAF)) if settings.leaf else profile.leaf
    if precision.tensor_core and settings.ladder and not settings.leaf:
        # A format that was asked for should do most of the flops even in a small matrix: 16 leaves or more.
        leaf = min(leaf, max(NARROWEST_LEAF, 2 ** (n.bit_length() - 5)))
    if kind.has_one_call and (device.is_gpu or precision.truncates) and precision is not FP64:
        leaf = min(round_up(leaf, NARROWEST_LEAF), widest(precision.work_dtype(a.dtype)))
    block = profile.block
    if device.is_gpu:
        # cuSOLVER counts a leaf's workspace, of up to twice its entries, in 32 bits.
        leaf = min(leaf, NARROWEST_LEAF * max(1, LONGEST_SPAN // (2 * max(a.shape) * NARROWEST_LEAF)))
        block = ceil_div(block, kind.panels_per_block)
    is_windowed = kind.has_one_call and own_leaf and a.comm.size == 1
    if is_windowed:  # little is lost if the first block fails, and look-ahead has an update to hide behind
        block = min(block, max(_LEAST_LEAVES * leaf, ceil_div(n, _WINDOWED_BLOCKS)))
    block = round_up(block, leaf) if a.comm.size == 1 else a.columns.block
    method: Method = kind(device, precision, Blocking(block, int(leaf), profile.lookahead, False, own_leaf))
    if may_compact and is_windowed and precision is FP16 and leaf % STRIP == 0:
        # A formula needs no draft, so a work matrix would gain it nothing.
        need = method.workspace(a) + 2 * chunk_bytes(a.local.nbytes) - held
        if a.formula or need > device.reclaim(need):
            narrow = round_up(min(block, ceil_div(n, _COMPACT_BLOCKS)), leaf)
            return kind(
                device, precision, Blocking(narrow, int(leaf), False, False, True, True, is_compact=True)
            )
    if device.is_gpu and precision.tensor_core and a.comm.size == 1 and n >= _MANY_BLOCKS * block:
        # Every update reads and writes all of A22, and wider blocks halve the number of them.
        method = _with_room_to_spare(method, a, held, block=2 * block)
    if is_windowed and precision is FP16 and solve_block(n) % leaf == 0:
        method = _with_room_to_spare(method, a, held, keeps_halves=True)
    return method


def _with_room_to_spare(method: Method, a: Matrix, held: int, **changes: Any) -> Method:
    """Change the blocking in a way that takes more memory, if there is plenty."""
    larger = replace(method, blocking=method.blocking._replace(**changes))
    return larger if _has_ample_room(larger, a, held) else method


def _has_ample_room(method: Method, a: Matrix, held: int) -> bool:
    need = method.workspace(a) + a.local.nbytes - held
    return not a.device.is_gpu or need <= a.device.reclaim(need)
