"""Outputs that are datasets of one HDF5 file, as in ``out.h5:name``.

An HDF5 file survives neither two writers nor a kill in mid-write. So each solution is first *staged* in a
hidden file of its own, and one process then merges all of them into a copy, which replaces the file.
"""

import contextlib
import fcntl
import glob
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tcsolve.io.atomic import replacing, require_replaceable, write_errors
from tcsolve.io.errors import OutputError
from tcsolve.io.hdf5 import load_h5py
from tcsolve.io.source import expanded

_STAGED = ".staged.h5"


class Dataset(NamedTuple):
    path: Path
    name: PurePosixPath  # from the root group

    @staticmethod
    def parse(text: str, folder: Path) -> "Dataset | None":
        """Return None for an output that is a whole file."""
        match = re.fullmatch(r"(.*?\.(?:h5|hdf5)):/*([^/].*)", text, re.IGNORECASE)
        return match and Dataset(folder / expanded(match[1]), PurePosixPath(match[2]))

    @property
    def staged(self) -> Path:
        real = Path(os.path.realpath(self.path))
        return real.with_name(f".{real.name}:{quote(str(self.name), safe='')}{_STAGED}")

    @property
    def groups(self) -> list["Dataset"]:
        """Those that it lies in, but for the root."""
        return [Dataset(self.path, name) for name in self.name.parents[:-1]]

    def require_room(self) -> None:
        """Raise now what `merge` would raise after the solve."""
        h5py = load_h5py()
        require_replaceable(self.path, h5py.is_hdf5, "an HDF5 file")
        if self.path.exists() and self.path.stat().st_size:
            with write_errors(self.path), h5py.File(self.path, "r") as file:
                self._require_replaceable(file)

    def _require_replaceable(self, file: Any) -> None:
        """Only a dataset without attributes is replaced, and only within this file."""
        h5py = load_h5py()
        for each in (*reversed(self.groups), self):
            if (item := file.get(str(each.name))) is None:
                return
            is_plain = (
                isinstance(item, h5py.Dataset) and not item.attrs
                if each is self
                else isinstance(item, h5py.Group)
            )
            if not (is_plain and item.file == file):
                wanted = "a dataset without attributes" if each is self else "a group"
                raise OutputError(f"will not overwrite {self}: {each.name} is not {wanted} of that file")

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def merge(path: Path) -> None:
    """Move the solutions that are staged for `path` into it. If that fails, they stay staged."""
    real = Path(os.path.realpath(path))
    prefix = f".{real.name}:"

    def find_staged() -> list[Path]:
        return sorted(real.parent.glob(f"{glob.escape(prefix)}*{_STAGED}"))

    if not find_staged():
        return
    h5py = load_h5py()
    with write_errors(path), real.with_name(f".{real.name}.lock").open("ab") as lock:
        with contextlib.suppress(OSError):  # a cluster file system may be mounted without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        staged = find_staged()
        with replacing(path) as stream:
            with contextlib.suppress(FileNotFoundError), real.open("rb") as old:
                shutil.copyfileobj(old, stream)
            with h5py.File(stream, "r+" if stream.tell() else "w") as file:
                for each in staged:
                    name = unquote(each.name[len(prefix) : -len(_STAGED)])
                    Dataset(path, PurePosixPath(name))._require_replaceable(file)
                    file.pop(name, None)
                    with h5py.File(each, "r") as source:
                        file.copy(source["x"], name)
        for each in staged:
            each.unlink()
