"""The devices of this machine, and the largest systems that fit on them."""

import bisect
import sys
from dataclasses import dataclass

import numpy as np

from tcsolve.device import CPU, Device, gpu, gpu_count
from tcsolve.driver.strategy import choose_blocking
from tcsolve.factors.lu import LU
from tcsolve.matrix.dense import Matrix
from tcsolve.options import Settings
from tcsolve.precision import FP16X3, FP32, PRECISIONS


@dataclass(frozen=True)
class Capacity:
    """The largest orders are those of a real FP64 matrix: beside its factors, and left on the host."""

    name: str
    label: str
    free_bytes: int
    formats: tuple[str, ...]
    emulated: tuple[str, ...]
    largest_resident: int
    largest_streamed: int | None


def survey() -> list[Capacity]:
    return [_capacity(device) for device in (CPU, *map(gpu, range(gpu_count())))]


def _capacity(device: Device) -> Capacity:
    free = device.reclaim(sys.maxsize)
    precision = FP16X3 if device.has_format(FP16X3) else FP32

    def largest(bytes_per_entry: int) -> int:
        def need(n: int) -> int:
            a = Matrix.single(np.broadcast_to(0.0, (n, n)), device)
            method = choose_blocking(LU, a, precision, Settings((precision,)), device.profile)
            return method.workspace(a) + bytes_per_entry * n * n

        return bisect.bisect(range(1, 2**22), free, key=need)

    formats = tuple(name for name, p in PRECISIONS.items() if device.has_format(p))
    emulated = () if device.is_gpu else tuple(name for name in PRECISIONS if name not in formats)
    streamed = min(largest(0), int((CPU.free_bytes() / 8) ** 0.5)) if device.is_gpu else None
    return Capacity(device.name, device.label, free, formats, emulated, largest(8), streamed)
