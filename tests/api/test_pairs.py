"""`lu_factor`, `lu_solve`, `cho_factor` and `cho_solve`, beside SciPy's."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.linalg
from support import assert_contract, geometric, normal, relative_error

import tcsolve
from tcsolve.direct import single
from tcsolve.driver import ladder

ROUTES = pytest.mark.parametrize("options", [{}, {"precision": ("fp16", "fp64")}], ids=["direct", "solver"])


@pytest.fixture
def factorizations(monkeypatch):
    """A list that grows with each factorization, by LAPACK directly or on the ladder."""
    made = []
    for module, name in (single, "lapack_system"), (ladder, "factor"):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, f=function: made.append(f) or f(*given))
    return made


@pytest.mark.parametrize("name", ["lu_factor", "lu_solve", "cho_factor", "cho_solve"])
def test_the_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (tcsolve, scipy.linalg))
    assert [(p.name, p.default) for p in ours.values() if p.name != "options"] == [
        (p.name, p.default) for p in theirs.values()
    ]


@ROUTES
@pytest.mark.parametrize(("a_type", "b_type"), ["dd", "DD", "dD", "ff", "fd", "ll"])
def test_lu(put, options, a_type, b_type):
    a = (8 * normal(24, 24, dtype=np.result_type(a_type, "f")) + 80 * np.eye(24)).astype(a_type)
    given = put(a.copy())
    ours, theirs = tcsolve.lu_factor(given, overwrite_a=True, **options), scipy.linalg.lu_factor(a)
    given[...] = 0
    for trans, matrix in enumerate((a, a.T, a.conj().T)):
        b = (8 * normal(24, *[2] * (trans % 2), dtype=np.result_type(b_type, "f"))).astype(b_type)
        x, expected = tcsolve.lu_solve(ours, b, trans), scipy.linalg.lu_solve(theirs, b, trans)
        assert (type(x), x.shape, x.dtype) == (type(given), expected.shape, expected.dtype)
        assert_contract(matrix, x, b)


@ROUTES
@pytest.mark.parametrize("lower", [False, True])
def test_cholesky_reads_one_triangle(put, options, lower):
    a, b = geometric(30, 100, dtype=complex, hermitian=True), normal(30, 2)
    junk = np.tri(30, k=-1)
    factors = tcsolve.cho_factor(put(a + (junk.T if lower else junk)), lower, **options)
    assert_contract(a, tcsolve.cho_solve(factors, b), b)
    assert factors.slogdet().logabsdet == pytest.approx(np.linalg.slogdet(a)[1], abs=1e-11)
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        tcsolve.cho_factor(put(a - 0.02 * np.eye(30)), lower, **options)


def test_batches_broadcast(put):
    a, b = normal(3, 1, 8, 8), normal(2, 8, 4)
    x = tcsolve.lu_solve(tcsolve.lu_factor(put(a)), b, trans=1)
    assert x.shape == (3, 2, 8, 4)
    travelled = pickle.loads(pickle.dumps(tcsolve.lu_factor(put(a))))
    assert (tcsolve.lu_solve(travelled, b, trans=1) == x).all()
    assert relative_error(x, np.linalg.solve(a.swapaxes(-1, -2), b)) < 1e-11


FORMS = {
    "general": lambda a: a,
    "column-major": lambda a: a.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "definite": lambda a: a + a.conj().swapaxes(-1, -2),
    "triangular": np.tril,
    "tridiagonal": lambda a: np.triu(np.tril(a, 1), -1) * (1 - 0.99 * np.eye(4, dtype="f")),
    "diagonal": lambda a: -np.triu(np.tril(a)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("a_type", "b_type"), ["dd", "DD", "dD"])
def test_the_factors_of_a_batch_serve_its_transposes(factorizations, put, form, a_type, b_type):
    a, b = FORMS[form](normal(3, 4, 4, dtype=a_type) + 9 * np.eye(4)), normal(3, 4, 2, dtype=b_type)
    factors = tcsolve.lu_factor(put(a))
    for trans, matrices in enumerate((a, a.swapaxes(1, 2), a.conj().swapaxes(1, 2))):
        for system in zip(matrices, tcsolve.lu_solve(factors, b, trans), b, strict=True):
            assert_contract(*system)
    assert len(factorizations) == len(a)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", "dD")
def test_the_factors_serve_the_determinant(factorizations, put, form, dtype):
    a = FORMS[form](normal(4, 4, dtype=dtype) + 9 * np.eye(4)[:: -1 if form == "general" else 1])
    factors = (tcsolve.cho_factor if form == "definite" else tcsolve.lu_factor)(put(a))
    for ours, theirs in zip(factors.slogdet(), np.linalg.slogdet(a), strict=True):
        assert (type(ours), ours) == (type(theirs), pytest.approx(theirs, abs=1e-11))
    assert len(factorizations) == 1
    with pytest.raises(ValueError, match="atol must be"):
        factors.slogdet(-1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_determinant_does_not_rest_on_pivots_that_the_scales_chose(order, transposed):
    a = np.array([[3, 1e13, 1e13], [1, 0.7, 0.1], [1, 0.2, 0.9]])  # the first pivot would swamp two rows
    found = tcsolve.lu_factor(np.array(a.T if transposed else a, order=order)).slogdet()
    # Equilibration, which scales the rows first, leaves the transpose with κ = 3e13. Its error is then κ u.
    assert found == pytest.approx((-1, np.log(1.3e13 - 1.83)), abs=3e-3 if transposed else 1e-12)


def test_single_factors_give_the_determinant_in_fp64():
    a = geometric(20, 1e3).astype("f")
    assert tcsolve.lu_factor(a).slogdet() == pytest.approx(np.linalg.slogdet(a.astype("d")), abs=1e-10)


@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize("b", [np.ones(2), np.ones((2, 3))])
def test_only_solve_lets_a_scalar_divide_any_b(put, batch, b):
    a = put(np.full((*batch, 1, 1), 2.0))
    for factors in tcsolve.lu_factor(a), tcsolve.cho_factor(a), tcsolve.factorize(a.reshape(1, 1)):
        for solve in tcsolve.lu_solve, tcsolve.cho_solve:
            with pytest.raises(ValueError, match="b needs 1 row"):
                solve(factors, b)
    assert (tcsolve.solve(a, b) == 0.5).all()


def test_factors_from_elsewhere_get_advice_that_applies():
    k, b = geometric(5, 10, hermitian=True), np.ones(5)
    for name, factors in ("cho", (np.linalg.cholesky(k), True)), ("lu", scipy.linalg.lu_factor(k)):
        advice = rf"Pass tcsolve\.{name}_factor\(a\) .* use scipy\.linalg\.{name}_solve"
        with pytest.raises(TypeError, match=advice):
            getattr(tcsolve, f"{name}_solve")(factors, b)


@pytest.mark.parametrize("a", [np.eye(3), np.eye(3)[None]])
@pytest.mark.parametrize("take", [tuple, lambda factors: factors[0], np.asarray])
def test_there_are_no_factors_to_unpack(a, take):
    for factor in (tcsolve.lu_factor, tcsolve.cho_factor):
        with pytest.raises(TypeError, match=r"no factors to hand out: .* low precision"):
            take(factor(a))


def test_a_singular_matrix_warns_as_in_scipy_and_is_never_solved():
    with pytest.warns(scipy.linalg.LinAlgWarning, match="singular"):
        factors = tcsolve.lu_factor(np.ones((4, 4)))
    with pytest.raises(tcsolve.SingularMatrixError):
        tcsolve.lu_solve(factors, np.ones(4))
    with pytest.warns(scipy.linalg.LinAlgWarning, match="ill-conditioned"):
        tcsolve.lu_solve(tcsolve.lu_factor(scipy.linalg.hilbert(13)), np.ones(13))


@ROUTES
def test_bad_input(options):
    a, nan = normal(5, 5), np.full(5, np.nan)
    factors = tcsolve.lu_factor(a, check_finite=False, **options)
    for call, message in [
        (lambda: tcsolve.lu_factor(a[1:], **options), "Expected square"),
        (lambda: tcsolve.lu_factor(a * nan, **options), "but a does"),
        (lambda: tcsolve.lu_solve(factors, nan), "but b does"),
        (lambda: tcsolve.lu_solve(factors, np.ones(4)), "needs 5 rows"),
        (lambda: tcsolve.lu_solve(factors, np.ones(5), trans=3), "trans must be 0, 1 or 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(scipy.linalg.LinAlgWarning, match="NaN"):
        assert np.isnan(tcsolve.lu_solve(factors, nan, check_finite=False)).all()


@ROUTES
def test_they_travel_in_pickles_and_take_solvers(options):
    a, b = normal(20, 20), normal(20)
    factors = tcsolve.lu_factor(a, **options)
    assert np.array_equal(
        tcsolve.lu_solve(pickle.loads(pickle.dumps(factors)), b), tcsolve.lu_solve(factors, b)
    )
    assert_contract(a.T, tcsolve.lu_solve(tcsolve.factorize(a, **options), b, 1), b)
    assert tcsolve.lu_solve(tcsolve.lu_factor(np.empty((0, 0)), **options), np.empty(0)).shape == (0,)
