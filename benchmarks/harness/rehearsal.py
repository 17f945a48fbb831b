"""Trace a solve that is too large to execute, by rehearsing it at a small order.

A dry run reads zeros, which would derail it. So the same program first runs for real at a small order, and
what it read from the device is then fed to the dry run, which takes the same path. To that end the
rehearsal has as many panels as the large run, and its cost model and its floor for the backward error are
told the large order. A decision must not rest on a figure that the host scales by the order.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import cupy
import gpusim
import numpy as np

from harness.kernel_work import measure_shares
from harness.launches import Call
from tcsolve.device import gpu
from tcsolve.device.profile import Profile
from tcsolve.driver import routes, strategy
from tcsolve.driver.cost import Cost
from tcsolve.matrix import structure
from tcsolve.refinement import loop
from tcsolve.report import Attempt

# A program takes A, b, and a function that opens a ledger of the right kind for a part of it.
Program = Callable[[Any, Any, Callable[[], Any]], Any]
_CHUNK = 16  # bytes, which hold whole entries of any type
_LEAF_MULTIPLE = 32


class MismatchError(RuntimeError):
    """The dry run left the path of the rehearsal."""


class Run(NamedTuple):
    ledger: Any
    result: Any  # what the program returned
    attempts: list[Attempt]
    shares: dict[str, float]  # see `kernel_work.measure_shares`


def _site(call: Call) -> tuple[str, ...]:
    return tuple(code.co_qualname for code in call.stack if "/tcsolve/" in code.co_filename)[:4]


class Reads:
    """The copies to the host of one run, with where each was made."""

    def __init__(self) -> None:
        self.recorded: list[tuple[tuple[str, ...], np.ndarray]] = []
        self.used, self.mismatch = 0, ""

    def record(self, call: Call, data: np.ndarray) -> None:
        self.recorded.append((_site(call), data.flatten("F")))

    def feed(self, call: Call, data: np.ndarray) -> None:
        """This runs inside the simulator, which an exception would not leave, so a mismatch is only noted."""
        if self.mismatch:
            return
        site, old = self.recorded[self.used] if self.used < len(self.recorded) else ("the end", np.empty(0))
        self.used += 1
        stretches = old.size and not (data.size % old.size or old.size % _CHUNK)
        if site != _site(call) or not (data.size == old.size or stretches):
            self.mismatch = (
                f"read {self.used} is {data.size} bytes in {_site(call)}, not {old.size} in {site}"
            )
            return
        if data.size > old.size and site[-2:] == ("Matrix.entries", "read_edges"):
            # The diagonal is stretched. The first row and column are padded, so that they keep their sums.
            diagonal, *edges = old.reshape(3, -1, _CHUNK)
            padding = (0, (data.size - old.size) // (3 * _CHUNK)), (0, 0)
            stretched = diagonal.repeat(data.size // old.size, axis=0)
            old = np.array([stretched, *(np.pad(edge, padding) for edge in edges)])
        elif data.size > old.size:
            old = old.reshape(-1, _CHUNK).repeat(data.size // old.size, axis=0)
        data[...] = old.ravel().reshape(data.shape, order="F")

    @contextmanager
    def fed(self) -> Iterator[Any]:
        """Yield the ledger of a dry run that has to use up these reads."""
        self.used, self.mismatch = 0, ""
        try:
            with gpusim.ledger(dry=True, reads=self.feed) as ledger:
                yield ledger
        finally:
            if self.mismatch:
                raise MismatchError(self.mismatch)
        if self.used < len(self.recorded):
            raise MismatchError(f"the dry run ended after {self.used} of {len(self.recorded)} reads")


@contextmanager
def _attempts() -> Iterator[list[Attempt]]:
    """Collect the attempts from the log, since a report would ask more of the device."""
    found: list[Attempt] = []

    def keep(message: str, *arguments: Any) -> None:
        found.extend(argument for argument in arguments if isinstance(argument, Attempt))

    with mock.patch.object(logging.getLogger("tcsolve"), "debug", keep):
        yield found


@contextmanager
def _posing(small: int, n: int, profile: Profile) -> Iterator[None]:
    """Make a solve of order `small` choose as one of order n does."""
    block = max(_LEAF_MULTIPLE, profile.block * small // n)
    make, floor_for = Cost.__new__, loop.floor_for

    def enlarged(kind: type[Cost], *fields: Any, **named: Any) -> Cost:
        cost = make(kind, *fields, **named)
        return cost._replace(shape=(n, n)) if cost.shape == (small, small) else cost

    def scaled(module: Any, order: str) -> Any:
        return mock.patch.object(module, order, getattr(module, order) * small // n)

    with (
        gpu().tuned(replace(profile, block=block, leaf=min(profile.leaf, block))),
        mock.patch.object(Cost, "__new__", staticmethod(enlarged)),
        mock.patch.object(loop, "floor_for", lambda _: floor_for(n)),
        mock.patch.object(strategy, "_LEAST_LEAVES", strategy._LEAST_LEAVES if small == n else 0),
        scaled(routes, "_LARGEST_ALONE_ON_GPU"),
        scaled(structure, "_LARGEST_SCANNED_AT_ONCE"),
    ):
        yield


def blank_system(n: int, dtype: Any) -> tuple[Any, Any]:
    """Return an A and a b that only a dry run may use. They take up no memory of the host."""
    with gpusim.ledger(dry=True):
        cupy.get_default_memory_pool().free_all_blocks()
        return cupy.empty((n, n), dtype), cupy.empty(n, dtype)


def _choices(attempts: list[Attempt]) -> list[tuple[str, str, int]]:
    return [(attempt.precision, attempt.method, attempt.iterations) for attempt in attempts]


def rehearse(program: Program, matrix: np.ndarray, n: int, profile: Profile) -> Run:
    """Return the second of two dry runs at order n, so that whatever is cached exists."""
    small, reads = len(matrix), Reads()
    a, b = cupy.asarray(matrix), cupy.asarray(np.random.default_rng(0).standard_normal(small), matrix.dtype)
    with _posing(small, n, profile), _attempts() as expected, gpusim.ledger(reads=reads.record) as executed:
        program(a, b, gpusim.ledger)
    shares = measure_shares(executed.trace)

    a, b = blank_system(n, matrix.dtype)
    for _ in range(2):
        with gpu().tuned(profile), _attempts() as attempts, reads.fed() as ledger:
            gpu().wait()
            ledger.trace.clear()
            result = program(a, b, lambda: gpusim.ledger(dry=True))
        if _choices(attempts) != _choices(expected):
            raise MismatchError(f"the dry run made {_choices(attempts)}, not {_choices(expected)}")
    return Run(ledger, result, attempts, shares)
