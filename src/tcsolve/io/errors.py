"""The exceptions for input and output files, and the one-line form of any exception."""

from tcsolve.errors import DeviceUnavailableError


class InputError(Exception):
    """An input file is missing, damaged, ambiguous or too large."""


class OutputError(Exception):
    """A file cannot or must not be written."""


def explain(error: BaseException) -> str:
    """Return the message of `error` on one line, after its type if the message alone may be cryptic."""
    message = " ".join(str(error).splitlines())
    if isinstance(error, MemoryError):
        return f"out of memory: {message}".removesuffix(": ")
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    expected = InputError | OutputError | DeviceUnavailableError | ValueError | ImportError | OSError
    return message if message and isinstance(error, expected) else f"{type(error).__name__}: {message}"


def counted(count: int | None, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
