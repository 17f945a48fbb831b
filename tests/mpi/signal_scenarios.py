"""What every rank runs to be interrupted: `signal_scenarios.py DEVICE SCENARIO...`."""

import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from moments import Moments, length
from scenarios import main
from support import assert_contract, normal

import tcsolve
from tcsolve import mpi

A, B = normal(12, 12) + 6 * np.eye(12), normal(12)
SEED = int(os.environ.get("TCSOLVE_TEST_SEED", 0))


class Preempted(ValueError):
    pass


RAISED = {
    signal.SIGINT: KeyboardInterrupt,
    signal.SIGTERM: SystemExit,
    signal.SIGUSR1: Preempted,
    signal.SIGALRM: MemoryError,
}


def raising(number, frame):
    raise RAISED[number](143)


def install():
    for number in RAISED:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else raising)
    return handlers()


def handlers():
    return [signal.getsignal(number) for number in RAISED]


def outcome(call, plan=()):
    """Return the class of what the call raised, or None, and whether a signal was sent."""
    try:
        with Moments(plan) as moments:
            call()
    except tuple(RAISED.values()) as error:
        return type(error), moments.sent > 0
    return None, moments.sent > 0


def calls(comm, device):
    options = {"precision": "fp16", "device": device}
    matrix = mpi.distribute(A, comm, block=4)
    solver = tcsolve.factorize(matrix, **options)

    def solves():
        assert_contract(A, solver.solve(B), B)

    return solves, [
        lambda: tcsolve.solve(matrix, B, **options),
        lambda: solver.solve(B),
        lambda: tcsolve.factorize(matrix, **options),
        lambda: tcsolve.lstsq(matrix, B, **options),
        lambda: mpi.distribute(A, comm, (comm.size, 1), 4),
        lambda: mpi.from_function(lambda i, j: A[i[:, None], j], A.shape, comm, block=4),
    ]


def seeded_interrupts(comm, device):
    """Any signal, on any ranks, once or twice, between the first vote and the last."""
    before, (solves, every), choices = install(), calls(comm, device), random.Random(SEED)
    lengths = [min(comm.allgather(length(call))) for call in every]
    count, edge = int(os.environ.get("INTERRUPTS", 200)), 150
    for turn in range(count):
        call, moments = every[turn % len(every)], lengths[turn % len(every)]
        number = choices.choice(list(RAISED))
        victims = choices.sample(range(comm.size), choices.choice([1, 1, 2, comm.size]))
        moment = {rank: choices.randrange(edge, moments - edge) for rank in victims}.get(comm.rank)
        gap = choices.choice([0, 0, choices.randrange(1, 40)])
        raised, _ = outcome(call, {} if moment is None else {moment: number, moment + gap: number})
        assert comm.allgather(raised) == [RAISED[number]] * comm.size, (turn, moment)
        assert handlers() == before
        if turn % 10 == 0:
            solves()
    solves()


def every_moment_at_the_edges(comm, device):
    """Each line of the way into a call and out of it. No signal is lost, and the next call works."""
    before, (solves, every) = install(), calls(comm, device)
    local = mpi.distribute(A, comm, block=4).local

    def on_a_fresh_communicator():
        fresh = comm.Dup()
        try:
            repeated(lambda: mpi.from_local(local, A.shape, fresh, (1, comm.size), 4))
        finally:
            fresh.Free()

    def repeated(call):
        """A rank that is interrupted before its call has begun makes it again, as the others still wait."""
        try:
            call()
        except KeyboardInterrupt as error:
            if not hasattr(error, "_raised_on_every_rank") and tracked.count < middle:
                call()
            raise

    for call, step in [(lambda: repeated(every[1]), 1), (on_a_fresh_communicator, 3)]:
        moments = comm.bcast(length(call), root=1)
        middle, alone = moments // 2, 0
        for moment in [*range(1, 120, step), *range(moments - 130, moments + 1, step)]:
            raised = False
            try:
                with Moments({moment: signal.SIGINT} if comm.rank == 1 else {}) as tracked:
                    call()
            except KeyboardInterrupt:
                raised = True
            everywhere = comm.allgather(raised)
            assert everywhere[1] == comm.bcast(tracked.sent > 0, root=1), moment
            assert all(everywhere) or sum(everywhere) <= 1
            assert handlers() == before
            alone += sum(everywhere) == 1
        assert 0 < alone < 130
        solves()


def after_the_last_vote(comm, device):
    """The other ranks hear of it in their next call, unless the interrupted rank comes to that too."""
    install()
    solver = tcsolve.factorize(mpi.distribute(A, comm, block=4), device=device)
    release = tcsolve.mpi.guard.signals.release

    def late(number):
        def signal_and_release(outer):
            patch.stop()
            signal.raise_signal(number)
            return release(outer)

        patch = mock.patch("tcsolve.mpi.guard.signals.release", signal_and_release)
        if comm.rank == 1:
            patch.start()

    late(signal.SIGINT)
    assert outcome(lambda: solver.solve(B))[0] is (KeyboardInterrupt if comm.rank == 1 else None)
    with mock.patch("tcsolve.mpi.guard.signals.GRACE_SECONDS", 600):
        assert_contract(A, solver.solve(B), B)

    for number, kind in RAISED.items():
        late(number)
        with mock.patch("tcsolve.mpi.guard.signals.GRACE_SECONDS", 0.05), pytest.raises(kind):
            while True:
                solver.solve(B)
        comm.barrier()
        assert_contract(A, solver.solve(B), B)


def one_rank_between_calls(comm, device):
    """Every rank is interrupted: one in its own code, and the others while they wait for it."""
    install()
    matrix = mpi.distribute(A, comm, block=4)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with mock.patch("tcsolve.mpi.guard.signals.GRACE_SECONDS", 0.05), pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        time.sleep(600) if comm.rank == 0 else tcsolve.solve(matrix, B, device=device)
    comm.barrier()
    with mock.patch("tcsolve.mpi.guard.signals.GRACE_SECONDS", 600):
        assert_contract(A, tcsolve.solve(matrix, B, device=device), B)


def a_long_function(comm, device):
    """The rank that is interrupted leaves `f` at once, and the others do not compute all their tiles."""
    install()
    tiles = []

    def tile(rows, columns):
        tiles.append(rows[0])
        if comm.rank == 1:
            signal.raise_signal(signal.SIGINT)
            raise AssertionError("f went on")
        time.sleep(0.02)
        return np.zeros((len(rows), len(columns)))

    with pytest.raises(KeyboardInterrupt):
        mpi.from_function(tile, (512 * 5000, comm.size), comm, block=1)
    assert len(tiles) < 5000

    def tile_with_a_time_limit(rows, columns):
        with pytest.raises(MemoryError):
            signal.raise_signal(signal.SIGALRM)
        return np.ones((len(rows), len(columns)))

    # The ranks have 3, 2 and no tiles.
    assert mpi.from_function(tile_with_a_time_limit, (2000, 1), comm, float, (comm.size, 1), 1200).local.all()


def a_long_factorization(comm, device):
    install()
    matrix, steps = mpi.distribute(normal(60, 60), comm, block=2), []

    def advance(*_, **__):
        steps.append(None)
        if len(steps) == 3 and comm.rank == 1:
            signal.raise_signal(signal.SIGINT)

    with mock.patch("tcsolve.progress.Observer.advance", advance), pytest.raises(KeyboardInterrupt):
        tcsolve.factorize(matrix, device=device)
    assert len(steps) <= 5


def handlers_are_left_as_found(comm, device):
    before, heard = install(), []
    matrix = mpi.distribute(A, comm, block=4)

    def hear_once(number, frame):
        heard.append(number)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    signal.signal(signal.SIGUSR2, listener := lambda number, frame: heard.append(number))
    signal.signal(signal.SIGUSR1, hear_once)
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    sent = [signal.SIGUSR2, signal.SIGUSR1, signal.SIGUSR2]
    with Moments(zip([300, 400, 500], sent, strict=True)):
        x = tcsolve.solve(matrix, B, device=device)
    assert_contract(A, x, B)
    assert heard == sent == list(os.read(reader, 9))
    assert (signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGUSR2)) == (writer, listener)
    assert handlers() == [*before[:2], signal.SIG_IGN, before[3]]


def an_interrupt_outranks_an_error(comm, device):
    install()

    def tile(rows, columns):
        comm.barrier()
        if comm.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        raise OSError

    with pytest.raises(SystemExit) as raised:
        mpi.from_function(tile, A.shape, comm, block=4)
    assert raised.value.code == 143


def on_another_thread(comm, device):
    """The main thread takes the interrupt, and the call runs to its end."""
    install()
    inside, go_on = threading.Event(), threading.Event()

    def tile(rows, columns):
        inside.set()
        go_on.wait()
        return A[rows[:, None], columns]

    def work():
        return tcsolve.solve(mpi.from_function(tile, A.shape, comm, block=4), B, device=device)

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(work)
        inside.wait()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        go_on.set()
        assert_contract(A, answer.result(), B)


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])
