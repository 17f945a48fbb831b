"""Each benchmark runs at a tiny size, and its JSON and accuracy figures hold."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from processes import mpiexec

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
SCALAPACK = os.environ.get("TCSOLVE_TEST_SCALAPACK")
USUAL_CALLS = "scipy.linalg.solve", "numpy.linalg.solve", "lu_factor, lu_solve"
Run = Callable[..., dict[str, Any]]


@pytest.fixture
def run(tmp_path: Path) -> Run:
    def run(command: str, ranks: int = 0, status: int = 0) -> dict[str, Any]:
        (script, *options), path = command.split(), tmp_path / "results.json"
        repeats = [] if script in ("overhead.py", "traffic.py", "large.py") else ["--repeats", "1"]
        words = [sys.executable, BENCHMARKS / script, *repeats, "--json", path, *options]
        done = subprocess.run(
            [*(mpiexec(ranks, 240) if ranks else []), *words],
            capture_output=True,
            text=True,
            timeout=300,
            cwd=tmp_path,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        data = json.loads(path.read_text(), parse_constant=pytest.fail) if path.exists() else {}
        assert status or data["format_version"] == 1
        return data | {"printed": done.stdout + done.stderr}

    return run


def by_solver(data: dict[str, Any], problem: str, matrix: str) -> dict[str, Any]:
    return {r["solver"]: r for r in data["results"] if (r["problem"], r["matrix"]) == (problem, matrix)}


def test_run_on_the_cpu(run: Run) -> None:
    data = run("run.py --device cpu --sizes 120")
    assert not data["failures"]
    assert {row["problem"] for row in data["results"]} == {"solve", "pos", "lstsq"}
    for row in data["results"]:
        assert row["seconds"] > 0
        assert (
            row["backward_error"] is None if row["solver"] == "sgetrf" else 0 < row["backward_error"] < 1e-12
        )
        assert bool(row["phases"]) == row["solver"].startswith("tcsolve")
    rows = by_solver(data, "solve", "gaussian")
    assert rows["scipy.linalg.solve"]["speedup"] == 1
    assert rows["tcsolve"]["speedup"] == rows["scipy.linalg.solve"]["seconds"] / rows["tcsolve"]["seconds"]
    usual = min(rows[name]["seconds"] for name in USUAL_CALLS)
    assert rows[rows["tcsolve"]["fastest_usual"]]["seconds"] == usual
    assert rows["tcsolve"]["speedup_over_usual"] == usual / rows["tcsolve"]["seconds"]
    assert "cho_factor, cho_solve" in by_solver(data, "pos", "definite")
    assert rows["dsgesv"]["iterations"] > 0 and rows["dsgesv"]["fallback"] is False
    assert by_solver(data, "lstsq", "gaussian")["dgels"]["m"] == 240


def test_run_records_a_spent_budget(run: Run) -> None:
    data = run("run.py --device cpu --sizes 50 --budget 0", status=1)
    assert not data["results"]
    assert {row["error"] for row in data["failures"]} == {"the time budget ran out"}
    assert [row["matrix"] for row in data["failures"]][4:7] == ["definite", "helmholtz", "clustered-1e8"]


def test_a_bad_option_gets_a_message(run: Run) -> None:
    assert "must be auto, cpu, cuda or cuda:N" in run("run.py --device tpu", status=2)["printed"]


@pytest.mark.gpu
def test_run_on_a_gpu(run: Run) -> None:
    data = run("run.py --device cuda --sizes 32 --matrices gaussian helmholtz eigenvalues --problems solve")
    assert not data["failures"]
    assert all(row["backward_error"] < 1e-12 for row in data["results"])
    assert {"ZKgesv", "IRSXgesv fp16 gmres"} <= by_solver(data, "solve", "helmholtz").keys()
    rows = by_solver(data, "solve", "gaussian")
    assert {"tcsolve fp16", "tcsolve fp16x3", "cupy.linalg.solve", "DHgesv", "DSgesv"} <= rows.keys()
    assert {"IRSXgesv fp16 gmres", "IRSXgesv tf32 gmres", "IRSXgesv fp16 nested"} <= rows.keys()
    assert rows["tcsolve fp16"]["precision"] == "fp16"
    assert any(line["ratio"] for line in data["targets"])


@pytest.mark.gpu
def test_run_skips_an_order_that_does_not_fit(run: Run) -> None:
    assert "would not fit" in run("run.py --device cuda --sizes 1000000", status=77)["printed"]


def test_upload(run: Run, device: str) -> None:
    rows = run(f"upload.py --device {device} --size 300")["results"]
    whole = [] if device == "cpu" else ["copy from pinned memory", "cupy.asarray", "tcsolve's upload"]
    assert [row["copy"] for row in rows] == ["plain copy on one thread", "tcsolve's host part", *whole]
    assert all(row["gb_per_second"] == pytest.approx(8e-9 * 300**2 / row["seconds"]) for row in rows)
    assert rows[1]["speedup"] == rows[0]["seconds"] / rows[1]["seconds"]


def test_demo_takes_the_mixed_precision_route(run: Run) -> None:
    data = run("demo.py --device cpu --size 150")
    assert data["report"]["precision"] == "fp32" and data["report"]["converged"]
    assert all(row["backward_error"] < 1e-13 for row in data["results"])
    speedups = {row["solver"]: row["speedup"] for row in data["results"]}
    assert max(speedups[name] for name in USUAL_CALLS) == 1


def test_growth_fits_exponents(run: Run) -> None:
    data = run("growth.py --sizes 300 600")
    assert all(row["backward_error"] < 1e-14 for row in data["results"])
    assert data["exponents"][0]["time"] is not None
    if data["results"][1]["peak_bytes"] is not None:
        assert data["results"][1]["bytes_per_entry"] > 3


@pytest.mark.ranks
def test_distributed_scaling(run: Run) -> None:
    data = run("distributed.py --device cpu --size 100 --precision fp32 --scalapack none", ranks=2)
    runs = [(row["scaling"], row["ranks"], row["n"]) for row in data["results"]]
    assert runs == [("strong", 1, 100), ("strong", 2, 100), ("weak", 1, 71), ("weak", 2, 100)]
    assert all(0 < row["backward_error"] < 2e-15 for row in data["results"])
    assert data["results"][1]["factor_phases"].keys() == {"panel", "update", "communication"}
    assert sum(data["results"][1]["share_bytes"]) == 8 * 100**2


@pytest.mark.skipif(SCALAPACK is None, reason="needs the path of ScaLAPACK in TCSOLVE_TEST_SCALAPACK")
@pytest.mark.ranks
def test_distributed_beside_scalapack(run: Run) -> None:
    options = f"--size 90 --ranks 2 --scaling strong --scalapack-blocks 16 128 --scalapack {SCALAPACK}"
    peer = run(f"distributed.py --device cpu {options}", ranks=2)["results"][1]
    assert peer["solver"] == "pdgesv" and peer["backward_error"] < 1e-14
    assert len(peer["search"]) == 4


@pytest.mark.ranks
def test_the_model_of_traffic_reproduces_the_counts(run: Run) -> None:
    data = run("traffic.py --size 768 --block 16", ranks=6)
    rows = {row["grid"]: row for row in data["results"]}
    assert rows.keys() == {"1x4", "2x2", "4x1", "2x3"}
    for row in rows.values():
        assert row["modelled_over_n2"] == pytest.approx(row["received_over_n2"], rel=0.15)
        assert row["modelled_messages"] == pytest.approx(row["messages"], rel=0.1)
        assert row["votes_in_solve"] < 10  # however many blocks there are
    assert rows["2x2"]["received_over_n2"] < rows["1x4"]["received_over_n2"]
    assert [row["gpus"] for row in data["model"][::2]] == [8, 16, 128, 1120]
    assert max(row["ratio"] for row in data["layouts"]) < 1.1
    assert "MODEL" in data["printed"]


@pytest.mark.ranks
def test_hpl_mxp(run: Run) -> None:
    (row,) = run("hpl_mxp.py --device cpu --size 100 --grid 2 1 --precision fp16", ranks=2)["results"]
    assert row["passed"] and 0 < row["scaled_residual"] < 16
    assert row["gflops"] == pytest.approx((2 / 3 * 100**3 + 1.5 * 100**2) / row["seconds"] / 1e9)


@pytest.mark.parametrize(
    ("script", "difference"), [("integrator", 1e-9), ("frequency_sweep", 1e-12), ("gaussian_process", 1e-9)]
)
def test_every_version_of_a_program_gets_scipys_result(run: Run, script: str, difference: float) -> None:
    first, *others = run(f"{script}.py --size 40")["results"]
    assert "SciPy" in first["solver"] and len(others) >= 2
    assert all(row["difference"] < difference and row["speedup"] > 0 for row in others)


def test_reuse(run: Run) -> None:
    rows = run("reuse.py --size 30")["results"]
    assert all(row["backward_error"] < 1e-14 for row in rows)
    assert {row["peer"] in USUAL_CALLS for row in rows if row["case"].startswith("update")} == {True}


def test_overhead(run: Run) -> None:
    rows = run("overhead.py --seconds 0 --only general?3 upper*?3,?named lstsq?100???3,?deficient")["results"]
    assert len(rows) == 3
    assert all(row["over_fastest"] >= row["over_scipy"] > 0 for row in rows)


@pytest.mark.parametrize("matrix", ["scattering", "potential"])
def test_large(run: Run, matrix: str) -> None:
    (row,) = run(f"large.py --device cpu --size 300 --precision fp32 --matrix {matrix}")["results"]
    assert row["backward_error"] < 2e-15 and 3 < row["evaluations"] < 9
