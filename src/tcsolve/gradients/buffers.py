"""The buffers that a compiled JAX program hands to a callback, as NumPy or CuPy arrays, without a copy."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from tcsolve.arrays import Array
from tcsolve.device import device_of, load_cupy

Kernel = Callable[..., Sequence[Array]]
_DLPACK_CPU = 1

# XLA's threads flush subnormal numbers to zero, and the checks of the contract count on gradual underflow.
# A thread inherits that mode, so ours is started here.
_worker = ThreadPoolExecutor(1, thread_name_prefix="tcsolve")
_worker.submit(int).result()


def run(kernel: Kernel, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    """Fill `outputs` with what `kernel` makes of `inputs`. The kernel must not call JAX, or keep a buffer."""
    device_type, index = inputs[0].__dlpack_device__()
    if device_type == _DLPACK_CPU:
        _worker.submit(_fill, kernel, np, outputs, inputs).result()
    else:
        _worker.submit(_fill_on_gpu, kernel, index, context.stream, outputs, inputs).result()


def _fill(kernel: Kernel, xp: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    for buffer, result in zip(outputs, kernel(*map(xp.asarray, inputs)), strict=True):
        output = xp.asarray(buffer)
        output[...] = device_of(output).to_device(result)


def _fill_on_gpu(
    kernel: Kernel, index: int, pointer: int, outputs: Sequence[Any], inputs: Sequence[Any]
) -> None:
    """Work on XLA's stream, behind what fills the inputs."""
    cupy = load_cupy()
    foreign = SimpleNamespace(__cuda_stream__=lambda: (0, pointer))
    with cupy.cuda.Device(index), cupy.cuda.Stream.from_external(foreign) as stream:
        try:
            _fill(kernel, cupy, outputs, inputs)
        finally:
            stream.synchronize()  # the factors may next be used, or freed, on another stream
