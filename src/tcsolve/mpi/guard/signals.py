"""Holds an interrupt during a collective call, until the ranks can share it at a vote.

An interrupt is any exception that a signal handler raises. The handler runs at the usual time, and only
its exception is delayed. Python runs handlers on the main thread, so other threads have nothing to hold.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends a microsecond on each `getsignal`
import math
import sys
import threading
import time
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any

from tcsolve.arrays import T
from tcsolve.mpi.runtime import abort

GRACE_SECONDS = 3.0  # how long an interrupted rank waits for ranks that may never come
_SIGNALS = sorted(_signal.valid_signals())
_TRIES = 8  # a handler that is not wrapped at the moment can interrupt the wrapping or the unwrapping


class Interrupted(BaseException):
    """Unwinds the stack to the guard in place of the held exception, which an `except` might catch."""


class _State(threading.local):
    depth = 0  # of nested holds
    held: BaseException | None = None
    held_since = math.inf  # the time of this call's first interrupt
    is_repeated = False
    user_frame: FrameType | None = None  # the frame that is calling the user's own function


_state = _State()


class _Wrapper:
    """Replaces one of the user's signal handlers, and holds what it raises."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not _state.depth or _in_user_function():
                raise
            _store(error)
            abort_if_repeated()
        finally:
            if _state.depth:
                _wrap_handlers()  # the handler may have installed another


def _in_user_function() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not _state.user_frame:
        frame = frame.f_back
    return frame is not None


def _store(error: BaseException) -> None:
    _state.held = error
    _state.is_repeated = _state.held_since < math.inf
    _state.held_since = min(_state.held_since, time.monotonic())


def _python_handlers() -> list[tuple[int, Any]]:
    if threading.current_thread() is not threading.main_thread():
        return []
    handlers = list(map(_signal.getsignal, _SIGNALS))
    return list(compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers)))


def _wrap_handlers() -> None:
    for number, handler in _python_handlers():
        if not isinstance(handler, _Wrapper):
            _signal.signal(number, _Wrapper(handler))


def _unwrap_handlers() -> None:
    for number, handler in _python_handlers():
        if isinstance(handler, _Wrapper):
            _signal.signal(number, handler.handler)


def hold() -> FrameType | None:
    """Start to hold interrupts, and return the argument for `release`. Holds may be nested."""
    for _ in range(_TRIES):
        try:
            if not _state.depth:
                _wrap_handlers()
            # One statement, here and in `release`, so that no handler runs between the assignments.
            outer, _state.user_frame, _state.depth = _state.user_frame, None, _state.depth + 1
            break
        except BaseException as error:
            _store(error)
    else:
        raise take() or Interrupted
    return outer


def release(outer: FrameType | None) -> BaseException | None:
    """End a hold. If it was the outermost, restore the handlers and return any interrupt still held."""
    if _state.depth > 1:
        _state.user_frame, _state.depth = outer, _state.depth - 1
        return None
    for _ in range(_TRIES):
        try:
            _state.user_frame, _state.depth = None, 0
            _unwrap_handlers()
            late, _state.held, _state.held_since, _state.is_repeated = _state.held, None, math.inf, False
            break
        except BaseException as error:
            _store(error)
    else:
        late = take()
    return late


def held() -> BaseException | None:
    return _state.held


def take() -> BaseException | None:
    """Return the held interrupt, which the caller now has to raise."""
    error, _state.held = _state.held, None
    return error


def check() -> None:
    """Unwind if an interrupt is held. Call this only where any other exception would be safe too."""
    if _state.held is not None:
        raise Interrupted


def seconds_held() -> float:
    """Return the time since this call's first interrupt, or minus infinity if there has been none."""
    return time.monotonic() - _state.held_since


def abort_if_repeated() -> None:
    """Abort after a second interrupt, so that the user can always end a call that is stuck."""
    if _state.is_repeated and seconds_held() > GRACE_SECONDS:
        abort("was interrupted again, and the call has not ended")


def call_user_function(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with interrupts raised at once, as its author expects."""
    try:
        _state.user_frame = sys._getframe()
        check()
        return function(*arguments)
    finally:
        _state.user_frame = None
        if _state.depth:
            _wrap_handlers()  # the function may have installed a handler
