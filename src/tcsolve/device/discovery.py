"""Find what this machine has: CuPy, GPUs, the processor's model, cores and free memory."""

import contextlib
import functools
import importlib
import os
import platform
import sys
from pathlib import Path
from typing import Any

from tcsolve.errors import DeviceUnavailableError

# For cgroups v2 and v1: the controller, the file that holds the limit, and the key of the memory in use.
_CGROUPS = ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")


@functools.cache
def load_cupy(module: str = "cupy") -> Any:
    """Import CuPy or one of its modules. CuPy is optional, so no other code imports it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceUnavailableError(
            f"a GPU needs CuPy, which cannot be imported ({error}): install tcsolve's extra 'cuda12' or "
            "'cuda13' to match the driver, or pass device='cpu'"
        ) from error


def require_gpus() -> int:
    """Return the number of GPUs. If there is none, raise DeviceUnavailableError with the reason."""
    runtime = load_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except (RuntimeError, ImportError, OSError) as error:
        raise DeviceUnavailableError(
            f"no CUDA device can be used ({error}): {_remedy(runtime)}, or pass device='cpu'"
        ) from error


def _remedy(runtime: Any) -> str:
    with contextlib.suppress(RuntimeError, ImportError, OSError):
        driver = runtime.driverGetVersion() // 1000  # the newest major CUDA release that the driver runs
        if not driver:
            return "there is no NVIDIA driver; check nvidia-smi, and that a container or job was given a GPU"
        if driver < (needed := runtime.runtimeGetVersion() // 1000):
            other = " or install tcsolve's extra 'cuda12' in place of 'cuda13'" if driver == 12 else ""
            return f"the NVIDIA driver runs CUDA {driver} and CuPy needs {needed}; update the driver{other}"
    return "check nvidia-smi and CUDA_VISIBLE_DEVICES"


@functools.cache
def gpu_count() -> int:
    try:
        return require_gpus()
    except DeviceUnavailableError:
        return 0


def processor() -> str:
    """Return the name of the CPU's model, or the nearest description that the system gives."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def host_memory() -> int:
    """Return the bytes of host memory left to this process, under the system's and its cgroups' limits."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError, KeyError, ValueError):
        system = _read_counters(Path("/proc/meminfo"))
        limits.append(1024 * (system["MemAvailable:"] + system["SwapFree:"]))
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, limit, used in _CGROUPS:
            own = Path(groups.get(controller, "").lstrip("/"))
            for group in (Path("/sys/fs/cgroup", controller, part) for part in (own, *own.parents)):
                with contextlib.suppress(OSError, KeyError, ValueError):  # "max" stands for no limit
                    limits.append(
                        int((group / limit).read_text()) - _read_counters(group / "memory.stat")[used]
                    )
    return max(0, min(limits))


def _read_counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def core_count() -> int:
    """Return how many cores this process may use now."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
