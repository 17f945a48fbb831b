"""``tcsolve batch``: bad jobs, resuming, and a kill."""

import contextlib
import fcntl
import gzip
import json
import os
import re
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from tcsolve.cli.errors import UsageError
from tcsolve.cli.jobs import read_jobs
from tcsolve.cli.results import read_results
from tcsolve.io.errors import OutputError

BATCH = ("batch", "jobs.toml", "--results", "results.jsonl")


def test_a_bad_job_stops_no_other(shell):
    job = shell.system()
    np.save(shell / "singular.npy", np.ones((12, 12)))
    np.save(shell / "nan.npy", np.full(12, np.nan))
    np.save(shell / "short.npy", np.ones(11))
    np.save(shell / "none.npy", np.ones((12, 0)))
    (shell / "folder.npy").mkdir()
    bad = {
        "singular": {"a": "singular.npy"},
        "infs or NaNs": {"b": "nan.npy"},
        "b has no columns": {"b": "none.npy"},
        "b needs 12 rows": {"b": "short.npy"},
        "did you mean 'precision'": {"precison": "fp16"},
        "lower must be true or false": {"lower": "false"},
        "cannot apply to least squares": {"lstsq": True, "transposed": True},
        "not a recognized matrix structure": {"a": "absent.npy", "assume_a": "spd"},
        "a must be a path": {"a": 3},
        "CUDA": {"device": "cuda:99"},
        "it is the input b of job 4": {"output": "short.npy"},
        "it is the output of job 1": {"output": "./0.npy"},
        "it is the results file": {"output": "results.jsonl"},
        "the folder a.npy does not exist": {"a": "singular.npy", "output": "a.npy/x.npy"},
        "it is a folder": {"output": "folder.npy"},
        "cannot tell which format": {"output": "x.xlsx"},
        "fp16": {"precision": "fp16", "maxiter": 1, "leaf": 2},
    }
    jobs = [job | {"output": f"{i}.npy"} | change for i, change in enumerate(bad.values())]
    *failed, good = shell.batch([*jobs, job], status=1)
    for result, cause in zip(failed, bad, strict=True):
        assert result["status"] == "failed"
        assert cause.lower() in result["error"].lower()
    assert (failed[-1]["error_type"], failed[-1]["report"]["converged"]) == ("ConvergenceError", False)
    assert good["status"] == "ok"
    shell.check(job)
    assert not list(shell.folder.glob("[0-9.]*"))


def test_options_and_paths_come_from_the_job_file(shell):
    shell.system()
    (shell / "sub").mkdir()
    files = 'a = "../a.npy"\nb = "../b.npy"\noutput = '
    text = f'[defaults]\nprecision = "fp32"\n[[job]]\n{files}"t.npy"\ntransposed = true\n'
    text += f'[[job]]\n{files}"rough.npy"\nprecision = ["bf16"]\nrefine = "none"\n'
    (shell / "sub/jobs.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    shell.run("batch", "sub/jobs.toml", "--results", "results.jsonl")
    seen = [(r["status"], r["report"]["precision"], r["report"]["converged"]) for r in shell.results()]
    assert seen == [("ok", "fp32", True), ("warning", "bf16", False)]
    shell.assert_solves(np.load(shell / "a.npy").T, np.load(shell / "b.npy"), np.load(shell / "sub/t.npy"))


def test_resuming_redoes_exactly_what_has_changed(shell):
    names = ["kept", "cleaned", "input", "option", "deleted", "edited", "failed", "removed"]
    jobs = {name: shell.system(name, seed=seed) for seed, name in enumerate(names)}
    (shell / "afailed.npy").unlink()
    before = {result["output"]: result for result in shell.batch(jobs.values(), status=1)}

    (shell / "acleaned.npy").unlink()
    shell.system("input", seed=100)
    jobs["option"]["precision"] = "fp32"
    (shell / "xdeleted.npy").unlink()
    np.save(shell / "xedited.npy", np.zeros(12))
    shell.system("failed")
    del jobs["removed"]
    with (shell / "results.jsonl").open("a") as stream:
        stream.write('{"format_version": 1, "job": 9, "sta')
    (shell / ".xinput.npy.0123abcd.partial").write_text("half")

    after = shell.batch(reversed(jobs.values()))
    assert sorted(result["output"] for result in after) == sorted(before)
    same = {r["output"] for r in after if r["seconds"] == before[r["output"]]["seconds"]}
    assert same == {"xkept.npy", "xcleaned.npy", "xremoved.npy"}
    for name in jobs.keys() - {"cleaned"}:
        shell.check(jobs[name])
    assert not list(shell.folder.glob(".*"))


def rewritten(before, after):
    return [new["output"] for old, new in zip(before, after, strict=True) if old["seconds"] != new["seconds"]]


def save_with_the_old_time(path, array):
    old = path.stat()
    np.save(path, array)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size


@pytest.mark.parametrize("ranks", [None, 2])
def test_resuming_goes_by_content(shell, ranks):
    rng = np.random.default_rng(0)
    arrays = {"K": rng.standard_normal((12, 12)), "f": np.ones(12), "g": np.ones(12)}
    jobs = [shell.system(name) for name in ("touched", "a", "b")]
    jobs += [
        {"a": f"all.{suffix}:K", "b": f"all.{suffix}:{b}", "output": f"{suffix}-{b}.npy"}
        for suffix in ("h5", "npz", "mat")
        for b in "fg"
    ]

    def save_containers():
        np.savez(shell / "all.npz", **arrays)
        scipy.io.savemat(shell / "all.mat", arrays)
        with h5py.File(shell / "all.h5", "w") as file:
            file.update(arrays)

    save_containers()
    before = shell.batch(jobs, ranks=ranks)
    os.utime(shell / "atouched.npy", (0, 0))
    save_with_the_old_time(shell / "aa.npy", arrays["K"].T.copy())
    save_with_the_old_time(shell / "bb.npy", arrays["f"])
    arrays |= {"g": np.arange(12.0), "extra": np.ones(5)}
    save_containers()
    after = shell.batch(ranks=ranks)
    assert rewritten(before, after) == ["xa.npy", "xb.npy", "h5-g.npy", "npz-g.npy", "mat-g.npy"]
    for job in jobs[:3]:
        shell.check(job)
    shell.assert_solves(arrays["K"], arrays["g"], np.load(shell / "h5-g.npy"))


def test_a_line_without_digests_holds_if_its_inputs_were_not_touched(shell):
    jobs = [shell.system(name) for name in ("kept", "changed")]
    before = shell.batch(jobs)
    results = shell / "results.jsonl"
    results.write_text(re.sub(r', "digest": "\w+"', "", results.read_text()))
    save_with_the_old_time(shell / "bchanged.npy", np.ones(12))
    assert rewritten(before, shell.batch()) == ["xchanged.npy"]
    shell.check(jobs[1])


def test_jobs_in_one_file_are_balanced_by_their_shapes(shell):
    rng, orders = np.random.default_rng(0), [200, 10] * 4
    with h5py.File(shell / "runs.h5", "w") as file:
        for i, n in enumerate(orders):
            file.update({f"{i}/K": rng.standard_normal((n, n)), f"{i}/f": np.ones(n)})
    jobs = [{"a": f"runs.h5:{i}/K", "b": f"runs.h5:{i}/f", "output": f"{i}.npy"} for i in range(8)]
    large = [result["rank"] for result in shell.batch(jobs, ranks=2) if result["shape"] == [200, 200]]
    assert sorted(large) == [0, 0, 1, 1]


def test_the_job_file_of_the_manual_runs_in_a_new_folder(shell):
    manual = (Path(__file__).parents[2] / "docs" / "command.md").read_text()
    (shell / "jobs.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    a, b = np.array([[4.0, 1], [1, 3]]), np.array([6.0, 7])
    (shell / "data").mkdir()
    np.save(shell / "data/wing.npy", a)
    np.savetxt(shell / "data/loads.csv", b)
    with h5py.File(shell / "data/runs.h5", "w") as file:
        file.update({"run7/K": a, "run7/f": b})
    shell.run("batch", "jobs.toml", "--results", "logs/results.jsonl")
    shell.assert_solves(a, b, np.load(shell / "out/wing.npy"))
    with h5py.File(shell / "out/run7.h5") as file:
        shell.assert_solves(a, b, file["x"][()])


def test_every_command_runs_alone_in_an_interactive_shell_of_slurm(shell):
    shell.env |= {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "TCSOLVE_PROFILE": str(shell / "profile")}
    job = shell.system()
    shell.write_jobs([job])
    assert "--no-mpi" in shell.error(*BATCH)
    shell.run(*BATCH, "--no-mpi")
    shell.check(job)
    # These come as far as their own arguments.
    assert "budget" in shell.error("tune", "--no-mpi", "--budget", "0", status=2)
    assert "abacus" in shell.error("check", "--no-mpi", "--device", "abacus", status=2)


def descendants(pid):
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield from descendants(int(child))
            yield int(child)


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_killed_run_resumes(shell, ranks):
    jobs = [shell.system(str(i), seed=i) for i in range(8)]
    jobs[-1]["a"] = "last"  # at first a billion blank lines, so the run cannot end before the kill
    (shell / "last").write_bytes(gzip.compress(b"1\n" * 9) + gzip.compress(b"\n" * 10**6) * 1000)
    shell.write_jobs(jobs)
    results = shell / "results.jsonl"
    with shell.start(*BATCH, ranks=ranks, start_new_session=True) as process:
        while not (results.exists() and results.read_bytes().count(b"\n") >= 3):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        for pid in [*descendants(process.pid), process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.communicate()
    finished = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
    assert 3 <= len(finished) < len(jobs)
    written = {result["output"]: (shell / result["output"]).stat().st_mtime_ns for result in finished}

    (shell / "a7.npy").replace(shell / "last")
    after = shell.batch()
    assert [result["job"] for result in after] == list(range(1, 9))
    assert all(result in after for result in finished)
    assert written == {name: (shell / name).stat().st_mtime_ns for name in written}
    for job in jobs:
        shell.check(job)


def test_two_runs_do_not_share_a_results_file(shell):
    shell.write_jobs([shell.system()])
    with (shell / ".results.jsonl.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another batch is writing results.jsonl" in shell.error(*BATCH)
    assert not (shell / "x.npy").exists()


@pytest.mark.parametrize(
    "content", ["notes", '{"other": 1}', '{"format_version": 2}\n', "{cut\n{cut", "{'a': 1}", "\0\0\1"]
)
def test_a_file_of_something_else_is_not_taken_for_results(tmp_path, content):
    (tmp_path / "results").write_text(content)
    with pytest.raises(OutputError, match=r"will not overwrite .* line 1"):
        read_results(tmp_path / "results")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[[job]]\na = a.npy\n", "line 2"),
        ("", "has no jobs"),
        ('[job]\na = "a.npy"\n', "double brackets"),
        ('[[jobs]]\na = "a.npy"\n', "unknown key 'jobs'"),
        ("[defaults]\ntol = 2\n[[job]]\n", r"\[defaults\]: tol must be"),
        ('[[job]]\na = "results"\n', "will not overwrite .* the input a of job 1"),
    ],
)
def test_a_wrong_job_file_is_explained(tmp_path, content, cause):
    (tmp_path / "jobs.toml").write_text(content)
    with pytest.raises((UsageError, OutputError), match=cause):
        read_jobs(tmp_path / "jobs.toml", tmp_path / "results")
