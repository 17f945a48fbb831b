"""What each kernel moves and computes, as a function of its parameters, since a dry run executes none.

A row of `ROWS` has its kernel's name, and takes the Launch and then the kernel's own arguments.
Bytes are the distinct ones read plus those written.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from harness.launches import Call, Launch, View, itemsize, operations

_STEP_BYTES, _GROUP, _WINDOW = 128, 1024, 256  # as in tournament.cu and window.cu
# Two estimates for what the yardstick has no price for.
_SUBSTITUTION = 0.1e-6  # seconds a column, for a triangle that one warp at a time works through
_ONE_BLOCK_BANDWIDTH = 80e9  # bytes a second


class Work(NamedTuple):
    bytes: float = 0
    flops: float = 0  # in FP32, and real
    substituted: float = 0  # such flops of a kernel that substitutes, which overlap its bytes and `seconds`
    rounds: float = 0  # of a tournament, or windows, times their columns
    seconds: float = 0  # any other fixed latency
    steps: tuple[float, ...] = ()  # the bytes of parts that wait for each other, each priced as a launch
    again: float = 0  # of `bytes`, those that are read a second time
    if_swapped: float = 0  # more bytes, if every pivot lies off the diagonal
    if_contested: float = 0  # more `rounds`, if any group has to play


ROWS: dict[str, Callable[..., Work]] = {}


def row(function: Callable[..., Work]) -> Callable[..., Work]:
    ROWS[function.__name__] = function
    return function


@row
def convert(launch: Launch, out: View, a: View, rows: int, *_: Any) -> Work:
    return Work(out.bytes + a.bytes + (8 * (a.m + a.n) if rows else 0))


@row
def peaks(launch: Launch, a: View, *_: Any) -> Work:
    return Work(a.bytes + 4 * launch.blocks)


@row
def pack_left(launch: Launch, out: View, a: View, *_: Any) -> Work:
    return Work(out.bytes / 2 + a.bytes)  # a word is half of the type that its name mentions


@row
def pack_right(launch: Launch, out: View, a: View, scalars: int, peaks: int, count: int, *_: Any) -> Work:
    return Work(out.bytes / 2 + a.bytes + 4 * count + 8)


@row
def swap_rows(launch: Launch, matrices: bytes, pivots: int, begin: int, end: int) -> Work:
    # A swap reads and writes two rows.
    views = (View(*fields, 4) for fields in struct.iter_unpack("5q", matrices))
    return Work(4 * (end - begin), if_swapped=sum(8 * min(2 * (end - begin), a.m) * a.n for a in views))


def _pairs(launch: Launch, y: View, z: View) -> int:
    """The bytes of a reduction's results."""
    operation = launch.template[0]
    return y.bytes + (0 if operation == "Maximum" or "false" in operation else z.bytes)


@row
def reduce_along(launch: Launch, a: View, x: View, y: View, z: View, sign: int, *_: Any) -> Work:
    return Work(a.bytes + x.bytes + (2 if sign else 1) * _pairs(launch, y, z))


ROWS["reduce_across"] = reduce_along


@row
def merge_parts(launch: Launch, part_y: View, part_z: View, y: View, z: View, sign: int) -> Work:
    return Work(_pairs(launch, part_y, part_z) + (2 if sign else 1) * _pairs(launch, y, z))


@row
def scan(
    launch: Launch, out: View, a: View, rows: int, x: View, sizes: View, products: View, *_: Any
) -> Work:
    vectors = (8 * a.m if rows else 0) + (x.bytes + 2 * products.bytes if x.data else 0)
    return Work(out.bytes + a.bytes + 2 * sizes.bytes + vectors)


# ---- The leaf


def _flops(a: View, real_flops: float) -> float:
    return real_flops * (a.itemsize // 4) ** 2  # four times as many in complex64


@row
def factor_window(launch: Launch, a: View, first: int, width: int, *_: Any) -> Work:
    height = min(_WINDOW, a.m - first)
    entries = (height + width) * width, 2 * width**2, width * (width + 1)  # pivoted, unpivoted, Cholesky
    return Work(entries[int(launch.template[1])] * a.itemsize, rounds=width)


@row
def divide(launch: Launch, sides: bytes, first: int, width: int, skipped: int) -> Work:
    size, moved, flops = itemsize(launch.template[0]), 0.0, 0.0
    for side in list(dict.fromkeys([sides[: len(sides) // 2], sides[len(sides) // 2 :]])):
        x, count = View(*struct.unpack_from("5q", side), size), struct.unpack_from("q", side, 112)[0]
        targets = list(struct.iter_unpack("6q4id", side[120:]))[:count]
        written = sum(parts * size / 2 * (1 + bool(turn)) or size for *_, turn, _, parts, _, _, _ in targets)
        if (vectors := x.m - skipped) > 0:
            moved += vectors * width * (size + written) + size * width * (width + 1) / 2
            flops += _flops(x, vectors * width**2)
    return Work(moved, substituted=flops, seconds=_SUBSTITUTION * width)


@row
def play_round(launch: Launch, a: View, start: int, entrants: int, count: int, *_: Any) -> Work:
    width = min(_STEP_BYTES // a.itemsize, a.n - start)
    moved = (
        count * width * a.itemsize + 4 * (count if entrants else 0) + 4 * width * math.ceil(count / _GROUP)
    )
    # The first round begins with a test, whose two barriers are priced as two columns.
    return Work(moved, rounds=width) if entrants else Work(moved, rounds=2, if_contested=width)


@row
def play_final(launch: Launch, a: View, start: int, entrants: int, count: int, *_: Any) -> Work:
    width = min(_STEP_BYTES // a.itemsize, a.n - start)
    top, losers = width * a.n * a.itemsize, (count - width) * width * a.itemsize + 4 * count
    # Moving the winners up and finishing their rows takes as long as a further small kernel.
    return Work(2 * top + losers, rounds=width, seconds=3e-6, if_swapped=2 * top)


@row
def eliminate(launch: Launch, a: View, start: int) -> Work:
    width = min(_STEP_BYTES // a.itemsize, a.n - start)
    rows, columns = a.m - start - width, a.n - start
    entries = (2 * rows + width) * columns - width**2 / 2
    return Work(entries * a.itemsize, _flops(a, rows * width * (2 * columns - width)))


@row
def invert_blocks(launch: Launch, stack: View, *_: Any) -> Work:
    last = stack.m % stack.n  # the order of a narrower last block
    filled = 1 - last * (stack.n - last) / (stack.m * stack.n)
    flops = _flops(stack, stack.m * stack.n**2 / 3)
    return Work(1.5 * filled * stack.bytes, flops, seconds=_SUBSTITUTION * stack.n)


# ---- Vectors


@row
def substitute(launch: Launch, triangles: bytes, b: View, *_: Any) -> Work:
    n, order = b.n, struct.unpack_from("8q", triangles)[-1]
    stored, inverted = map(itemsize, launch.template[:2])
    # Each diagonal block waits for the one before it, and so do its two products, as if each were a launch.
    steps = []
    for start in range(0, n, order):
        width = min(order, n - start)
        steps += [width * (n - start - width) * stored, width * (width + 32) / 2 * inverted] * 2
    is_cholesky = triangles[40:48] == triangles[len(triangles) // 2 :][40:48]  # one set of inverses
    return Work(
        sum(steps) + 10 * b.bytes,
        steps=tuple(step for step in steps if step),
        again=is_cholesky * sum(steps) / 2,
    )


@row
def weigh_residual(launch: Launch, r: View, terms: View, *_: Any) -> Work:
    moved = 4 * r.bytes + 3 * terms.bytes + 8 * r.n
    return Work(moved, seconds=(moved + r.bytes) / r.m / _ONE_BLOCK_BANDWIDTH)


@row
def orthonormalize(launch: Launch, basis: View, w: View, h: View, *_: Any) -> Work:
    # One block goes six times over each basis vector of its column, and eight times over the new one.
    traffic = (6 * h.n + 2) * w.n * w.itemsize
    return Work(basis.bytes + 2 * w.bytes + h.bytes, seconds=traffic / _ONE_BLOCK_BANDWIDTH)


# ---- Stacks of small systems, whose kernels pass once over each


def _stacks(launch: Launch, *arguments: Any) -> Work:
    shapes = (struct.unpack("7q", stack)[1:4] for stack in arguments if isinstance(stack, bytes))
    return Work(sum(map(math.prod, shapes)) * itemsize(launch.template[0]))


ROWS.update(dict.fromkeys(["complete", "measure", "sum_squares", "residual", "correct"], _stacks))


def _generated(call: Call) -> Work:
    """Estimate an elementwise or reduction kernel of CuPy's making from its array parameters.

    An array is (address, size, shape, strides), and the index space is (size, shape, scratch). An entry is
    taken to be as large as the least stride, up to 16 bytes. A gather touches only as many as it returns.
    """
    arrays, spaces = [], []
    for data in call.parameters:
        words = struct.unpack(f"{len(data) // 8}q", data) if len(data) % 8 == 0 else ()
        rank = (len(words) - 1) // 2
        if len(words) % 2 and math.prod(words[1 : 1 + rank]) == words[0]:
            spaces.append(words[0])
        elif words and len(words) % 2 == 0 and math.prod(words[2 : 2 + rank]) == words[1]:
            axes = [(n, abs(step)) for n, step in zip(words[2:], words[2 + rank :], strict=False) if step]
            size = min(min((step for _, step in axes), default=8), 16)
            arrays.append((math.prod(n for n, _ in axes), size))
    if not (arrays and spaces):
        raise LookupError(f"{call.name} is not of CuPy's making: give it a C++ name and a row in {__name__}")
    return Work(sum(min(entries, max(spaces)) * size for entries, size in arrays))


def work_of(call: Call, launch: Launch | None) -> Work:
    if launch is None:
        return _generated(call)
    if launch.name not in ROWS:
        raise LookupError(f"the kernel {launch.name} has no row in {__name__}")
    return ROWS[launch.name](launch, *launch.arguments)


def measure_shares(executed: Iterable[Call]) -> dict[str, float]:
    """Return, by kernel, the share of `if_swapped` or `if_contested` that came about in a real run."""
    found: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for call, launch in operations(executed):
        work = work_of(call, launch) if launch else Work()
        if work.if_swapped:
            found[launch.name] += call.counts["kernel_bytes"] - work.bytes
            most[launch.name] += work.if_swapped
        elif work.if_contested:
            found[launch.name] += call.barriers > work.rounds
            most[launch.name] += 1
    return {name: max(0, found[name] / most[name]) for name in most}
