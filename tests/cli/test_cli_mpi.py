"""The command under mpiexec, on CPUs and on GPUs."""

import re
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from processes import require_mpi

from tcsolve.device import gpu_count

pytestmark = pytest.mark.ranks
SOLVE = ("solve", "a.npy", "b.npy", "-o", "x.npy", "--report", "report.json")
BATCH = ("batch", "jobs.toml", "--results", "results.jsonl")


@pytest.fixture
def gpus():
    if not gpu_count():
        pytest.skip("no CUDA device")
    return gpu_count()


def test_one_system_is_spread_over_a_grid(shell):
    job = shell.system(shape=(53, 53))
    out, _ = shell.run(*SOLVE, "--mpi", "--grid", "2x2", "--block", 8, "--device", "cpu", ranks=4)
    shell.check(job)
    record = shell.report()
    assert (record["ranks"], record["report"]["transport"], record["notes"]) == (4, "mpi", [])
    assert out.count("backward error") == 1


@pytest.mark.parametrize("name", ["a.h5:run/K", "a.csv"])
def test_least_squares_is_spread_from_other_formats(shell, name):
    job = shell.system(shape=(41, 17))
    np.savetxt(shell / "a.csv", np.load(shell / "a.npy"), delimiter=",")
    with pytest.importorskip("h5py").File(shell / "a.h5", "w") as file:
        file.update({"run/K": np.load(shell / "a.npy"), "A": np.eye(2)})
    shell.run("solve", name, *SOLVE[2:], "--mpi", "--block", 4, ranks=2)
    shell.check(job)
    assert any("rank 0 read all of it" in note for note in shell.report()["notes"]) == (name == "a.csv")


@pytest.mark.parametrize(("b", "x"), [("b.npy", "x.npy"), ("b.h5", "x.h5"), ("b.npz", "x.npz")])
def test_a_large_b_is_whole_on_no_rank_but_one_that_has_to_read_or_write_it(shell, b, x):
    h5py, a = pytest.importorskip("h5py"), np.load(shell / shell.system(shape=(64, 64))["a"])
    side = np.random.default_rng(1).standard_normal((64, 2048))
    np.save(shell / "b.npy", side)
    np.savez(shell / "b.npz", side)
    with h5py.File(shell / "b.h5", "w") as file:
        file["b"] = side
    code = """import tcsolve.api.solving, tcsolve.cli
solve = tcsolve.api.solving._solve
def watched(a, b, *others, **options):
    assert b.local.size == 64 * 1024
    return solve(a, b, *others, **options)
tcsolve.api.solving._solve = watched
tcsolve.cli.main()"""
    arguments = "solve", "a.npy", b, "-o", x, "--report", "report.json", "--mpi", "--device", "cpu"
    shell.run(*arguments, ranks=2, program=(sys.executable, "-c", code))
    with (h5py.File if x == "x.h5" else np.load if x == "x.npz" else nullcontext)(shell / x) as file:
        shell.assert_solves(a, side, np.load(file) if x == "x.npy" else file["x"][()])
    record = shell.report()
    assert (record["right_sides"], len(record["report"]["backward_errors"])) == (2048, 2048)
    assert any("rank 0 read all of it" in note for note in record["notes"]) == (b == "b.npz")


@pytest.mark.parametrize(("rows", "entry", "cause"), [(64, np.nan, "NaN"), (65, 1, "b needs 64 rows")])
def test_a_fault_in_a_large_b_is_named(shell, rows, entry, cause):
    shell.system(shape=(64, 64))
    np.save(shell / "b.npy", np.where(np.arange(2048) == 2047, entry, np.ones((rows, 1))))
    assert cause in shell.error(*SOLVE, "--mpi", ranks=2)
    assert not (shell / "x.npy").exists()


def test_several_ranks_without_the_flag_solve_nothing(shell):
    shell.system()
    assert "2 ranks without --mpi" in shell.error(*SOLVE, ranks=2, status=2)
    assert not (shell / "x.npy").exists()


@pytest.mark.parametrize(("name", "cause"), [("a.npy", "singular"), ("b.npy", "b needs 12 rows")])
def test_a_failure_is_told_once_and_ends_every_rank(shell, name, cause):
    shell.system()
    np.save(shell / name, np.ones((12, 12) if name == "a.npy" else 5))
    assert cause in shell.error(*SOLVE, "--mpi", "--block", 4, ranks=2).lower()
    assert shell.report()["status"] == "failed"


@pytest.mark.parametrize("place", ["cli.ranks.Ranks.from_root", "mpi.grid.Grid.allreduce_sum"])
def test_an_interrupt_on_one_rank_ends_the_job(shell, place):
    code = f"""import signal, tcsolve.cli
from mpi4py import MPI
signal.signal(signal.SIGINT, signal.default_int_handler)
if MPI.COMM_WORLD.rank == 1:
    owner, name = tcsolve.{place.rpartition(".")[0]}, "{place.rpartition(".")[2]}"
    original = getattr(owner, name)
    setattr(owner, name, lambda *words: (signal.raise_signal(signal.SIGINT), original(*words))[1])
tcsolve.cli.main()"""
    shell.system()
    with shell.start(*SOLVE, "--mpi", "--block", 4, ranks=2, program=[sys.executable, "-c", code]) as process:
        err = process.communicate()[1]
    assert process.returncode in (1, 130), err
    assert "Traceback" not in err
    assert not (shell / "x.npy").exists()


def test_a_launcher_that_mpi_does_not_recognise_is_reported(shell):
    require_mpi()
    shell.write_jobs([shell.system()])
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}
    assert "MPI sees only one" in shell.error(*BATCH, env=env)


def test_a_batch_is_dealt_out(shell):
    jobs = [shell.system(str(i), seed=i) for i in range(6)]
    (shell / "b2.npy").unlink()
    results = shell.batch(jobs, ranks=3, status=1)
    assert [result["status"] for result in results] == ["ok", "ok", "failed", "ok", "ok", "ok"]
    assert sorted(result["rank"] for result in results) == [0, 0, 1, 1, 2, 2]
    for job in jobs[:2] + jobs[3:]:
        shell.check(job)


def before_each_job(statement):
    """Return the command, in which every rank runs `statement` before each of its jobs."""
    code = f"""import signal, time, tcsolve.cli
from mpi4py import MPI
from tcsolve.cli import batch
signal.signal(signal.SIGINT, signal.default_int_handler)
run, rank = batch.execute, MPI.COMM_WORLD.rank
def sabotaged(*words):
    {statement}
    run(*words)
batch.execute = sabotaged
tcsolve.cli.main()"""
    return sys.executable, "-c", code


def test_an_error_on_another_rank_is_told_by_rank_0(shell):
    shell.write_jobs([shell.system(str(i)) for i in range(2)])
    program = before_each_job("if rank == 1: raise KeyError('lost')")
    assert re.search("KeyError: .on rank 1: .*lost", shell.error(*BATCH, ranks=2, program=program))
    assert [result["status"] for result in shell.results()] == ["ok"]


@pytest.mark.parametrize(("victims", "haste"), [([0], 0.5), ([1], 0.5), ([0, 1], 600)])
def test_an_interrupt_ends_a_batch_in_the_middle_of_long_jobs(shell, victims, haste):
    shell.write_jobs([shell.system(str(i)) for i in range(2)])
    program = before_each_job(
        f"tcsolve.mpi.guard.call._INTERRUPT_SECONDS = {haste}; "
        f"signal.raise_signal(signal.SIGINT) if rank in {victims} else time.sleep(6000)"
    )
    with shell.start(*BATCH, ranks=2, program=program) as process:
        err = process.communicate()[1]
    assert process.returncode in (1, 130), err
    assert ("have not followed" in err) == (len(victims) == 1)
    assert "Traceback" not in err


def test_an_idle_rank_of_a_batch_sleeps(shell):
    shell.write_jobs([shell.system()])
    code = """import os, time, unittest.mock as mock, tcsolve.cli
from tcsolve.cli import batch
work = batch._work
def slowly(plan, ranks, *rest):
    if ranks.is_root:
        time.sleep(2)
    else:
        time.sleep = mock.Mock(wraps=time.sleep)
    return work(plan, ranks, *rest)
batch._work = slowly
try:
    tcsolve.cli.main()
finally:
    os.write(1, b"naps %d;" % getattr(time.sleep, "call_count", 0))  # in one piece, beside the other rank"""
    out, _ = shell.run(*BATCH, ranks=2, program=(sys.executable, "-c", code))
    assert max(map(int, re.findall(r"naps (\d+)", out))) > 10


@pytest.mark.gpu
def test_each_rank_of_a_batch_has_its_own_gpu(shell, gpus):
    jobs = [shell.system(str(i), seed=i) | {"precision": "fp16"} for i in range(4)]
    jobs[0]["device"] = jobs[1]["device"] = "cuda"
    for job, result in zip(jobs, shell.batch(jobs, ranks=2), strict=True):
        assert result["report"]["device"] == f"cuda:{result['rank'] % gpus}"
        shell.check(job)


@pytest.mark.gpu
def test_one_system_is_spread_over_gpus(shell, gpus):
    job = shell.system(shape=(40, 40))
    shell.run(*SOLVE, "--mpi", "--block", 16, "--device", "cuda", "--precision", "fp16,fp64", ranks=2)
    shell.check(job)
    assert shell.report()["report"]["device"] == "cuda:0"
    assert shell.report()["report"]["transport"] in ("nccl", "cuda-mpi", "staged")


@pytest.mark.gpu
def test_info_lists_the_gpus(shell, gpus):
    out, _ = shell.run("info")
    assert all(f"cuda:{index} " in out for index in range(gpus))
