"""Outputs that are datasets of one HDF5 file, as in ``out.h5:name``.

An HDF5 file survives neither two writers nor a kill in mid-write. So each solution is first *staged* in a
hidden file of its own, and the command that made them merges them into a copy, which replaces the file.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tcsolve.io.atomic import remove_partials, replacing, require_replaceable, write_errors
from tcsolve.io.errors import OutputError
from tcsolve.io.hdf5 import load_h5py
from tcsolve.io.source import expanded


class Dataset(NamedTuple):
    path: Path
    name: PurePosixPath  # from the root group

    @staticmethod
    def parse(text: str, folder: Path) -> "Dataset | None":
        """Return None for an output that is a whole file."""
        match = re.fullmatch(r"(.*?\.(?:h5|hdf5)):/*((?:.*/)?[^/]*[^/.][^/]*)", text, re.IGNORECASE)
        return match and Dataset(folder / expanded(match[1]), PurePosixPath(match[2]))

    @property
    def staged(self) -> Path:
        real = Path(os.path.realpath(self.path))
        return real.with_name(f".{real.name}.{hashlib.sha256(bytes(self.name)).hexdigest()[:16]}.h5")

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
                self.require_replaceable(file)

    def require_replaceable(self, file: Any) -> None:
        """Only a dataset without attributes is replaced, and no link is followed."""
        h5py = load_h5py()
        for each in (*reversed(self.groups), self):
            if (link := file.get(name := str(each.name), getlink=True)) is None:
                return
            kind = h5py.Dataset if each is self else h5py.Group
            is_plain = isinstance(link, h5py.HardLink) and isinstance(file[name], kind)
            if not is_plain or (each is self and file[name].attrs):
                wanted = "a dataset without attributes" if each is self else "a group"
                raise OutputError(f"will not overwrite {self}: {name} is not {wanted} of that file")

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def merge(datasets: Iterable[Dataset]) -> None:
    """Move those that are staged into their files. One that is refused stays staged, and stops no other."""
    by_file: dict[str, list[Dataset]] = defaultdict(list)
    for dataset in datasets:
        if dataset.staged.exists():
            by_file[os.path.realpath(dataset.path)].append(dataset)
    failures: list[str] = []
    for path, staged in by_file.items():
        try:
            _merge_into(Path(path), staged, failures)
        except OutputError as error:
            failures.append(f"{error}. Its solutions remain beside it, in hidden files")
    if failures:
        raise OutputError(failures[0])


def _merge_into(path: Path, staged: list[Dataset], failures: list[str]) -> None:
    h5py, merged = load_h5py(), []
    with write_errors(path), path.with_name(f".{path.name}.lock").open("ab") as lock:
        with contextlib.suppress(OSError):  # a cluster file system may be mounted without locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        remove_partials([path])
        with replacing(path) as stream:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as old:
                shutil.copyfileobj(old, stream)
            with h5py.File(stream, "r+" if stream.tell() else "w") as file:
                for dataset in staged:
                    try:
                        dataset.require_replaceable(file)
                    except OutputError as error:
                        failures.append(f"{error}. The solution remains in {dataset.staged}")
                        continue
                    file.pop(str(dataset.name), None)
                    with h5py.File(dataset.staged, "r") as source:
                        file.copy(source["x"], str(dataset.name))
                    merged.append(dataset)
        for dataset in merged:
            dataset.staged.unlink()
