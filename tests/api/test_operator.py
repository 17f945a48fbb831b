"""A solver as an operator, and its condition number."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
from support import LADDER, assert_contract, geometric, host, normal, relative_error

import tcsolve


@pytest.mark.parametrize("dtype", [float, complex])
def test_shifted_eigenvalues_agree_with_eigh(device, dtype):
    a, shift = geometric(150, 100, dtype=dtype, hermitian=True), 0.3
    solver = tcsolve.factorize(a - shift * np.eye(150), precision="fp16x3", device=device)
    found = scipy.sparse.linalg.eigsh(a, 3, sigma=shift, OPinv=solver.asoperator(), v0=normal(150))[0]
    exact = scipy.linalg.eigvalsh(a)
    assert np.sort(found) == pytest.approx(
        np.sort(exact[np.argsort(abs(exact - shift))[:3]]), rel=1e-12, abs=0
    )


def test_every_product_meets_the_contract(put, precision):
    a, b = normal(40, 40, dtype=complex), normal(40, 3)
    solver = tcsolve.factorize(put(a), precision=precision)
    inverse, side = solver.asoperator(), put(b)
    for x, matrix, given in [
        (inverse @ side, a, b),
        (inverse.H @ side, a.conj().T, b),
        (inverse.T @ side[:, 0], a.T, b[:, 0]),
    ]:
        assert type(x) is type(side) and x.shape == given.shape
        assert_contract(matrix, x, given)
    solver.update(put(2 * a))
    assert_contract(2 * a, inverse @ side, b)


def test_the_operator_of_a_rectangle_is_its_pseudoinverse():
    a = normal(9, 4)
    assert relative_error(tcsolve.factorize(a).asoperator() @ np.eye(9), np.linalg.pinv(a)) < 1e-13


def test_an_operator_raises_as_a_solve_does():
    inverse = tcsolve.factorize(geometric(60, 1e9), precision="fp16", maxiter=5).asoperator()
    with pytest.raises(tcsolve.ConvergenceError):
        inverse @ normal(60)


@pytest.mark.parametrize("shape", [(50, 50), (70, 50)])
@pytest.mark.parametrize("cond", [10, 1e9])
def test_rcond_is_that_of_a_report(put, precision, shape, cond):
    a = geometric(50, cond, m=shape[0])
    rcond = tcsolve.factorize(put(a), precision=precision).rcond()
    report = tcsolve.factorize(put(a), precision=precision).solve_with_report(normal(shape[0]))[1]
    assert type(rcond) is float and rcond == pytest.approx(report.rcond, rel=0.1)
    assert 0.9 <= rcond * np.linalg.cond(host(a), 1 if shape[0] == 50 else 2) <= 4


def test_rcond_of_a_singular_matrix_gives_no_warning(put, dear_factors):
    a = normal(30, 30)
    solver = tcsolve.factorize(put(a), precision=LADDER)
    a[3] *= 1e-30
    solver.update(put(a))
    assert 0 < solver.rcond() < 1e-25
    a[3] = 0
    solver.update(put(a))
    assert solver.rcond() == 0
