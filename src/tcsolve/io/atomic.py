"""Atomic writes: an output appears complete or not at all, and never replaces an input.

The content goes to a hidden partial file in the target's folder, which is synced and then renamed.
"""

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
# Unlike signal.getsignal, this also sees the handlers of MPI libraries, which Python could not restore.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class FilesInUse:
    """The files that a run uses, recognised under any spelling, symbolic link or hard link."""

    def __init__(self) -> None:
        self._uses: dict[Hashable, str] = {}

    def reading(self, path: Path, use: str) -> None:
        self._uses.setdefault(identity(path), use)

    def writing(self, path: Path, use: str, name: object = None, shares: bool = False) -> None:
        """A writer that `shares` the file allows others of the same use. A message calls the file `name`."""
        file = identity(path)
        if file in self._uses and not (shares and self._uses[file] == use):
            raise OutputError(f"will not overwrite {name or path}: it is {self._uses[file]}")
        self._uses[file] = use


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` once it is complete and on disk."""
    with _partial(path) as (target, partial):
        with partial.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        partial.replace(target)
        with contextlib.suppress(OSError), open_folder(target.parent) as folder:
            os.fsync(folder)  # This makes the rename durable, on file systems that support it.


def require_writable(path: Path) -> None:
    """Raise now if `replacing(path)` would fail, so that no long solve is wasted. No file is left behind."""
    with _partial(path) as (target, partial):
        if not target.parent.is_dir():
            raise OutputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}: it is a folder, a pipe or a device, not a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OutputError(f"cannot write {path}: it is read-only")
        partial.write_bytes(b"\0")


def require_replaceable(path: Path, is_same_kind: Callable[[Path], bool], kind: str) -> None:
    """As `require_writable`, but also refuse an existing file unless it is empty or of the same `kind`."""
    require_writable(path)
    if path.exists() and path.stat().st_size:
        with contextlib.suppress(Exception):  # A file that cannot be read may hold anything.
            if is_same_kind(path):
                return
        raise OutputError(f"will not overwrite {path}: it is not {kind}. Delete it, or name another file")


def remove_partials(paths: Iterable[Path]) -> None:
    """Delete the partial files that a killed run left while it wrote `paths`."""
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
    with _removed_if_terminated(partial), write_errors(path):
        try:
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
        os._exit(128 + number)  # The default action does not end process 1 of a container.

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for number in _ENDING_SIGNALS:
                if not _handler_of(number):
                    restore.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, end)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of symbolic links.


def identity(path: Path) -> Hashable:
    """Return a key that is equal for all names of one file, whether the file exists yet or not."""
    real = _real(path)
    try:
        status = real.stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino
