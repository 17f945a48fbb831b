"""One suite for every device: a test that takes `put` runs on the CPU, and on a GPU if there is one."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from support import LADDER

from tcsolve.device import CPU, named
from tcsolve.device.profile import for_host

with contextlib.suppress(ImportError):  # the tests that need it skip
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def limit(cupy):
    """Give CuPy's pool so many more bytes and no more."""
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    yield lambda size: pool.set_limit(pool.total_bytes() + int(size))
    pool.set_limit(0)


@pytest.fixture
def xp(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def put(xp):
    """Move an array to the device under test."""
    return xp.asarray


@pytest.fixture
def tune(monkeypatch, device):
    """Change settings of the device under test, as a profile would."""
    target = named(device)
    return lambda **settings: monkeypatch.setattr(target, "profile", replace(target.profile, **settings))


@pytest.fixture
def two_cores(monkeypatch):
    """Have "auto" choose as on a host with two cores, whatever this one has."""
    monkeypatch.setattr(CPU, "profile", for_host(2))


@pytest.fixture(params=["auto", LADDER], ids=["auto", "ladder"])
def precision(request):
    return request.param


@pytest.fixture
def kept_ladder(monkeypatch):
    """Have a small matrix's solver keep a ladder, as a large one's does."""
    monkeypatch.setattr("tcsolve.driver.routes._LARGEST_KEPT", 0)


@pytest.fixture(params=["small", "kept-ladder"])
def either_solver(request):
    if request.param == "kept-ladder":
        request.getfixturevalue("kept_ladder")


@pytest.fixture
def dear_factors(tune, kept_ladder):
    """Have the model price a small factorization at hundreds of applications, as it does a large one."""
    tune(column=1e4, own_column=1e4)
