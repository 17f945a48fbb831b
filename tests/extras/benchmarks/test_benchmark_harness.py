"""The measures that the benchmarks rest on tell a bad answer from a good one."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tcsolve import gallery
from tcsolve.cli.tune import timing

Harness = Callable[[str], Any]


@pytest.fixture
def harness(monkeypatch: pytest.MonkeyPatch) -> Harness:
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return lambda name: importlib.import_module(f"harness.{name}")


@pytest.mark.parametrize("shape", [(40, 40), (80, 20)])
def test_backward_error_sees_a_perturbation(harness: Harness, shape: tuple[int, int]) -> None:
    rng, error = np.random.default_rng(0), harness("residuals").backward_error
    a, b = rng.standard_normal(shape), rng.standard_normal(shape[0])
    x = np.linalg.lstsq(a, b)[0]
    assert error(a, b, x) < 1e-14
    assert 1e-10 < error(a, b, x * (1 + 1e-8 * rng.standard_normal(len(x)))) < 1e-7
    assert np.isnan(error(a, b, x * np.nan))


def test_a_failing_contender_drops_out_alone() -> None:
    contenders = {"bad": timing.plain(divmod, 1, 0), "good": timing.plain(abs, -1)}
    timings = timing.race(contenders, 3, lambda: None, tolerant=True)
    assert timings["bad"].failure.startswith("ZeroDivisionError")
    assert (len(timings["good"].samples), timings["good"].result) == (3, 1)


def test_a_peer_that_falls_back_leaves_the_matrix_alone(harness: Harness) -> None:
    a, b = np.asfortranarray(gallery.spectrum(60, "geometric", 1e12)), np.ones(60)
    x, count = harness("cpu_peers").peers("solve", a, b)["dsgesv"]()()
    assert count < 0
    assert harness("residuals").backward_error(a, b, x) < 1e-13


def test_targets_use_the_fastest_peer_that_answered(harness: Harness) -> None:
    targets = harness("targets")
    solvers = {"tcsolve": (1, 0), "cupy.linalg.solve": (2.9, 0), "DHgesv": (0.1, np.nan), "DSgesv": (1.2, 0)}
    common = {"problem": "solve", "n": targets.ORDER, "speedup": 2.5}
    rows = [
        common | {"matrix": matrix, "solver": solver, "seconds": seconds, "backward_error": error}
        for matrix in targets.MATRICES
        for solver, (seconds, error) in solvers.items()
    ]
    definite = common | {"problem": "pos", "matrix": "definite", "backward_error": 0, "speedup": 3}
    rows += [definite | {"solver": "tcsolve", "seconds": 1}, definite | {"solver": "potrf", "seconds": 3.4}]
    lines = targets.targets(rows, "NVIDIA H100 80GB HBM3")
    assert [line["ratio"] for line in lines] == pytest.approx([2.9] * 4 + [3.4] + [1.2] * 6 + [2.5])
    assert [line["met"] for line in lines] == [False] * 3 + [True] * 7 + [False, True]
    assert [line["met"] for line in targets.targets(rows, "NVIDIA A100-SXM4-80GB")[:5]] == [False] * 5
    assert [line["met"] for line in targets.targets(rows, "NVIDIA L40")[:5]] == [None] * 5
