"""Jobs whose paths hold ``*``, each of which stands for one system for every input that matches."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tcsolve.cli.errors import UsageError
from tcsolve.io.errors import InputError
from tcsolve.io.hdf5 import list_datasets
from tcsolve.io.reading import detect, input_errors
from tcsolve.io.source import Source, expanded

PATHS = ("a", "b", "output")
Stars = tuple[str, ...]  # what each * of a pattern stands for


def expand(table: Mapping[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Return the job's systems, ordered by the numbers in their names. The first pattern chooses them."""
    keys = [key for key in (*PATHS, "save_factors") if _is_pattern(table.get(key), folder)]
    if not {"a", "b"} & set(keys):
        return [dict(table)]
    leader, count = keys[0], table[keys[0]].count("*")
    for key in {*keys, "output", "save_factors"} & table.keys():
        if str(table[key]).count("*") != count:
            raise UsageError(
                f"{key} must hold as many * as {leader} does, to name a file or dataset for each system"
            )
    for key in {"output", "save_factors"} & set(keys):
        inputs, outputs = (_split(table[each], folder)[0] for each in (leader, key))
        if "*" in inputs and _match(*(os.path.realpath(folder / each) for each in (inputs, outputs))):
            raise UsageError(f"the pattern of {leader} would match that of {key}; write to another folder")
    found = sorted(_find(table[leader], folder, leader), key=lambda stars: _rank(_fill(table[leader], stars)))
    if not found:
        raise InputError(f"nothing matches {table[leader]}")
    return [{**table, **{key: _fill(table[key], stars) for key in keys}} for stars in found]


def _is_pattern(value: object, folder: Path) -> bool:
    return isinstance(value, str) and "*" in value and not os.path.lexists(folder / expanded(value))


def find_files(text: str, folder: Path) -> list[Path]:
    """Return the files that an input names or matches."""
    if not _is_pattern(text, folder):
        return [Source.parse(text, "A", folder).path]
    return [folder / name for name in _glob(_split(text, folder)[0], folder)]


def _split(pattern: str, folder: Path) -> tuple[str, str | None]:
    """Return the FILE and the NAME of FILE:NAME. A FILE that does not exist is known by its suffix."""
    name = Source.parse(pattern, "A", folder).name
    if name is None and (match := re.fullmatch(r".*?\.(?:h5|hdf5|npz|mat):(.*)", pattern, re.IGNORECASE)):
        name = match[1]
    files = pattern if name is None else pattern.removesuffix(f":{name}")
    return re.sub("/+", "/", expanded(files)), name


def _glob(files: str, folder: Path) -> list[str]:
    escaped = "*".join(map(glob.escape, files.split("*")))
    return glob.glob(escaped, root_dir=folder) if "*" in files else [files]  # noqa: PTH207 (it keeps the spelling)


def _find(pattern: str, folder: Path, key: str) -> Iterator[Stars]:
    files, name = _split(pattern, folder)
    for match in filter(None, (_match(files, file) for file in _glob(files, folder))):
        if "*" not in (name or ""):
            yield match.groups()
            continue
        with input_errors(source := Source(folder / match[0], "A" if key == "a" else "b", name)):
            if detect(source) != "hdf5":
                raise InputError("a pattern can match only files, and the datasets of HDF5 files")
            inner = (_match(str(name).lstrip("/"), dataset) for dataset in list_datasets(source.path))
            yield from (match.groups() + each.groups() for each in inner if each)


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch("([^/]*)".join(map(re.escape, pattern.split("*"))), text)


def _fill(pattern: str, stars: Stars) -> str:
    return "".join(part + star for part, star in zip(pattern.split("*"), (*stars, ""), strict=True))


def _rank(text: str) -> list[Any]:
    """Return a key by which k9 precedes k10, 0.25 precedes 0.5, and -2 precedes -1."""
    parts = re.split(r"((?:(?<![^_=])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return [[float(part) if i % 2 else part for i, part in enumerate(parts)], text]
