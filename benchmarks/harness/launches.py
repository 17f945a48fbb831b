"""Decode a kernel launch of the simulator's trace: its name, template arguments and parameters."""

import ctypes
import functools
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Call = Any  # a gpusim.trace.Call
_ITEMSIZES = {
    "Complex<double>": 16, "Complex<float>": 8, "double": 8, "long": 8, "float": 4, "int": 4, "short": 2,
    "char": 1, "::Value": 8,
}  # fmt: skip


class View(NamedTuple):
    """The kernels' `View`, and the bytes of one of its entries."""

    data: int
    m: int
    n: int
    down: int
    across: int
    itemsize: int

    @property
    def bytes(self) -> int:
        """The distinct bytes that it holds: a stride of zero repeats entries."""
        rows, columns = self.m if self.down else min(self.m, 1), self.n if self.across else min(self.n, 1)
        return rows * columns * self.itemsize


class Launch(NamedTuple):
    name: str  # as in the source, such as "pack_left"
    template: list[str]  # such as ["Half", "3", "unsigned short", "float"]
    arguments: list[Any]  # a View, a number, an address, or the bytes of any other structure
    blocks: int


def itemsize(c_type: str) -> int:
    for word, size in _ITEMSIZES.items():
        if word in c_type:
            return size
    raise LookupError(f"the size of {c_type} is not known")


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "<(") - (letter in ">)")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts if part]


@functools.cache
def signature(symbol: str) -> tuple[str, list[str], list[str]]:
    """Return the name, the template arguments and the parameter types that a C++ symbol encodes."""
    if not symbol.startswith("_Z"):
        return symbol, [], []
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    text = demangle(symbol.encode(), None, None, None).decode()
    name, template, types = re.fullmatch(r"(?:void )?([\w:]+)(?:<(.*?)>)?\((.*)\)", text).groups("")
    return name, _split(template), _split(types)


def _decode(c_type: str, data: bytes) -> Any:
    if not c_type.endswith("*") and c_type.startswith("View<"):
        return View(*struct.unpack("5q", data), itemsize(c_type))
    if c_type in ("float", "double"):
        return struct.unpack(c_type[0], data)[0]
    return int.from_bytes(data, "little", signed=True) if len(data) <= 8 else data


def operations(trace: Iterable[Call]) -> Iterator[tuple[Call, Launch | None]]:
    """Yield all that the device runs, graphs node by node. Kernels with C++ names come with a Launch."""
    for call in trace:
        for node in [call] if call.kind == "work" else call.nodes:
            launch = None
            if node.name.startswith("_Z"):
                name, template, types = signature(node.name)
                arguments = [_decode(*pair) for pair in zip(types, node.parameters, strict=True)]
                launch = Launch(name, template, arguments, node.sizes[0])
            yield node, launch
