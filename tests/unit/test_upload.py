"""The upload of a host matrix: which threads copy it, when they stop, and that the bytes arrive."""

import os
import threading
import time

import numpy as np
import pytest
from support import normal
from threadpoolctl import threadpool_limits

from tcsolve.device import gpu
from tcsolve.device.cuda import upload

CORES = 3
VIEWS = {
    "rows": lambda a: a,
    "columns": np.asfortranarray,
    "part of the rows": lambda a: a[3:, 5:-7],
    "part of the columns": lambda a: np.asfortranarray(a)[3:, 5:-7],
    "steps in both directions": lambda a: a[::2, ::3],
    "backwards by columns": lambda a: a.T[::-1, ::-2],
    "two long rows": lambda a: a.reshape(2, -1),
    "one column": lambda a: a.reshape(-1, 1),
    "one row repeated": lambda a: np.broadcast_to(a[0], a.shape),
}


def set_cores(monkeypatch, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)


@pytest.fixture
def small_parts(monkeypatch):
    """Have a chunk of 64 KiB repay more threads than there are cores."""
    monkeypatch.setattr(upload, "_BYTES_PER_THREAD", 1024)
    set_cores(monkeypatch, CORES)


@pytest.fixture
def before_each_part(monkeypatch):
    def install(action, copy=np.copyto):
        monkeypatch.setattr(np, "copyto", lambda out, a: (action(), copy(out, a)))

    return install


def helpers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tcsolve-upload")]


def through_staging(a):
    chunks = upload.staged(a, np.empty(upload.staging_shape(a), a.dtype))
    return np.concatenate([chunk.copy() for _, chunk in chunks])


@pytest.mark.parametrize("shape", [(256, 256), (2, 2**15)])
def test_the_same_thread_for_each_core_copies_every_chunk(monkeypatch, small_parts, before_each_part, shape):
    a = normal(*shape)
    for cores in (CORES, 1, 5):  # the affinity counts as it is at each call
        set_cores(monkeypatch, cores)
        threads, all_at_once = [], threading.Barrier(cores, timeout=60)
        before_each_part(lambda t=threads, b=all_at_once: (t.append(threading.current_thread()), b.wait()))
        with threadpool_limits(1):
            assert np.array_equal(through_staging(a), a)
        assert len(set(threads)) == cores and threading.current_thread() in threads
        assert len(threads) == cores * len(a) // upload.staging_shape(a)[1]
        assert not helpers()


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_staged(small_parts, view):
    a = VIEWS[view](normal(202, 301, dtype=complex))
    assert np.array_equal(through_staging(a), a)


@pytest.mark.parametrize(("error", "in_caller"), [(KeyboardInterrupt, True), (MemoryError, False)])
def test_an_error_comes_out_after_the_last_write(small_parts, before_each_part, error, in_caller):
    caller, all_at_once = threading.current_thread(), threading.Barrier(CORES, timeout=60)

    def fail_or_dawdle():
        all_at_once.wait()
        if (threading.current_thread() is caller) == in_caller:
            raise error
        time.sleep(0.1)

    before_each_part(fail_or_dawdle)
    staging = np.zeros((2, 30, 100))
    with pytest.raises(error):
        next(upload.staged(np.ones((90, 100)), staging))
    assert not helpers()
    assert staging.sum() == 1000 * (CORES - 1 if in_caller else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("order", [None, "C", "F"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_arrives(cupy, small_parts, view, order):
    a = VIEWS[view](normal(202, 301))
    into = order and cupy.empty(a.shape, order=order)
    gathered = cupy.empty(a.shape)
    for rows, columns, piece in gpu().pieces(a, into):
        gathered[rows, columns] = piece
    assert np.array_equal(gathered.get(), a)
    assert into is None or np.array_equal(into.get(), a)


@pytest.mark.gpu
@pytest.mark.parametrize("order", "CF")
def test_an_abandoned_upload_leaves_no_thread_and_no_copy_behind(cupy, small_parts, order):
    a = np.asarray(normal(256, 256), order=order)
    into = cupy.empty(a.shape, order=order)
    pieces = gpu().pieces(a, into)
    rows, columns, _ = next(pieces)
    assert helpers()
    del pieces
    assert not helpers()
    upload.pinned(upload.staging_shape(a), a.dtype).fill(np.nan)  # the pool hands out the same memory
    assert np.array_equal(into[rows, columns].get(), a[rows, columns])
