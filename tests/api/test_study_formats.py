"""int8, fp16-sparse and truncated sums, through the public names."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from support import LADDER, assert_contract, geometric, normal, relative_error, with_singular_values

import tcsolve

FORMATS = "int8", "fp16-sparse"
each_format = pytest.mark.parametrize("name", FORMATS)
each_arithmetic = pytest.mark.parametrize(
    ("name", "truncate"), [("int8", False), ("fp16-sparse", False), ("fp16", True), ("tf32", True)]
)


def easy(n, dtype=float):
    return normal(n, n, dtype=dtype) + n * np.eye(n)


@each_arithmetic
@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_every_factorization(name, truncate, dtype):
    a, b = easy(83, dtype).astype(dtype), normal(83, 2, dtype=dtype)
    options = {"precision": name, "truncate": truncate}
    for method, matrix in ("lu", a), ("lu", np.asfortranarray(a)), ("cholesky", a + a.conj().T):
        x, report = tcsolve.solve_with_report(matrix, b, **options)
        assert_contract(matrix, x, b)
        assert (report.precision, report.method, report.emulated) == (name, method, True)
    x, report = tcsolve.lstsq_with_report(a[:, :41], b, **options)
    assert (report.precision, report.method, report.emulated) == (name, "qr", True)
    assert relative_error(x, np.linalg.lstsq(a[:, :41], b)[0]) < 500 * np.finfo(dtype).eps


def test_the_formats_are_as_coarse_as_they_should_be():
    a, b = normal(150, 150), normal(150)
    sparse, int8, fp16 = (
        tcsolve.solve_with_report(a, b, precision=name, refine="none")[1].backward_error
        for name in ("fp16-sparse", "int8", "fp16")
    )
    assert sparse > 2 * int8 > 16 * fp16


@each_format
def test_a_useless_format_raises_or_climbs(name):
    a, b = geometric(200, 1e8), normal(200)
    with pytest.raises(tcsolve.ConvergenceError, match=f"ends at {name}"):
        tcsolve.solve(a, b, precision=name)
    x, report = tcsolve.solve_with_report(a, b, precision=(name, "fp64"))
    assert_contract(a, x, b)
    assert [attempt.precision for attempt in report.attempts] == [name, "fp64"]


@each_arithmetic
def test_singular_and_indefinite_matrices_are_detected(name, truncate):
    options, b = {"precision": (name, "fp64"), "truncate": truncate}, normal(60)
    repeated = easy(60)
    repeated[:, 41] = repeated[:, 7]
    with pytest.raises(tcsolve.ConvergenceError):
        tcsolve.solve(repeated, repeated @ b, precision=name, truncate=truncate)
    assert tcsolve.lstsq(repeated[:, :45], b, cond=1e-10, **options)[2] == 44
    indefinite = with_singular_values([*np.ones(59), -1e-6], hermitian=True)
    with pytest.raises(tcsolve.NotPositiveDefiniteError):
        tcsolve.solve(indefinite, b, assume_a="pos", **options)


@each_arithmetic
def test_a_saved_solver_factors_as_before(name, truncate, tmp_path):
    a, b, other = easy(70), normal(70), geometric(70, 10)
    solver = tcsolve.factorize(a, precision=(name, "fp64"), truncate=truncate, refine="none")
    solver.save(tmp_path / "a.tcs")
    with zipfile.ZipFile(tmp_path / "a.tcs") as archive:
        assert ("truncate" in json.loads(archive.read("solver.json"))["options"]) == truncate
    copies = tcsolve.load(tmp_path / "a.tcs"), pickle.loads(pickle.dumps(solver))
    for copy in copies:
        x, report = copy.solve_with_report(b)
        assert np.array_equal(x, solver.solve(b))
        assert (report.precision, report.emulated) == (name, True)
    for each in solver, *copies:
        each.update(other)
    x = solver.solve(b)
    assert all(np.array_equal(copy.solve(b), x) for copy in copies)
    rounded = tcsolve.factorize(other, precision=name, refine="none").solve(b)
    assert np.array_equal(x, rounded) != truncate


@pytest.mark.parametrize("name", ["auto", "fp64", "fp32", "int8", "fp16x3", "tf32", "fp16", "bf16"])
def test_truncation_changes_only_emulated_floating_point_sums(name):
    a, b = normal(150, 150), normal(150)
    usual, off, on = (
        tcsolve.solve(a, b, precision=name, refine="none", **options)
        for options in ({}, {"truncate": False}, {"truncate": True})
    )
    assert np.array_equal(usual, off)
    assert np.array_equal(usual, on) == (name in ("auto", "fp64", "fp32", "int8"))


def test_a_truncating_ladder_climbs_rung_by_rung():
    a, b = geometric(100, 1e13), normal(100)
    x, report = tcsolve.solve_with_report(a, b, precision=LADDER, truncate=True, maxiter=20)
    assert_contract(a, x, b)
    assert tuple(attempt.precision for attempt in report.attempts) == LADDER


@pytest.mark.parametrize("value", ["a100", 1, None])
def test_truncate_is_true_or_false(value):
    with pytest.raises(ValueError, match="truncate must be True or False"):
        tcsolve.solve(np.eye(2), np.ones(2), truncate=value)


@pytest.mark.gpu
@each_format
def test_a_gpu_refuses_and_host_arrays_stay_on_the_cpu(name, cupy):
    a, b = easy(40), normal(40)
    with pytest.raises(tcsolve.DeviceUnavailableError, match=f"{name}, which is only ever emulated"):
        tcsolve.solve(cupy.asarray(a), b, precision=(name, "fp64"))
    assert tcsolve.solve_with_report(a, b, precision=name)[1].device == "cpu"


@pytest.mark.gpu
def test_truncate_changes_nothing_on_a_gpu():
    a, b = normal(70, 70), normal(70)
    usual, on = (tcsolve.solve(a, b, precision="fp16", device="cuda", truncate=t) for t in (False, True))
    assert np.array_equal(usual, on)


@pytest.mark.parametrize(
    ("name", "bits"), [("fp16", 11), ("tf32", 11), ("bf16", 8), ("fp8", 4), ("fp16-sparse", 11)]
)
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_the_emulation_rounds_the_factors_outside_their_leaves(tmp_path, name, bits, assume_a):
    a = normal(64, 64) / 8
    tcsolve.factorize(
        a @ a.T + 4 * np.eye(64), assume_a=assume_a, precision=name, leaf=8, refine="none"
    ).save(tmp_path / "a.tcs")
    rows, columns = np.indices(a.shape) // 8
    dropped = np.load(tmp_path / "a.tcs")["factors"].view("u4") % 2 ** (24 - bits)
    assert not dropped[rows != columns].any() and dropped[rows == columns].any()
