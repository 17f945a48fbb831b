"""Our kernels for leaves and inverses against their definitions, and whole solves against cuSOLVER's."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from support import assert_contract, collection, geometric, host, normal, read_matrix

import tcsolve
from tcsolve.device import CPU, PackedB, gpu
from tcsolve.device.cuda import leaf
from tcsolve.precision import PRECISIONS

pytestmark = pytest.mark.gpu
singles = pytest.mark.parametrize("dtype", "fF")
U32 = 2.0**-24


# ---- The tournament


def framed(cupy, a, left=8):
    """Return `a` as a view inside a larger array of NaN, and that array."""
    frame = np.full((len(a) + 2, -(-a.shape[1] // 8) * 8 + 16), np.nan, a.dtype)
    frame[1:-1, left : left + a.shape[1]] = a
    frame = cupy.asarray(frame)
    return frame[1:-1, left : left + a.shape[1]], frame


def factored(cupy, a, left=8):
    """Check P A = L U entry by entry, and that nothing else was written. Return L and the pivots."""
    (m, n), (view, frame) = a.shape, framed(cupy, a, left)
    pivots = host(gpu().getrf(view, own=True))
    assert len(pivots) == n
    assert ((np.arange(len(pivots)) <= pivots) & (pivots < m)).all()
    swapped = a.astype("D")
    for i, j in enumerate(pivots):
        swapped[[i, j]] = swapped[[j, i]]
    both = host(view).astype("D")
    lower, upper = np.tril(both, -1) + np.eye(m, n), np.triu(both[:n])
    assert (abs(swapped - lower @ upper) <= (n + 8) * U32 * (abs(lower) @ abs(upper))).all()
    assert np.isnan(host(frame)).sum() == frame.size - a.size
    return lower, pivots


@singles
@pytest.mark.parametrize(("m", "n"), [(1, 1), (5, 5), (33, 33), (70, 45), (1025, 37), (2100, 16)])
@pytest.mark.parametrize("left", [8, 3], ids=["aligned", "unaligned"])
def test_a_tournament_factors_with_small_multipliers(cupy, dtype, m, n, left):
    assert abs(factored(cupy, normal(m, n, dtype=dtype), left=left)[0]).max() < 4


def test_three_rounds(cupy):
    a = normal(32_800, 9, dtype="f")
    a[-1, 0], a[17, 1] = 100, 1000  # one of them in a last group of 32 rows
    assert factored(cupy, a)[1][:2].tolist() == [32_799, 17]


def test_a_leaf_wider_than_a_block_of_threads(cupy):
    factored(cupy, normal(1030, 1030, dtype="f"))


def test_one_group_is_partial_pivoting_and_ties_keep_the_diagonal(cupy):
    a = (normal(60, 40) / 100 + np.eye(60, 40)[np.random.default_rng(0).permutation(60)]).astype("f")
    assert factored(cupy, a)[1].tolist() == CPU.getrf(a.copy()).tolist()
    ones = np.tril(np.ones((1100, 8), "f"))
    assert factored(cupy, ones)[1].tolist() == list(range(8))


@singles
def test_rows_that_the_diagonal_outweighs_sit_out_but_one_large_entry_does_not(cupy, dtype):
    a = normal(3100, 12, dtype=dtype) + 40 * np.eye(3100, 12, dtype=dtype)
    assert factored(cupy, a)[1].tolist() == list(range(12))
    a[2500, 7] = 100
    assert factored(cupy, a)[1].tolist() == [*range(7), 2500, *range(8, 12)]


def test_a_large_diagonal_that_elimination_cancels_outweighs_nothing(cupy):
    a = normal(2100, 4, dtype="f")
    a[:4] = 100 + np.eye(4) / 100
    lower, pivots = factored(cupy, a)
    assert abs(lower).max() < 4 and (pivots[1:] >= 4).all()


@singles
def test_groups_that_are_zero_or_of_low_rank_lose_no_pivot(cupy, dtype):
    a = np.zeros((3100, 40), dtype)
    a[:1024] = np.outer(normal(1024), normal(40))
    a[np.random.default_rng(1).choice(np.arange(2048, 3100), 40, replace=False), np.arange(40)] = 1
    assert abs(factored(cupy, a)[0]).max() < 4


@singles
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_range_of_fp32(cupy, dtype, scale):
    factored(cupy, (normal(50, 20, dtype="D" if dtype == "F" else "d") * scale).astype(dtype))


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_bad_column_shows_on_the_diagonal_and_pivots_stay_inside(cupy, value):
    a = normal(1100, 40, dtype="f")
    a[:, 5] = value
    view, _ = framed(cupy, a)
    pivots, diagonal = host(gpu().getrf(view, own=True)), host(view).diagonal()
    assert ((np.arange(40) <= pivots) & (pivots < 1100)).all()
    assert (np.isfinite(diagonal) & (diagonal != 0)).tolist()[:6] == [True] * 5 + [False]


# ---- The window


def in_a_window(cupy, a, kind, first=3):
    """Factor the leaf that `a` begins with, and check that nothing else was written."""
    (m, n), pivots = a.shape, cupy.full(first + a.shape[1], -1, "i")
    whole = np.full((first + m, first + n + 2), np.nan, a.dtype, order="F" if np.isfortran(a) else "C")
    whole[first:, first:-2] = a
    there = cupy.asarray(whole)
    leaf.factor_window(there, kind, slice(first, first + n), pivots)
    assert np.isnan(host(there)).sum() == np.isnan(whole).sum()
    return host(there)[first:, first:-2], host(pivots)[first:] - first


@pytest.mark.parametrize(
    ("dtype", "m", "n"), [("f", 1, 1), ("f", 45, 45), ("f", 300, 128), ("F", 70, 33), ("F", 256, 64)]
)
def test_a_window_is_partial_pivoting_among_256_rows(cupy, dtype, m, n):
    a = normal(m, n, dtype=dtype)
    a[256:] *= 100
    found, pivots = in_a_window(cupy, a, "PIVOTED")
    assert ((np.arange(n) <= pivots) & (pivots < 256)).all()
    for i, j in enumerate(pivots):
        a[[i, j]], found[[i, j]] = a[[j, i]], found[[j, i]]
    assert np.array_equal(found[n:], a[n:])
    lower, upper = np.tril(found[:n].astype("D"), -1) + np.eye(n), np.triu(found[:n].astype("D"))
    assert (abs(a[:n] - lower @ upper) <= (n + 8) * U32 * (abs(lower) @ abs(upper))).all()
    assert abs(a[:256] @ np.linalg.inv(upper)).max() < (
        1.42 if dtype == "F" else 1.001
    )  # |re| + |im| decides


@pytest.mark.parametrize(("dtype", "n"), [("f", 128), ("f", 17), ("F", 64)])
def test_a_leaf_without_a_search(cupy, dtype, n):
    a = normal(n + 5, n, dtype=dtype) + 30 * np.eye(n + 5, n, dtype=dtype)
    found = in_a_window(cupy, a, "UNPIVOTED")[0].astype("D")
    lower, upper = np.tril(found[:n], -1) + np.eye(n), np.triu(found[:n])
    assert (abs(a[:n] - lower @ upper) <= (n + 8) * U32 * (abs(lower) @ abs(upper))).all()
    assert np.array_equal(found[n:], a[n:])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "n"), [("f", 128), ("f", 37), ("F", 64), ("F", 2)])
def test_a_cholesky_leaf_keeps_to_its_triangle(cupy, dtype, n, order):
    a = geometric(n, 1e4, dtype=dtype, hermitian=True).astype(dtype)
    given = np.where(np.tri(n, dtype=bool), a + (9j * np.eye(n) if dtype == "F" else 0), np.nan)
    lower = np.tril(in_a_window(cupy, np.asarray(given, dtype, order), "CHOLESKY")[0]).astype("D")
    assert (abs(a - lower @ lower.conj().T) <= (n + 8) * U32 * (abs(lower) @ abs(lower.T))).all()
    assert not lower.diagonal().imag.any()


@pytest.mark.parametrize("pivot", [0, -1])
def test_a_pivot_that_is_not_positive_is_the_first_nan_on_the_diagonal(cupy, pivot):
    there = cupy.asarray(np.diag([4, 9, pivot, 1]).astype("f"))
    leaf.factor_window(there, "CHOLESKY", slice(0, 4))
    np.testing.assert_allclose(host(there).diagonal()[:3], [2, 3, np.nan], rtol=1e-6)


# ---- The division


def triangle(n, dtype):
    return np.triu(normal(n, n, dtype=dtype)) / 4 + 2 * np.eye(n, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "m", "n"), [("f", 70, 128), ("f", 1, 1), ("f", 129, 45), ("F", 70, 64), ("F", 9, 17)]
)
@pytest.mark.parametrize(
    ("unit", "conjugate", "by_rows"), [(False, False, True), (False, True, True), (True, False, False)]
)
@pytest.mark.parametrize("bits", [0, 8, 11])
def test_an_entry_that_is_rounded_as_it_is_made_leaves_one_rounding_error(
    cupy, dtype, m, n, unit, conjugate, by_rows, bits
):
    t, a = triangle(n, dtype), normal(m, n, dtype=dtype)
    stored = np.where(np.tri(n, k=unit - 1, dtype=bool), np.nan, t).astype(dtype)
    t = t - unit * np.diag(t.diagonal() - 1)
    t = t.conj() if conjugate else t
    view, frame = framed(cupy, a if by_rows else a.T)
    view = view if by_rows else view.T
    gpu().divide_rows(
        view, cupy.asarray(stored, order="CF"[unit or conjugate]), unit, conjugate, bits, own=True
    )
    emulated = a.copy()
    CPU.divide_rows(emulated, stored, unit, conjugate, bits)
    for x in host(view), emulated:
        wide, last_place = x.astype("D"), 2.0**-bits if bits else 0
        bound = 1.5 * last_place * abs(wide * t.diagonal()) + (n + 8) * U32 * (abs(wide) @ abs(t))
        assert (abs(wide @ t - a) <= bound).all()
        assert not bits or not (np.ascontiguousarray(x).view("u4") % 2 ** (24 - bits)).any()
    assert np.isnan(host(frame)).sum() == frame.size - a.size


@pytest.mark.parametrize(("conjugate", "pivot"), [(False, 1e-5), (True, 1e-2)])
def test_a_small_pivot_magnifies_no_rounding_error(cupy, conjugate, pivot):
    t, exact = triangle(20, "f"), normal(30, 20)
    t[9, 9] = pivot
    for device in gpu(), CPU:
        x = device.to_device((exact @ t).astype("f"))
        device.divide_rows(x, device.to_device(t), False, conjugate, 11)
        assert abs(host(x) - exact).max() < 1e-6 / pivot + 2.0**-11 * abs(exact).max()
        assert not (host(x).view("u4") % 2**13).any()


@pytest.mark.parametrize(("entry", "pivot", "expected"), [(-70, 2, 35), (np.nan, 2, np.nan), (1, 0, np.nan)])
def test_the_peak_shows_a_large_multiplier_nan_and_a_zero_pivot(cupy, entry, pivot, expected):
    x, peak = cupy.ones((200, 3), "f"), cupy.zeros(1, "f")
    x[150, 1] = entry
    t = cupy.asarray(np.diag([1, pivot, 1]), "f")
    leaf.Division(leaf.Side(x, t, peak=peak)).divide(slice(0, 3))
    np.testing.assert_equal(host(peak), [expected])
    assert pivot or not x[:, 1].any()


@singles
@pytest.mark.parametrize("name", ["fp16", "fp16x3", "bf16", "tf32"])
def test_the_division_writes_the_operands_that_packing_would(cupy, dtype, name):
    device, precision = gpu(), PRECISIONS[name]
    x, t = cupy.asarray(normal(70, 48, dtype=dtype)), cupy.asarray(triangle(48, dtype))
    left, right = device.blank_a(70, 48, x.dtype, precision), device.blank_b(48, 70, x.dtype, precision).data
    by_leaves = cupy.empty_like(left)
    scale, parts = precision.left_scale, max(1, precision.parts)
    targets = [
        leaf.Target(left, precision, scale, False, 48),
        leaf.Target(by_leaves, precision, scale, False, 24, by_leaves=True),
        leaf.Target(right.T, precision, scale, True, 48, conjugate=True),
    ]
    division = leaf.Division(leaf.Side(x, t, bits=precision.bits, targets=targets))
    for span in slice(0, 24), slice(24, 48):
        division.divide(span)
        np.testing.assert_array_equal(
            host(by_leaves)[:, parts * span.start : parts * span.stop],
            CPU.pack_a(host(x)[:, span], precision),
        )
    np.testing.assert_array_equal(host(left), CPU.pack_a(host(x), precision))
    c = cupy.zeros((70, 70), dtype)
    device.update(c, left, PackedB(right, cupy.asarray([-1 / scale**2, 1], "f")), precision)
    wide = host(x).astype("D")  # the products are exact, and only their sums are not
    assert abs(host(c) + wide @ wide.conj().T).max() < 200 * U32 * (abs(wide) ** 2).sum(axis=1).max()


# ---- Inverses, and whole solves


@singles
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("lower", "unit"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize(("n", "block"), [(1, 1), (150, 64), (77, 77)])
def test_invert(cupy, dtype, order, lower, unit, n, block):
    t = normal(n, n, dtype=dtype) / 8 + 2 * np.eye(n, dtype=dtype)
    is_read = np.tri(n, k=-unit, dtype=bool) if lower else np.tri(n, k=-unit, dtype=bool).T
    there = cupy.asarray(np.where(is_read, t, np.nan).astype(dtype), order=order)
    stack = host(gpu().invert(there, block, lower, unit))
    expected = CPU.invert(t.astype("D"), block, lower, unit)
    for start in range(0, n, block):
        part = slice(start, start + block), slice(min(block, n - start))
        np.testing.assert_allclose(stack[part], expected[part], atol=1e-5)
    first = scipy.linalg.solve_triangular(t[:block, :block], np.eye(block), lower=lower, unit_diagonal=unit)
    np.testing.assert_allclose(expected[:block], first, atol=1e-5)


@pytest.mark.parametrize(("dtype", "n", "tol"), [("D", 40, 1e-13), ("f", 1025, 1e-4)])
def test_the_library_inverts_what_the_kernel_cannot(cupy, dtype, n, tol):
    t = normal(n, n, dtype=dtype) / n
    inverse = host(gpu().invert(cupy.asarray(t), n, lower=True, unit=True))
    np.testing.assert_allclose((np.tril(t, -1) + np.eye(n)) @ inverse, np.eye(n), atol=tol)


def orthogonal(n):
    return np.sin(np.outer(np.arange(1, n + 1), np.arange(1, n + 1)) * np.pi / (n + 1))


def permuted(n):
    return (normal(n, n) / n + np.eye(n))[np.random.default_rng(n).permutation(n)]


def banded(n):
    return np.triu(np.tril(normal(n, n), 40), -40)


def saddle_point(n):
    k = n // 3
    coupling = normal(k, n - k)
    return np.block([[np.zeros((k, k)), coupling], [coupling.T, geometric(n - k, 10, hermitian=True)]])


def applications(cupy, monkeypatch, a):
    """Return how many our leaf needs, and how many partial pivoting does. A climb counts as inf."""
    b, counts = normal(len(a)), {}
    # The report's estimates would only take time.
    monkeypatch.setattr("tcsolve.refinement.diagnostics.Diagnostics.solve_roughly", lambda *_: _[-1])
    for own in (False, True):
        monkeypatch.setattr(gpu(), "profile", replace(gpu().profile, own_leaf=own))
        options = {"precision": ("fp16x3", "fp64"), "assume_a": "gen", "leaf": 256}
        x, report = tcsolve.solve_with_report(cupy.asarray(a), b, **options)
        assert_contract(a, x, b)
        counts[own] = report.iterations if report.precision == "fp16x3" else np.inf
    return counts[True], counts[False]


@pytest.mark.parametrize("build", [orthogonal, permuted, banded, saddle_point])
@pytest.mark.parametrize("n", [1091, pytest.param(2083, marks=pytest.mark.slow)])
def test_our_leaf_needs_at_most_one_more_iteration_than_partial_pivoting(cupy, monkeypatch, build, n):
    ours, partial = applications(cupy, monkeypatch, build(n))
    assert ours <= partial + 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("name", [row["name"] for row in collection("nonsingular")])
def test_and_so_on_the_public_matrices(cupy, monkeypatch, name):
    ours, partial = applications(cupy, monkeypatch, read_matrix(name))
    if name == "bcsstk13" and ours - partial == 2:
        pytest.xfail("a known miss: two more applications, as docs/performance.md says")
    assert ours <= partial + 1
