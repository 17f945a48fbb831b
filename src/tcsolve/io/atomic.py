"""Files that appear whole or not at all, and never in the place of an input."""

import contextlib
import ctypes
import os
import re
import secrets
import shutil
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tcsolve.io.errors import OutputError

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
# Unlike signal.getsignal, this sees the handlers of MPI libraries too, which Python could not put back.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class Claims:
    """The files that a run uses, recognised under any spelling, symbolic link or hard link."""

    def __init__(self) -> None:
        self._uses: dict[Hashable, str] = {}

    def reading(self, path: Path, use: str) -> None:
        self._uses.setdefault(identity(path), use)

    def writing(self, path: Path, use: str) -> None:
        file = identity(path)
        if file in self._uses:
            raise OutputError(f"will not overwrite {path}: it is {self._uses[file]}")
        self._uses[file] = use


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` once it is complete and on disk."""
    with _partial(path) as (target, partial):
        with partial.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        partial.replace(target)
        with contextlib.suppress(OSError), open_folder(target.parent) as folder:
            os.fsync(folder)  # not every file system can


def require_writable(path: Path) -> None:
    """Try what `replacing` will do, and leave nothing behind."""
    with _partial(path) as (target, partial):
        if not target.parent.is_dir():
            raise OutputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}: it is a folder, a pipe or a device, not a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OutputError(f"cannot write {path}: it is read-only")
        partial.write_bytes(b"\0")


def require_replaceable(path: Path, is_own: Callable[[Path], bool], own: str) -> None:
    """As `require_writable`, but an existing file has to be empty, or of the kind that `own` names."""
    require_writable(path)
    if path.exists() and path.stat().st_size:
        with contextlib.suppress(Exception):  # a file that cannot be read may hold anything
            if is_own(path):
                return
        raise OutputError(
            f"will not overwrite {path}: it is not {own}. Name another file, or delete this one"
        )


def remove_partials(paths: Iterable[Path]) -> None:
    """Delete what a killed run left of its attempts to write `paths`."""
    names = defaultdict(set)
    for path in map(_real, paths):
        names[path.parent].add(path.name)
    for folder, wanted in names.items():
        with contextlib.suppress(OSError):
            for entry in folder.iterdir():
                if (match := _PARTIAL.fullmatch(entry.name)) and match[1] in wanted:
                    entry.unlink()


@contextlib.contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def open_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _partial(path: Path) -> Iterator[tuple[Path, Path]]:
    target = _real(path)
    partial = target.parent / f".{target.name}.{secrets.token_hex(4)}.partial"
    with _removed_if_terminated(partial):
        try:
            with write_errors(path):
                yield target, partial
        finally:
            _remove(partial)


@contextlib.contextmanager
def _removed_if_terminated(path: Path) -> Iterator[None]:
    """Delete `path` before a signal ends the process. A signal that is ignored or handled stays so."""

    def end(number: int, _frame: object) -> None:
        _remove(path)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # the first process of a container is spared by the default action

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for number in _ENDING_SIGNALS:
                if not _handler_of(number):
                    restore.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, end)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it survives a loop of links


def identity(path: Path) -> Hashable:
    """What all names of a file have in common."""
    real = _real(path)
    try:
        status = real.stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino
