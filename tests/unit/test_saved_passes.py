"""Passes over A that are left out, or cut short, where that provably changes nothing."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import U, assert_contract, geometric, host, normal, omega

import tcsolve
from tcsolve import gallery
from tcsolve.device import CPU
from tcsolve.device.cpu import hermitian
from tcsolve.refinement import loop
from tcsolve.refinement.backward_error import MOST_DRIFT, bound_drift
from tcsolve.refinement.systems import System


def count_magnitudes(monkeypatch):
    counted, multiply = [], System.multiply_with_magnitude
    monkeypatch.setattr(System, "multiply_with_magnitude", lambda *_: counted.append(1) or multiply(*_))
    return counted


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_last_residual_on_a_cpu_needs_no_magnitudes(monkeypatch, dtype):
    a, b = geometric(200, 10, dtype=dtype), normal(200, dtype=dtype)
    counted = count_magnitudes(monkeypatch)
    x = tcsolve.solve(a, b, precision="fp32", tol=1e-12)
    assert len(counted) == 1
    assert omega(a, x, b) <= 1e-12 + 16 * U


def test_magnitudes_are_formed_again_where_a_correction_changes_them(monkeypatch):
    """Half of x is 10⁻⁹ of the rest, so the first iterate overstates the terms of its rows."""
    a = np.kron(np.eye(2), geometric(50, 10))
    a[:50, 50:] = normal(50, 50)
    b = a @ (normal(100) * np.repeat([1, 1e-9], 50))
    verdicts = []
    monkeypatch.setattr(loop, "bound_drift", lambda *_: verdicts.append(bound_drift(*_)) or verdicts[-1])
    assert_contract(a, tcsolve.solve(a, b, assume_a="gen", precision="fp32"), b)
    assert verdicts[0] >= MOST_DRIFT


@pytest.mark.parametrize("seed", range(5))
def test_terms_that_carry_over_are_within_their_drift(seed):
    rng, verdicts = np.random.default_rng(seed), set()
    system = SimpleNamespace(entry_bound=System.entry_bound, to_host=np.asarray)
    a = rng.uniform(-2, 2, (6, 6)) * (rng.random((6, 6)) < 0.7)
    np.fill_diagonal(a, 2)
    x = rng.standard_normal(6)
    for size in np.geomspace(1e-4, 10, 40):
        step, terms = size * rng.standard_normal(6), abs(a) @ abs(x)
        drift = bound_drift(system, terms[None], (x + step)[None], step[None])
        verdicts.add(drift < MOST_DRIFT)
        assert (abs(a) @ abs(x + step) >= (1 - drift - 4 * U) * terms).all()
    assert verdicts == {False, True}


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
@pytest.mark.parametrize("kind", ["general", "sampled", "definite", "tall"])
def test_no_scaled_entry_exceeds_the_bound_that_this_rests_on(monkeypatch, kind, scale):
    n, systems = 520 if kind == "sampled" else 40, []
    a = geometric(n, 10, hermitian=kind == "definite", dtype=complex)
    a = a[:, :25] if kind == "tall" else a
    rows = 2.0 ** np.random.default_rng(0).uniform(-3, 3, n)
    a = a * np.outer(rows, rows[: a.shape[1]]) * scale
    monkeypatch.setattr(loop, "bound_drift", lambda system, *_: systems.append(system) or 1)
    tcsolve.factorize(a, precision="fp32").solve(normal(n) * scale)
    system = systems[0]
    assert abs(system.multiply(np.eye(system.size, dtype=complex))).max() <= system.entry_bound


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("precision", ["fp16x3", "fp32", "fp64"])
def test_cholesky_rounds_only_the_strips_that_reach_the_lower_triangle(
    put, monkeypatch, precision, dtype, order
):
    a, b = np.asarray(geometric(70, 10, dtype=dtype, hermitian=True), order=order), normal(70)
    whole = tcsolve.factorize(put(a), precision=precision, refine="none").solve(b)
    monkeypatch.setattr("tcsolve.matrix.dense._MOST_TILE", 16)
    x, report = tcsolve.factorize(put(a), precision=precision, refine="none").solve_with_report(b)
    assert report.attempts[0].method == "cholesky"
    assert np.array_equal(host(x), host(whole))
    assert omega(a, x, b) < 1e-5


@pytest.mark.parametrize(("i", "j"), [(69, 1), (1, 69), (17, 15), (33, 34), (68, 69)])
def test_half_a_reading_finds_one_entry_that_is_not_symmetric(put, monkeypatch, i, j):
    monkeypatch.setattr("tcsolve.driver.analysis._STRIP", 16)
    a, b, methods = geometric(70, 10, hermitian=True), normal(70), []
    for change in 0, 1e-6:
        a[i, j] += change
        x, report = tcsolve.factorize(put(a), precision="fp32").solve_with_report(b)
        assert_contract(a, x, b)
        methods.append(report.attempts[0].method)
    assert methods == ["cholesky", "lu"]


@pytest.mark.parametrize("large", [5, 60])
def test_a_large_row_hides_no_asymmetry_from_half_a_reading(put, monkeypatch, large):
    monkeypatch.setattr("tcsolve.driver.analysis._STRIP", 16)
    a, b = geometric(70, 10, hermitian=True), normal(70)
    a[5, 60] += 1e-9
    a[large] *= 2.0**30
    a[:, large] *= 2.0**30
    with pytest.warns(tcsolve.ScalingWarning):
        report = tcsolve.factorize(put(a), precision="fp32").solve_with_report(b)[1]
    assert report.attempts[0].method == "lu"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [float, complex])
def test_vectors_that_share_strips_get_their_whole_products(monkeypatch, dtype, order):
    monkeypatch.setattr("tcsolve.device.cpu.host._CACHED_BYTES", 2000)
    a, x = np.asarray(normal(40, 33, dtype=dtype), order=order)[2:, :-1], normal(3, 32, dtype=dtype)
    out = np.ones((3, 38), dtype)
    CPU.multiply(a, x, out, -1)
    np.testing.assert_allclose(out, 1 - x @ a.T, atol=1e-12)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("conjugate", [False, True])
def test_one_triangle_gives_the_products_of_a_hermitian_matrix(dtype, order, lower, conjugate):
    a, x = normal(300, 300, dtype=dtype), normal(2, 300, dtype=dtype)
    a = a + a.conj().T
    stored = np.where(np.tri(300, dtype=bool) if lower else np.tri(300, dtype=bool).T, a, np.nan)
    stored = np.asarray(stored + 1j * np.eye(300) if dtype is complex else stored, order=order)
    image, size = x @ (a.conj() if conjugate else a).T, abs(x) @ abs(a)
    y, z = hermitian.multiply_with_magnitude(stored, lower, conjugate, x)
    for found, exact in (y, image), (z, size), (hermitian.multiply(stored, lower, conjugate, x), image):
        assert (abs(found - exact) <= 100 * U * size).all()


@pytest.mark.parametrize("assume_a", [None, "pos", "her"])
@pytest.mark.parametrize("trans", "NT")
def test_gmres_reads_half_of_a_definite_matrix(monkeypatch, assume_a, trans):
    a, b = geometric(300, 1e3, dtype=complex, hermitian=True), normal(300)
    calls, multiply = [], hermitian.multiply
    monkeypatch.setattr(hermitian, "multiply", lambda *_: calls.append(1) or multiply(*_))
    solver = tcsolve.factorize(np.triu(a) if assume_a else a, assume_a=assume_a, precision="fp32")
    x, report = solver.solve_with_report(b, trans)
    assert_contract(a if trans == "N" else a.T, x, b)
    assert calls and report.iterations <= 8


@pytest.mark.parametrize(
    ("name", "first"), [("cubic", "fp64"), ("linear", "fp32"), ("covariance", "fp32"), ("saddle", "fp32")]
)
def test_the_first_pivots_rule_out_fp32(two_cores, name, first):
    n, b = 1400, normal(1400)
    distances = cdist(*[np.random.default_rng(0).random((n, 2))] * 2)
    makers = {
        "cubic": lambda: distances**3,
        "linear": lambda: distances,
        "covariance": lambda: gallery.gaussian_process(n, nugget=1e-2),
        "saddle": lambda: normal(n, n) * (np.add.outer(*[np.arange(n)] * 2) > 300),  # zeros come first
    }
    x, report = tcsolve.solve_with_report(a := makers[name](), b, assume_a="gen")
    assert_contract(a, x, b)
    assert [attempt.precision for attempt in report.attempts] == [first]
