"""The flags that choose among the readings of ambiguous text: --header, --index and --decimal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tcsolve.io.source import Role

Decimal = Literal["point", "comma"]

TEXT_OPTIONS = {
    "header": (r"\d+", "the number of the header's last line, or 0"),
    "index": (r"\d+|by-label|by-position", "a number of columns, by-label or by-position"),
    "decimal": ("point|comma|thousands", "point, comma or thousands"),
}


@dataclass(frozen=True)
class Flags:
    """The flags that apply to one file. None leaves a question to the file's content."""

    role: Role
    header: int | None = None
    index: int | None = None
    decimal: Decimal | None = None
    thousands: bool = False  # Commas that could be delimiters separate thousands.
    pairing: Literal["by-label", "by-position"] | None = None

    def spell(self, flag: str, value: object) -> str:
        return f"--{flag} {self.role.lower()}={value}"


def flags_for(role: Role, options: Mapping[str, Any]) -> Flags:
    """Parse values such as ``1``, which holds for both files, and ``a=0,b=1``."""
    given: dict[str, Any] = {}
    for flag, (pattern, meaning) in TEXT_OPTIONS.items():
        for item in str(options[flag]).split(",") if flag in options else []:
            match = re.fullmatch(rf"\s*(?:([aAbB])\s*=\s*)?({pattern})\s*", item)
            if not match:
                raise ValueError(f"{flag} must be {meaning}, after a= or b= for one file; not {item!r}")
            file, value = match.groups()
            if value.startswith("by-"):
                given["pairing"] = value
            elif file is None or file.lower() == role.lower():
                given[flag] = int(value) if value.isdecimal() else value
    if given.get("decimal") == "thousands":
        given |= {"decimal": "point", "thousands": True}
    return Flags(role, **given)
