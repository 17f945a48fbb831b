"""Open a text file, whatever its compression, encoding and line ends.

The libraries are imported where they are used, so that ``tcsolve check`` starts without them.
"""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Windows-1252 serves for every legacy code page: all encode digits alike, and differ only in letters.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_SAMPLE = 1 << 18  # bytes


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    import chardet

    with _unpacked(path) as stream:
        found = chardet.detect(stream.read(_SAMPLE), max_bytes=_SAMPLE, include_encodings=_ENCODINGS)
    with _unpacked(path) as stream:
        yield io.TextIOWrapper(stream, found["encoding"] or "utf-8", errors="replace")


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    from xopen import xopen

    # xopen would trust a suffix such as .gz. Given a stream without a name, it goes by the content.
    with path.open("rb") as file, xopen(open(file.fileno(), "rb", closefd=False), "rb", threads=0) as stream:
        yield stream
