"""Read A and b from text, as the command does."""

from pathlib import Path

from tcsolve.io.source import Source
from tcsolve.io.system import choose, readings


def source(folder, content, role="A"):
    path = Path(folder, f"{role}.csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Source(path, role)


def read_system(folder, a, b, **flags):
    """Return A, b and the notes."""
    system = choose(readings(source(folder, a), flags), source(folder, b, "b"), flags)
    return system.a.load(), system.right_side(), system.a.notes() + system.b.notes()


def read_matrix(folder, a, rows, **flags):
    """Return A, beside a b that leaves no doubt."""
    return read_system(folder, a, "7.5\n" * rows, **flags)[0]


def as_lines(text):
    return text.replace("/", "\n") + "\n"
