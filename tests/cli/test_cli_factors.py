"""Saved factors in the command, and jobs that share a matrix."""

import numpy as np
import pytest

import tcsolve


def has_factored(record):
    return any("factor" in attempt["seconds"] for attempt in record["report"]["attempts"])


@pytest.mark.parametrize("shape", [(30, 30), (30, 12)])
def test_saved_factors_stand_for_the_matrix(shell, shape):
    job = shell.system(shape=shape)
    shell.run("solve", "a.npy", "b.npy", "-o", "first.npy", "--precision", "fp16", "--save-factors", "a.tcs")
    shell.run("solve", "a.tcs", "b.npy", "-o", "x.npy", "--report", "report.json")
    shell.check(job)
    assert shell.report()["report"]["precision"] == "fp16" and not has_factored(shell.report())
    assert np.array_equal(np.load(shell / "x.npy"), np.load(shell / "first.npy"))


def test_what_goes_wrong_with_saved_factors(shell):
    job = shell.system()
    tcsolve.factorize(np.load(shell / "a.npy")).save(shell / "a.tcs")
    data = bytearray((shell / "a.tcs").read_bytes())
    (shell / "cut.tcs").write_bytes(data[:1500])
    data[1500] ^= 1
    (shell / "damaged.tcs").write_bytes(data)
    bad = {
        "precision cannot apply to the saved factors": {"a": "a.tcs", "precision": "fp16"},
        "damaged.tcs is damaged": {"a": "damaged.tcs"},
        "cut.tcs: it is a damaged or truncated": {"a": "cut.tcs"},
        "it is the input b": {"save_factors": "b.npy"},
        "the folder a.npy does not exist": {"save_factors": "a.npy/a.tcs"},
        "cannot be saved with cond": {"save_factors": "other.tcs", "cond": 1e-9},
        "save_factors must be a path": {"save_factors": True},
    }
    jobs = [job | {"output": f"{i}.npy"} | change for i, change in enumerate(bad.values())]
    *failed, afresh = shell.batch([*jobs, job | {"a": "a.tcs:matrix", "precision": "fp16"}], status=1)
    for message, record in zip(bad, failed, strict=True):
        assert message in record["error"] and not (shell / record["output"]).exists()
    assert afresh["report"]["precision"] == "fp16"
    assert "it is the input A" in shell.error(
        "solve", "a.npy", "b.npy", "-o", "y.npy", "--save-factors", "a.npy"
    )


def test_a_loose_tolerance_does_not_come_from_the_file(shell):
    job = shell.system()
    tcsolve.factorize(np.load(shell / "a.npy"), precision="fp16", tol=1e-2, refine="none").save(
        shell / "a.tcs"
    )
    shell.run("solve", "a.tcs", "b.npy", "-o", "x.npy")
    shell.check(job)


def sharing_jobs(shell):
    first, other = shell.system(shape=(20, 20)), shell.system("2", shape=(20, 20), seed=2)
    (shell / "link.npy").symlink_to("a.npy")
    return [
        first,
        other,
        first | {"b": "missing.npy", "output": "lost.npy"},
        first | {"a": "link.npy", "b": "b2.npy", "output": "x3.npy", "maxiter": 50},
        first | {"output": "x4.npy", "precision": "fp32"},
        first | {"output": "x5.npy", "transposed": True},
    ]


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.ranks)])
def test_a_batch_factors_a_shared_matrix_once(shell, ranks):
    jobs = sharing_jobs(shell)
    results = shell.batch(jobs, status=1, ranks=ranks)
    assert [r["report"] and has_factored(r) for r in results] == [True, True, None, False, True, False]
    for i in (0, 1, 3, 4):
        shell.check(jobs[i])
    shell.assert_solves(np.load(shell / "a.npy").T, np.load(shell / "b.npy"), np.load(shell / "x5.npy"))


def test_a_job_whose_factors_are_gone_runs_again(shell):
    first = shell.batch([shell.system() | {"save_factors": "a.tcs"}])
    assert shell.batch() == first
    (shell / "a.tcs").unlink()
    assert shell.batch() != first
    assert tcsolve.load(shell / "a.tcs").shape == (12, 12)


@pytest.mark.ranks
def test_ranks_save_and_load(shell):
    job = shell.system(shape=(40, 40))
    rest = "b.npy", "-o", "x.npy", "--report", "report.json", "--mpi"
    shell.run("solve", "a.npy", *rest, "--grid", "2x1", "--block", 8, "--save-factors", "a.tcs", ranks=2)
    x = np.load(shell / "x.npy")
    shell.run("solve", "a.tcs", *rest, ranks=2)
    shell.check(job)
    assert np.array_equal(np.load(shell / "x.npy"), x) and not has_factored(shell.report())
