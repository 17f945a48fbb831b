"""An exception in a form that can be sent to the other ranks."""

import pickle
from contextlib import suppress
from typing import NamedTuple

_MARK = "_raised_on_every_rank"


class Failure(NamedTuple):
    """The exception itself is not pickled, since its class or its arguments may not allow that."""

    classes: tuple[bytes, ...]  # pickles of the class and of its bases, as far as they can be pickled
    message: str
    status: int | None  # the exit status of a SystemExit
    interrupt: bool

    @staticmethod
    def of(error: BaseException, interrupt: bool) -> "Failure":
        classes = []
        for cls in type(error).__mro__[:-1]:
            with suppress(Exception):
                classes.append(pickle.dumps(cls))
        message = type(error).__name__
        with suppress(Exception):
            message = str(error) or message
        status = None
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = int(error.code or 0)
        return Failure(tuple(classes), message, status, interrupt or not isinstance(error, Exception))

    def as_exception(self, rank: int) -> BaseException:
        """Return an exception that names the failed `rank`, of the first class that can be constructed."""
        argument = f"on rank {rank}: {self.message}" if self.status is None else self.status
        for cls in self.classes:
            with suppress(Exception):
                error: BaseException = pickle.loads(cls)(argument)
                return error
        return RuntimeError(argument)


def mark_as_shared(error: BaseException) -> BaseException:
    """Record that every rank raises this exception or its copy."""
    vars(error)[_MARK] = True
    return error


def is_shared(error: BaseException) -> bool:
    return _MARK in vars(error)
