"""Start real MPI processes, each of which runs a part of scenarios.py."""

import subprocess
import sys

import pytest
from jobs import launch, run
from processes import first_gpus, require_mpi
from support import needs_shared

from tcsolve.mpi import runtime, transports

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_cpu_ranks(ranks):
    launch(ranks, "cpu", "factorizations", "options", "constructors", "failures", "part_of_the_world")


def test_verdicts_on_a_grid():
    launch(2, "cpu", "verdicts")


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_failure_at_any_point_reaches_every_rank(ranks):
    launch(ranks, "cpu", "failures_everywhere")


def test_a_failure_inside_an_exchange_ends_the_job():
    with pytest.raises(AssertionError, match="aborting, since rank 1 failed"):
        launch(2, "cpu", "a_broken_library")


@needs_shared
def test_public_matrices_on_four_ranks():
    launch(4, "cpu", "public_matrices")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "gpus", "transport"), [(4, 4, "nccl"), (2, 1, "staged")])
def test_gpu_ranks(ranks, gpus, transport):
    visible = {"EXPECTED_TRANSPORT": transport, **first_gpus(gpus)}
    launch(ranks, "cuda", "factorizations", "narrowing", "gpu_arrays", "failures", **visible)


@pytest.fixture
def simulator():
    """Return the environment of a job on so many simulated GPUs."""
    pytest.importorskip("gpusim")
    return lambda gpus: {"GPUSIM_NCCL_TIMEOUT": "60", **first_gpus(gpus)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [
        (2, "a_broken_network a_failed_gpu freed_and_forgotten_communicators one_core_for_each_rank"),
        (2, "one_gpu_for_each_task"),
        (2, "shares_on_one_gpu one_rank_cannot_connect"),
        (4, "fatal_errors"),
    ],
)
def test_nccl_never_hangs(simulator, ranks, scenarios):
    launch(ranks, "cuda", *scenarios.split(), script="nccl_scenarios.py", **simulator(ranks))


@pytest.mark.gpu
def test_an_exception_on_one_rank_ends_a_job_that_has_used_nccl(simulator):
    result = run(2, "nccl_scenarios.py", "cuda", "one_rank_raises", **simulator(2))
    assert result.returncode and "the program's own" in result.stderr
    assert "gpusim" not in result.stderr


def test_a_launcher_that_mpi_does_not_recognise_stops_every_constructor():
    require_mpi()
    code = """import os, numpy, pytest, tcsolve
from mpi4py import MPI
from tcsolve import mpi
a, world = numpy.eye(2), MPI.COMM_WORLD
for variables in [
    dict(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="8"),
    dict(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="8"),
    dict(MV2_COMM_WORLD_RANK="0", MV2_COMM_WORLD_SIZE="8"),
    dict(PMI_RANK="0", PMI_SIZE="8"),
    dict(FLUX_TASK_RANK="0", FLUX_JOB_SIZE="8"),
    dict(JSM_NAMESPACE_RANK="0", JSM_NAMESPACE_SIZE="8"),
    dict(PALS_RANKID="0", PALS_LOCAL_SIZE="8"),
    dict(PMIX_RANK="7"),
]:
    os.environ.update(variables)
    assert mpi.distribute(a, MPI.COMM_SELF).shape == (2, 2)
    for make in [
        lambda: mpi.distribute(a, world),
        lambda: mpi.from_function(numpy.add.outer, (2, 2), world),
        lambda: mpi.from_local(a, (2, 2), world, (1, 1), 2),
        lambda: mpi.load("a.npy", world),
    ]:
        with pytest.raises(tcsolve.DeviceUnavailableError, match="8 ranks were launched, but MPI sees only"):
            make()
    for name in variables:
        del os.environ[name]
os.environ["PMIX_RANK"] = "0"
assert mpi.distribute(a, world).shape == (2, 2)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_ranks_that_disagree_are_told():
    names = "different_arguments", "different_files", "a_dropped_matrix"
    launch(3, "cpu", *names, "no_memory_leaks", script="mismatch_scenarios.py")


def test_no_communicator_leaks():
    launch(4, "cpu", "no_communicator_leaks", script="mismatch_scenarios.py")


@pytest.mark.gpu
def test_cuda_aware_mpi():
    pytest.importorskip("gpusim")
    launch(2, "cuda", "through_cuda_aware_mpi", EXPECTED_TRANSPORT="cuda-mpi", TCSOLVE_TRANSPORT="cuda-mpi")


def test_the_choice_of_transport():
    def chosen(gpus, nccl, aware, wanted=None):
        return transports.choose([(name, nccl, aware) for name in gpus], wanted).name

    assert [chosen("ab", True, True), chosen("aa", True, True), chosen("ab", False, None)] == [
        "nccl",
        "cuda-mpi",
        "staged",
    ]
    assert [chosen("ab", True, True, "staged"), chosen("ab", True, None, "cuda-mpi")] == [
        "staged",
        "cuda-mpi",
    ]
    with pytest.raises(RuntimeError, match="share a GPU"):
        chosen("aa", True, False, "nccl")


def test_mpiexec_is_believed_before_the_batch_script_around_it(monkeypatch):
    for name, value in {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert runtime.launched() == (5, 8)
    monkeypatch.setenv("PMI_RANK", "2")
    monkeypatch.setenv("PMI_SIZE", "3")
    assert runtime.launched() == (2, 3)
