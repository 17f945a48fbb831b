"""The short route of small systems and batches on a GPU: its economy, its doubts, and its kernels."""

import logging
from fractions import Fraction

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from support import U, assert_contract, geometric, host, normal, wilkinson

import tcsolve
from tcsolve.device import gpu, gpu_count
from tcsolve.device.cuda.stacks import BatchedFactors
from tcsolve.direct import checks
from tcsolve.matrix.structure import declared

pytestmark = pytest.mark.gpu
dtypes = pytest.mark.parametrize("dtype", [float, complex])
N = 100


@pytest.fixture
def counted(cupy):
    """Solve, and return x with the simulator's count of the work."""
    gpusim = pytest.importorskip("gpusim")

    def solve(a, b, **arguments):
        cupy.cuda.Device().synchronize()
        with gpusim.ledger() as ledger:
            x = tcsolve.solve(a, b, **arguments)
        return x, ledger

    return solve


@pytest.fixture
def climbed(caplog):
    """Return whether the ladder has factored anything so far."""
    caplog.set_level(logging.DEBUG, "tcsolve")
    return lambda: "factoring on" in caplog.text


def factorizations(ledger):
    return sum(count for name, count in ledger.calls.items() if "getrf" in name or "potrf" in name)


def in_need_of_a_step(dtype):
    """A matrix whose LU grows by about 10⁴: too little to be harmful, and too much for the first x."""
    a = np.eye(N, dtype=dtype) + normal(N, N, dtype=dtype) / 1e4
    a[:15, :15] = wilkinson(15)
    return a


def hollow(a):
    a[0, -1] = a[-1, 0] = 0
    return a


def positive(dtype):
    return geometric(N, 100, dtype=dtype, hermitian=True)


SYSTEMS = {
    "general": (lambda t: normal(N, N, dtype=t), None, "lu"),
    "zero corners": (lambda t: hollow(normal(N, N, dtype=t)), None, "lu"),
    "refined": (in_need_of_a_step, None, "lu"),
    "definite": (positive, None, "lu"),
    "indefinite": (lambda t: positive(t) - 0.05 * np.eye(N), None, "lu"),
    "triangular": (lambda t: np.triu(positive(t)), None, "triangular"),
    "tridiagonal": (lambda t: np.triu(np.tril(positive(t), 1), -1), None, "lu"),
    "diagonal": (lambda t: np.diag(normal(N, dtype=t)), None, "diagonal"),
    "gen": (lambda t: normal(N, N, dtype=t), "gen", "lu"),
    "sym": (lambda t: normal(N, N, dtype=t) + normal(N, N, dtype=t).T, "sym", "lu"),
    "pos": (positive, "pos", "cholesky"),
}


@dtypes
@pytest.mark.parametrize(("order", "columns"), [("C", ()), ("F", (5,))])
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_small_system_takes_few_calls_and_two_waits(cupy, counted, name, order, columns, dtype):
    build, assume_a, method = SYSTEMS[name]
    a, b = np.asarray(build(dtype), order=order), normal(N, *columns, dtype=dtype)
    a_there, b_there = cupy.asarray(a), cupy.asarray(b)
    x, ledger = counted(a_there, b_there, assume_a=assume_a)
    assert_contract(a, x, b)
    assert ledger.launches <= 25
    assert ledger.host_syncs <= 2
    assert ledger.device_to_host < 100
    reported, report = tcsolve.solve_with_report(a_there, b_there, assume_a=assume_a)
    assert (report.converged, report.method, report.device) == (True, method, "cuda:0")
    assert report.rcond * np.linalg.cond(a, 1) == pytest.approx(1, rel=1e-6)
    for found, expected in (reported, x), (a_there, a), (b_there, b):
        np.testing.assert_array_equal(host(found), host(expected))


@dtypes
def test_a_step_of_refinement_shows_in_the_report(cupy, dtype):
    a = in_need_of_a_step(dtype)
    report = tcsolve.solve_with_report(cupy.asarray(a), a @ normal(N, dtype=dtype))[1]
    first, last = report.attempts[0].history
    assert last <= 16 * U < first


def test_host_arrays_take_the_route_when_a_gpu_is_named(counted):
    a, b = normal(N, N), normal(N).astype(np.longdouble)
    x, ledger = counted(a, b, device="cuda")
    assert_contract(a, x, b)
    assert (type(x), factorizations(ledger)) == (np.ndarray, 1)
    assert ledger.launches <= 25
    assert ledger.host_syncs <= 2


@dtypes
def test_a_batch_waits_once_and_is_factored_once(cupy, counted, dtype):
    a = np.stack([positive(dtype), in_need_of_a_step(dtype), normal(N, N, dtype=dtype)])
    b = a @ normal(3, N, 2, dtype=dtype)
    x, ledger = counted(cupy.asarray(a), cupy.asarray(b))
    for system in zip(a, x, b, strict=True):
        assert_contract(*system)
    assert (ledger.host_syncs, factorizations(ledger)) == (1, 1)
    assert ledger.launches <= 25
    reported, reports = tcsolve.solve_with_report(cupy.asarray(a), cupy.asarray(b))
    np.testing.assert_array_equal(host(reported), host(x))
    assert reports[1].iterations == 2


def test_the_last_part_of_a_batch_may_hold_one_system(cupy, counted, monkeypatch):
    monkeypatch.setattr("tcsolve.direct.batch.ENTRIES", 3 * 6 * 7)
    a, b = normal(7, 6, 6), normal(7, 6, 1)
    x, ledger = counted(cupy.asarray(a), cupy.asarray(b))
    for system in zip(a, x, b, strict=True):
        assert_contract(*system)
    assert ledger.host_syncs == factorizations(ledger) == 3


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("assume_a", ["sym", "her", "pos", "lower triangular", "tridiagonal", "diagonal"])
def test_only_the_named_part_is_read(cupy, climbed, assume_a, lower, transposed, batch):
    part, steps = declared(assume_a, lower).part, np.arange(13)
    given = normal(*batch, 13, 13, dtype=complex) + 20 * np.eye(13)
    given[..., ~part.holds(steps, steps)] = np.nan
    a, b = part.complete(np, given), normal(13, 2, dtype=complex)
    arguments = {"assume_a": assume_a, "lower": lower, "transposed": transposed}
    x = tcsolve.solve(cupy.asarray(given), cupy.asarray(b), check_finite=False, **arguments)
    for matrix, solution in zip(a.reshape(-1, 13, 13), x.reshape(-1, 13, 2), strict=True):
        assert_contract(matrix.T if transposed else matrix, solution, b)
    assert not climbed()
    with pytest.raises(ValueError, match="but a does"):
        tcsolve.solve(cupy.asarray(given), cupy.asarray(b), **arguments)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("bad", [np.nan, np.inf, complex(0, np.inf)])
@pytest.mark.parametrize("arguments", [{}, {"assume_a": "pos"}, {"assume_a": "diagonal"}, {"device": "cpu"}])
def test_nan_in_b_is_refused_on_every_way(cupy, arguments, bad, batch):
    a, b = np.tile(geometric(6, 10, hermitian=True), (*batch, 1, 1)), normal(6, 5, dtype=type(bad))
    b[3, 4] = bad
    with pytest.raises(ValueError, match="but b does") as raised:
        tcsolve.solve(cupy.asarray(a), cupy.asarray(b), **arguments)
    assert "index" not in str(raised.value)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_growth_goes_to_the_ladder_even_if_x_is_spared(cupy, batch):
    a = wilkinson(40)
    reports = tcsolve.solve_with_report(cupy.asarray(np.tile(a, (*batch, 1, 1))), a[:, -1])[1]
    assert all("scale" in report.attempts[0].seconds for report in np.ravel(reports))


def test_small_entries_are_not_taken_for_growth(cupy, climbed):
    a, b = normal(20, 20) * 1e-50, normal(20)
    assert_contract(a, tcsolve.solve(cupy.asarray(a), b), b)
    assert not climbed()


def test_the_inverse_decides_what_the_probes_leave_open(cupy, climbed):
    a, b = np.stack([geometric(30, cond) for cond in (10, 1e14, 1e13)]), normal(30, 1)
    for matrix, x in zip(a, tcsolve.solve(cupy.asarray(a), b), strict=True):
        assert_contract(matrix, x, b)
        assert_contract(matrix, tcsolve.solve(cupy.asarray(matrix), b), b)
    assert not climbed()
    a[2] = np.eye(30) - 5 * np.tri(30, k=-1)
    with pytest.warns(LinAlgWarning, match="ill-conditioned.*index 2 "):
        tcsolve.solve(cupy.asarray(a), b)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_wrong_substitution_does_not_pass(cupy, climbed, monkeypatch, batch):
    solve = BatchedFactors.solve

    def spoils_one_entry(matrices, b):
        solve(matrices, b)
        b[-1, -1, 6] += 1e-11

    monkeypatch.setattr(BatchedFactors, "solve", spoils_one_entry)
    a, b = normal(20, 20), normal(20, 7)
    x = tcsolve.solve(cupy.asarray(np.tile(a, (*batch, 1, 1))), b)
    assert_contract(a, x.reshape(-1, 20, 7)[-1], b)
    assert climbed()


def test_a_lack_of_memory_is_left_to_the_ladder(cupy):
    a, b, pool = normal(512, 512), normal(512), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + a.nbytes // 4)
    try:
        with pytest.raises(MemoryError, match="GiB free"):
            tcsolve.solve(a, b, device="cuda")
    finally:
        pool.set_limit(0)


def test_the_callers_device_and_stream_are_used(cupy, climbed):
    a, b, index = normal(30, 30), normal(30), gpu_count() - 1
    with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True):
        assert_contract(a, tcsolve.solve(cupy.asarray(a / 2) * 2, cupy.asarray(b)), b)
    with cupy.cuda.Device(index):
        there = cupy.asarray(a[::-1, ::-1].copy())[::-1, ::-1]
    for options, name in ({}, f"cuda:{index}"), ({"device": "cuda:0"}, "cuda:0"):
        x, report = tcsolve.solve_with_report(there, cupy.asarray(b), **options)
        assert (x.device.id, report.device, cupy.cuda.runtime.getDevice()) == (index, name, 0)
        assert_contract(a, x, b)
    assert not climbed()


# ---- The kernels, against the host


def whole(cupy, a):
    return BatchedFactors(gpu(), cupy.asarray(a), "lu", a.shape[1], a.shape[1], None)


def residuals(cupy, a, x, b):
    matrices = whole(cupy, a)
    r, errors = matrices.empty(x.shape[2]), cupy.zeros(len(a))
    matrices.residual(cupy.asarray(x), cupy.asarray(b), r, errors)
    return host(r), host(errors)


@dtypes
@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 2), (37, 1), (70, 9)])
def test_the_backward_error_is_the_hosts(cupy, dtype, n, k):
    a, x, b = normal(7, n, n, dtype=dtype), normal(7, n, k, dtype=dtype), normal(7, n, k, dtype=dtype, seed=1)
    x[1] = b[1] = 0
    x[2, -1, -1] = np.nan
    a[3], x[3] = a[3] * 1e200, x[3] * 1e200
    a[4], x[4], b[4] = np.eye(n) * 2.0**-540, 2.0**-530, 2.0**-1070  # exact, but it may not have been
    b[5, 0, 0] = np.inf
    with np.errstate(all="ignore"):
        expected = checks.backward_error(lambda v: a @ v, lambda v: abs(a) @ v, b, x)
    r, errors = residuals(cupy, a, x, b)
    np.testing.assert_allclose(r[[0, 1, 6]], expected[0][[0, 1, 6]], atol=1e-14 * n)
    np.testing.assert_allclose(errors, expected[1], rtol=2.0**-19 if dtype is complex else 1e-12)


def test_the_rounding_of_a_residual_does_not_grow_with_n(cupy):
    """Equal terms round alike, so one plain sum of these would be wrong by tens of u."""
    n = 512
    a, x = np.repeat(1 + abs(normal(1, n, 1)), n, axis=2), np.full((1, n, 1), 0.1)
    exact = [n * Fraction(entry) * Fraction(0.1) for entry in a[0, :, 0]]
    b = np.array(exact, float).reshape(1, n, 1)
    assert residuals(cupy, a, x, b)[1] <= 3 * U


@dtypes
@pytest.mark.parametrize("transposed", [False, True])
def test_norms_growth_squares_and_sizes(cupy, dtype, transposed):
    a, y = normal(4, 20, 20, dtype=dtype), normal(4, 20, 3, dtype=dtype)
    a[0], a[1, :, 5], a[2, 3, 4], a[3] = wilkinson(20), 0, np.nan, np.triu(a[3]) * 1e-9
    matrices, figures, sizes = whole(cupy, a), cupy.zeros((3, 4)), cupy.zeros((3, 4))
    matrices.factor(figures[0], figures[1], transposed)
    matrices.sum_squares(x := cupy.asarray(y), figures[2])
    matrices.correct(x, cupy.asarray(y), cupy.asarray([0, 1, 2, np.nan]), 1.0, sizes)
    norms, largest, squares = host(figures)
    np.testing.assert_allclose(norms, checks.one_norms(abs(a), transposed), rtol=2.0**-20)
    grown = np.linalg.solve(np.eye(20) - 0.99 * np.tri(20, k=-1), a[0, :, -1])[-1]
    np.testing.assert_allclose(largest[[0, 1, 3]], [abs(grown), np.inf, abs(a[3]).max()], rtol=2.0**-20)
    np.testing.assert_allclose(squares, (abs(y) ** 2).sum(axis=(1, 2)), rtol=1e-13)
    np.testing.assert_array_equal(host(x), y * np.reshape([1, 1, 2, 2], (4, 1, 1)))
    np.testing.assert_allclose(host(sizes).T, abs(host(x)).max(axis=1), rtol=1e-15)
