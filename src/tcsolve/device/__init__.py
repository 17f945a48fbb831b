"""Devices: where arrays live, and the operations that differ between CPU and GPU."""

from typing import cast

from tcsolve.arrays import Array, CupyArray
from tcsolve.device.base import Device, is_cupy
from tcsolve.device.cpu.host import CPU
from tcsolve.device.cuda.gpu import gpu
from tcsolve.device.discovery import gpu_count, host_memory, load_cupy
from tcsolve.device.operands import PackedB

__all__ = ["CPU", "Device", "PackedB", "gpu", "gpu_count", "host_memory", "is_cupy", "load_cupy"]


def device_of(array: Array) -> Device:
    """Return the device that holds `array`."""
    return gpu(cast(CupyArray, array).device.id) if is_cupy(array) else CPU


def to_host(array: Array) -> Array:
    """Return `array` on the host, copying it only if it is on a GPU."""
    return CPU.to_device(array)


def named(name: str) -> Device:
    """Return the device called "cpu", "cuda" (the current GPU) or "cuda:N"."""
    if name == "cpu":
        return CPU
    index = name.partition(":")[2]
    return gpu(int(index) if index else None)
