"""``tcsolve batch``: patterns, datasets as outputs, and sweeps."""

import h5py
import numpy as np
import pytest
from support import normal

from tcsolve.cli.batch import run_batch
from tcsolve.cli.jobs import read_jobs
from tcsolve.io.datasets import Dataset, merge
from tcsolve.io.errors import OutputError

STEPS = "0.25", "0.5", "2", "10", "10.5", "11"
SWEEP = {"a": "in.h5:K/*", "b": "in.h5:f", "output": "out/x.h5:runs/*", "sweep": True}


@pytest.fixture
def sweep(shell):
    """Write nearby matrices, and return a function that checks the solutions."""
    with h5py.File(shell / "in.h5", "w") as file:
        file["f"] = normal(40)
        for step in STEPS:
            file[f"K/{step}"] = normal(40, 40) + (12 + 1e-5 * float(step)) * np.eye(40)

    def check(steps=STEPS):
        with h5py.File(shell / "in.h5") as given, h5py.File(shell / "out/x.h5") as found:
            assert sorted(found["runs"]) == sorted(steps)
            for step in steps:
                shell.assert_solves(given[f"K/{step}"][()], given["f"][()], found[f"runs/{step}"][()])
        assert not list((shell / "out").glob(".*.h5"))

    return check


@pytest.fixture
def batch(shell):
    """Run a batch in this process, and return its results in the order in which they were written."""

    def run(*jobs):
        shell.write_jobs(jobs)
        run_batch(shell / "jobs.toml", shell / "results.jsonl", False, False)
        return shell.results()

    return run


def has_factored(result):
    return any("factor" in attempt["seconds"] for attempt in result["report"]["attempts"])


def test_a_sweep_factors_once_and_resumes_each_system(shell, batch, sweep, device, dear_factors):
    first = batch(job := SWEEP | {"device": device})
    sweep()
    assert [(r["job"], r["a"], r["output"]) for r in first] == [
        (1, f"in.h5:K/{s}", f"out/x.h5:runs/{s}") for s in STEPS
    ]
    assert [*map(has_factored, first)] == [True] + [False] * 5
    assert batch(job) == first

    with h5py.File(shell / "in.h5", "a") as given, h5py.File(shell / "out/x.h5", "a") as found:
        given["K/2"][0, 0], given["K/12"], found["runs/10"][0], found["mine"] = 3, np.eye(40), 0, [1, 2]
        del found["runs/11"]
    again = [result["a"] for result in batch(job) if result not in first]
    assert again == [f"in.h5:K/{step}" for step in (2, 10, 11, 12)]
    sweep([*STEPS, "12"])
    with h5py.File(shell / "out/x.h5") as found:
        assert found["mine"][()].tolist() == [1, 2]


def test_a_bad_matrix_does_not_end_a_sweep(shell, batch, sweep, device, dear_factors, capsys):
    with h5py.File(shell / "in.h5", "a") as given:
        given["K/0.5"][3] = np.nan
        given["K/10"][3] = 0
        given["K/10.7"] = np.eye(3)
    statuses = [result["status"] for result in batch(SWEEP | {"device": device})]
    assert statuses == ["ok", "failed", "ok", "failed", "ok", "failed", "ok"]
    sweep(["0.25", "2", "10.5", "11"])
    out, err = capsys.readouterr()
    assert "7 systems: 4 ok, 3 failed" in out and "job 1 of 1 (out/x.h5:runs/10)" in err


def test_what_a_killed_run_has_staged_is_not_solved_again(shell, batch, sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tcsolve.cli.batch.merge", lambda path: None)
        first = batch(SWEEP)
    assert not (shell / "out/x.h5").exists()
    assert batch(SWEEP) == first
    sweep()


@pytest.mark.ranks
def test_ranks_get_runs_of_neighbours(shell, sweep):
    ranks = {result["a"]: result["rank"] for result in shell.batch([SWEEP], ranks=2)}
    assert [ranks[f"in.h5:K/{step}"] for step in STEPS] == [0, 0, 0, 1, 1, 1]
    sweep()


def test_patterns_over_files(shell, batch):
    names = ["_-2", "_-1", "_1e-3", "_9", "_10", "[a]"]
    jobs = [shell.system(name, seed=seed) for seed, name in enumerate(sorted(names))]
    results = batch(
        {"a": "a*.npy", "b": "./b*.npy", "output": "x*.npy"},
        {"a": "a_9.npy", "b": "b_1*.npy", "output": "*/y.csv"},
    )
    assert [result["a"] for result in results if result["job"] == 1 and "_" in result["a"]] == [
        f"a{name}.npy" for name in names[:5]
    ]
    assert sorted(result["output"] for result in results if result["job"] == 2) == ["0/y.csv", "e-3/y.csv"]
    for job in jobs:
        shell.check(job)


def test_a_name_follows_a_pattern_of_files(shell, batch):
    (shell / "r1").mkdir()
    np.savez(shell / "r1/k=5.npz", K=2 * np.eye(2), f=[2, 4])
    batch({"a": "r*/k=*.npz:K", "b": "r*/k=*.npz:f", "output": "x*-*.npy"})
    assert np.load(shell / "x1-5.npy").tolist() == [1, 2]


def test_a_file_may_have_a_star_in_its_name(shell, batch):
    batch(job := shell.system("*"))
    shell.check(job)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"a": "in.h5:J/*"}, "nothing matches in.h5:J/*"),
        ({"a": "absent.h5:K/*"}, "absent.h5: No such file"),
        ({"a": "a.npy:*"}, "leave out ':*'"),
        ({"output": "x.npy"}, "output must hold as many * as a does"),
        ({"b": "b*_*.npy"}, "b must hold as many * as a does"),
        ({"a": "*.npy", "output": "x*.npy"}, "the pattern of a would match that of output"),
        ({"a": "i*.h5:f", "output": "i_out.h5:x/*"}, "the pattern of a would match that of output"),
        ({"output": "in.h5:x/*"}, "will not overwrite"),
        ({"sweep": "yes"}, "sweep must be true or false"),
    ],
)
def test_wrong_patterns(shell, sweep, change, cause):
    shell.system()
    shell.write_jobs([SWEEP | change])
    entries = read_jobs(shell / "jobs.toml", shell / "results.jsonl")
    assert entries and all(isinstance(entry.job, Exception) and cause in str(entry.job) for entry in entries)


def test_a_dataset_replaces_nothing_but_a_plain_dataset(shell, batch):
    job = shell.system()
    (shell / "text.h5").write_text("mine")
    with h5py.File(shell / "x.h5", "w") as file, h5py.File(shell / "far.h5", "w") as far:
        file["group/data"], file["noted"], file["plain"], far["inner/x"] = 1, 2, 3, 4
        file["noted"].attrs["unit"], file["link"] = "m", h5py.ExternalLink("far.h5", "inner")
        file["dangling"] = h5py.SoftLink("/absent")
    refused = [
        "x.h5:group",
        "x.h5:noted",
        "x.h5:group/data/x",
        "x.h5:link/x",
        "x.h5:dangling/x",
        "text.h5:x",
        "x.h5:/new",
        "x.h5:new/x",
        "x.h5",
    ]
    results = batch(*(job | {"output": output} for output in ["x.h5:plain", "x.h5:new", *refused]))
    failed = {result["output"]: result["error"] for result in results if result["status"] == "failed"}
    assert sorted(failed) == sorted(refused) and all(
        "will not overwrite" in error for error in failed.values()
    )
    with h5py.File(shell / "x.h5") as file:
        assert [file[name][()] for name in ("group/data", "noted", "link/x")] == [1, 2, 4]
        for name in "plain", "new":
            shell.assert_solves(np.load(shell / "a.npy"), np.load(shell / "b.npy"), file[name][()])


def test_a_merge_moves_only_what_it_is_asked_to_and_can(tmp_path):
    refused, merged, foreign = (Dataset.parse(f"x.h5:{name}", tmp_path) for name in ("a", "行" * 99, "c"))
    for dataset in refused, merged, foreign:
        with h5py.File(dataset.staged, "w") as staged:
            staged["x"] = 1
    with h5py.File(refused.path, "w") as file:
        file["a/b"], file["c"] = 2, 3
    with pytest.raises(OutputError, match=f"will not overwrite.*remains in .*{refused.staged.name}"):
        merge([refused, merged])
    assert [dataset.staged.exists() for dataset in (refused, merged, foreign)] == [True, False, True]
    with h5py.File(refused.path) as file:
        assert [file[name][()] for name in ("a/b", "行" * 99, "c")] == [2, 1, 3]


def test_a_sweep_records_each_matrix_own_digest(shell, batch):
    first, second = shell.system("1"), shell.system("2", seed=1)
    jobs = [
        job | {"sweep": True} for job in (first, second | {"output": "x.xlsx"}, first | {"output": "y.npy"})
    ]
    before, _, after = batch(*jobs)
    assert before["files"]["a"]["digest"] == after["files"]["a"]["digest"]


def test_the_inputs_of_a_wrong_pattern_are_protected(shell, batch):
    job = shell.system("1")
    results = batch(job | {"a": "a*.npy"}, {"a": "b1.npy", "b": "b1.npy", "output": "a1.npy"})
    assert "it is the input a of job 1" in results[1]["error"]


def test_stars_in_a_file_and_in_a_dataset(shell, sweep):
    shell.write_jobs([{"a": "i*.h5:K/0.*", "b": "in.h5:f", "output": "out/*_*.npy"}])
    entries = read_jobs(shell / "jobs.toml", shell / "results.jsonl")
    assert [entry.job.output for entry in entries] == ["out/n_25.npy", "out/n_5.npy"]


def test_solve_writes_a_dataset_too(shell):
    shell.system()
    shell.run("solve", "a.npy", "b.npy", "-o", "x.h5:first")
    with h5py.File(shell / "x.h5") as file:
        shell.assert_solves(np.load(shell / "a.npy"), np.load(shell / "b.npy"), file["first"][()])
