"""Load NVIDIA's libraries, find their versions, and list the defects known in those versions."""

import ctypes
import functools
from typing import Any, NamedTuple

from tcsolve.device.discovery import load_cupy
from tcsolve.errors import DeviceUnavailableError

Version = tuple[int, ...]
_LOADING_ERRORS = ImportError, OSError, RuntimeError


def _missing(library: str, error: Exception) -> DeviceUnavailableError:
    cause = str(error).strip().partition("\n")[0]
    return DeviceUnavailableError(
        f"CuPy cannot load {library} ({cause}): install tcsolve's extra 'cuda12' or 'cuda13', which brings "
        "it, or load the site's CUDA module"
    )


@functools.cache
def binding(library: str) -> Any:
    """Return CuPy's binding of "cuBLAS", "cuSOLVER", "NVRTC" or "NCCL".

    CuPy searches NVIDIA's wheels for the shared library only when the binding is accessed as an attribute
    of its package. Importing the binding's module directly would skip that search.
    """
    package = load_cupy("cupy_backends.cuda.libs")
    try:
        return getattr(package, library.lower())
    except _LOADING_ERRORS as error:
        raise _missing(library, error) from error


@functools.cache
def unbound(routine: str) -> Any:
    """Return a cuBLAS routine for which CuPy has no binding, from the library that CuPy has loaded."""
    binding("cuBLAS")
    loaded = load_cupy("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
    return getattr(ctypes.CDLL(loaded.abs_path), routine)


def _decode_version(number: int) -> Version:
    return number // 10000, number // 100 % 100, number % 100


@functools.cache
def version(library: str) -> Version:
    """Return the version of a library. This needs no device."""
    module = binding(library)
    try:
        match library:
            case "cuBLAS":
                return _decode_version(module.getVersion(0))  # NVIDIA's manual allows a null handle
            case "cuSOLVER":
                return tuple(module.getProperty(part) for part in range(3))  # major, minor, patch
            case "NCCL":
                return _decode_version(module.get_version())
            case _:
                return tuple(module.getVersion())
    except _LOADING_ERRORS as error:  # NVRTC is loaded by its first call
        raise _missing(library, error) from error


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def require_toolkit(capability: int) -> None:
    """Raise DeviceUnavailableError if a library is missing or cannot compile for this compute capability."""
    for library in ("NVRTC", "cuBLAS", "cuSOLVER"):
        version(library)
    if capability < min(binding("NVRTC").getSupportedArchs()):
        raise DeviceUnavailableError(
            f"NVRTC {dotted(version('NVRTC'))} cannot compile for compute capability {capability / 10}: "
            "install tcsolve's extra 'cuda12' in place of 'cuda13'"
        )


def has_int8_fp64(capability: int) -> bool:
    """Whether cuBLAS can compute FP64 products on INT8 Tensor Cores. It can from CUDA 13.0 update 2."""
    return capability >= 80 and version("cuBLAS") >= (13, 1, 0)


class KnownDefect(NamedTuple):
    """A fault of `library` on some compute capabilities, from version `first` and before version `fixed`."""

    library: str
    first: Version
    fixed: Version
    capabilities: range
    fault: str
    consequence: str

    def __str__(self) -> str:
        return (
            f"{self.library} {dotted(version(self.library))}: {self.fault} (fixed in "
            f"{dotted(self.fixed)}). {self.consequence}"
        )


# Each library has its own version numbers, so the comments give the corresponding CUDA release.
_EVERY_GPU = range(1000)
# Fixed in CUDA 13.2.
WRONG_BESIDE_A_KERNEL = KnownDefect(
    "cuBLAS", (), (13, 3, 0), range(100, 110),
    "a product can be wrong while another kernel runs",
    "Look-ahead is off.",
)  # fmt: skip
_DEFECTS = (
    WRONG_BESIDE_A_KERNEL,
    # From CUDA 12.6 update 2 until 13.4 update 1.
    KnownDefect(
        "cuBLAS", (12, 6, 3), (13, 8, 0), range(90, 110),
        "a split-K product can be wrong",
        "That can slow a solve, but residuals are confirmed without cuBLAS.",
    ),
    # The next two were fixed in CUDA 13.4 and 13.4 update 1, respectively.
    KnownDefect(
        "cuSOLVER", (), (12, 3, 2), _EVERY_GPU,
        "Xgetrf can drop a NaN",
        "The residual is computed from A, and shows it.",
    ),
    KnownDefect(
        "cuSOLVER", (), (12, 3, 4), _EVERY_GPU,
        "Xgetrf overflows beyond 2^31 entries",
        "It is never given that many.",
    ),
)  # fmt: skip


def defects(capability: int) -> list[KnownDefect]:
    """Return the known defects of the installed libraries on a GPU of this compute capability."""
    return [
        defect
        for defect in _DEFECTS
        if capability in defect.capabilities and defect.first <= version(defect.library) < defect.fixed
    ]
