"""Square systems: every format, refinement method and way up the ladder."""

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from support import LADDER, U, assert_contract, geometric, host, normal, omega, with_singular_values

import tcsolve
from tcsolve import Status


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", ["fp16", "bf16", "tf32", "fp16x3", "fp32", "fp64"])
def test_every_format_meets_the_contract(put, device, name, dtype):
    a, b = normal(150, 150, dtype=dtype), normal(150, 3, dtype=dtype)
    x, report = tcsolve.solve_with_report(put(a), put(b), precision=name)
    assert_contract(a, x, b)
    assert (report.converged, report.precision, report.method, report.device) == (True, name, "lu", device)
    assert report.emulated == (device == "cpu" and name not in ("fp32", "fp64"))


def test_unrefined_errors_follow_the_formats(put):
    a, b = normal(128, 128), normal(128, 4)
    names = ["bf16", "fp16", "fp16x3", "fp64"]
    results = [tcsolve.solve_with_report(put(a), b, precision=name, refine="none") for name in names]
    errors = [omega(a, x, b) for x, _ in results]
    assert errors[0] > 3 * errors[1] > 300 * errors[2] > 1e6 * errors[3]
    assert [(r.converged, r.iterations, r.attempts[0].status) for _, r in results] == [
        (False, 1, Status.UNREFINED)
    ] * 4


def test_fp8_is_emulated_and_coarser_than_bf16():
    a, b = geometric(128, 3, hermitian=True), normal(128)
    (x, fp8), (_, bf16) = (
        tcsolve.solve_with_report(a, b, precision=name, device="cpu") for name in ("fp8", "bf16")
    )
    assert_contract(a, x, b)
    assert fp8.emulated
    assert fp8.attempts[0].history[0] > 4 * bf16.attempts[0].history[0]


@pytest.mark.parametrize("n", [1, 2, 13, 257])
def test_awkward_orders(put, n):
    a, b = normal(n, n), normal(n)
    assert_contract(a, tcsolve.solve(put(a), put(b), precision="fp16", assume_a="gen"), b)


@pytest.mark.parametrize("name", ["fp16", "fp16x3", "fp64"])
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("lookahead", [False, True])
def test_many_panels(put, tune, name, assume_a, lookahead):
    tune(block=48, lookahead=lookahead)
    a, b = geometric(203, 100, hermitian=assume_a == "pos"), normal(203)
    assert_contract(a, tcsolve.solve(put(a), b, assume_a=assume_a, precision=name, leaf=16), b)


@pytest.mark.parametrize("refine", ["gmres", "gmres-ir", "classical"])
def test_every_refinement_method(put, refine):
    a, b = geometric(120, 50), normal(120, 2)
    x, report = tcsolve.solve_with_report(put(a), b, precision="fp16", refine=refine)
    assert_contract(a, x, b)
    assert report.iterations == len(report.attempts[0].history) > 2


def test_gmres_converges_where_classical_refinement_does_not(put):
    a, b = geometric(150, 1e5), normal(150)
    assert_contract(a, tcsolve.solve(put(a), b, precision="fp16"), b)
    with pytest.raises(tcsolve.ConvergenceError) as caught:
        tcsolve.solve(put(a), b, precision="fp16", refine="classical", maxiter=30)
    assert omega(a, caught.value.x, b) > 1e-10


def test_a_growing_error_is_called_divergence(put):
    # Rounded to FP32, this matrix has exact factors, but a determinant that is 2.46 times too small.
    # So each step multiplies the error by −1.46, and b is chosen to make the first ω tiny.
    h = 2.0**-23
    a = np.array([[1 + 0.49 * h, 1 - 0.24 * h, 1], [1 - 0.24 * h, 1 + 1.49 * h, 1], [0, 0, 1]])
    b, options = np.array([1 + 2.0**-10, 1 + 2.0**-10, 1]), {"precision": "fp32", "assume_a": "gen"}
    with pytest.raises(tcsolve.ConvergenceError, match="refine='gmres'") as caught:
        tcsolve.solve(put(a), b, refine="classical", maxiter=30, **options)
    assert caught.value.report.attempts[0].status is Status.DIVERGED
    assert_contract(a, tcsolve.solve(put(a), b, refine="gmres", **options), b)


def test_the_last_rung_never_gives_up_early(put):
    a, b = geometric(100, 1e9), normal(100)
    with pytest.raises(tcsolve.ConvergenceError) as caught:
        tcsolve.solve(put(a), b, precision="fp16", maxiter=25)
    report = caught.value.report
    assert (report.converged, report.iterations, report.forward_error) == (False, 25, np.inf)
    assert omega(a, caught.value.x, b) == pytest.approx(report.backward_error, rel=1e-3)


def test_a_hopeless_rung_is_left_early(put, precision):
    a, b = geometric(200, 1e12), normal(200, 4)
    x, report = tcsolve.solve_with_report(put(a), b, precision=precision)
    assert_contract(a, x, b)
    assert report.precision == "fp64"
    assert all(t.status is not Status.CONVERGED for t in report.attempts[:-1])
    # Of 200 allowed. About 20 is typical, but a lucky start can keep the FP16 rung going to its end.
    assert sum(t.iterations for t in report.attempts[:-1]) < 130


def test_one_tiny_singular_value_is_within_reach_of_fp16(put):
    a, b = with_singular_values(np.r_[np.ones(99), 1e-11]), normal(100)
    assert_contract(a, tcsolve.solve(put(a), b, precision="fp16"), b)


def test_tol_stops_sooner(put):
    a, b = normal(100, 100), normal(100)
    (x, loose), (_, tight) = (
        tcsolve.solve_with_report(put(a), b, precision="fp16", tol=t) for t in (1e-8, None)
    )
    assert 16 * U < omega(a, x, b) <= 1e-8
    assert loose.iterations < tight.iterations


def test_auto_refines_fp32_factors_of_a_large_host_matrix(two_cores):
    a, b = normal(1500, 1500), normal(1500)
    x, report = tcsolve.solve_with_report(a, b, device="cpu")
    assert_contract(a, x, b)
    assert (report.precision, report.emulated) == ("fp32", False)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex64, marks=pytest.mark.slow)])
def test_single_precision_input(put, device, precision, dtype):
    a, b = normal(100, 100, dtype=dtype), normal(100, 2, dtype=dtype)
    x, report = tcsolve.solve_with_report(put(a), b, precision=precision)
    assert x.dtype == dtype
    assert_contract(a, x, b)
    direct = "fp32" if device == "cpu" else "fp64"
    assert report.precision == (direct if precision == "auto" else "fp16")
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        tcsolve.solve(put(geometric(100, 1e9).astype(dtype)), b, precision=precision)


def test_real_matrix_with_complex_columns(put, precision):
    a, b = normal(60, 60), normal(60, 2, dtype=complex)
    x, report = tcsolve.solve_with_report(put(a), b, transposed=True, precision=precision)
    assert_contract(a.T, x, b)
    assert report.backward_errors.shape == (2,)


def test_the_same_call_gives_the_same_bits(put, precision):
    a, b = put(normal(90, 90)), normal(90, 2)
    first = host(tcsolve.solve(a, b, precision=precision))
    assert np.array_equal(first, host(tcsolve.solve_with_report(a, b, precision=precision)[0]))


def test_rows_that_are_all_rounding_error(put):
    a = np.tril(normal(80, 80)) + 9 * np.eye(80)
    a[:40, :40] = normal(40, 40)
    b = np.eye(80)[60]  # the first 60 unknowns are zero
    x, report = tcsolve.solve_with_report(put(a[::-1].copy()), b[::-1].copy(), precision=LADDER)
    assert_contract(a, x, b)
    assert report.precision == "fp16"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precison": "fp16"}, TypeError, "did you mean 'precision'"),
        ({"precision": "half"}, ValueError, "precision must be one of"),
        ({"precision": ()}, ValueError, "empty ladder"),
        ({"precision": ("fp64", "fp16")}, ValueError, "last rung"),
        ({"refine": True}, ValueError, "refine must be"),
        ({"residual": "extended", "tol": 1e-9}, ValueError, "leave out"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": "cuda:99"}, tcsolve.DeviceUnavailableError, "CUDA_VISIBLE_DEVICES|CuPy|driver"),
        ({"tol": float("nan")}, ValueError, "tol must be"),
        ({"maxiter": 0}, ValueError, "maxiter must be"),
        ({"leaf": 2.5}, ValueError, "leaf must be"),
        ({"assume_a": "spd"}, ValueError, "not a recognized matrix structure"),
    ],
)
def test_bad_options_say_what_is_wrong(options, error, words):
    with pytest.raises(error, match=words):
        tcsolve.solve(np.eye(2), np.ones(2), **options)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.ones((2, 3)), np.ones(2), "lstsq"),
        (np.eye(3), np.ones(2), "b needs 3 rows"),
        (np.ones((2, 3, 3)), np.ones((4, 3, 1)), "do not broadcast"),
        ([["a"]], [1], "must hold numbers"),
    ],
)
def test_bad_arrays_say_what_is_wrong(a, b, words):
    with pytest.raises(ValueError, match=words):
        tcsolve.solve(a, b)


def test_a_missing_device_is_noticed_with_nothing_to_solve():
    with pytest.raises(tcsolve.DeviceUnavailableError):
        tcsolve.solve(np.eye(3), np.ones((3, 0)), device="cuda:99")


@pytest.mark.parametrize("precision", ["fp16", "fp64"])
def test_a_leaf_wider_than_the_matrix_reserves_no_more_room(precision):
    a, b = tcsolve.gallery.gaussian(8), np.ones(8)
    assert_contract(a, tcsolve.solve(a, b, precision=precision, leaf=2**31 - 1), b)
