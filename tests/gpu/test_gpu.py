"""What only a GPU has: streams, shared handles, missing formats and scarce memory."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from support import LADDER, assert_contract, geometric, host, needs_shared, normal

import tcsolve
from tcsolve.device import gpu, gpu_count

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "most"),
    [
        pytest.param("fp16", 35, marks=pytest.mark.slow),
        pytest.param("tf32", 35, marks=pytest.mark.slow),
        ("fp16x3", 8),
    ],
)
def test_a_gaussian_system_needs_few_iterations(cupy, name, most):
    a, b = normal(2048, 2048), normal(2048)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tcsolve.refinement.diagnostics.Diagnostics.solve_roughly", lambda *_: _[-1]
        )  # saves time
        x, report = tcsolve.solve_with_report(cupy.asarray(a), b, precision=name)
    assert_contract(a, x, b)
    assert report.iterations <= most


@pytest.mark.parametrize("dtype", "fF")
def test_rounding_to_fp32_keeps_subnormal_numbers(cupy, dtype):
    a = normal(6, 5, dtype="D" if dtype == "F" else "d") * np.logspace(-42, 0, 5)
    assert np.array_equal(host(gpu().to_dtype(cupy.asarray(a), np.dtype(dtype))), a.astype(dtype))


def test_x_is_the_kind_that_a_was(cupy):
    a, b = normal(20, 20), normal(20)
    assert isinstance(tcsolve.solve(cupy.asarray(a), b, device="cpu"), cupy.ndarray)
    x, report = tcsolve.solve_with_report(a, cupy.asarray(b), precision="fp16")
    assert (type(x), report.device) == (np.ndarray, "cuda:0")
    assert tcsolve.solve_with_report(a, b)[1].device == "cpu"


def test_arrays_stay_on_their_device(cupy):
    if gpu_count() < 2:
        pytest.skip("one GPU")
    a, b = normal(60, 60), normal(60)
    with cupy.cuda.Device(1):
        there = cupy.asarray(a)
    for options, name in [({}, "cuda:1"), ({"device": "cuda:0"}, "cuda:0")]:
        x, report = tcsolve.solve_with_report(there, cupy.asarray(b), precision="fp16", **options)
        assert (x.device.id, report.device, cupy.cuda.runtime.getDevice()) == (1, name, 0)
        assert_contract(a, x, b)
    assert (
        tcsolve.lstsq(there[:, :9], b)[0].device.id
        == tcsolve.solve(there[None, ::2, ::2], b[:30]).device.id
        == 1
    )


def test_the_callers_stream_is_used(cupy):
    a, b = normal(100, 100), normal(100)
    with cupy.cuda.Stream(non_blocking=True):
        there = cupy.asarray(a / 2) * 2
        solver = tcsolve.factorize(there, precision="fp16")
        assert_contract(a, solver.solve(b), b)
    with cupy.cuda.Stream(non_blocking=True):
        assert_contract(a, solver.solve(b), b)


def test_the_shared_handle_is_neither_used_nor_changed(cupy):
    from cupy_backends.cuda.libs import cublas

    a, b, handle = cupy.asarray(normal(100, 100)), normal(100), cupy.cuda.device.get_cublas_handle()
    expected, before = (
        host(tcsolve.solve(a, b, precision="fp32", leaf=16, refine="none")),
        cublas.getMathMode(handle),
    )
    cublas.setMathMode(handle, 3)  # CUBLAS_TF32_TENSOR_OP_MATH
    try:
        assert np.array_equal(host(tcsolve.solve(a, b, precision="fp32", leaf=16, refine="none")), expected)
        with pytest.raises(tcsolve.SingularMatrixError):
            tcsolve.solve(a * 0, b, assume_a="gen", precision=LADDER)
        assert cublas.getMathMode(handle) == 3
    finally:
        cublas.setMathMode(handle, before)


def test_a_format_that_the_gpu_lacks(cupy, monkeypatch):
    monkeypatch.setattr(gpu(), "capability", 75)
    for name, words in [("bf16", "compute capability 8.0"), ("fp8", "emulated")]:
        with pytest.raises(tcsolve.DeviceUnavailableError, match=words):
            tcsolve.solve(cupy.asarray(normal(9, 9)), np.ones(9), precision=name)


def in_a_new_process(code, *arguments, **environment):
    command = [sys.executable, "-W", "error", "-c", code, *arguments]
    environment = os.environ | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    "matrix",
    [
        pytest.param("read_matrix('west0067')", marks=needs_shared),
        "tcsolve.gallery.helmholtz(300)",
        pytest.param("tcsolve.gallery.helmholtz(3000)", marks=pytest.mark.slow),
    ],
)
def test_tcsolve_is_the_first_to_touch_the_gpu(matrix):
    code = f"""import sys, tcsolve
from support import assert_contract, normal, read_matrix
a = {matrix}
assert "cupy" not in sys.modules
x, report = tcsolve.solve_with_report(a, b := normal(len(a)), precision="fp16")
assert_contract(a, x, b)
print(report.device, report.precision, report.emulated)"""
    assert in_a_new_process(code).stdout.split() == ["cuda:0", "fp16", "False"]


@pytest.mark.parametrize("library", ["cuBLAS", "cuSOLVER"])
def test_a_missing_library_is_named_and_the_cpu_takes_over(library):
    code = """import sys, cupy, cuda.pathfinder as finder, pytest, tcsolve
from support import assert_contract, normal

def load(name, real=finder.load_nvidia_dynamic_lib):
    if name == sys.argv[1].lower():
        raise finder.DynamicLibNotFoundError("it is nowhere")
    return real(name)

finder.load_nvidia_dynamic_lib = load
vars(sys.modules["cupy_backends.cuda.libs"]).pop(sys.argv[1].lower(), None)
a, b = normal(30, 30), normal(30)
for _ in range(2):
    x, report = tcsolve.solve_with_report(a, b, precision="fp16")
    assert_contract(a, x, b)
    assert report.device == "cpu"
with pytest.raises(tcsolve.DeviceUnavailableError, match=f"cannot load {sys.argv[1]}.*nowhere.*cuda13"):
    tcsolve.solve(a, b, device="cuda")"""
    assert in_a_new_process(code, library).stderr.count(f"cannot load {library}") == 1


def test_no_visible_device():
    code = """import tcsolve
print(tcsolve.solve([[2, 1], [1, 3]], [3, 4], precision="fp16", assume_a="gen").round(12))
tcsolve.solve(1, 1, device="cuda")"""
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "[1. 1.]"
    assert "DeviceUnavailableError: no CUDA device" in result.stderr


N = 1024


@pytest.mark.parametrize(("order", "assume_a"), [("C", "gen"), ("F", "gen"), ("C", "pos")])
def test_a_matrix_that_does_not_fit_is_streamed(limit, caplog, order, assume_a):
    a, b = np.asarray(geometric(N, 10, hermitian=assume_a == "pos"), order=order), normal(N)
    limit(11.5 * N * N)
    with caplog.at_level(logging.DEBUG, "tcsolve"):
        solver = tcsolve.factorize(a, assume_a=assume_a, precision="fp16", device="cuda")
    assert_contract(a, solver.solve(b), b)
    assert "streamed" in caplog.text
    assert "cuda:0" in repr(solver)


@pytest.mark.parametrize("room", [12, 15])
def test_a_strided_matrix_whose_copy_does_not_fit(cupy, limit, room):
    a, b = normal(N, N), normal(N)
    view = cupy.asarray(np.vstack([a, a[:8]]), order="F")[:N]
    limit(room * N * N)
    assert_contract(a, tcsolve.factorize(view, precision="fp16").solve(b), b)


@pytest.mark.parametrize(("room", "device"), [(11, "cpu"), (19, "cuda:0")])
def test_a_climb_to_fp64_makes_room_or_finishes_on_the_cpu(limit, caplog, room, device):
    a, b = geometric(N, 1e11), normal(N)
    limit(room * N * N)
    solver = tcsolve.factorize(a, precision=("fp16", "fp64"), device="cuda", maxiter=8)
    assert_contract(a, solver.solve(b), b)
    assert f"fp64 lu on {device}" in repr(solver)
    assert ("finishing on the CPU" in caplog.text) == (device == "cpu")


def test_too_little_memory(limit):
    a, b = normal(N, N), normal(N)
    limit(3 * N * N)
    with pytest.raises(MemoryError, match=r"GiB free.*device='cpu'"):
        tcsolve.solve(a, b, device="cuda")
    assert_contract(a, tcsolve.solve(a, b, precision=("fp16x3", "fp64")), b)
