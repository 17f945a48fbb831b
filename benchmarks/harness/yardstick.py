"""A model of time: fixed prices for the operations of a trace. No GPU was timed for it.

The constants stay as they are, so that two versions of the code can be compared. They are read so:

- An operation takes its latency, plus its flops, plus its bytes, and at least 3 µs. So does a graph's node.
- A product pays for its flops and for C twice, and at least for reading its operands once. BF16 has FP16's
  rate, an unaligned product has FP32's, and emulated FP64 has FP64's. A multiprocessor target is not priced.
- A factorization's flops run at the rate of products in its format, and its bytes are free.
- `getrs` and `potrs` are two `trsm`. A batch pays the latency of one of its matrices.
- A complex operation has four times the flops, and the same latency.
- Copies to and from the host move at the speed of device memory. The host's own arithmetic is free.
- Of our own kernels' flops, only those in FP32 that `kernel_work` names are priced.
- A kernel that substitutes takes the most of its bytes, its flops at a third of FP32's rate, and its latency.

`timeline` says how operations share the host and the card.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from harness.kernel_work import work_of
from harness.launches import Call, Launch, operations

MICROSECOND = 1e-6
HOST_CALL, LEAST = 10 * MICROSECOND, 3 * MICROSECOND
_TRSM_COLUMN = 0.85 * MICROSECOND
_MEMORY_BOUND = "geam|dgmm|axpy|scal|dot|nrm2|asum|ama?[xi]|ger|Memcpy|Memset|thrust"


class Card(NamedTuple):
    bandwidth: float  # TB/s
    rates: dict[str, float]  # TFLOP/s of products
    trsm: float  # TFLOP/s
    pivoted: float  # µs a column of getrf or geqrf
    unpivoted: float  # µs a column of potrf, or of getrf without a search
    round: float  # µs a column of a tournament's round, or of a window


CARDS = {
    "h100": Card(2.5, {"fp16": 600, "tf32": 300, "fp32": 45, "fp64": 55}, 8, 4, 0.4, 0.35),
    "a100": Card(1.4, {"fp16": 250, "tf32": 120, "fp32": 17, "fp64": 17}, 4, 5, 0.5, 0.45),
}


class Price(NamedTuple):
    """Seconds. Only `work`, for flops and bytes, grows when the GPU is shared."""

    label: str
    latency: float
    work: float

    @property
    def alone(self) -> float:
        return max(LEAST, self.latency + self.work)


def _rate(card: Card, format: str) -> float:
    name = "fp32" if "unaligned" in format else {"bf16": "fp16", "fp64-int8": "fp64"}.get(format, format)
    return card.rates[name] * 1e12


def _library(call: Call, card: Card) -> Price:
    name = re.sub("^cublas|^cusolverDn|_v2$", "", call.name)
    arithmetic = sum(flops / _rate(card, format) for format, flops in call.flops.items())
    substitution = sum(call.flops.values()) / (card.trsm * 1e12)
    operands, output = (size / (card.bandwidth * 1e12) for size in (call.counts.total(), call.output_bytes))
    if re.search("[Gg]emm|gemv|syrk", name):
        return Price(" ".join([name, *call.flops]), 0, max(arithmetic + 2 * output, operands))
    if "trsm" in name:
        return Price(name, call.triangle * _TRSM_COLUMN, substitution)
    if re.search("getrs|potrs", name):
        return Price(name, 2 * call.sizes[0] * _TRSM_COLUMN, substitution)
    if re.search("getrf|potrf|geqrf", name):
        columns = call.sizes[0] if "Batched" in name else min(call.sizes)
        column = card.pivoted if call.pivoted or "geqrf" in name else card.unpivoted
        return Price(name, columns * column * MICROSECOND, arithmetic)
    if re.search(_MEMORY_BOUND, name):
        return Price(name, 0, operands)
    raise LookupError(f"the yardstick has no price for {call.name}")


def _kernel(call: Call, launch: Launch | None, card: Card, shares: dict[str, float]) -> Price:
    work, label = work_of(call, launch), launch.name if launch else call.name.partition("__")[0]
    share = shares.get(label, 1)
    moved = work.bytes + share * work.if_swapped
    latency = work.seconds + (work.rounds + share * work.if_contested) * card.round * MICROSECOND
    latency += sum(max(0, LEAST - step / (card.bandwidth * 1e12)) for step in work.steps)
    if work.substituted:
        busy = max(moved / (card.bandwidth * 1e12), 3 * work.substituted / _rate(card, "fp32"))
        return Price(label, max(0, latency - busy), busy)
    return Price(label, latency, moved / (card.bandwidth * 1e12) + work.flops / _rate(card, "fp32"))


def prices(trace: Iterable[Call], card: Card, shares: dict[str, float]) -> dict[Call, Price]:
    """Price all that the device runs. `shares` are those of `kernel_work.measure_shares`."""
    return {
        call: _library(call, card) if call.parameters is None else _kernel(call, launch, card, shares)
        for call, launch in operations(trace)
    }
