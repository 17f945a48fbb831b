"""The direct route of least squares."""

import numpy as np
import pytest
import scipy.linalg
from support import normal, relative_error

import tcsolve
from tcsolve.direct import lstsq as fit


def small_problems():
    t, indicator = np.linspace(0, 1, 50), np.arange(50) == 7
    yield "skinny", normal(100_000, 3), normal(100_000, 3, seed=1)
    yield "complex", normal(60, 9, dtype=complex), normal(60, 3, dtype=complex)
    yield "wide", normal(9, 60, dtype=complex), normal(9, 2)
    yield "square", normal(20, 20), normal(20)
    yield "consistent", (a := normal(30, 4).round()), a @ np.arange(1.0, 5)
    yield "polynomial", np.vander(t, 10), np.sin(5 * t)
    yield "a variable for one row", np.c_[t**0, t, indicator], normal(50)


@pytest.mark.parametrize(("a", "b"), [pytest.param(a, b, id=name) for name, a, b in small_problems()])
def test_small_problems_stay_off_the_ladder(monkeypatch, a, b):
    exact = tcsolve.lstsq(a, b, residual="extended")[0]
    monkeypatch.setattr("tcsolve.driver.routes.Ladder.solve", None)
    x, report = tcsolve.lstsq_with_report(a, b)
    assert np.array_equal(x, tcsolve.lstsq(a, b)[0])
    assert report.converged
    assert relative_error(x, exact) <= report.forward_error + 2.3e-16 < 1e-12 / report.rcond
    assert report.rcond * np.linalg.cond(a) == pytest.approx(1, rel=1e-6)


def test_the_direct_route_checks_its_answer(monkeypatch):
    a, b, right = normal(40, 5), normal(40), fit._factor

    def wrong(t):
        triangle = right(t)
        triangle.r = triangle.r * 1.1
        return triangle

    monkeypatch.setattr(fit, "_factor", wrong)
    assert relative_error(tcsolve.lstsq(a, b)[0], scipy.linalg.lstsq(a, b)[0]) < 1e-14
