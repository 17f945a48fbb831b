"""Jobs whose paths hold ``*``, each of which stands for one system for every input that matches."""

import glob
import os
import re
from collections.abc import Mapping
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
        if _match(_normal(table[leader], folder), _normal(table[key], folder)):
            raise UsageError(f"the pattern of {leader} would match that of {key}; write to another folder")
    found = sorted(_find(table[leader], folder, leader), key=lambda stars: [*map(_rank, stars)])
    if not found:
        raise InputError(f"nothing matches {table[leader]}")
    return [{**table, **{key: _fill(table[key], stars) for key in keys}} for stars in found]


def _is_pattern(value: object, folder: Path) -> bool:
    return isinstance(value, str) and "*" in value and not os.path.lexists(folder / expanded(value))


def _normal(text: str, folder: Path) -> str:
    return os.path.realpath(folder / expanded(text))


def _find(pattern: str, folder: Path, key: str) -> set[Stars]:
    source = Source.parse(pattern, "A" if key == "a" else "b", folder)
    if source.name is not None:
        with input_errors(source):
            if detect(source) != "hdf5":
                raise InputError("a pattern can match only files, or the datasets of an HDF5 file")
            pattern, names = source.name.lstrip("/"), list_datasets(source.path)
    else:
        # In FILE:NAME, the name then follows the files.
        files, _, name = pattern.partition(":")
        pattern = re.sub("/+", "/", expanded(files if "*" in files and "*" not in name else pattern))
        names = glob.glob("*".join(map(glob.escape, pattern.split("*"))), root_dir=folder)  # noqa: PTH207
    return {match.groups() for name in names if (match := _match(pattern, name))}


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch("([^/]*)".join(map(re.escape, pattern.split("*"))), text)


def _fill(pattern: str, stars: Stars) -> str:
    return "".join(part + star for part, star in zip(pattern.split("*"), (*stars, ""), strict=True))


def _rank(text: str) -> list[Any]:
    """Return a key by which k9 precedes k10, 0.25 precedes 0.5, and -2 precedes -1."""
    parts = re.split(r"((?:(?<![^_=])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return [[float(part) if i % 2 else part for i, part in enumerate(parts)], text]
