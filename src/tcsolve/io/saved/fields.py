"""The values of a JSON object, each checked as it is read. Keys that nobody asks for are ignored."""

import sys
from collections.abc import Collection
from typing import Any


class Fields:
    def __init__(self, data: Any, path: str = "") -> None:
        self._data, self._path = data, path

    def __getitem__(self, key: str) -> Any:
        """Return a value that the caller checks."""
        if key not in self._data:
            raise ValueError(f"{self._path}{key} is missing")
        return self._data[key]

    def require(self, key: str, is_valid: bool, wanted: str) -> Any:
        if not is_valid:
            raise ValueError(f"{self._path}{key} must be {wanted}, not {self[key]!r:.60}")
        return self[key]

    def section(self, key: str) -> "Fields":
        return Fields(self.require(key, isinstance(self[key], dict), "an object"), f"{self._path}{key}.")

    def flag(self, key: str) -> bool:
        return bool(self.require(key, isinstance(self[key], bool), "true or false"))

    def count(self, key: str, least: int = 1) -> int:
        return int(self.require(key, _is_count(self[key], least), f"an integer from {least} to 2**63"))

    def pair(self, key: str, least: int) -> tuple[int, int]:
        value = self[key]
        is_valid = isinstance(value, list) and [_is_count(each, least) for each in value] == [True, True]
        first, second = self.require(key, is_valid, f"two integers of at least {least}")
        return first, second

    def number(self, key: str, least: float = 0, most: float = sys.maxsize) -> float:
        is_valid = type(self[key]) in (int, float) and least <= self[key] <= most
        return float(self.require(key, is_valid, f"a number from {least:.3g} to {most:.3g}"))

    def name(self, key: str, names: Collection[str]) -> str:
        return str(self.require(key, self[key] in list(names), f"one of {', '.join(names)}"))

    def names(self, key: str, names: Collection[str], last: Collection[str]) -> list[str]:
        """Return a list of `names` that ends in one of the `last`."""
        value = self[key]
        is_list = isinstance(value, list) and all(each in list(names) for each in value)
        wanted = f"a list of {', '.join(names)} that ends in {' or '.join(last)}"
        return list(self.require(key, is_list and bool(value) and value[-1] in last, wanted))


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and least <= value <= 2**63
