"""The location of an input array: a file and, if the file holds several arrays, a name."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from tcsolve.arrays import Array
from tcsolve.io.errors import InputError

Role = Literal["A", "b"]
_NAMES_SHOWN = 12  # An error message has to stay short.


def expanded(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises for a name such as ~a.npy)


class LazyArray(NamedTuple):
    """An array in an open file, whose shape is known before its entries are read."""

    shape: tuple[int, ...]
    load: Callable[[], Array]


@dataclass(frozen=True)
class Source:
    path: Path
    role: Role
    name: str | None = None

    @classmethod
    def parse(cls, text: str, role: Role, folder: Path) -> Self:
        """Split ``FILE:NAME`` at the last colon that has an existing file before it."""
        path = folder / expanded(text)
        if not os.path.lexists(path):
            for colon in reversed([i for i, char in enumerate(text) if char == ":"]):
                container = folder / expanded(text[:colon])
                if os.path.isfile(container):  # noqa: PTH113 (Path.is_file raises in a closed folder)
                    return cls(container, role, text[colon + 1 :])
        return cls(path, role)

    def choose(self, names: Collection[str]) -> str:
        """Return the name that the user gave, or else the only one of `names`, or else A or b."""
        if not names:
            raise InputError("it holds no array of numbers")
        if self.name is None and len(names) == 1:
            return next(iter(names))
        wanted = [self.role, self.role.swapcase()] if self.name is None else [self.name.lstrip("/")]
        for name in wanted:
            if name in names:
                return name
        listed = ", ".join(list(names)[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        raise InputError(
            f"it has no array {wanted[0]!r}; it holds {listed}. Choose one as {self.path.name}:NAME"
        )
