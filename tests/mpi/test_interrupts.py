"""A signal on any rank ends the call on every rank, or ends the job."""

import pytest
from jobs import launch, run
from processes import first_gpus

pytestmark = [pytest.mark.ranks, pytest.mark.alone]
TIMED_OUT = 124, 137


def test_200_interrupts_at_seeded_moments():
    launch(3, "cpu", "seeded_interrupts", script="signal_scenarios.py")


def test_interrupts_at_the_edges_of_a_call():
    names = "every_moment_at_the_edges", "after_the_last_vote", "one_rank_between_calls"
    launch(2, "cpu", *names, script="signal_scenarios.py")


def test_handlers_and_long_calls():
    names = "a_long_function", "a_long_factorization", "an_interrupt_outranks_an_error", "on_another_thread"
    launch(3, "cpu", *names, "handlers_are_left_as_found", script="signal_scenarios.py")


@pytest.mark.gpu
def test_interrupts_with_nccl():
    launch(2, "cuda", "seeded_interrupts", script="signal_scenarios.py", INTERRUPTS="12", **first_gpus(2))


@pytest.mark.gpu
def test_interrupts_inside_nccl():
    pytest.importorskip("gpusim")
    launch(2, "cuda", "interrupts", script="nccl_scenarios.py", GPUSIM_NCCL_TIMEOUT="60", **first_gpus(2))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("before the first call", "KeyboardInterrupt"),
        ("between calls", "rank 1 will not make this call"),
        ("exit between calls", "rank 1 will not make this call"),
        ("finalize", "rank 1 will not make this call"),
        ("before a barrier", "rank 1 exits after an exception"),
        ("repeated", "rank 0 was interrupted again"),
        ("beside a daemon thread", "KeyboardInterrupt"),
    ],
)
def test_a_job_under_plain_python_ends(case, words):
    result = run(2, "endless_job.py", case, runner=(), seconds=120)
    assert result.returncode not in TIMED_OUT
    assert words in result.stderr


@pytest.mark.parametrize("module", ["mpi4py", "mpi4py.run"])
def test_mpi4py_still_aborts_for_an_error_status(module):
    result = run(2, "endless_job.py", "error status before a barrier", runner=("-m", module), seconds=120)
    assert result.returncode == 3


def test_a_job_under_mpi4py_ends_if_one_rank_exits_with_status_0():
    result = run(2, "endless_job.py", "exit between calls", seconds=120)
    assert result.returncode not in TIMED_OUT
    assert "rank 1 will not make this call" in result.stderr
