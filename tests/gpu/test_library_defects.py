"""NVIDIA's libraries have known defects. Each may slow a solve, and none may spoil its answer."""

from dataclasses import replace

import numpy as np
import pytest
from support import LADDER, assert_contract, geometric, host, normal

import tcsolve
from tcsolve.device import gpu
from tcsolve.device.base import Device
from tcsolve.device.cuda import splitting, toolkit
from tcsolve.device.cuda.gpu import Cuda

on_a_gpu = pytest.mark.gpu


def pretend(monkeypatch, cublas, cusolver=(12, 3, 4)):
    monkeypatch.setattr(toolkit, "version", {"cuBLAS": cublas, "cuSOLVER": cusolver, "NVRTC": (13, 0)}.get)


@pytest.mark.parametrize(
    ("capability", "cublas", "cusolver", "expected"),
    [
        (80, (13, 1, 0), (12, 3, 4), []),
        (90, (12, 6, 1), (12, 3, 4), []),
        (90, (12, 6, 3), (12, 3, 4), ["split-K"]),
        (90, (13, 7, 0), (12, 3, 2), ["split-K", "overflows"]),
        (90, (13, 11, 0), (12, 4, 2), []),
        (103, (13, 2, 1), (12, 0, 9), ["another kernel", "split-K", "NaN", "overflows"]),
        (100, (13, 3, 0), (12, 3, 4), ["split-K"]),
        (120, (13, 1, 0), (12, 3, 4), []),
    ],
)
def test_defects_are_known_by_version_and_gpu(monkeypatch, capability, cublas, cusolver, expected):
    pretend(monkeypatch, cublas, cusolver)
    for words, defect in zip(expected, toolkit.defects(capability), strict=True):
        assert words in str(defect)


@on_a_gpu
@pytest.mark.parametrize(("cublas", "overlaps"), [((13, 2, 1), False), ((13, 3, 0), True)])
def test_no_look_ahead_where_a_product_can_be_wrong_beside_a_kernel(monkeypatch, cublas, overlaps):
    calls, overlap = [], Cuda.overlap
    pretend(monkeypatch, cublas)
    monkeypatch.setattr(gpu(), "capability", 100)
    monkeypatch.setattr(gpu(), "profile", replace(gpu().profile, block=16, lookahead=True))
    monkeypatch.setattr(Cuda, "overlap", lambda *jobs: calls.append(jobs) or overlap(*jobs))
    a, b = normal(70, 70), normal(70)
    assert_contract(a, tcsolve.solve(a, b, precision="fp16", device="cuda"), b)
    assert bool(calls) == overlaps


@on_a_gpu
def test_a_wrong_tensor_core_product_costs_a_climb(monkeypatch):
    update = Cuda._reduced_update

    def loses_half_of_its_terms(device, c, left, right, precision):
        depth = left.shape[1]
        update(device, c, left[:, : depth // 2], right.rows(slice(0, depth // 2), depth), precision)

    monkeypatch.setattr(Cuda, "_reduced_update", loses_half_of_its_terms)
    a, b = normal(96, 96), normal(96)
    x, report = tcsolve.solve_with_report(a, b, precision=LADDER, device="cuda", maxiter=20)
    assert_contract(a, x, b)
    assert report.precision == "fp32"


@on_a_gpu
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_wrong_product_in_the_residual_does_not_pass_a_wrong_answer(monkeypatch, dtype):
    """This product is wrong in the same way each time, so refinement could solve the wrong system."""
    accumulate, a, b = Device.accumulate, normal(60, 60, dtype=dtype), normal(60, 9, dtype=dtype)

    def slightly_wrong(device, matrix, x, out, sign):
        accumulate(device, matrix, x, out, sign)
        if matrix.shape == a.shape and matrix.dtype == a.dtype:
            out[:, 7] += sign * 1e-6 * x[:, 3]

    monkeypatch.setattr(Cuda, "accumulate", slightly_wrong)
    x, report = tcsolve.solve_with_report(a, b, precision="fp16x3", device="cuda")
    assert_contract(a, x, b)
    assert report.converged


@on_a_gpu
def test_a_nan_that_getrf_drops_is_still_reported(cupy, monkeypatch):
    getrf = Cuda.getrf

    def drops_nan(device, panel, pivot):
        panel[...] = cupy.nan_to_num(panel)
        return getrf(device, panel, pivot)

    monkeypatch.setattr(Cuda, "getrf", drops_nan)
    a = normal(20, 20)
    a[3, 4] = np.nan
    with pytest.warns(Warning, match="NaN"):
        x = tcsolve.solve(cupy.asarray(a), np.ones(20), check_finite=False)
    assert np.isnan(host(x)).all()


@on_a_gpu
@pytest.mark.parametrize(("name", "dtype"), [("fp16x3", complex), ("tf32", float), ("fp64", float)])
def test_calls_that_are_cut_in_every_way_give_the_same_factors(cupy, monkeypatch, name, dtype):
    general, b = geometric(50, 10, dtype=dtype), normal(50, 9, dtype=dtype)
    for a in (general, geometric(50, 10, dtype=dtype, hermitian=True), general[:, :30].copy()):
        options = {"precision": name, "leaf": 16, "refine": "none"}
        whole = host(tcsolve.factorize(cupy.asarray(a), **options).solve(b))
        with monkeypatch.context() as patch:
            patch.setattr(splitting, "LONGEST_SPAN", 700)
            cut = host(tcsolve.factorize(cupy.asarray(a), **options).solve(b))
        assert abs(cut - whole).max() < {"fp16x3": 1e-4, "tf32": 5e-2, "fp64": 1e-13}[name] * abs(whole).max()
