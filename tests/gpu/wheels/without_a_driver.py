"""How far each GPU path goes with NVIDIA's libraries and no GPU: `without_a_driver.py STEP`.

Each step runs in a process of its own, so that no library has been loaded for it by something else.
"""

import inspect
import itertools
import re
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

from tcsolve.device import load_cupy
from tcsolve.device.cuda import gpu as cuda_gpu
from tcsolve.device.cuda import launch, toolkit
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.device.cuda.libraries import Handles
from tcsolve.device.cuda.stacks import BatchedFactors
from tcsolve.mpi.transports import has_nccl
from tcsolve.precision import FP64, PRECISIONS

_MOST_SPILLED = 16  # bytes a thread: only the complex `play_final` spills any, under CUDA 12


def handles():
    """Only the missing device may stop the first factorization."""
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_NOT_INITIALIZED"):
        Handles()


def versions():
    major = load_cupy().cuda.runtime.runtimeGetVersion() // 1000
    assert toolkit.version("cuSOLVER")[0] == major - 1
    assert toolkit.version("cuBLAS")[0] == toolkit.version("NVRTC")[0] == major
    assert all(map(str, toolkit.defects(100)))
    toolkit.require_toolkit(80)
    assert toolkit.has_int8_fp64(89) == (major >= 13)
    assert toolkit.unbound("cublasSetSmCountTarget")(None, 0) == 1  # CUBLAS_STATUS_NOT_INITIALIZED
    if major >= 13:
        with pytest.raises(RuntimeError, match=r"compute capability 7\.0.*'cuda12'"):
            toolkit.require_toolkit(70)


def nccl():
    assert has_nccl()
    used = "send", "recv", "bcast", "allReduce", "check_async_error", "abort", "destroy"
    assert all(hasattr(toolkit.binding("NCCL").NcclCommunicator, name) for name in used)


def modules():
    """What the preconditioner and the benchmark's peers import."""
    assert inspect.isclass(load_cupy("cupyx.scipy.sparse.linalg").LinearOperator)
    assert callable(load_cupy("cupyx.lapack").posv) and callable(load_cupy("cupyx.lapack").gels)
    for routine in ("dhgesv", "dxgesv", "dsgesv", "dhgels"):
        assert all(hasattr(toolkit.binding("cuSOLVER"), routine + end) for end in ("", "_bufferSize"))


def expert_interface():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from harness import irs

    for lowest, refinement in itertools.product(("fp16", "tf32"), irs.REFINEMENTS):
        assert irs.Settings(lowest, refinement).params.value
    assert irs._library().cusolverDnIRSXgesv and irs._library().cusolverDnIRSXgesv_bufferSize


class Disguised(np.ndarray):
    """A host array with the pointer of a CuPy array. A library that has no handle never follows it."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


class Unstarted:
    """A binding that has to accept each call's arguments, and then miss the device or the handle."""

    def __init__(self, library, reached):
        self._module, self._reached = toolkit.binding(library), reached

    def __getattr__(self, name):
        def call(*arguments):
            with pytest.raises(RuntimeError, match=r"NOT_INITIALIZED|cudaError"):
                getattr(self._module, name)(*arguments)
            self._reached.add(name)
            return 64  # for a workspace

        return call


def library_calls():
    def empty(shape, dtype):
        return np.empty(shape, dtype).view(Disguised)

    def arange(*limits, dtype):
        return np.arange(*limits, dtype=dtype).view(Disguised)

    reached, null = set(), object.__new__(Handles)
    null._cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0))
    null._cublas, null._cusolver = Unstarted("cuBLAS", reached), Unstarted("cuSOLVER", reached)
    null._blas = null._solver = 0
    device = object.__new__(Cuda)
    device.xp = SimpleNamespace(empty=empty, arange=arange)
    device._streams = SimpleNamespace(handles=lambda: null)
    cuda_gpu._zero_based_pivots = lambda: lambda *_: None
    BatchedFactors._launch = lambda *_: None
    for dtype in map(np.dtype, "fdFD"):
        a, b, c = empty((3, 16, 16), dtype)
        device.gemm(c, a, b.T)
        device.trsm(a, b, lower=True)
        device.getrf(a)
        device.potrf(a)
        device.geqrf(a)
        device.combine(a[:, None], device.project(a[:, None], b[:1]), c[:1], 1)
        for precision in (p for p in PRECISIONS.values() if p.capability and dtype.char in "fF"):
            operands = device.blank_a(16, 16, dtype, precision), device.blank_b(16, 16, dtype, precision)
            device.update(c, *operands, precision)
        if dtype.char in "dD":
            device._reduced_update(c, a, device.pack_b(b, FP64), FP64)
        for count, method in itertools.product((1, 3), ("lu", "cholesky")):
            stack = BatchedFactors(device, empty((count, 16, 16), dtype), method, 15, 15, None)
            stack.factor(a, b, transposed=False)
            stack.solve(stack.empty(2))
    routines = "gemm", "trsm", "geam", "getrf", "getrs", "potrf", "geqrf", "gemmStridedBatched"
    routines += "getrfBatched", "getrsBatched", "potrfBatched", "trsmBatched"
    assert reached >= {"gemmEx", *(letter + routine for letter in "sdcz" for routine in routines)}


def instances():
    """Yield each file of kernels with an instance of each of its templates, for real and complex data."""
    yield "swap", ["swap_rows<unsigned>"]
    formats, words = ("Half, 1", "Half, 3", "Brain, 1"), ("float", "cfloat")
    packs = itertools.product(("left", "right"), formats, words)
    others = "convert<float, double>", "convert<cfloat, cdouble>", "peaks<float>", "peaks<cfloat>"
    yield "cast", [*others, *(f"pack_{side}<{format}, {types}>" for side, format, types in packs)]
    operations = {
        "Product<double, false>": "float",
        "Product<cdouble, true>": "cdouble",
        "ExactProduct": "double",
        "Maximum": "cfloat",
        "Reach": "double",
    }
    reductions = [
        f"reduce_{way}<{op}, {t}, 4>" for way in ("along", "across") for op, t in operations.items()
    ]
    yield "reduce", [*reductions, *(f"merge_parts<{op}>" for op in operations)]
    singles, doubles = ("float", "cfloat"), ("double", "cdouble")
    yield (
        "tournament",
        [f"{name}<{t}>" for name in ("play_round", "play_final", "eliminate") for t in singles],
    )
    yield (
        "window",
        [f"factor_window<{t}, {kind}>" for t in singles for kind in ("PIVOTED", "UNPIVOTED", "CHOLESKY")],
    )
    yield "divide", [f"divide<{t}>" for t in singles]
    yield "scan", ["scan<float, double, double>", "scan<cfloat, cdouble, cdouble>"]
    stored = "unsigned short, float, double, 2", "float, float, double, 4", "unsigned, cfloat, cdouble, 2"
    yield "substitute", [f"substitute<{types}>" for types in stored]
    yield "invert", [f"invert_blocks<{t}>" for t in singles]
    yield "vectors", [f"{name}<{t}>" for name in ("orthonormalize", "weigh_residual") for t in doubles]
    stack = "complete<{}>", "measure<{}>", "sum_squares<{}>", "residual<{}, 4>", "correct<{}>"
    yield "stack", [name.format(t) for name in stack for t in doubles]


def compiled(file, names, capability):
    """Return the assembler's account of the registers and spills of these kernels."""
    nvrtc = toolkit.binding("NVRTC")
    program = nvrtc.createProgram(launch.source(file), f"{file}.cu", [], [])
    for name in names:
        nvrtc.addNameExpression(program, name)
    options = "-ftz=true", f"-arch=sm_{capability}", "--ptxas-options=-v"
    try:
        nvrtc.compileProgram(program, [*launch.OPTIONS, *options])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    return nvrtc.getProgramLog(program)


def kernels():
    """Each kernel compiles for the oldest and the newest GPUs, and stays in registers on those between."""
    oldest = min(a for a in toolkit.binding("NVRTC").getSupportedArchs() if a >= 60)
    files = dict(instances())
    assert set(files) == {path.stem for path in (ROOT / "src").rglob("*.cu")}
    for file, names in files.items():
        pattern = r"^REDUCTION\((\w+)\)|__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)"
        defined = set(map("".join, re.findall(pattern, launch.source(file), re.MULTILINE))) - {"name"}
        assert defined == {name.partition("<")[0] for name in names}
        for capability in oldest, 80, 89, 90, 120:
            log = compiled(file, names, capability)
            spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
            assert len(spills) >= len(names)
            assert capability not in (80, 89, 90) or max(spills) <= _MOST_SPILLED, log


if __name__ == "__main__":
    warnings.simplefilter("error")
    globals()[sys.argv[1]]()
