"""A count of factorizations, and a look at the factors that are alive."""

import weakref

import numpy as np
import pytest

from tcsolve.device.cuda.stacks import BatchedFactors
from tcsolve.direct import host_batch, lapack
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU
from tcsolve.factors.qr import QR
from tcsolve.gradients import tickets
from tcsolve.gradients.factors import KeptSystems


@pytest.fixture
def factorizations(monkeypatch):
    """The names of the dense factorizations that have run, on any route. A batch counts as one."""
    names = []

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            names.append(f"{owner.__name__}.{name}")
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    for owner in (LU, Cholesky, QR, lapack.DenseSystem, BatchedFactors):
        count(owner, "factor")
    count(np.linalg, "inv")
    count(np.linalg, "cholesky")
    count(host_batch, "solve_by_lu")
    return names


@pytest.fixture
def alive(monkeypatch):
    """A function that counts the sets of factors from this test which are still in memory."""
    made, original = weakref.WeakSet(), KeptSystems.__init__

    def register(self, *arguments):
        made.add(self)
        original(self, *arguments)

    monkeypatch.setattr(KeptSystems, "__init__", register)
    monkeypatch.setattr(tickets, "_counted", {})
    return lambda: len(made)
