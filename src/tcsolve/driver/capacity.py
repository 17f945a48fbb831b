"""The devices of this machine, and the largest systems that fit on them."""

import bisect
import sys
from dataclasses import dataclass

import numpy as np

from tcsolve.device import CPU, Device, gpu, gpu_count
from tcsolve.driver.strategy import choose_blocking
from tcsolve.factors.lu import LU
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.formula import Formula
from tcsolve.matrix.structure import WHOLE
from tcsolve.options import Settings
from tcsolve.precision import FP16, FP16X3, FP32, PRECISIONS, Precision


@dataclass(frozen=True)
class Capacity:
    """The largest orders of a real FP64 matrix: beside its factors, left on the host, or a formula."""

    name: str
    label: str
    free_bytes: int
    formats: tuple[str, ...]
    emulated: tuple[str, ...]
    largest_resident: int
    largest_streamed: int | None
    largest_formula: int


def survey() -> list[Capacity]:
    return [_capacity(device) for device in (CPU, *map(gpu, range(gpu_count())))]


def _capacity(device: Device) -> Capacity:
    free = device.reclaim(sys.maxsize)
    usual, smallest = (FP16X3, FP16) if device.has_format(FP16) else (FP32, FP32)

    def largest(precision: Precision, bytes_per_entry: int = 0) -> int:
        def need(n: int) -> int:
            formula = Formula.of_array(np.broadcast_to(0.0, (n, n)), WHOLE, device)
            a = Matrix.single(formula, device)
            method = choose_blocking(LU, a, precision, Settings((precision,)), device.profile)
            return method.workspace(a) + (bytes_per_entry * n * n or formula.scratch)

        return bisect.bisect(range(1, 2**22), free, key=need)

    formats = tuple(name for name, p in PRECISIONS.items() if device.has_format(p))
    emulated = () if device.is_gpu else tuple(name for name in PRECISIONS if name not in formats)
    streamed = min(largest(smallest), int((CPU.free_bytes() / 8) ** 0.5)) if device.is_gpu else None
    return Capacity(
        device.name, device.label, free, formats, emulated, largest(usual, 8), streamed, largest(smallest)
    )
