"""The sizes of the blocks and leaves with which a matrix is factored."""

from dataclasses import replace
from typing import Any

from tcsolve.device.base import int8_is_faster
from tcsolve.device.cuda.leaf import widest
from tcsolve.device.cuda.splitting import LONGEST_SPAN
from tcsolve.device.layout import ceil_div, round_up
from tcsolve.device.profile import TABLE, Profile
from tcsolve.driver.cost import Cost
from tcsolve.factors.blocked import BlockedMethod
from tcsolve.factors.method import Blocking, Method
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.triangular import solve_block
from tcsolve.options import Settings
from tcsolve.precision import FP16, FP64, Precision

# Within these limits FP32 and FP64 may be one call of the vendor's routine. Beyond them, that call would
# hold off Ctrl-C for long on the CPU, and take a workspace as large as the matrix on a GPU.
_ONE_CALL_CPU_SECONDS = 2.0
_ONE_CALL_GPU_ORDER = 20000
_MANY_BLOCKS = 16
_WINDOWED_BLOCKS, _LEAST_LEAVES = 8, 4  # in the matrix, and in each of those
NARROWEST_LEAF = 8  # and the multiple that keeps Tensor Core products aligned


def choose_blocking(
    kind: type[Method], a: Matrix, precision: Precision, settings: Settings, profile: Profile, held: int = 0
) -> Method:
    """Return a method of this `kind` that is ready to factor `a`. So many bytes are `held` for it already."""
    n, device = min(a.shape), a.device
    has_inexact_sums = precision.tensor_core and precision.name != "int8"
    if settings.truncate and has_inexact_sums and not device.is_gpu:  # a card needs no telling
        precision = replace(precision, truncates=True)
        # What truncation loses grows with the length of the sums, so those are the card's too.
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
