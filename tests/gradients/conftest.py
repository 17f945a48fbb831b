"""A count of factorizations, and a look at the factors that are alive."""

import weakref

import numpy as np
import pytest

from tcsolve.api.gradients import tickets
from tcsolve.api.gradients.factors import Factors
from tcsolve.device.cuda.stacks import Factored
from tcsolve.direct import lapack, stacks
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU
from tcsolve.factors.qr import QR


@pytest.fixture
def factorizations(monkeypatch):
    """The names of the dense factorizations that have run, on any route. A stack counts as one."""
    names = []

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            names.append(f"{owner.__name__}.{name}")
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    for owner in (LU, Cholesky, QR, lapack.Dense, Factored):
        count(owner, "factor")
    count(np.linalg, "inv")
    count(np.linalg, "cholesky")
    count(stacks, "solve_by_lu")
    return names


@pytest.fixture
def alive(monkeypatch):
    """A function that counts the sets of factors from this test which are still in memory."""
    made, original = weakref.WeakSet(), Factors.__init__

    def register(self, *arguments):
        made.add(self)
        original(self, *arguments)

    monkeypatch.setattr(Factors, "__init__", register)
    monkeypatch.setattr(tickets, "_counted", {})
    return lambda: len(made)
