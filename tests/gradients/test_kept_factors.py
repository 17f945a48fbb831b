"""The keeping of factors, which needs no framework and so runs on a GPU through CuPy alone."""

from types import SimpleNamespace

import numpy as np
import pytest
from gradient_cases import STRUCTURES, label, matrices, sides
from scipy.linalg import LinAlgWarning
from support import U, assert_contract, geometric, host, omega, wilkinson

import tcsolve
from tcsolve.api.reuse import unfactored
from tcsolve.gradients import Arguments, buffers, tickets
from tcsolve.gradients.factors import KeptSystems, solve_and_keep
from tcsolve.matrix.structure import declared


def request(assume_a=None, lower=False, check_finite=True, **options):
    return Arguments(tcsolve.solve, unfactored, lower, check_finite, assume_a, options)


def assert_solved(a, x, b, transposed):
    for each in zip(a.swapaxes(1, 2) if transposed else a, host(x), b, strict=True):
        assert_contract(*each)


@pytest.mark.parametrize("structure", STRUCTURES, ids=label)
@pytest.mark.parametrize(("count", "dtype"), [(1, complex), (3, complex), (3, np.float32)])
def test_kept_systems_solve_with_a_and_its_transpose(put, device, structure, count, dtype, factorizations):
    a, b = matrices(count, 6, 6, dtype=dtype), sides(count, 6, 2, dtype=dtype)
    whole = declared(structure.get("assume_a"), structure.get("lower")).part.complete(np, a)
    x, factors = solve_and_keep(put(a), put(b), request(**structure), transposed=True)
    assert_solved(whole, x, b, transposed=True)
    before = len(factorizations)
    for transposed, k in [(False, 1), (True, 5)]:
        b = sides(count, 6, k, dtype=dtype)
        x = factors.solve_for_derivative(put(b), transposed)
        assert (type(x), x.dtype) == (type(put(b)), b.dtype)
        assert_solved(whole, x, b, transposed)
    is_kept = count == 1 and device == "cpu"  # a batch is factored anew, once for each solve
    assert before <= 1 and len(factorizations) == before * (1 if is_kept else 3)


@pytest.mark.parametrize(("below", "above"), [(0, 0), (1, 1), (0, 9), (9, 0)])
@pytest.mark.parametrize("n", [1, 2, 9])
def test_a_batch_with_common_zeros_is_solved_together(below, above, n):
    a, b = np.tril(np.triu(matrices(4, n, n), -below), above), np.tile(np.eye(n), (4, 1, 1))
    factors = KeptSystems(a, b, request())
    for transposed in (False, True):
        assert_solved(a, factors.solve(b, transposed), b, transposed)
    assert not factors._solvers


def test_a_large_batch_needs_no_solver_for_each_matrix():
    a, b = sides(3000, 8, 8, seed=2), sides(3000, 8, 1)
    x, factors = solve_and_keep(a, b, request(), transposed=False)
    assert_solved(a[::50], x[::50], b[::50], transposed=False)
    assert_solved(a[::50], factors.solve(b, True)[::50], b[::50], transposed=True)
    assert not factors._solvers


def test_hard_matrices_among_easy_ones_meet_the_contract(put):
    n = 60
    scaled = matrices(n, n) * np.geomspace(1, 1e12, n)
    a = np.stack([matrices(n, n), geometric(n, 1e9), geometric(n, 1e13), wilkinson(n), scaled])
    b = sides(len(a), n, 2)
    factors = KeptSystems(put(a), put(b), request())
    for transposed in (False, True):
        assert_solved(a, factors.solve(put(b), transposed), b, transposed)


def test_every_one_of_many_columns_is_checked_and_refined():
    n = 64
    a, b = np.tril(np.triu(sides(8, n, n), -1), 1), sides(8, n, 70)
    factors = KeptSystems(a, b, request())
    for each in zip(a, factors.solve(b, transposed=False), b, strict=True):
        assert omega(*each) <= 2 * n * U


def test_a_batch_says_which_matrix_fails(put):
    a, b = matrices(2, 3, 4, 4), put(sides(2, 3, 4, 1))
    a[1, 2, 3] = 0
    with pytest.raises(tcsolve.SingularMatrixError, match=r"index \(1, 2\)"):
        solve_and_keep(put(a), b, request(), transposed=False)
    with pytest.raises(tcsolve.NotPositiveDefiniteError, match=r"index \(1, 2\)"):
        solve_and_keep(put(a), b, request("pos"), transposed=False)
    a[1, 2] = np.diag([1, 1, 1, 1e-18])
    with pytest.warns(LinAlgWarning, match="ill-conditioned"):
        solve_and_keep(put(a), b, request(), transposed=False)


@pytest.mark.parametrize("assume_a", [None, "tridiagonal", "pos"])
def test_nan_stays_in_its_own_system_and_column(put, assume_a):
    a, b = matrices(3, 4, 4), sides(3, 4, 2)
    a[1, 1, 1] = np.nan
    with pytest.raises(ValueError, match="a does"):
        solve_and_keep(put(a), put(b), request(assume_a), transposed=False)
    with pytest.warns(LinAlgWarning, match="NaN"):
        x, _ = solve_and_keep(put(a), put(b), request(assume_a, check_finite=False), transposed=False)
    assert np.isnan(host(x)).any(axis=(1, 2)).tolist() == [False, True, False]

    factors = KeptSystems(put(matrices(3, 4, 4)), put(b), request(assume_a))
    b[2, 0, 1] = np.inf
    lost = np.zeros(b.shape, bool)
    lost[2, :, 1] = True
    assert np.array_equal(np.isnan(host(factors.solve_for_derivative(put(b), True))), lost)


def test_factors_know_their_matrix_and_keep_a_copy_of_it(put):
    a, b, asked = matrices(2, 4, 4), sides(2, 4, 1), request()
    given = put(a.copy())
    factors = KeptSystems(given, put(b), asked)
    assert factors.belong_to(given, asked)
    assert not factors.belong_to(given, request("sym"))
    assert not factors.belong_to(given[:1], asked)
    given[1, 2, 3] *= 1 + 2**-52
    assert not factors.belong_to(given, asked)
    given[...] = 0
    assert_solved(a, factors.solve(put(b), False), b, transposed=False)


def test_factors_that_wait_are_bounded_in_number_and_in_memory(alive, monkeypatch):
    def keep():
        tickets.make_room()
        tickets.keep_for(1, tickets.issue(), factors := KeptSystems(matrices(4, 4), sides(4, 1), request()))
        return factors.nbytes

    monkeypatch.setattr(tickets, "MOST_WAITING", 5)
    size = max(keep() for _ in range(9))
    assert alive() == 5
    monkeypatch.setattr(tickets, "_UNCHECKED", 0)
    monkeypatch.setattr(tcsolve.device.CPU, "free_bytes", lambda: 3 * size)
    keep()
    assert alive() == 3  # a quarter of 5 + 3, and the new one


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=label)
def test_a_callback_works_on_the_callers_stream_and_leaves_arrays_on_the_gpu(cupy, options):
    def buffer(array):
        interface = array.__cuda_array_interface__ | {"stream": None}  # XLA's names no stream
        return SimpleNamespace(__cuda_array_interface__=interface, __dlpack_device__=array.__dlpack_device__)

    def kernel(a, b):
        factors = solve_and_keep(a, b, asked, transposed=False)[1]
        assert factors.belong_to(a, asked)
        return factors.solve_for_derivative(b, transposed=True), ticket

    gpusim = pytest.importorskip("gpusim")
    a, b, asked, ticket = matrices(2, 96, 96), sides(2, 96, 8), request(**options), tickets.issue()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = [cupy.asarray(a) + 0, cupy.asarray(b) + 0]
        outputs = [cupy.empty(b.shape), cupy.empty(tickets.SHAPE, tickets.DTYPE)]
    with gpusim.ledger() as ledger:
        context = SimpleNamespace(stream=stream.ptr)
        buffers.run(kernel, context, list(map(buffer, outputs)), *map(buffer, inputs))
    assert 0 < ledger.device_to_host < a.nbytes / 8
    assert_solved(a, outputs[0], b, transposed=True)
    assert np.array_equal(host(outputs[1]), ticket)
