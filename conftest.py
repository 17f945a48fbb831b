"""The environment of every test and doctest, and of the processes that they start."""

import os
import tempfile
from importlib.util import find_spec

import pytest

from tcsolve.device import gpu_count

collect_ignore = [] if find_spec("pandas") else ["src/tcsolve/studies/sweep.py"]  # its example needs pandas

# These take a minute or so. They start first, so that no worker is left to finish one while the others idle.
_LONGEST = [
    "test_a_rehearsal_on_the_simulator",
    "test_gpu_ranks",
    "test_a_solve_of_order_4096",
    "test_public_matrices_on_four_ranks",
    "test_notebook_runs",
    "test_cpu_ranks",
]


def pytest_configure(config):
    folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    patch.setenv("TCSOLVE_PROFILE", f"{folder.name}/absent.json")  # never the user's
    for path in config.getini("pythonpath")[::-1]:  # a process that a test starts imports what the test can
        patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
    patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes three quarters of the card


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {name: place for place, name in enumerate(_LONGEST)}
        items.sort(key=lambda item: places.get(item.name.partition("[")[0], len(places)))


@pytest.fixture(autouse=True)
def ranks_keep_to_their_workers_cores(request):
    """Ranks poll while they wait. Confined, they yield to each other, and spin on no other worker's core."""
    worker = getattr(request.config, "workerinput", None)
    if not (worker and request.node.get_closest_marker("ranks") and hasattr(os, "sched_setaffinity")):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    shares = min(worker["workercount"], len(cores))
    os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) % shares :: shares])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(autouse=True)
def gpu_only_where_marked(request, monkeypatch):
    """A test that is marked `gpu` needs one. Any other runs as on a machine that has none."""
    present = gpu_count()  # CUDA reads the environment once, so it has to start before that changes
    if request.node.get_closest_marker("gpu"):
        if not present:
            pytest.skip("no CUDA device")
    elif present:
        monkeypatch.setattr("tcsolve.driver.placement.gpu_count", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
