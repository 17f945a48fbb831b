"""The systems on which whole solves are timed."""

import numpy as np

from tcsolve import gallery
from tcsolve.arrays import Array
from tcsolve.device import Device
from tcsolve.precision import FP16X3, PrecisionName

Ladder = tuple[PrecisionName, ...]
System = tuple[Array, Array, Ladder]  # A, b, and the formats to solve it in
LARGEST_ORDER = 32768
_BYTES_PER_ENTRY = 32  # A, and the copy, the factors and the workspace of an FP64 solve


def gaussian_system(device: Device, n: int) -> tuple[Array, Array]:
    """Return A and b on the device. A needs pivoting, and more iterations than most matrices do."""
    b = np.random.default_rng(n).standard_normal(n)
    return gallery.gaussian(n, device=device.name), device.to_device(b)


def make_room(device: Device, n: int) -> bool:
    """Release cached memory if a system of order n needs it, and return whether that system fits."""
    need = _BYTES_PER_ENTRY * n * n
    return n <= LARGEST_ORDER and need <= device.reclaim(need)


def low_ladder(device: Device) -> Ladder:
    """Return the ladder that "auto" takes for a large Gaussian matrix."""
    return ("fp16x3", "fp64") if device.has_format(FP16X3) else ("fp32", "fp64")


def typical_systems(device: Device, n: int) -> list[System]:
    """Return a system for each format that "auto" starts from, since one setting has to serve them all."""
    a, b = gaussian_system(device, n)
    systems = [(a, b, low_ladder(device))]
    if device.has_format(FP16X3):
        systems.append((gallery.dominant(n, device=device.name), b, ("fp16", "fp64")))
    return systems
